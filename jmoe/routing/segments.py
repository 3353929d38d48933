"""Sorts the assignments of attention experts into segments: one expert's rows of one document."""

import jax.numpy as jnp
from jax import Array, lax

from jmoe.routing.permutation import Permutation
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.row_map import RowMap, invert_indices, scatter_values
from pallas_kernels.interface.attention_operands import RowLayout, Segments


def sort_into_segments(
    expert_ids: Array,
    segment_ids: Array | None,
    positions: Array,
    *,
    num_experts: int,
    capacity: int | None,
    alignment: int,
) -> RowLayout:
    """Orders the rows by expert, sequence, document and time.

    Args:
        expert_ids: int32 `[B, T, K]`, or -1. A token names an expert at most once.
        segment_ids: integers `[B, T]`, which need not be contiguous; or None.
        positions: integers `[B, T]`.
        num_experts: E.
        capacity: a bound on the rows of an expert in one sequence, or None.
        alignment: each expert's rows are padded to a multiple of this.
    """
    batch_size, length, top_k = expert_ids.shape
    max_rows = batch_size * min(length * top_k, num_experts * (capacity or length))
    row_count = (max_rows + num_experts * (alignment - 1)) // alignment * alignment
    token_order = None if segment_ids is None else jnp.argsort(segment_ids, axis=1, stable=True)

    def reorder_tokens(values: Array, order: Array | None) -> Array:
        if order is not None:
            values = jnp.take_along_axis(values.reshape(expert_ids.shape), order[..., None], 1)
        return values.reshape(-1, top_k)

    permutation = Permutation.from_indices(
        reorder_tokens(expert_ids, token_order), num_experts, row_count, alignment=alignment
    )
    row_map = permutation.row_map
    if token_order is not None:
        pair_rows = reorder_tokens(row_map.pair_rows, invert_indices(token_order, length))
        row_map = RowMap.from_pair_rows(pair_rows, row_count)

    is_padding, row_tokens = row_map.row_pairs < 0, row_map.row_pairs // top_k
    row_experts = jnp.where(is_padding, NO_EXPERT, expert_ids.ravel()[row_map.row_pairs])
    keys, max_count = [row_experts, row_tokens // length], (batch_size + 1) * num_experts + 1
    if segment_ids is not None:
        keys, max_count = [*keys, segment_ids.ravel()[row_tokens]], row_count
    segments = _find_segments(keys, is_padding, min(max_count, row_count))
    return RowLayout(
        row_map.pair_rows,
        row_map.row_pairs,
        permutation.group_sizes,
        segments,
        positions.ravel()[row_tokens],
    )


def _find_segments(keys: list[Array], is_padding: Array, max_count: int) -> Segments:
    """The runs of consecutive rows that agree in all `keys`, followed by empty segments."""
    row_count = len(is_padding)
    differs = jnp.stack([key[1:] != key[:-1] for key in keys]).any(axis=0)
    is_first = jnp.pad(differs, (1, 0), constant_values=True)
    segment = jnp.where(is_first, jnp.cumsum(is_first, dtype=jnp.int32) - 1, -1)
    offsets = lax.iota(jnp.int32, row_count) - row_count  # An unused segment gets offset 0.
    starts = scatter_values(offsets, segment, max_count + 1) + row_count
    return Segments(jnp.diff(starts), is_padding.at[starts[:-1]].get(mode="clip"))
