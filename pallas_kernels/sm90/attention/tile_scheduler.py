"""Cuts segments into tiles, and gives them to persistent CTAs through a global atomic counter.

A tile is up to `tile_m` rows of one segment and one head. Tiles start at their segment's first
row, so no segment is padded in memory. Only the producer warpgroup reads the counter and the tile
table. It passes each tile to the consumers in SMEM.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.attention_operands import Segments
from pallas_kernels.sm90.gemm import tile_scheduler

CTA_AXIS = "cta"


class WorkTile(NamedTuple):
    """A negative `first_row` means that no tile is left."""

    first_row: Array
    segment_start: Array  # It equals `segment_end` in padding, which attends to nothing.
    segment_end: Array
    head: Array


class TileTable(NamedTuple):
    """The tiles of one head. Refs inside a kernel."""

    fields: Array  # [3, an upper bound of `tile_count`], the first three fields of `WorkTile`
    tile_count: Array  # [1]

    @classmethod
    def build(cls, segments: Segments, row_count: int, tile_m: int, reverse: bool) -> "TileTable":
        """With `reverse`, a segment's last tile comes first, so that the longest work does."""
        sizes = segments.sizes
        tile_counts = (sizes + tile_m - 1) // tile_m
        row_ends, tile_ends = jnp.cumsum(jnp.stack([sizes, tile_counts]), axis=1, dtype=jnp.int32)
        tiles = jnp.arange(min(row_count, row_count // tile_m + len(sizes)), dtype=jnp.int32)
        segment = jnp.searchsorted(tile_ends[:-1], tiles, side="right", method="scan_unrolled")
        from_end = tile_ends[segment] - 1 - tiles
        index = from_end if reverse else tile_counts[segment] - 1 - from_end
        end = row_ends[segment]
        start = end - sizes[segment]
        visible_start = jnp.where(segments.is_padding[segment], end, start)
        return cls(jnp.stack([start + index * tile_m, visible_start, end]), tile_ends[-1:])

    def get_tile(self, tile_index: Array, head_count: int) -> WorkTile:
        """Heads vary fastest, so that concurrent CTAs read neighboring addresses."""
        entry = lax.div(tile_index, head_count)
        first_row, start, end = (self.fields[i, entry] for i in range(3))
        return WorkTile(first_row, start, end, lax.rem(tile_index, head_count))


class TileQueue(NamedTuple):
    """SMEM for two counter values, then a `WorkTile` for each stage of the resident pipeline.

    Its dtype is float32 because it shares a buffer with the per-row statistics: each buffer is
    rounded up to 1 KiB, and the dK/dV kernel has none to spare.
    """

    words: Ref

    def fetch_tile_index(self, counter: Ref, tile_count: Array) -> Array:
        """The index of this CTA's next tile. Its first tile has the CTA's own index."""
        slot = tile_count & 1  # A slower warp may still be reading the other slot.
        tile_scheduler.increment_into_smem(counter, self.words.at[slot], tile_count)
        return lax.axis_size(CTA_AXIS) + self._read(slot)

    def write_tile(self, stage_index: Array, tile: WorkTile) -> None:
        for i, value in enumerate(tile):
            self.words[2 + 4 * stage_index + i] = lax.bitcast_convert_type(value, jnp.float32)

    def read_tile(self, stage_index: Array) -> WorkTile:
        return WorkTile(*(self._read(2 + 4 * stage_index + i) for i in range(4)))

    def _read(self, index: Array) -> Array:
        return lax.bitcast_convert_type(self.words[index], jnp.int32)
