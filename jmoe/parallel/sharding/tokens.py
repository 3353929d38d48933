"""Shards tokens over a mesh, for the steps that must run in a `shard_map`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.sharding.auto_axes import get_input_partition
from jmoe.parallel.sharding.manual_axes import (
    add_token_axes,
    check_full_sequences,
    is_vma_checked,
)
from jmoe.parallel.sharding.mesh import (
    MeshAxes,
    count_devices,
    filter_non_manual_axes,
    find_mesh,
    get_current_mesh,
)
from jmoe.parallel.sharding.rules import as_spec, get_padded_shape, get_token_partition
from jmoe.routing.ranking import count_per_expert

PyTree = Any


def map_tokens(
    function: Callable[..., PyTree],
    tokens: PyTree,
    shape: tuple[int, ...],
    *operands: tuple[PyTree, PyTree],
    full_sequences: bool = False,
) -> PyTree:
    """Runs `function(tokens, *values)` on each device's shard of the tokens, in a `shard_map`.

    Args:
        function: maps leaves `[b, t, *rest]` to leaves `[b, t, *out]`.
        tokens: a pytree of `[*shape, *rest]`. Padding is -1 in signed integers, and else 0.
        shape: `[..., T]`.
        *operands: pairs of a value and its `PartitionSpec`s.
        full_sequences: whether `function` needs all of T.

    Returns:
        `[*shape, *out]` for each leaf. With no axis left to shard, it is a plain call.
    """
    if full_sequences:
        check_full_sequences()
    values = [value for value, _ in operands]
    axes = filter_non_manual_axes(get_current_mesh().axis_names)
    if not axes:
        return function(tokens, *values)

    batch, length = math.prod(shape[:-1]), shape[-1]
    partition = get_token_partition(batch, length, get_input_partition())
    if full_sequences and count_devices(partition[1]) > 1:
        function = _wrap_for_full_sequences(function, max(length, 1), partition[1])
    if is_vma_checked():
        # JAX cannot lower the residuals of one checked `shard_map` inside another, so keep none.
        function = jax.checkpoint(function)
    sharded_function = jax.shard_map(
        function,
        in_specs=(as_spec(partition), *(specs for _, specs in operands)),
        out_specs=as_spec(partition),
        axis_names=set(axes),
        # Off unless the caller has it on: a `scan` in a custom expert would need casts.
        check_vma=is_vma_checked(),
    )

    def pad(leaf: jax.Array) -> jax.Array:
        leaf = leaf.reshape(batch, length, *leaf.shape[len(shape) :])
        return _pad(leaf, get_padded_shape((batch, length), partition))

    def unpad(leaf: jax.Array) -> jax.Array:
        return leaf[:batch, :length].reshape(*shape, *leaf.shape[2:])

    with add_token_axes(sum(partition, ())):
        return jax.tree.map(unpad, sharded_function(jax.tree.map(pad, tokens), *values))


def shard_sequences(sequences: PyTree, shape: tuple[int, ...]) -> tuple[PyTree, jax.P]:
    """An operand of `map_tokens` with `full_sequences`, for tokens of `shape`, `[..., T]`.

    Each leaf `[..., *rest]` reaches the function as `[b, *rest]`, for that device's sequences.
    """
    if not filter_non_manual_axes(get_current_mesh().axis_names):
        return sequences, jax.P()
    batch = math.prod(shape[:-1])
    batch_axes, length_axes = get_token_partition(batch, shape[-1], get_input_partition())

    def pad(leaf: jax.Array) -> jax.Array:
        """Pads B as `map_tokens` does, and then each shard as `_wrap_for_full_sequences` does."""
        rest = leaf.shape[len(shape) - 1 :]
        leaf = _pad(leaf.reshape(batch, *rest), get_padded_shape((batch,), (batch_axes,)))
        shard_count = count_devices(batch_axes)
        shards = leaf.reshape(shard_count, len(leaf) // shard_count, *rest)
        return lax.collapse(
            _pad(shards, get_padded_shape(shards.shape[:2], ((), length_axes))), 0, 2
        )

    return jax.tree.map(pad, sequences), as_spec((batch_axes + length_axes,))


def count_local_tokens(shape: tuple[int, ...], full_sequences: bool) -> int:
    """How many of the tokens `[..., T]` `map_tokens` gives each device, padding included."""
    if not filter_non_manual_axes(get_current_mesh().axis_names):
        return math.prod(shape)
    flat = math.prod(shape[:-1]), shape[-1]
    partition = get_token_partition(*flat, get_input_partition())
    if full_sequences:
        partition = sum(partition, ()), ()
    return math.prod(get_padded_shape(flat, partition)) // count_devices(sum(partition, ()))


def count_assignments(expert_ids: jax.Array, num_experts: int, axis: int) -> jax.Array:
    """Counts each expert in `expert_ids [..., T, K]`, over all axes from `axis` on."""
    mesh = get_current_mesh()
    if not (find_mesh(expert_ids) if mesh.empty else filter_non_manual_axes(mesh.axis_names)):
        return count_per_expert(lax.collapse(expert_ids, axis, -1), num_experts)
    # Flattening would make XLA gather the ids of sequences that are sharded.
    one_hot = expert_ids[..., None] == jnp.arange(num_experts)
    return one_hot.sum(axis=tuple(range(expert_ids.ndim)[axis:]), dtype=jnp.int32)


def _wrap_for_full_sequences(
    function: Callable[..., PyTree], length: int, axes: MeshAxes
) -> Callable[..., PyTree]:
    """Wraps `function` in all-to-alls over `axes`, from shards of T to full sequences and back.

    All of a layer's steps then shard the tokens identically. XLA may all-gather them to reshard.
    """

    def wrapper(tokens: PyTree, *values: PyTree) -> PyTree:
        batch, local_length = jax.tree.leaves(tokens)[0].shape[:2]

        def gather_sequences(leaf: jax.Array) -> jax.Array:
            leaf = _pad(leaf, get_padded_shape((batch,), (axes,)))
            return lax.all_to_all(leaf, axes, 0, 1, tiled=True)[:, :length]

        def scatter_sequences(leaf: jax.Array) -> jax.Array:
            leaf = _pad(leaf, (len(leaf), local_length * count_devices(axes)))
            return lax.all_to_all(leaf, axes, 1, 0, tiled=True)[:batch]

        return jax.tree.map(
            scatter_sequences, function(jax.tree.map(gather_sequences, tokens), *values)
        )

    return wrapper


def _pad(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = _pad(jax.random.key_data(leaf), shape)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    fill = jnp.array(-1 if jnp.issubdtype(leaf.dtype, jnp.signedinteger) else 0, leaf.dtype)
    sizes = zip(leaf.shape, shape + leaf.shape[len(shape) :], strict=True)
    return lax.pad(leaf, fill, [(0, new - old, 0) for old, new in sizes])
