"""Dispatch and combine as JAX primitives, with their rules for gradients and `vmap`.

`dispatch`, `combine` and `compute_assignment_dots` are the three partial derivatives of one
trilinear form,

    sum over routed assignments (t, k) of weights[t, k] * dot(x[t], rows[pair_rows[t, k]]),

so the transposes of each are the other two. All three gather, so no derivative ever scatters.

Operands are flat: tokens `[T, D]`, rows `[R, D]`, the two arrays of a `RowMap`, and weights
`[T, K]` in the dtype that sums accumulate in. Unweighted calls omit the weights.
"""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jmoe.core import validation
from jmoe.core.backend import Backends
from jmoe.core.primitive import (
    Operation,
    compute_jvp,
    compute_transpose,
    is_zero,
    merge_batch,
    move_batch_to_front,
    operation,
)
from jmoe.ops.common.arrays import get_accumulator_dtype
from jmoe.ops.dispatch import xla

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
_FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu)
_INTEGERS = (jnp.int8, jnp.int16, jnp.int32, jnp.uint8, jnp.uint16, jnp.uint32)

_REDUCTION_BACKENDS = Backends(
    xla,
    "pallas_kernels.dispatch.dispatch_combine",
    _FLOATS,
    pallas_min_width=128,
)
_COPY_BACKENDS = dataclasses.replace(_REDUCTION_BACKENDS, pallas_dtypes=_FLOATS + _FP8 + _INTEGERS)


@operation(_COPY_BACKENDS)
def dispatch(
    backend: ModuleType, x: Array, pair_rows: Array, row_pairs: Array, *weights: Array
) -> Array:
    """Tokens to rows."""
    return backend.dispatch(x, pair_rows, row_pairs, *weights)


@operation(_REDUCTION_BACKENDS)
def combine(
    backend: ModuleType, rows: Array, pair_rows: Array, row_pairs: Array, *weights: Array
) -> Array:
    """Rows to tokens. Only its transposes read `row_pairs`."""
    return backend.combine(rows, pair_rows, *weights)


@operation(_REDUCTION_BACKENDS)
def compute_assignment_dots(
    backend: ModuleType, x: Array, pair_rows: Array, row_pairs: Array, rows: Array
) -> Array:
    """The dot product of each assignment's token and row, `[T, K]`."""
    ones = jnp.ones(pair_rows.shape, get_accumulator_dtype(x.dtype))
    return backend.combine_gradients(x, rows, pair_rows, row_pairs, ones)[1]


dispatch.define_transposes(
    lambda d_rows, _, *rest, **options: combine(d_rows, *rest, **options),
    None,
    None,
    lambda d_rows, x, pair_rows, row_pairs, _, **options: compute_assignment_dots(
        x, pair_rows, row_pairs, d_rows, **options
    ),
)
combine.define_transposes(
    lambda dy, _, *rest, **options: dispatch(dy, *rest, **options),
    None,
    None,
    lambda dy, rows, pair_rows, row_pairs, _, **options: compute_assignment_dots(
        dy, pair_rows, row_pairs, rows, **options
    ),
)
compute_assignment_dots.define_transposes(
    lambda d_dots, _, pair_rows, row_pairs, rows, **options: combine(
        rows, pair_rows, row_pairs, d_dots, **options
    ),
    None,
    None,
    lambda d_dots, x, pair_rows, row_pairs, _, **options: dispatch(
        x, pair_rows, row_pairs, d_dots, **options
    ),
)


# One kernel computes both gradients of a weighted combine in a single pass over the rows. JAX
# transposes one operation at a time, so the two terms of the tangent are one operation too.


@operation(_REDUCTION_BACKENDS)
def combine_tangent(
    backend: ModuleType,
    rows: Array,
    pair_rows: Array,
    row_pairs: Array,
    weights: Array,
    d_rows: Array,
    d_weights: Array,
) -> Array:
    """The tangent of a weighted `combine`."""
    return backend.combine(d_rows, pair_rows, weights) + backend.combine(rows, pair_rows, d_weights)


@operation(_REDUCTION_BACKENDS, multiple_results=True)
def combine_gradients(
    backend: ModuleType, dy: Array, pair_rows: Array, row_pairs: Array, rows: Array, weights: Array
) -> list[Array]:
    """The gradients of a weighted `combine` for its rows and its weights."""
    return list(backend.combine_gradients(dy, rows, pair_rows, row_pairs, weights))


def _compute_unfused_tangent(*operands: Array, **options: Any) -> Array:
    rows, *row_map, weights, d_rows, d_weights = operands
    from_rows = combine(d_rows, *row_map, weights, **options)
    return from_rows + combine(rows, *row_map, d_weights, **options)


def _compute_unfused_gradients(*operands: Array, **options: Any) -> list[Array]:
    dy, *row_map, rows, weights = operands
    return [
        dispatch(dy, *row_map, weights, **options),
        compute_assignment_dots(dy, *row_map, rows, **options),
    ]


@combine.define_jvp
def _combine_jvp(primals: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
    y = combine(*primals, **options)
    nonzero = [tangent for tangent in tangents if not is_zero(tangent)]
    if len(nonzero) == 2:
        return y, combine_tangent(*primals, *nonzero, **options)
    return y, combine.apply_product_rule(primals, tangents, **options)


@combine_tangent.define_transpose
def _combine_tangent_transpose(dy: Any, *operands: Any, **options: Any) -> list[Any]:
    rows, pair_rows, row_pairs, weights, *tangents = operands
    if is_zero(dy) or not all(map(ad.is_undefined_primal, tangents)):
        return compute_transpose(_compute_unfused_tangent, dy, *operands, **options)
    return [None] * 4 + combine_gradients(dy, pair_rows, row_pairs, rows, weights, **options)


# Higher derivatives go through the unfused forms.
combine_tangent.define_jvp(functools.partial(compute_jvp, _compute_unfused_tangent))
combine_gradients.define_jvp(functools.partial(compute_jvp, _compute_unfused_gradients))
combine_gradients.define_transpose(functools.partial(compute_transpose, _compute_unfused_gradients))


def _define_vmap(primitive: Operation, *result_kinds: str) -> None:
    """Runs a batch as one flat call. Each result has an entry per "token" or per "row"."""

    @primitive.define_vmap
    def flatten(operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Any:
        data, pair_rows, row_pairs, *rest = move_batch_to_front(operands, axes)
        (batch, num_tokens, num_choices), num_rows = pair_rows.shape, row_pairs.shape[1]
        validation.check_row_count(
            "The batched dispatch or combine", max(pair_rows.size, row_pairs.size)
        )
        row_map = (
            _offset_indices(pair_rows, num_rows),
            _offset_indices(row_pairs, num_tokens * num_choices),
        )
        results = primitive(*map(merge_batch, (data, *row_map, *rest)), **options)

        row_counts = {"token": num_tokens, "row": num_rows}
        split = [
            result.reshape(batch, row_counts[kind], result.shape[1])
            for result, kind in zip(jax.tree.leaves(results), result_kinds, strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(results), split)


def _offset_indices(indices: Array, stride: int) -> Array:
    """Offsets each example's indices into the flattened batch, keeping -1."""
    example = jax.lax.broadcasted_iota(indices.dtype, indices.shape, 0)
    return jnp.where(indices >= 0, indices + example * stride, -1)


_define_vmap(dispatch, "row")
_define_vmap(combine, "token")
_define_vmap(compute_assignment_dots, "token")
_define_vmap(combine_tangent, "token")
_define_vmap(combine_gradients, "row", "token")
