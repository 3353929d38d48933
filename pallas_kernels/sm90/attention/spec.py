"""The static description of an attention kernel, and the rows that each of its tiles visits."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.interface.attention_operands import Window
from pallas_kernels.sm90.attention.tile_scheduler import WorkTile
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS


class Tiling(NamedTuple):
    consumer_count: int  # Each consumer warpgroup has `MMA_M` resident rows.
    tile_n: int  # Streamed rows in one iteration.
    resident_stages: int = 2  # With two, the next tile loads while this one is computed.

    @property
    def tile_m(self) -> int:
        return self.consumer_count * MMA_M


class Operands(NamedTuple):
    """The global inputs of `mainloop.run_attention`. Refs inside a kernel."""

    resident: tuple[Array, ...]  # each [R, heads, width], with the heads of the outputs
    streamed: tuple[Array, ...]  # each [R, heads, width]
    streamed_vectors: tuple[Array, ...] = ()  # each float32 [heads, R]

    @property
    def chunk_count(self) -> int:
        """A head is split into chunks of one swizzled SMEM row. TMA zero-fills the last."""
        return pl.cdiv(self.resident[0].shape[2], SWIZZLE_ELEMENTS)


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The tiling and the mask of one kernel.

    Attributes:
        name: what profiles show.
        tiling: the tile sizes.
        window: the streamed rows that a resident row interacts with.
        group_size: the streamed heads for each resident head, which vary fastest in the loop. It
            exceeds 1 only where a tile of keys visits a group of query heads.
    """

    name: str
    tiling: Tiling
    window: Window
    group_size: int = 1

    def get_visible_rows(self, tile: WorkTile, first_row: Array, count: int) -> tuple[Array, Array]:
        """The start and end of the streamed rows for `count` resident rows from `first_row`."""
        start, end = tile.segment_start, tile.segment_end
        if self.window.left is not None:
            start = jnp.maximum(start, first_row - self.window.left)
        if self.window.right is not None:
            end = jnp.minimum(end, first_row + count + self.window.right)
        return start, jnp.maximum(start, end)

    def get_iterations(self, tile: WorkTile) -> tuple[Array, Array]:
        """A tile's first streamed row, and its iteration count."""
        start, end = self.get_visible_rows(tile, tile.first_row, self.tiling.tile_m)
        return start, self.count_iterations(end - start)

    def count_iterations(self, row_count: Array) -> Array:
        return lax.div(row_count + (self.tiling.tile_n - 1), self.tiling.tile_n) * self.group_size

    def get_row_offset(self, iteration: Array) -> Array:
        return lax.div(iteration, self.group_size) * self.tiling.tile_n
