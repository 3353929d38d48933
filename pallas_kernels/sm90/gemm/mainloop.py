"""The persistent, warp-specialized GEMM mainloop. A `GemmSpec` supplies its loads and epilogue.

A cluster of two CTAs computes an output tile of 256 x up to 256, and takes tiles from a dynamic
scheduler until none are left. In each CTA, a producer warpgroup fills an SMEM pipeline (B by TMA
multicast), and two consumer warpgroups issue WGMMAs, each on its own 64-row M slice.

A consumer rounds its finished accumulator to 16 bits, which frees it for the next tile. The
epilogue then runs in fragments between that tile's K iterations, so that the tensor cores do not
wait for activations or stores.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref, make_kernel
from pallas_kernels.sm90.gemm import tile_scheduler
from pallas_kernels.sm90.gemm.epilogue import OutputFragment
from pallas_kernels.sm90.gemm.epilogue_interleaver import EpilogueInterleaver
from pallas_kernels.sm90.gemm.gemm_spec import GemmSpec, count_overlappable_iterations
from pallas_kernels.sm90.gemm.pipeline import Pipeline, Stage
from pallas_kernels.sm90.gemm.tile_scheduler import TileScheduler
from pallas_kernels.sm90.gemm.tiling import CONSUMER_COUNT, WorkTile, get_m_slice
from pallas_kernels.sm90.instructions import cluster, gather_copy, ldmatrix, memory
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, WGMMA

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
PREFETCH_DISTANCE = 3  # The next tile index is requested this many K iterations before it is due.


def run_gemm(spec: GemmSpec, inputs: Any, output_shapes: Any) -> Any:
    """Launches the kernel. `inputs` and `output_shapes` are pytrees."""

    def body(
        inputs: Any, outputs: Any, staging: Ref, pipeline: Pipeline, scheduler: TileScheduler
    ) -> None:
        warpgroup, counter = lax.axis_index("warpgroup"), tile_scheduler.allocate_counter()

        def produce() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            _run_producer(spec, inputs, pipeline, scheduler, counter)

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            Consumer(spec, inputs, outputs, pipeline, scheduler, staging.at[warpgroup]).run()

        # The first `CONSUMER_COUNT` warpgroups are consumers, and the last is the producer.
        # With two `pl.when`s, the roles would share the barriers' phase registers, and spill.
        # Pallas lowers the first branch twice, so that one is empty.
        lax.switch(1 + lax.div(warpgroup, CONSUMER_COUNT), [lambda: None, consume, produce])

    staging_shape = (CONSUMER_COUNT, *spec.staging_shape)
    tile_k = memory.get_tile_k(spec.operand_dtype)
    swizzle = memory.get_swizzle_transforms(spec.output_dtype, staging_shape[-1])
    staging = plgpu.SMEM(staging_shape, spec.output_dtype, transforms=swizzle)
    b_shape = (spec.tile_n, tile_k) if spec.b_k_major else (tile_k, spec.tile_n)
    pipeline = Pipeline.allocate(
        [(CONSUMER_COUNT, MMA_M, tile_k), (spec.b_count, *b_shape)],
        spec.operand_dtype,
        smem_bytes=memory.SMEM_BYTES - 2 * math.prod(staging_shape),  # 16-bit outputs
        producer_arrivals=spec.producer_arrivals,
        consumer_count=CONSUMER_COUNT,
        multicast=True,
    )
    return make_kernel(
        spec.name,
        body,
        out_type=[output_shapes],
        scratch_types=[staging, pipeline, TileScheduler.allocate(CONSUMER_COUNT + 1)],
        grid=(cluster.get_cluster_count(),),
        grid_names=("cluster",),
        cluster=(cluster.CLUSTER_SIZE,),
        cluster_names=(cluster.CTA_AXIS,),
        num_threads=CONSUMER_COUNT + 1,
        thread_name="warpgroup",
    )(inputs)[0]


class SchedulerState(NamedTuple):
    """A cluster's current tile, and how many tiles and K iterations preceded it."""

    tile_index: Array
    tile_count: Array
    iteration_count: Array

    @classmethod
    def wait_for_first_tile(cls, scheduler: TileScheduler) -> "SchedulerState":
        return cls(scheduler.get_tile(jnp.int32(0)), jnp.int32(0), jnp.int32(0))


