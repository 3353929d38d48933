"""The persistent, warp-specialized mainloop of all three attention kernels.

A tile keeps some operands resident in SMEM, and streams the others past them: the forward and dQ
kernels keep queries and stream keys, and the dK/dV kernel does the reverse. One producer warpgroup
fills a TMA pipeline for each kind. Two or three consumer warpgroups run independently, each on 64
resident rows, so that one's softmax and epilogue overlap the others' WGMMAs.

Every output element belongs to one consumer, which sums in a fixed order, so no atomics are needed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import launch, ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.attention_operands import Segments
from pallas_kernels.sm90.attention.consumer import Consumer, split_chunks
from pallas_kernels.sm90.attention.spec import AttentionSpec, Operands
from pallas_kernels.sm90.attention.tile_scheduler import CTA_AXIS, TileQueue, TileTable, WorkTile
from pallas_kernels.sm90.gemm import tile_scheduler
from pallas_kernels.sm90.gemm.pipeline import Pipeline, Stage
from pallas_kernels.sm90.instructions import ragged_copy
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.instructions.memory import SMEM_BYTES, SWIZZLE_ELEMENTS
from pallas_kernels.sm90.instructions.ragged_copy import RowRange

# The registers of the producer and of each consumer, by consumer count. One needs no reallocation.
REGISTERS = {2: (24, 240), 3: (32, 160)}
VECTOR_BYTES = 1536  # The SMEM that is left for vectors beyond `SMEM_BYTES`.

type ComputeTile = Callable[[Consumer, Any, Any], None]


def run_attention(
    spec: AttentionSpec,
    segments: Segments,
    operands: Operands,
    compute_tile: ComputeTile,
    extra_inputs: Any,
    output_shapes: Any,
) -> Any:
    """Launches a kernel whose consumers call `compute_tile(consumer, extra_inputs, outputs)`."""
    consumer_count = spec.tiling.consumer_count

    def body(inputs: Any, outputs: Any, smem: SharedMemory) -> None:
        table, operands, extra_inputs = inputs
        counter = tile_scheduler.allocate_counter()

        def produce() -> None:
            if consumer_count > 1:
                plgpu.set_max_registers(REGISTERS[consumer_count][0], action="decrease")
            _run_producer(spec, operands, smem, table, counter)

        def consume() -> None:
            if consumer_count > 1:
                plgpu.set_max_registers(REGISTERS[consumer_count][1], action="increase")
            _run_consumer(spec, smem, lambda c: compute_tile(c, extra_inputs, outputs))

        # Pallas lowers the first branch twice, so that one is empty.
        role = 1 + lax.div(lax.axis_index("warpgroup"), consumer_count)
        lax.switch(role, [lambda: None, consume, produce])

    row_count, reverse = len(operands.resident[0]), spec.window.right is not None
    table = TileTable.build(segments, row_count, spec.tiling.tile_m, reverse)
    return launch.make_kernel(
        spec.name,
        body,
        out_type=[output_shapes],
        scratch_types=[SharedMemory.allocate(spec, operands)],
        grid=(launch.get_sm_count(),),
        grid_names=(CTA_AXIS,),
        num_threads=consumer_count + 1,
        thread_name="warpgroup",
    )((table, operands, extra_inputs))[0]


class SharedMemory(NamedTuple):
    resident: Pipeline  # A stage for each tile, with buffers [consumers, chunks, MMA_M, 64].
    streamed: Pipeline  # A stage for each iteration, with buffers [chunks, tile_n, 64].
    vectors: Ref  # [1 + streamed stages * streamed vectors, tile_n]. Row 0 is the `TileQueue`.

    @classmethod
    def allocate(cls, spec: AttentionSpec, operands: Operands) -> "SharedMemory":
        consumer_count, tile_n, resident_stages = spec.tiling
        dtype, vector_count = operands.resident[0].dtype, len(operands.streamed_vectors)
        shape = consumer_count, operands.chunk_count, MMA_M, SWIZZLE_ELEMENTS
        resident_bytes = resident_stages * len(operands.resident) * math.prod(shape) * 2
        resident = Pipeline.allocate(
            [shape] * len(operands.resident),
            dtype,
            smem_bytes=resident_bytes,
            producer_arrivals=1,
            consumer_count=consumer_count,
        )
        streamed_shape = operands.chunk_count, tile_n, SWIZZLE_ELEMENTS
        stage_bytes = len(operands.streamed) * math.prod(streamed_shape) * 2
        available_bytes = SMEM_BYTES + VECTOR_BYTES - resident_bytes
        stage_count = available_bytes // (stage_bytes + vector_count * tile_n * 4)
        streamed = Pipeline.allocate(
            [streamed_shape] * len(operands.streamed),
            dtype,
            smem_bytes=stage_count * stage_bytes,
            producer_arrivals=2 if vector_count else 1,
            consumer_count=consumer_count,
        )
        vectors = plgpu.SMEM((1 + streamed.stage_count * vector_count, tile_n), jnp.float32)
        return cls(resident, streamed, vectors)

    @property
    def queue(self) -> TileQueue:
        return TileQueue(self.vectors.at[0])

    def get_vectors(self, stage_index: Array) -> list[Ref]:
        count = (self.vectors.shape[0] - 1) // self.streamed.stage_count
        return [self.vectors.at[1 + stage_index * count + i] for i in range(count)]


def _run_producer(
    spec: AttentionSpec, operands: Operands, smem: SharedMemory, table: TileTable, counter: Ref
) -> None:
    head_count = operands.resident[0].shape[1]

    def load_resident(tile: WorkTile, tile_count: Array) -> None:
        stage = smem.resident.producer_acquire(tile_count)
        smem.queue.write_tile(stage.stage_index, tile)

        @pl.loop(0, spec.tiling.consumer_count)
        def _(consumer: Array) -> None:
            rows = RowRange(tile.first_row + consumer * MMA_M, tile.segment_end, tile.head)
            for x, buffer in zip(operands.resident, stage.buffers, strict=True):
                _load_chunks(stage, x, rows, buffer.at[consumer])

        stage.commit()

    def load_streamed(rows: RowRange, iteration: Array) -> None:
        stage = smem.streamed.producer_acquire(iteration)
        for x, buffer in zip(operands.streamed, stage.buffers, strict=True):
            _load_chunks(stage, x, rows, buffer)
        vectors = smem.get_vectors(stage.stage_index)
        for x, vector in zip(operands.streamed_vectors, vectors, strict=True):
            ragged_copy.start_vector_load(x, rows, vector)
        if vectors:
            stage.commit_gathers()
        stage.commit()

    def load_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tile_index, tile_count, iteration = state
        tile = table.get_tile(tile_index, head_count)
        load_resident(tile, tile_count)
        origin, count = spec.get_iterations(tile)
        first_head = lax.div(tile.head * operands.streamed[0].shape[1], head_count)

        @pl.loop(0, count)
        def _(i: Array) -> None:
            head = first_head + lax.rem(i, spec.group_size)
            rows = RowRange(origin + spec.get_row_offset(i), tile.segment_end, head)
            load_streamed(rows, iteration + i)

        next_index = smem.queue.fetch_tile_index(counter, tile_count)
        return next_index, tile_count + 1, iteration + count

    _, tile_count, iteration_count = lax.while_loop(
        lambda state: state[0] < table.tile_count[0] * head_count,
        load_tile,
        (lax.axis_index(CTA_AXIS), jnp.int32(0), jnp.int32(0)),
    )
    stage = smem.resident.producer_acquire(tile_count)
    smem.queue.write_tile(stage.stage_index, WorkTile(*[jnp.int32(-1)] * 4))
    stage.commit()
    smem.resident.producer_tail(tile_count + 1)
    smem.streamed.producer_tail(iteration_count)


def _load_chunks(stage: Stage, x: Ref, rows: RowRange, buffer: Ref) -> None:
    @pl.loop(0, lax.optimization_barrier(buffer.shape[0]))  # Unrolled, it spills registers.
    def _(i: Array) -> None:
        column = i * SWIZZLE_ELEMENTS
        ragged_copy.start_load(x, rows, column, buffer.at[i], stage.full, stage.stage_index)


def _run_consumer(
    spec: AttentionSpec, smem: SharedMemory, compute: Callable[[Consumer], None]
) -> None:
    def wait_for_tile(tile_count: Array) -> Array:
        """Returns whether there is one."""
        index = smem.resident.get_stage_index(tile_count)
        smem.resident.consumer_wait(index)
        return smem.queue.read_tile(index).first_row >= 0

    def process_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, tile_count, iteration = state
        index, warpgroup = smem.resident.get_stage_index(tile_count), lax.axis_index("warpgroup")
        tile = smem.queue.read_tile(index)
        resident = [split_chunks(buffer.at[index, warpgroup]) for buffer in smem.resident.buffers]
        next_iteration = iteration + spec.get_iterations(tile)[1]
        compute(Consumer(spec, tile, resident, smem.streamed, smem.get_vectors, iteration))
        smem.resident.consumer_release(tile_count)
        return wait_for_tile(tile_count + 1), tile_count + 1, next_iteration

    zero = jnp.int32(0)
    initial = wait_for_tile(zero), zero, zero
    _, tile_count, _ = lax.while_loop(lambda state: state[0], process_tile, initial)
    ptx.sync_warpgroup()
    smem.resident.consumer_release(tile_count)
    plgpu.wait_smem_to_gmem(0)
