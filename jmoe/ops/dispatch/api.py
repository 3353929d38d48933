"""Dispatch (tokens to rows) and combine (rows to tokens), for pytrees of any rank."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.core.backend import Implementation
from jmoe.core.eager import compile_eager_calls, record_error_condition
from jmoe.core.primitive import Operation
from jmoe.ops.common.arrays import get_accumulator_dtype
from jmoe.ops.common.chunks import clip_sizes, make_chunk_map
from jmoe.ops.dispatch import primitives
from jmoe.routing.permutation import Permutation
from jmoe.routing.row_map import RowMap
from jmoe.routing.slots import Routing

PyTree = Any
Shape = tuple[int, ...]


@compile_eager_calls
def encode(
    x: PyTree, routing: Routing, *, weighted: bool = False, implementation: Implementation = None
) -> PyTree:
    """Copies tokens into their experts' slots, bit for bit. Empty slots are zero.

    Args:
        x: `[..., T, *rest]`, or a pytree of such arrays, of any dtypes.
        routing: from `top_k_routing` or `route`, with the same leading axes.
        weighted: whether to multiply each copy by its assignment's weight. Needs floats.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[..., E, C, *rest]` for each leaf.

    Example:
        >>> routing = jmoe.route(jnp.array([[1], [0], [1]]), jnp.ones((3, 1)), 2, capacity=2)
        >>> jmoe.encode(jnp.array([10, 20, 30]), routing).tolist()
        [[20, 0], [10, 30]]
    """
    _check_type("routing", routing, Routing)
    weights = routing.weights if weighted else None
    return _dispatch("x", x, routing.row_map, _get_slot_shape(routing), weights, implementation)


@compile_eager_calls
def decode(
    buffer: PyTree,
    routing: Routing,
    *,
    weighted: bool = True,
    implementation: Implementation = None,
) -> PyTree:
    """Sums each token's slots, in float32. A token with no slot gets zero.

    Args:
        buffer: floats `[..., E, C, *rest]`, or a pytree of them. Empty slots may hold any value.
        routing: the routing that was passed to `encode`.
        weighted: whether to multiply each slot by its assignment's weight.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[..., T, *rest]` for each leaf, in its dtype.

    Example:
        >>> routing = jmoe.route(jnp.array([[0, 1]]), jnp.array([[0.25, 0.75]]), num_experts=2)
        >>> jmoe.decode(jnp.array([[4.0], [8.0]]), routing).tolist()
        [7.0]
    """
    _check_type("routing", routing, Routing)
    weights = routing.weights if weighted else None
    return _combine(
        "buffer", buffer, routing.row_map, _get_slot_shape(routing), weights, implementation
    )


@compile_eager_calls
def permute(
    x: PyTree,
    order: Permutation,
    weights: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> PyTree:
    """Copies tokens into rows sorted by expert, bit for bit. Padding rows are zero.

    Args:
        x: `[..., T, *rest]`, or a pytree of such arrays, of any dtypes.
        order: a `Permutation` with the same leading axes.
        weights: `[..., T, E]` or `[..., T, K]`, like the map or the ids, to multiply the copies
            by. To permute the weights instead, use `order.row_weights`.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[..., R, *rest]` for each leaf.

    Example:
        >>> order = jmoe.Permutation.from_indices(jnp.array([[1], [0], [1]]), num_experts=2)
        >>> jmoe.permute(jnp.array([10, 20, 30]), order).tolist()
        [20, 10, 30]
    """
    _check_type("order", order, Permutation)
    return dispatch_to_rows(x, order.row_map, implementation, weights)


@compile_eager_calls
def unpermute(
    rows: PyTree,
    order: Permutation,
    weights: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> PyTree:
    """Sums each token's rows, in float32. A token with no row gets zero.

    Args:
        rows: floats `[..., R, *rest]`, or a pytree of them. Empty rows may hold any value.
        order: the permutation that was passed to `permute`.
        weights: `[..., T, E]` or `[..., T, K]`, like the map or the ids. Those of assignments with
            no row are ignored.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[..., T, *rest]` for each leaf, in its dtype.

    Example:
        >>> order = jmoe.Permutation.from_indices(jnp.array([[1, 0]]), num_experts=2)
        >>> jmoe.unpermute(jnp.array([4.0, 8.0]), order, jnp.array([[0.25, 0.75]])).tolist()
        [5.0]
    """
    _check_type("order", order, Permutation)
    return combine_to_tokens(rows, order.row_map, implementation, weights)


@compile_eager_calls
def sort_chunks(
    rows: PyTree, sizes: ArrayLike, chunk_order: ArrayLike, *, implementation: Implementation = None
) -> PyTree:
    """Splits rows into chunks and reorders them, bit for bit. Trailing rows keep their index.

    Args:
        rows: `[R, *rest]`, or a pytree of such arrays, of any dtypes.
        sizes: integers `[S]`, the rows in each chunk. A negative size counts as 0, and chunks
            stop at row R.
        chunk_order: `[S]`, a permutation: chunk i of the result is chunk `chunk_order[i]`.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Example:
        >>> jmoe.sort_chunks(jnp.arange(6), jnp.array([2, 3]), jnp.array([1, 0])).tolist()
        [2, 3, 4, 0, 1, 5]
    """
    sizes = validation.as_integers("sizes", sizes)
    validation.check_rank("sizes", sizes, "S")
    chunk_order = _as_chunk_order(chunk_order, len(sizes))
    leaves = jax.tree.leaves(rows)
    if not leaves:
        return rows
    if jnp.ndim(leaves[0]) == 0:
        raise ValueError("rows must have shape [R, ...], got a scalar. Pass an array of rows.")
    num_rows = len(leaves[0])
    validation.check_row_count("rows", num_rows)
    row_map = make_chunk_map(clip_sizes(sizes, num_rows), chunk_order, num_rows)
    return _dispatch("rows", rows, row_map, (num_rows,), None, implementation)


def dispatch_to_rows(
    x: PyTree, row_map: RowMap, implementation: Implementation, weights: ArrayLike | None = None
) -> PyTree:
    """`permute` for any row map."""
    return _dispatch("x", x, row_map, row_map.row_pairs.shape[-1:], weights, implementation)


def combine_to_tokens(
    rows: PyTree, row_map: RowMap, implementation: Implementation, weights: ArrayLike | None = None
) -> PyTree:
    """`unpermute` for any row map."""
    return _combine("rows", rows, row_map, row_map.row_pairs.shape[-1:], weights, implementation)


def _get_slot_shape(routing: Routing) -> Shape:
    return routing.num_experts, routing.capacity


def _check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(
            f"{name} must be a jmoe.{expected.__name__}, got {type(value).__name__}. encode and "
            "decode take a Routing; permute and unpermute take a Permutation."
        )


def _as_chunk_order(chunk_order: ArrayLike, num_chunks: int) -> jax.Array:
    array = validation.as_integers("chunk_order", chunk_order)
    validation.check_shape("chunk_order", array, (num_chunks,), "like sizes")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(chunk_order)):
        # Traced values cannot be checked. Their ranks are always a permutation, so no row is lost.
        ranks = jnp.argsort(jnp.argsort(array))
        record_error_condition((ranks != array).any())
        return ranks
    if not np.array_equal(np.sort(np.asarray(chunk_order)), np.arange(num_chunks)):
        raise ValueError(
            f"chunk_order must name each chunk from 0 to {num_chunks - 1} once, got {chunk_order}."
        )
    return array


@jax.named_scope("dispatch")
def _dispatch(
    name: str,
    tokens: PyTree,
    row_map: RowMap,
    row_axes: Shape,
    weights: ArrayLike | None,
    implementation: Implementation,
) -> PyTree:
    """`[..., T, *rest]` to `[..., *row_axes, *rest]`."""
    token_axes = row_map.pair_rows.shape[-2:-1]
    apply = _wrap_primitive(
        primitives.dispatch, row_map, token_axes, row_axes, weights, implementation
    )
    return _map_leaves(
        functools.partial(_copy_leaf, apply) if weights is None else apply, name, tokens
    )


@jax.named_scope("combine")
def _combine(
    name: str,
    rows: PyTree,
    row_map: RowMap,
    row_axes: Shape,
    weights: ArrayLike | None,
    implementation: Implementation,
) -> PyTree:
    """`[..., *row_axes, *rest]` to `[..., T, *rest]`."""
    token_axes = row_map.pair_rows.shape[-2:-1]
    apply = _wrap_primitive(
        primitives.combine, row_map, row_axes, token_axes, weights, implementation
    )
    return _map_leaves(lambda name, leaf: apply(name, validation.as_floats(name, leaf)), name, rows)


_LeafFunction = Callable[[str, jax.Array], jax.Array]


def _map_leaves(apply: _LeafFunction, name: str, tree: PyTree) -> PyTree:
    """Calls `apply` on each leaf, with the leaf's path as its name in error messages."""

    def apply_to_leaf(path: jax.tree_util.KeyPath, leaf: ArrayLike) -> jax.Array:
        leaf_name = name + jax.tree_util.keystr(path)
        return apply(leaf_name, validation.as_exact_array(leaf_name, leaf))

    return jax.tree.map_with_path(apply_to_leaf, tree)


