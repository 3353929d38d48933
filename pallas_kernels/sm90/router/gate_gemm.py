"""The gate's GEMM, `x [T, D] @ weight [D, E]` in float32, with one summation order for every T.

D is divided into eight parts. Each is accumulated from zero, and the parts are added in order. For
few tokens that is split-K over a cluster, so that eight SMs load the weight. For many, one CTA runs
all parts. Every WGMMA has the same shape.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import element_access, launch
from pallas_kernels.common.launch import Ref, round_up
from pallas_kernels.routing.warp_rows import ROW_PER_WARP, WARP_COUNT, make_indices
from pallas_kernels.sm90.gemm.pipeline import Pipeline
from pallas_kernels.sm90.instructions import cluster_exchange, ragged_copy
from pallas_kernels.sm90.instructions.cluster import CTA_AXIS
from pallas_kernels.sm90.instructions.cluster_exchange import CTA_COUNT as SPLIT_K
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, WGMMA
from pallas_kernels.sm90.instructions.memory import SMEM_BYTES, SWIZZLE_ELEMENTS
from pallas_kernels.sm90.router.weight_terms import split_weight

TILE_K = MMA_N = SWIZZLE_ELEMENTS
RESIDENT_CLUSTERS = 14  # of eight CTAs. A cluster must fit in one GPC, which leaves some SMs idle.
ROWS_PER_PASS = SPLIT_K * WARP_COUNT  # The split-K epilogue gives each warp of a cluster one row.


@dataclasses.dataclass(frozen=True)
class ReducedRows:
    """Four rows of a split-K GEMM's result, one for each warp. Some may be past the last token."""

    partial_sums: Ref
    first_slot: Array
    first_token: Array

    def load(self, columns: Array) -> Array:
        """Each row's values at `columns`, which are relative to the tile."""
        rows = (make_indices(columns.shape, axis=0) + self.first_slot) * SPLIT_K
        parts = (
            element_access.gather_elements(self.partial_sums, rows + part, columns, ROW_PER_WARP)
            for part in range(SPLIT_K)
        )
        return functools.reduce(operator.add, parts)

    def store(self, output: Ref, values: Array, first_column: Array | int = 0) -> None:
        """Stores `values` in these tokens' rows of `output`, as far as they are in bounds."""
        tokens = (make_indices(values.shape, axis=0) + self.first_slot) * SPLIT_K + self.first_token
        columns = make_indices(values.shape, axis=1) + first_column
        element_access.store_in_bounds(output, tokens, columns, values, ROW_PER_WARP)


