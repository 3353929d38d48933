"""Counters in GMEM, by which the CTAs of one kernel wait for each other's stores."""

from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref


def allocate_semaphores(count: int) -> Ref:
    return pl.get_global(plgpu.SemaphoreType.REGULAR((count,)))


def signal_stores(semaphore: Ref) -> None:
    """Adds 1, after all of this warpgroup's stores to GMEM."""
    ptx.sync_warpgroup()
    plgpu.semaphore_signal(semaphore, memory_scope="gpu")


def wait_for_stores(semaphore: Ref, count: int) -> None:
    """Waits for `count` signals. Their stores are then visible, to TMA loads too."""
    plgpu.semaphore_wait(semaphore, count, decrement=False, memory_scope="gpu")

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        utils.inline_ptx("fence.proxy.async.global;")

    fence()
