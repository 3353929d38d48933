"""The persistent, warp-specialized kernel that computes the transpose `weightsᵀ · rowsᵀ`.

The weights are WGMMA's A operand, the only one that can come from registers, so consumers can
dequantize them there. The rows are on WGMMA's N axis, so a tile can have as few as 16. Every sum
runs over K in order, in one accumulator, whatever the tile's shape.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import launch
from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.mixed_tiling import MAX_SHORT_TILE_M, MAX_TILE_M
from pallas_kernels.sm90.gemm import tile_scheduler
from pallas_kernels.sm90.gemm.pipeline import MAX_STAGES, Pipeline, allocate_barriers
from pallas_kernels.sm90.instructions import memory
from pallas_kernels.sm90.instructions.dequantize import FRAGMENT_K
from pallas_kernels.sm90.mixed_input import consumer, epilogue, producer
from pallas_kernels.sm90.mixed_input.spec import MixedGemm, MixedInputs
from pallas_kernels.sm90.mixed_input.tile_scheduler import TileScheduler, VisitTile, allocate_queue
from pallas_kernels.sm90.mixed_input.weight_tiles import PackedTiles

_SMEM_ALIGNMENT = 1024  # of each buffer


def run_gemm(gemm: MixedGemm, inputs: MixedInputs, output_shapes: Any, max_row_tiles: int) -> Any:
    """Launches the kernel. `output_shapes` is a pytree."""

    def body(
        inputs: MixedInputs, outputs: Any, staging: Ref, pipeline: Pipeline, queue: Pipeline | None
    ) -> None:
        counter = None if queue is None else tile_scheduler.allocate_counter()
        scheduler = TileScheduler(gemm, inputs.groups, queue, counter)

        def run_role(visit: VisitTile, is_producer: bool) -> None:
            if gemm.tile_m > MAX_SHORT_TILE_M and gemm.consumer_count > 1:
                action: Any = "decrease" if is_producer else "increase"
                plgpu.set_max_registers(_divide_registers(gemm)[not is_producer], action=action)
            scheduler.for_each_tile(visit, is_producer)

        load = functools.partial(producer.load_tile, gemm, inputs, pipeline)
        compute = functools.partial(consumer.compute_tile, gemm, inputs, outputs, pipeline, staging)
        consume = functools.partial(run_role, compute, is_producer=False)
        produce = functools.partial(run_role, load, is_producer=True)
        role = lax.div(lax.axis_index("warpgroup"), gemm.consumer_count)
        lax.switch(1 + role, [lambda: None, consume, produce])  # As in `gemm/mainloop.py`.

    dtype, staging_rows = inputs.terms[0].rows.dtype, min(gemm.tile_m, epilogue.STAGING_ROWS)
    staging = plgpu.SMEM((gemm.consumer_count, staging_rows, epilogue.STAGING_PITCH), dtype)
    smem_bytes = memory.SMEM_BYTES // gemm.ctas_per_sm - 2 * math.prod(staging.shape)
    return launch.make_kernel(
        gemm.name,
        body,
        out_type=[output_shapes],
        scratch_types=[staging, _allocate_pipeline(gemm, dtype, smem_bytes), allocate_queue(gemm)],
        grid=(min(launch.get_sm_count() * gemm.ctas_per_sm, max_row_tiles * gemm.n_tiles),),
        grid_names=("cta",),
        num_threads=gemm.consumer_count + 1,
        thread_name="warpgroup",
    )(inputs)[0]


def _divide_registers(gemm: MixedGemm) -> tuple[int, int]:
    """For the producer, which needs more for many scales, and for each of two consumers."""
    has_many_scales = isinstance(gemm.tiles, PackedTiles) and gemm.tiles.factors.is_dense
    return (88, 208) if has_many_scales and gemm.tile_m < MAX_TILE_M else (72, 216)


def _allocate_pipeline(gemm: MixedGemm, dtype: Any, smem_bytes: int) -> Pipeline:
    """A stage has the rows, and then each consumer's weights and their factors."""
    rows_shape = gemm.tile_k // FRAGMENT_K, gemm.tile_m, FRAGMENT_K
    buffers: list[Any] = [(rows_shape, dtype, memory.get_swizzle_transforms(dtype))]
    weights = gemm.tiles.describe_buffers(gemm.tile_k)
    buffers += [((gemm.consumer_count, *shape), *rest) for shape, *rest in weights]
    stage_bytes = sum(math.prod(shape) * jnp.dtype(t).itemsize for shape, t, _ in buffers)
    count = min(MAX_STAGES, (smem_bytes - _SMEM_ALIGNMENT * len(buffers)) // stage_bytes)
    smem = [plgpu.SMEM((count, *shape), t, transforms=swizzle) for shape, t, swizzle in buffers]
    full = plgpu.Barrier(num_arrivals=producer.count_arrivals(gemm), num_barriers=count)
    empty = allocate_barriers(count, gemm.consumer_count, cluster_wide=False)
    return Pipeline(tuple(smem), full, empty, multicast=False)
