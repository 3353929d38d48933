"""Thread block clusters of two CTAs."""

from typing import Any

from jax import Array
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import compat, launch, ptx

CLUSTER_SIZE = 2
CTA_AXIS = "cta_rank"  # The named axis of a CTA's rank in its cluster.


def get_cluster_count() -> int:
    """The number of clusters that are resident at once, at one CTA for each SM."""
    return launch.get_sm_count() // CLUSTER_SIZE


def arrive_in_cluster(barriers: launch.Ref, index: Array) -> None:
    """Arrives at `barriers[index]` in both CTAs. `plgpu.barrier_arrive` uses a register a call."""

    @plgpu.inline_mgpu(arg_types=(ptx.SCALAR,))
    def arrive(_: Any, barrier: Any) -> None:
        utils.inline_ptx(
            "{ .reg .pred chosen; .reg .b32 thread, to; mov.u32 thread, %tid.x;"
            "and.b32 thread, thread, 127; setp.lt.u32 chosen, thread, 2;"
            "and.b32 thread, thread, 1; mapa.shared::cluster.u32 to, $0, thread;"
            "@chosen mbarrier.arrive.shared::cluster.b64 _, [to]; }",
            barrier.registers.item(),
        )

    arrive(compat.get_barrier_address(barriers, index))
