"""Gives the tiles of a mixed-input GEMM to its persistent CTAs.

Tall tiles come from a global atomic counter, so SMs that another kernel holds leave no tail. Short
ones go round-robin: zeroing the counter would cost a launch, which decoding cannot spare.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.interface.mixed_tiling import MAX_SHORT_TILE_M
from pallas_kernels.sm90.gemm import tile_scheduler
from pallas_kernels.sm90.gemm.pipeline import Pipeline, allocate_barriers
from pallas_kernels.sm90.mixed_input.spec import GetTile, MixedGemm, WorkTile

GROUP_M = 4  # Tile rasterization: this many row tiles use each weight tile in turn.
QUEUE_DEPTH = 2

type VisitTile = Callable[[GetTile, Array], Array]  # It maps an iteration count to the next.


def allocate_queue(gemm: MixedGemm) -> Pipeline | None:
    """The pipeline in which the producer passes on the counter's values, as float32 bits."""
    if gemm.tile_m <= MAX_SHORT_TILE_M:
        return None
    full = plgpu.Barrier(num_barriers=QUEUE_DEPTH)
    empty = allocate_barriers(QUEUE_DEPTH, gemm.consumer_count, cluster_wide=False)
    return Pipeline((plgpu.SMEM((QUEUE_DEPTH,), jnp.float32),), full, empty, multicast=False)


class TileScheduler(NamedTuple):
    gemm: MixedGemm
    groups: GroupOffsets
    queue: Pipeline | None
    counter: Ref | None

    def for_each_tile(self, visit: VisitTile, is_producer: bool) -> None:
        """Folds `visit` over this CTA's tiles. Every warpgroup calls it."""

        def visit_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, tile_count, iteration = state
            iteration = visit(functools.partial(self._get_tile, index), iteration)
            return self._get_index(tile_count + 1, is_producer), tile_count + 1, iteration

        zero = jnp.int32(0)
        initial_state = self._get_index(zero, is_producer), zero, zero
        end = self._count_row_tiles() * self.gemm.n_tiles
        lax.while_loop(lambda state: state[0] < end, visit_next, initial_state)

    def _count_row_tiles(self) -> Array:
        return self.groups.tile_offsets[self.groups.group_count]

    def _get_index(self, tile_count: Array, is_producer: bool) -> Array:
        """The index of the tile that follows `tile_count` others in this CTA."""
        if (queue := self.queue) is None:
            return lax.axis_index("cta") + tile_count * lax.axis_size("cta")
        slot = queue.get_stage_index(tile_count)
        if is_producer:
            stage = queue.producer_acquire(tile_count)
            tile_scheduler.increment_into_smem(self.counter, stage.buffers[0], tile_count)
            stage.commit()
            return lax.bitcast_convert_type(queue.buffers[0][slot], jnp.int32)
        queue.consumer_wait(slot)
        index = lax.bitcast_convert_type(queue.buffers[0][slot], jnp.int32)
        queue.consumer_release(tile_count)
        return index

    def _get_tile(self, index: Array) -> WorkTile:
        gemm, groups, m_tiles = self.gemm, self.groups, self._count_row_tiles()
        first_m = lax.div(index, GROUP_M * gemm.n_tiles) * GROUP_M
        remainder, m_count = index - first_m * gemm.n_tiles, jnp.minimum(m_tiles - first_m, GROUP_M)
        m, n = first_m + lax.rem(remainder, m_count), lax.div(remainder, m_count)
        group = groups.tile_groups[m]
        row = groups.row_offsets[group] + (m - groups.tile_offsets[group]) * gemm.tile_m
        return WorkTile(group, row, groups.row_offsets[group + 1], n * gemm.tile_n)
