"""The row and tile offsets of each group of a grouped GEMM."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

GROUP_ALIGNMENT = 64  # 16-bit operands' group sizes and widths are multiples of this.
WEIGHT_ROW_ALIGNMENT = 8  # Beyond a weight's rows, TMA loads zeros and stores nothing.
TILE_M = 256


class GroupOffsets(NamedTuple):
    """Consecutive groups of rows, each padded to an alignment. Refs inside a kernel.

    Attributes:
        row_offsets: `[E + 1]`, the first row of each group, then the end of the last.
        tile_offsets: `[E + 1]`, the same in tiles of `tile_m` rows.
        tile_groups: the group of each such tile.
        max_group_size: `[1]`, in rows. It affects only performance.
    """

    row_offsets: Array
    tile_offsets: Array
    tile_groups: Array
    max_group_size: Array

    @classmethod
    def from_sizes(cls, sizes: Array, row_count: int, tile_m: int = TILE_M) -> "GroupOffsets":
        """`sizes` are already aligned, and sum to at most `row_count`."""
        # A masked sum is one small GPU kernel, where a scan and a search are several.
        precedes = jnp.tri(len(sizes) + 1, len(sizes), -1, dtype=bool)
        row_offsets, tile_offsets = (
            jnp.where(precedes, lengths[None, :], 0).sum(1, dtype=jnp.int32)
            for lengths in (sizes, (sizes + tile_m - 1) // tile_m)
        )
        tiles = jnp.arange(row_count // tile_m + len(sizes))
        tile_groups = (tiles[:, None] >= tile_offsets[None, 1:]).sum(1, dtype=jnp.int32)
        max_size = sizes.max(keepdims=True).astype(jnp.int32)
        return cls(row_offsets, tile_offsets, tile_groups, max_size)

    @property
    def group_count(self) -> int:
        return self.row_offsets.shape[0] - 1

    @property
    def end_row(self) -> Array:
        """`[1]`, the end of the last group."""
        return self.row_offsets[-1:]

    def get_group_mask(self, row_count: int, stride: int) -> Array:
        """Bool `[E, row_count / stride]`: whether every `stride`-th row is in each group."""
        rows = jnp.arange(0, row_count, stride)[None, :]
        return (rows >= self.row_offsets[:-1, None]) & (rows < self.row_offsets[1:, None])