def _run_producer(
    spec: GemmSpec, inputs: Any, pipeline: Pipeline, scheduler: TileScheduler, counter: Ref
) -> None:
    def load_tile(state: SchedulerState) -> SchedulerState:
        tile_index, tile_count, first_iteration = state
        tile = spec.get_tile(inputs, tile_index)
        prefetch = functools.partial(scheduler.prefetch_tile, counter, tile_count + 1)

        def acquire_stage(k: Array) -> Stage:
            pl.when(k == jnp.maximum(tile.k_iterations - PREFETCH_DISTANCE, 0))(prefetch)
            return pipeline.producer_acquire(first_iteration + k)

        spec.load_tile(inputs, tile, acquire_stage)
        pl.when(tile.k_iterations == 0)(prefetch)
        next_index = scheduler.get_tile(tile_count + 1)
        return SchedulerState(next_index, tile_count + 1, first_iteration + tile.k_iterations)

    def has_work(state: SchedulerState) -> Array:  # Reloads the count: no register is free for it.
        return state.tile_index < spec.count_tiles(inputs)

    scheduler.prefetch_tile(counter, jnp.int32(0))
    final = lax.while_loop(has_work, load_tile, SchedulerState.wait_for_first_tile(scheduler))
    pipeline.producer_tail(final.iteration_count)
    scheduler.producer_tail(final.tile_count + 1)


class ConsumerState(NamedTuple):
    """A consumer's loop carry. The last trip has no K iterations, and runs only an epilogue."""

    has_work: Array  # whether the previous trip had a tile, whose epilogue is pending
    position: SchedulerState
    k_iterations: Array  # of the current tile
    is_valid: Array  # whether this consumer's M slice of the current tile is in bounds
    previous_tile: WorkTile
    previous_values: Array  # the previous accumulator, in 16 bits