def _copy_leaf(apply: _LeafFunction, name: str, leaf: jax.Array) -> jax.Array:
    """Copies a leaf of any dtype: booleans and PRNG keys are copied as integers."""
    if leaf.dtype == jnp.bool_:
        return apply(name, leaf.astype(jnp.uint8)).astype(bool)
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = apply(name, jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return apply(name, leaf)


def _wrap_primitive(
    primitive: Operation,
    row_map: RowMap,
    from_axes: Shape,
    to_axes: Shape,
    weights: ArrayLike | None,
    implementation: Implementation,
) -> _LeafFunction:
    """Wraps a 2-D primitive to map `[..., *from_axes, *rest]` to `[..., *to_axes, *rest]`."""
    leading = row_map.row_pairs.shape[:-1]
    batched: Callable[..., jax.Array] = functools.partial(primitive, implementation=implementation)
    for _ in leading:
        batched = jax.vmap(batched)  # Its vmap rule folds the axis into one flat call.
    checked_weights = None if weights is None else _as_assignment_weights(weights, row_map)

    def apply(name: str, leaf: jax.Array) -> jax.Array:
        rest = _get_trailing_shape(name, leaf, (*leading, *from_axes))
        flat = leaf.reshape(*leading, math.prod(from_axes), math.prod(rest))
        operands = [flat, row_map.pair_rows, row_map.row_pairs]
        if checked_weights is not None:
            dtype = get_accumulator_dtype(validation.as_floats(name, leaf).dtype)
            operands.append(checked_weights.astype(dtype))
        return batched(*operands).reshape(*leading, *to_axes, *rest)

    return apply


def _as_assignment_weights(weights: ArrayLike, row_map: RowMap) -> jax.Array:
    weights = validation.as_floats("weights", weights)
    validation.check_shape("weights", weights, row_map.pair_rows.shape, "like the map or the ids")
    return weights


def _get_trailing_shape(name: str, leaf: jax.Array, first_axes: Shape) -> Shape:
    if leaf.shape[: len(first_axes)] != first_axes:
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, first_axes))}, ...] to match the tokens "
            f"or rows being moved, got {leaf.shape}. Reshape it, or route these tokens instead."
        )
    return leaf.shape[len(first_axes) :]
