"""The dynamic persistent tile scheduler: clusters take tile indices from a global atomic counter.

Tiles differ in cost. A static schedule would leave some clusters idle at the end, and clusters that
share operands would drift apart until they no longer hit in L2. The first tiles come from the
counter too: if another kernel, such as NCCL's, holds some SMs, their clusters start only when the
others exit, and then find no tile left.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import compat, ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.gemm.pipeline import allocate_barriers, drain_barriers
from pallas_kernels.sm90.instructions import cluster

QUEUE_DEPTH = 4


class TileScheduler(NamedTuple):
    """An SMEM queue of the counter's values, with a full and an empty barrier for each slot.

    `tile_count` is the number of tiles that precede the requested one in this cluster, and selects
    its slot. The last index that a cluster requests is out of bounds.
    """

    queue: Ref
    full: Ref
    empty: Ref

    @classmethod
    def allocate(cls, warpgroup_count: int) -> "TileScheduler":
        empty = allocate_barriers(QUEUE_DEPTH, warpgroup_count, cluster_wide=True)
        full = plgpu.Barrier(num_barriers=QUEUE_DEPTH)
        return cls(plgpu.SMEM((QUEUE_DEPTH,), jnp.int32), full, empty)

    def prefetch_tile(self, counter: Ref, tile_count: Array) -> None:
        """Requests a tile index. Each CTA's producer calls this once for each `tile_count`."""
        slot = lax.rem(tile_count, QUEUE_DEPTH)
        pl.when(tile_count >= QUEUE_DEPTH)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        increment_and_broadcast(counter, self, tile_count)
        plgpu.barrier_arrive(self.full.at[slot])

    def get_tile(self, tile_count: Array) -> Array:
        """Waits for a tile index. Every warpgroup calls this once for each `tile_count`."""
        slot = lax.rem(tile_count, QUEUE_DEPTH)
        plgpu.barrier_wait(self.full.at[slot])
        tile_index = self.queue[slot]
        ptx.sync_warpgroup()
        cluster.arrive_in_cluster(self.empty, slot)
        return tile_index

    def producer_tail(self, request_count: Array) -> None:
        drain_barriers(self.empty, QUEUE_DEPTH, request_count)


def allocate_counter() -> Ref:
    """A zero-initialized integer in GMEM."""
    return pl.get_global(plgpu.SemaphoreType.REGULAR)


def increment_and_broadcast(counter: Ref, scheduler: TileScheduler, tile_count: Array) -> None:
    """One thread of CTA 0 increments `counter`, and stores its old value in both CTAs' queues."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), ptx.SCALAR))
    def increment(_: Any, counter: ir.Value, queue_slot: ir.Value, barrier: Any) -> None:
        store = (
            "mapa.shared::cluster.u32 to, $1, {0}; mapa.shared::cluster.u32 bar, $2, {0};"
            "@first st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], n, [bar];"
        )
        utils.inline_ptx(
            "{ .reg .pred first; .reg .b32 rank, n, to, bar;"
            "@$3 mbarrier.expect_tx.shared.b64 [$2], 4;"
            "mov.u32 rank, %cluster_ctarank; setp.eq.and.u32 first, rank, 0, $3;"
            "@first atom.relaxed.gpu.add.u32 n, [$0], 1;"
            f"{store.format(0)} {store.format(1)} }}",
            utils.memref_ptr(counter),
            utils.memref_ptr(queue_slot),
            barrier.registers.item(),
            utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
        )

    slot = lax.rem(tile_count, QUEUE_DEPTH)
    increment(counter, scheduler.queue.at[slot], compat.get_barrier_address(scheduler.full, slot))


def increment_into_smem(counter: Ref, word: Ref, tile_count: Array) -> None:
    """One thread increments `counter`, and its warpgroup then finds the old value in `word`."""
    del tile_count  # The interpreter's mock derives a schedule from it.

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: Any, counter: ir.Value, word: ir.Value) -> None:
        utils.inline_ptx(
            "{ .reg .b32 n; @$2 atom.relaxed.gpu.add.u32 n, [$0], 1; @$2 st.shared.b32 [$1], n; }",
            utils.memref_ptr(counter),
            utils.memref_ptr(word),
            utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
        )
        utils.warpgroup_barrier()

    increment(counter, word)