class Consumer(NamedTuple):
    """A warpgroup that computes one M slice of each of its cluster's tiles."""

    spec: GemmSpec
    inputs: Any
    outputs: Any
    pipeline: Pipeline
    scheduler: TileScheduler
    staging: Ref

    @property
    def m_slice(self) -> Array:
        return get_m_slice(lax.axis_index("warpgroup"))

    @property
    def accumulator_shape(self) -> tuple[int, int]:
        return MMA_M, self.spec.b_count * self.spec.tile_n

    def run(self) -> None:
        total_tiles = self.spec.count_tiles(self.inputs)  # Its load overlaps the wait.
        first = SchedulerState.wait_for_first_tile(self.scheduler)
        has_work = first.tile_index < total_tiles

        @pl.when(has_work)
        def _() -> None:
            # The first trip's epilogue has no valid M slice, so it stores nothing.
            no_tile = self._get_tile(first.tile_index)[1]._replace(valid_m_slices=jnp.int32(0))
            zeros = _make_zeros(self.accumulator_shape, self.spec.output_dtype)
            state = ConsumerState(
                has_work, first, *self._get_work(first.tile_index), no_tile, zeros
            )
            lax.while_loop(lambda state: state.has_work, self._process_tile, state)
            plgpu.wait_smem_to_gmem(0)

    def _process_tile(self, state: ConsumerState) -> ConsumerState:
        """Runs the current tile's K loop, interleaved with the previous tile's epilogue."""
        spec, k_iterations, interval = self.spec, state.k_iterations, self.spec.promotion_interval
        tile_index, tile_count, first_iteration = state.position
        # With constant stage indices, the compiler would keep all their addresses in registers.
        first_iteration = lax.optimization_barrier(first_iteration)
        fragment = OutputFragment(
            state.previous_values, state.previous_tile, self.m_slice, self.staging
        )
        run_epilogue = spec.make_epilogue(self.inputs, self.outputs, fragment)

        def accumulate(acc: Ref) -> ConsumerState:
            issue_mma = functools.partial(self._issue_mma, acc, first_iteration, state.is_valid)
            # The K iterations before the first promotion: all of them, except in FP8.
            first_interval = jnp.minimum(k_iterations, interval) if interval else k_iterations
            overlap = count_overlappable_iterations(spec.expected_k_iterations, interval) - 1
            run_epilogue(interleaver := EpilogueInterleaver(issue_mma, first_interval, overlap))
            if spec.overlapped_work:
                spec.overlapped_work(self.inputs, self.outputs, interleaver, tile_index)
            # Only now are registers free, and K iterations remain to hide `get_tile`'s loads.
            has_tile, tile = self._get_tile(tile_index)
            pl.loop(interleaver.next_iteration, first_interval)(issue_mma)  # The remainder.
            if interval:
                plgpu.wgmma_wait(0)  # Outside the branch, or ptxas serializes every WGMMA.
                finish = functools.partial(_accumulate_with_promotion, acc, issue_mma)
                pl.when(k_iterations > interval)(lambda: finish(k_iterations, interval))
            next_index = lax.cond(
                has_tile, lambda: self.scheduler.get_tile(tile_count + 1), lambda: tile_index
            )
            position = SchedulerState(next_index, tile_count + 1, first_iteration + k_iterations)
            next_work = self._get_work(next_index)
            scales = spec.load_scales(self.inputs, tile, self.m_slice)
            plgpu.wgmma_wait(0)
            self.pipeline.consumer_release(position.iteration_count - 1, when=k_iterations > 0)
            values = functools.reduce(lax.mul, scales, acc[...]).astype(spec.output_dtype)
            return ConsumerState(has_tile, position, *next_work, tile, values)

        return pl.run_scoped(accumulate, plgpu.ACC(self.accumulator_shape))

    def _issue_mma(self, acc: Ref, first_iteration: Array, is_valid: Array, k: Array) -> None:
        """Issues the WGMMAs of K iteration `k`, and releases the stage of iteration `k - 1`."""
        spec, (a_stages, b_stages) = self.spec, self.pipeline.buffers
        stage_index = self.pipeline.get_stage_index(first_iteration + k)
        a_smem = a_stages.at[stage_index, lax.axis_index("warpgroup")]
        a_in_registers = spec.a_m_major and a_smem.dtype.itemsize == 1

        def issue() -> None:
            if a_in_registers:
                a = ldmatrix.load_transposed(a_smem)
            else:
                a = _transpose_if(spec.a_m_major, a_smem)
            for i in range(spec.b_count):
                columns = slice(i * spec.tile_n, (i + 1) * spec.tile_n)
                b = _transpose_if(spec.b_k_major, b_stages.at[stage_index, i])
                plgpu.wgmma(acc.at[:, columns] if spec.b_count > 1 else acc, a, b)

        self.pipeline.consumer_wait(stage_index)
        if spec.has_gathers:
            gather_copy.fence_gathers()
        if a_in_registers:
            plgpu.wgmma_wait(0)  # The previous WGMMA still reads those registers.
        # Idle warps must stay synchronized too, since one of them releases the stage for all.
        lax.cond(is_valid, issue, ptx.sync_warpgroup)
        plgpu.wgmma_wait(spec.b_count)  # Only the WGMMAs of iteration `k` stay in flight.
        self.pipeline.consumer_release(first_iteration + k - 1, when=k > 0)

    def _get_tile(self, tile_index: Array) -> tuple[Array, WorkTile]:
        """Whether `tile_index` exists, and its tile, or else the last tile."""
        last = self.spec.count_tiles(self.inputs) - 1
        return tile_index <= last, self.spec.get_tile(self.inputs, jnp.minimum(tile_index, last))

    def _get_work(self, tile_index: Array) -> tuple[Array, Array]:
        """`ConsumerState.k_iterations` and `ConsumerState.is_valid` for `tile_index`."""
        has_tile, tile = self._get_tile(tile_index)
        return jnp.where(has_tile, tile.k_iterations, 0), self.m_slice < tile.valid_m_slices


def _accumulate_with_promotion(
    acc: Ref, issue_mma: Callable[[Array], None], k_iterations: Array, interval: int
) -> None:
    """Runs the K iterations after the first `interval`, promoting the accumulator before each.

    A promotion moves the sum's high bits to a bfloat16 array, and leaves the remainder in `acc`.
    Without the optimization barriers, the compiler would keep that array in float32, and spill.
    """

    def get_total(high_bits: Array) -> Array:
        return acc[...] + lax.optimization_barrier(high_bits).astype(jnp.float32)

    def run_interval(i: Array, high_bits: Array) -> Array:
        total = get_total(high_bits)
        high_bits = lax.optimization_barrier(total.astype(jnp.bfloat16))
        acc[...] = total - high_bits.astype(jnp.float32)
        pl.loop(i * interval, jnp.minimum((i + 1) * interval, k_iterations))(issue_mma)
        plgpu.wgmma_wait(0)
        return high_bits

    zeros = _make_zeros(acc.shape, jnp.bfloat16)
    interval_count = lax.optimization_barrier(pl.cdiv(k_iterations, interval))
    acc[...] = get_total(lax.fori_loop(1, interval_count, run_interval, zeros))


def _make_zeros(shape: tuple[int, int], dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), WGMMA)


def _transpose_if(transposed: bool, matrix: Ref) -> Ref:
    return matrix.transpose((1, 0)) if transposed else matrix
