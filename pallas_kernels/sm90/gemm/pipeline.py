"""The multistage SMEM pipeline between a producer warpgroup and its consumer warpgroups.

Iteration `i` uses stage `i % stage_count`. Each stage has two mbarriers: `full` completes when its
copies have, and `empty` when every consumer has released it. Pallas tracks their phases, so every
warpgroup must wait on each iteration, in order.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.instructions import cluster, gather_copy, unaligned_copy
from pallas_kernels.sm90.instructions.memory import get_swizzle_transforms, get_tile_k

MAX_STAGES = 8


class Stage(NamedTuple):
    """A stage that the producer has acquired. Each TMA load or `commit_gathers` is one arrival."""

    buffers: tuple[Ref, ...]
    full: Ref
    stage_index: Array

    def load_tma(self, source: Ref, target: Ref, multicast: bool = False) -> None:
        """With `multicast`, each CTA of the cluster loads half of `source`, and both get all."""
        barrier, axes = self.full.at[self.stage_index], cluster.CTA_AXIS if multicast else None
        plgpu.copy_gmem_to_smem(source, target, barrier, collective_axes=axes)

    def load_weight_tile(
        self, weights: Ref, start: tuple[Array, Array, Array], target: Ref
    ) -> None:
        """A multicast `load_tma` of the tile at `start` in `weights [E, rows, columns]`."""
        if weights.shape[2] % get_tile_k(weights.dtype):
            unaligned_copy.start_multicast_load(weights, start, target, self.full, self.stage_index)
            self.commit()
        else:
            window = map(pl.ds, start[1:], target.shape)
            self.load_tma(weights.at[start[0], *window], target, multicast=True)

    def gather_rows(
        self, matrix: Ref, rows: Array, column: Array, target: Ref, when: Array
    ) -> None:
        pl.when(when)(lambda: gather_copy.start_gather(matrix, rows, column, target))

    def commit(self) -> None:
        """Arrives once, for SMEM stores and for copies that do not arrive themselves."""
        plgpu.barrier_arrive(self.full.at[self.stage_index])

    def commit_gathers(self) -> None:
        gather_copy.arrive_after_gathers(self.full, self.stage_index)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Pass the result of `allocate` in a kernel's `scratch_types`, to get one that holds refs."""

    buffers: tuple[Ref, ...]  # each [stage_count, *shape], swizzled
    full: Ref
    empty: Ref
    multicast: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def allocate(
        cls,
        shapes: Sequence[tuple[int, ...]],
        dtype: DTypeLike,
        *,
        smem_bytes: int,
        producer_arrivals: int,
        consumer_count: int,
        multicast: bool = False,
    ) -> "Pipeline":
        """Declares as many stages as fit in `smem_bytes`, each with a buffer for each of `shapes`.

        `producer_arrivals` fill a stage, and `consumer_count` warpgroups of a CTA release it. With
        `multicast`, it is empty only when those of both CTAs of the cluster have.
        """
        stage_bytes = sum(map(math.prod, shapes)) * jnp.dtype(dtype).itemsize
        count, swizzle = min(MAX_STAGES, smem_bytes // stage_bytes), get_swizzle_transforms(dtype)
        buffers = tuple(plgpu.SMEM((count, *shape), dtype, transforms=swizzle) for shape in shapes)
        full = plgpu.Barrier(num_arrivals=producer_arrivals, num_barriers=count)
        return cls(buffers, full, allocate_barriers(count, consumer_count, multicast), multicast)

    @property
    def stage_count(self) -> int:
        return self.buffers[0].shape[0]

    def get_stage_index(self, iteration: Array) -> Array:
        return lax.rem(iteration.astype(jnp.uint32), jnp.uint32(self.stage_count)).astype(jnp.int32)

    def producer_acquire(self, iteration: Array) -> Stage:
        index = self.get_stage_index(iteration)
        pl.when(iteration >= self.stage_count)(lambda: plgpu.barrier_wait(self.empty.at[index]))
        return Stage(tuple(buffer.at[index] for buffer in self.buffers), self.full, index)

    def producer_tail(self, iteration_count: Array) -> None:
        drain_barriers(self.empty, self.stage_count, iteration_count)

    def consumer_wait(self, stage_index: Array) -> None:
        plgpu.barrier_wait(self.full.at[stage_index])

    def consumer_release(self, iteration: Array, when: Array | bool = True) -> None:
        """One warp arrives for the warpgroup, so all four must have finished with the stage.

        Call it after `wgmma_wait`, or after `commit_smem` if the stage was loaded into registers.
        """

        @pl.when(when)
        def _() -> None:
            if self.multicast:
                cluster.arrive_in_cluster(self.empty, self.get_stage_index(iteration))
            else:
                plgpu.barrier_arrive(self.empty.at[self.get_stage_index(iteration)])


def allocate_barriers(count: int, arrivals_per_cta: int, cluster_wide: bool) -> Ref:
    if not cluster_wide:
        return plgpu.Barrier(num_arrivals=arrivals_per_cta, num_barriers=count)
    return plgpu.ClusterBarrier(
        collective_axes=(cluster.CTA_AXIS,), num_arrivals=arrivals_per_cta, num_barriers=count
    )


def drain_barriers(empty: Ref, stage_count: int, iteration_count: Array) -> None:
    """Waits for the last releases, so that a CTA does not exit while its peer arrives remotely."""
    pl.loop(0, jnp.minimum(iteration_count, stage_count))(lambda i: plgpu.barrier_wait(empty.at[i]))