@functools.partial(jax.jit, static_argnames="dtype")
def compute_logits(x: Array, weight: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Returns `[..., E]` of `dtype`, given 16-bit `x [..., D]` and a `weight` of up to 32 bits."""
    shape, x = (*x.shape[:-1], weight.shape[1]), x.reshape(-1, x.shape[-1])
    terms, column_scales = split_weight(weight, x.dtype)
    output = jax.ShapeDtypeStruct(
        (len(x), terms.shape[2]), dtype if column_scales is None else jnp.float32
    )
    max_n_tiles = RESIDENT_CLUSTERS // pl.cdiv(len(x), MMA_M)
    tile_n = MMA_N if output.shape[1] <= max_n_tiles * MMA_N else 2 * MMA_N

    def store_logits(output: Ref, rows: ReducedRows) -> None:
        values = rows.load(make_indices((WARP_COUNT, tile_n), axis=1))
        rows.store(output, values.astype(output.dtype), lax.axis_index("n") * tile_n)

    def make_epilogue(_: None, output: Ref) -> Callable[[ReducedRows], None]:
        return functools.partial(store_logits, output)

    if output.shape[1] <= max_n_tiles * tile_n:
        logits = run_split_k("gate", x, terms, tile_n, make_epilogue, None, output)
    else:
        logits = _run_sequential_k(x, terms, output)
    logits = logits[:, : shape[-1]].reshape(shape)
    return logits if column_scales is None else (logits * column_scales).astype(dtype)


def run_split_k(
    name: str,
    x: Array,
    terms: Array,
    tile_n: int,
    make_epilogue: Callable[[Any, Any], Callable[[ReducedRows], None]],
    inputs: Any,
    outputs: Any,
) -> Any:
    """Runs the GEMM with split-K, for the `terms` of `split_weight`.

    `make_epilogue(input_refs, output_refs)` runs before the mainloop, so its loads overlap it.
    """
    n_tile_count = pl.cdiv(terms.shape[2], tile_n)
    is_one_wave = pl.cdiv(len(x), ROWS_PER_PASS) * n_tile_count <= RESIDENT_CLUSTERS
    tile_m = ROWS_PER_PASS if is_one_wave else MMA_M

    def body(operands: Any, outputs: Any, pipeline: Pipeline, received: Ref, barrier: Ref) -> None:
        (x, terms, inputs), rank = operands, lax.axis_index(CTA_AXIS)
        first_token = lax.axis_index("m") * tile_m
        row_count = jnp.minimum(x.shape[0] - first_token, tile_m)
        start, end = (_get_part_start(x.shape[2], part) for part in (rank, rank + 1))

        def produce() -> None:
            tokens, first_column = (
                (first_token, first_token + row_count),
                lax.axis_index("n") * tile_n,
            )
            _load_tiles(pipeline, x, terms, tokens, first_column, start, end)

        def consume() -> None:
            epilogue = make_epilogue(inputs, outputs)
            blocks = _multiply_tiles(pipeline, 0, jnp.int32(0), end - start)
            cluster_exchange.exchange_rows(blocks, row_count, received, barrier)

            @pl.loop(0, lax.div(row_count - rank + (ROWS_PER_PASS - 1), ROWS_PER_PASS))
            def _(index: Array) -> None:
                epilogue(ReducedRows(received, index * WARP_COUNT, first_token + rank))

        lax.cond(lax.axis_index("warpgroup") == 1, produce, consume)

    max_stages = pl.cdiv(pl.cdiv(x.shape[1], TILE_K), SPLIT_K)
    pipeline = _allocate_pipeline(terms, 1, tile_n, max_stages, tile_m * tile_n * 4)
    return launch.make_kernel(
        name,
        body,
        out_type=[outputs],
        scratch_types=[pipeline, plgpu.SMEM((tile_m, tile_n), jnp.float32), plgpu.Barrier()],
        grid=(pl.cdiv(len(x), tile_m), n_tile_count),
        grid_names=("m", "n"),
        cluster=(SPLIT_K,),
        cluster_names=(CTA_AXIS,),
        num_threads=2,
        thread_name="warpgroup",
    )((_align_rows(x), terms, inputs))[0]


def _run_sequential_k(x: Array, terms: Array, output: jax.ShapeDtypeStruct) -> Array:
    consumer_count, tile_n = _choose_tile(len(x), output.shape[1], terms.shape[1])
    tile_m, k_tile_count = consumer_count * MMA_M, pl.cdiv(x.shape[1], TILE_K)
    n_tile_count = pl.cdiv(output.shape[1], tile_n)

    def body(x: Ref, terms: Ref, output: Ref, pipeline: Pipeline) -> None:
        warpgroup, tile = lax.axis_index("warpgroup"), lax.axis_index("tile")
        first_token = lax.div(tile, n_tile_count) * tile_m
        first_column = lax.rem(tile, n_tile_count) * tile_n

        def produce() -> None:
            if consumer_count == 3:
                plgpu.set_max_registers(32, action="decrease")
            tokens = first_token, jnp.int32(x.shape[0])
            _load_tiles(pipeline, x, terms, tokens, first_column, 0, jnp.int32(k_tile_count))

        def add_part(part: Array, totals: list[Array]) -> list[Array]:
            start, end = (_get_part_start(x.shape[2], index) for index in (part, part + 1))
            return list(map(operator.add, totals, _multiply_tiles(pipeline, warpgroup, start, end)))

        def consume() -> None:
            if consumer_count == 3:
                plgpu.set_max_registers(160, action="increase")
            zeros = plgpu.layout_cast(jnp.zeros((MMA_M, MMA_N), jnp.float32), WGMMA)
            totals = lax.fori_loop(0, SPLIT_K, add_part, [zeros] * (tile_n // MMA_N))
            rows, columns = (
                plgpu.broadcasted_iota(jnp.int32, zeros.shape, i, layout=WGMMA) for i in (0, 1)
            )
            rows += first_token + warpgroup * MMA_M
            for index, total in enumerate(totals):
                indices = rows, columns + (first_column + index * MMA_N)
                element_access.store_in_bounds(output, *indices, total.astype(output.dtype), WGMMA)

        lax.cond(warpgroup == consumer_count, produce, consume)

    return launch.make_kernel(
        "gate",
        body,
        out_type=output,
        scratch_types=[_allocate_pipeline(terms, consumer_count, tile_n, k_tile_count, 0)],
        grid=(pl.cdiv(len(x), tile_m) * n_tile_count,),  # A second axis would be limited to 65535.
        grid_names=("tile",),
        num_threads=consumer_count + 1,
        thread_name="warpgroup",
    )(_align_rows(x), terms)


def _choose_tile(token_count: int, num_experts: int, term_count: int) -> tuple[int, int]:
    """Returns the consumer count and `tile_n` with which the busiest SM loads the fewest bytes."""

    def count_loaded_vectors(tile: tuple[int, int]) -> int:
        tile_m, tile_n = tile[0] * MMA_M, tile[1]
        tile_count = pl.cdiv(token_count, tile_m) * pl.cdiv(num_experts, tile_n)
        return pl.cdiv(tile_count, launch.get_sm_count()) * (tile_m + tile_n * term_count)

    return min(itertools.product((1, 2, 3), (MMA_N, 2 * MMA_N)), key=count_loaded_vectors)


def _align_rows(x: Array) -> Array:
    """`[T, 1, D]`, with rows of a multiple of 16 bytes, as TMA requires."""
    return launch.pad_to(x, round_up(x.shape[1], 8))[:, None]


def _get_part_start(d_model: int, part: Array) -> Array:
    """The first K tile of one of the `SPLIT_K` parts."""
    return lax.div(part * pl.cdiv(d_model, TILE_K), SPLIT_K)


def _allocate_pipeline(
    terms: Array, consumer_count: int, tile_n: int, max_stages: int, reserved_bytes: int
) -> Pipeline:
    tile_m, term_count = consumer_count * MMA_M, terms.shape[1]
    stage_bytes = (tile_m + term_count * tile_n) * TILE_K * terms.dtype.itemsize
    return Pipeline.allocate(
        [(tile_m, TILE_K), (term_count, tile_n // MMA_N, TILE_K, MMA_N)],
        terms.dtype,
        smem_bytes=min(SMEM_BYTES - reserved_bytes, max_stages * stage_bytes),
        producer_arrivals=1,
        consumer_count=consumer_count,
    )


def _load_tiles(
    pipeline: Pipeline,
    x: Ref,
    terms: Ref,
    token_range: tuple[Array, Array],
    first_column: Array,
    start: Array | int,
    end: Array,
) -> None:
    """The producer: loads the K tiles from `start` to `end`, with zeros beyond the operands."""
    term_count, block_count = pipeline.buffers[1].shape[1:3]

    @pl.loop(0, end - start)
    def _(iteration: Array) -> None:
        stage, k = pipeline.producer_acquire(iteration), (start + iteration) * TILE_K
        (x_tile, weight_tiles), barrier = stage.buffers, (stage.full, stage.stage_index)
        for term, block in itertools.product(range(term_count), range(block_count)):
            rows = ragged_copy.RowRange(k, jnp.int32(terms.shape[0]), jnp.int32(term))
            column = first_column + block * MMA_N
            ragged_copy.start_load(terms, rows, column, weight_tiles.at[term, block], *barrier)
        tokens = ragged_copy.RowRange(*token_range, jnp.int32(0))
        ragged_copy.start_load(x, tokens, k, x_tile, *barrier)
        stage.commit()

    pipeline.producer_tail(end - start)


def _multiply_tiles(pipeline: Pipeline, consumer: Any, start: Array, end: Array) -> list[Array]:
    """Returns the sum over the iterations from `start` to `end`, in blocks of `MMA_N` columns."""
    x_tiles, weight_tiles = pipeline.buffers
    term_count, block_count = weight_tiles.shape[1:3]

    def accumulate(*accumulators: Ref) -> list[Array]:
        @pl.loop(start, end)
        def _(iteration: Array) -> None:
            stage = pipeline.get_stage_index(iteration)
            pipeline.consumer_wait(stage)
            x_tile = x_tiles.at[stage, pl.ds(consumer * MMA_M, MMA_M)]
            for term, block in itertools.product(range(term_count), range(block_count)):
                plgpu.wgmma(accumulators[block], x_tile, weight_tiles.at[stage, term, block])
            plgpu.wgmma_wait(0)
            pipeline.consumer_release(iteration)

        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(accumulate, *[plgpu.ACC((MMA_M, MMA_N), jnp.float32)] * block_count)
