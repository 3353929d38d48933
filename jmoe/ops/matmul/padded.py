"""The grouped matmul on a `PaddedLayout`: one batched matmul, and loops over any overflow blocks.

Padding rows must be zero in the operands. In a result they are zero times some group's kernel.
Each loop iteration waits for the host, so it processes a batch of tiles, and writes their results
in place, at distinct indices.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.interpreters import mlir

from jmoe.core.backend import has_hopper
from jmoe.core.identity import make_identity_primitive
from jmoe.ops.common.arrays import (
    get_accumulator_dtype,
    multiply_in_accumulator_dtype,
    read_index,
    take_rows,
)
from jmoe.ops.common.chunks import get_chunk_indices
from jmoe.ops.matmul.padded_layout import BLOCKS_PER_MEAN_GROUP, PaddedLayout

_BLOCKS_PER_TILE = BLOCKS_PER_MEAN_GROUP  # So one tile covers a shared bucket's own blocks.
_BLOCKS_PER_LONG_TILE = 8
_GROUPS_PER_TILE = 16  # A batch has one tile for this many groups.
_GROUPS_PER_WGRAD_TILE = 8


def grouped_matmul(
    rows: jax.Array, kernels: jax.Array, layout: PaddedLayout, *, transpose_weights: bool
) -> jax.Array:
    """As `xla.grouped_matmul`, for `rows` in `layout`."""
    kernels = kernels.astype(rows.dtype)
    tile_counts = -(-layout.overflow_block_counts // _BLOCKS_PER_TILE)
    first_ranks = jnp.full_like(tile_counts, layout.blocks_per_bucket)
    batch_size = -(-len(kernels) // _GROUPS_PER_TILE)
    tiles = _Tiles(layout, first_ranks, tile_counts, _BLOCKS_PER_TILE, batch_size)

    def multiply(rows: jax.Array, kernels: jax.Array) -> jax.Array:
        # It accumulates in float32. A float32 result would need a separate pass to round it.
        out = jnp.einsum("erd,end->ern" if transpose_weights else "erd,edn->ern", rows, kernels)
        return out.reshape(-1, layout.block_size, out.shape[-1])

    def multiply_batch(index: jax.Array, out: jax.Array) -> jax.Array:
        batch_kernels = take_rows(kernels, read_index(tiles.groups, index))
        products = multiply(tiles.read(rows, index), batch_kernels)
        return _write_rows(out, read_index(tiles.blocks, index).ravel(), products)

    out = multiply(_split_rows(rows, len(kernels)), kernels)
    return lax.collapse(lax.fori_loop(0, tiles.batch_count, multiply_batch, out), 0, 2)


def grouped_matmul_wgrad(rows: jax.Array, cotangents: jax.Array, layout: PaddedLayout) -> jax.Array:
    """As `xla.grouped_matmul_wgrad`, for operands in `layout`."""
    operands = [_split_rows(x, len(layout.group_sizes)) for x in (rows, cotangents)]
    if rows.dtype == jnp.float32 and has_hopper():
        # A TF32 WGMMA needs one operand to be K-major. XLA fuses this copy into its producer.
        narrow = int(cotangents.shape[1] <= rows.shape[1])
        operands[narrow] = _make_k_major_p.bind(operands[narrow])
    out = jnp.einsum("erd,ern->edn", *operands)
    is_long = layout.overflow_block_counts > _BLOCKS_PER_TILE
    out = _correct_by_one_tile(out, rows, cotangents, layout, is_long)
    return _recompute_long_groups(out, rows, cotangents, layout, is_long)


def _lower_k_major(ctx: mlir.LoweringRuleContext, operand: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # It rejects a layout constraint.
        return [operand]
    constrain = mlir.lower_fun(lambda x: [with_layout_constraint(x, Layout((0, 2, 1)))])
    return constrain(ctx, operand)


_make_k_major_p = make_identity_primitive("make_k_major", _lower_k_major)


def _correct_by_one_tile(
    out: jax.Array, rows: jax.Array, cotangents: jax.Array, layout: PaddedLayout, is_long: jax.Array
) -> jax.Array:
    """Recomputes the sum of each shared bucket's group, and adds the others' overflow blocks."""
    is_shared = layout.mark_shared_buckets()
    tile_counts = jnp.int32(is_shared | ((layout.overflow_block_counts > 0) & ~is_long))
    first_ranks = jnp.where(is_shared, 0, layout.blocks_per_bucket)
    batch_size = -(-len(out) // _GROUPS_PER_WGRAD_TILE)
    tiles = _Tiles(layout, first_ranks, tile_counts, _BLOCKS_PER_TILE, batch_size)
    addends = jnp.where(is_shared[tiles.groups], -1, tiles.groups)

    def correct_batch(index: jax.Array, out: jax.Array) -> jax.Array:
        sums = tiles.contract(rows, cotangents, index) + take_rows(out, read_index(addends, index))
        return _write_rows(out, read_index(tiles.groups, index), sums.astype(out.dtype))

    return lax.fori_loop(0, tiles.batch_count, correct_batch, out)


def _recompute_long_groups(
    out: jax.Array, rows: jax.Array, cotangents: jax.Array, layout: PaddedLayout, is_long: jax.Array
) -> jax.Array:
    """Sums each long group's tiles in order, from its first row, and rounds only the total."""
    tile_counts = jnp.where(is_long, -(-layout.group_block_counts // _BLOCKS_PER_LONG_TILE), 0)
    tiles = _Tiles(layout, jnp.zeros_like(tile_counts), tile_counts, _BLOCKS_PER_LONG_TILE, 1)

    def add_tile(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        out, total = state
        total = jnp.where(read_index(tiles.ranks, index) == 0, 0, total)
        total += tiles.contract(rows, cotangents, index)
        return _write_rows(out, read_index(tiles.groups, index), total.astype(out.dtype)), total

    zeros = jnp.zeros((1, *out.shape[1:]), get_accumulator_dtype(out.dtype))
    return lax.fori_loop(0, tiles.batch_count, add_tile, (out, zeros))[0]


def _split_rows(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(count, -1, x.shape[1])


def _write_rows(x: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """Sets `x[indices]`, skipping -1. The other indices are distinct, so it is deterministic."""
    return x.at[indices].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


class _Tiles:
    """A list of tiles, split into batches. A tile is consecutive blocks of one group.

    Group e has `tile_counts[e]` tiles, which start at its block `first_ranks[e]`.

    Attributes:
        batch_count: the number of batches that have any tile.
        groups: `[batches, batch_size]`, the group of each tile, or -1 after the last tile.
        ranks: `[batches, batch_size]`, the index of each tile within its group.
        blocks: `[batches, batch_size, blocks_per_tile]`, indices in the buffer, or -1.
    """

    def __init__(
        self,
        layout: PaddedLayout,
        first_ranks: jax.Array,
        tile_counts: jax.Array,
        blocks_per_tile: int,
        batch_size: int,
    ):
        ends = jnp.cumsum(tile_counts, dtype=jnp.int32)
        max_count = layout.block_count // blocks_per_tile + len(ends)
        tiles = jnp.arange(max_count + -max_count % batch_size, dtype=jnp.int32)
        tiles = tiles.reshape(-1, batch_size)
        groups, exists = get_chunk_indices(tiles, ends[:-1]), tiles < ends[-1]
        self.batch_count = -(-ends[-1] // batch_size)
        self.groups = jnp.where(exists, groups, -1)
        self.ranks = tiles - (ends - tile_counts)[groups]
        starts = first_ranks[groups] + self.ranks * blocks_per_tile
        block_ranks = starts[..., None] + jnp.arange(blocks_per_tile, dtype=jnp.int32)
        blocks = layout.locate_blocks(groups[..., None], block_ranks)
        self.blocks = jnp.where(exists[..., None], blocks, -1)
        self._block_count = layout.block_count

    def read(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """Gathers batch `index` of `x [R, N]`, as `[batch_size, tile rows, N]`."""
        blocks = take_rows(_split_rows(x, self._block_count), read_index(self.blocks, index))
        return lax.collapse(blocks, 1, 3)

    def contract(self, lhs: jax.Array, rhs: jax.Array, index: jax.Array) -> jax.Array:
        """`lhs.T @ rhs` over each tile of batch `index`, in the accumulator's dtype."""
        lhs, rhs = self.read(lhs, index), self.read(rhs, index)
        return multiply_in_accumulator_dtype(jnp.matmul, lhs.mT, rhs)
