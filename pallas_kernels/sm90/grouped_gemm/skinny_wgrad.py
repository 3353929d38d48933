"""The gradients of a grouped GEMM whose weight `[E, rank, N]` has few rows, as in an adapter.

They are memory-bound, so one pass over the wide operand `[R, N]` gives both wgrad and dgrad. A CTA
streams one group's rows, and each of its consumers keeps the weight gradient of a block of columns
in registers. Each block gives a partial sum of dgrad, and those are added afterwards.

The groups advance through their rows together, so a token that several gather is read from L2.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import launch, ptx
from pallas_kernels.common.launch import Ref, make_kernel
from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.gemm.pipeline import Pipeline
from pallas_kernels.sm90.gemm.tiling import CONSUMER_COUNT
from pallas_kernels.sm90.grouped_gemm.wgrad_tiling import reduce_split_k, split_groups
from pallas_kernels.sm90.instructions import gather_copy, memory
from pallas_kernels.sm90.instructions.fragment_layouts import (
    ATOM_N,
    MMA_M,
    WGMMA,
    broadcast_per_row,
    load_per_row,
)

MAX_RANK = 32  # Above it, the partial sums of dgrad cost more than a second pass does.
TILE = MMA_M  # A tile of the wide operand is square, since it is A in one WGMMA and A.T in another.
MAX_ACCUMULATOR_COLUMNS = 256  # The tiles in a block times the rank. That is 128 registers.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224
SPLIT_K_COST = 2  # The cost of a CTA's prologue and epilogue, in tiles of rows.


@dataclasses.dataclass(frozen=True)
class SkinnyTiling:
    """A grid of `split_k` CTAs for each group and each `CONSUMER_COUNT` blocks of columns."""

    group_count: int
    row_count: int
    width: int
    rank: int

    @property
    def ctas_per_row(self) -> int:
        max_block_tiles = MAX_ACCUMULATOR_COLUMNS // max(self.rank, 16)
        return pl.cdiv(self.width // TILE, CONSUMER_COUNT * max_block_tiles)

    @property
    def block_count(self) -> int:
        return self.ctas_per_row * CONSUMER_COUNT

    @property
    def block_tiles(self) -> int:
        return pl.cdiv(self.width // TILE, self.block_count)

    @property
    def valid_block_count(self) -> int:
        """The number of blocks that start in bounds. The results of the others are undefined.

        Mosaic drops a TMA axis of one tile, and with it the bounds check that would load zeros.
        """
        return pl.cdiv(self.width // TILE, self.block_tiles)

    @functools.cached_property
    def split_k(self) -> int:
        """The number of splits of each group that minimizes waves times the cost of a CTA."""
        ctas, sm_count = self.group_count * self.ctas_per_row, launch.get_sm_count()
        k = self.row_count // TILE // self.group_count
        candidates = range(1, max(min(k // SPLIT_K_COST, 2 * sm_count // ctas), 1) + 1)
        return min(candidates, key=lambda s: pl.cdiv(s * ctas, sm_count) * (k / s + SPLIT_K_COST))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NarrowOperand:
    """`rank` columns of `matrix [R, P]` from `start`, times any `row_weights [R]`.

    The kernel slices and scales it, since each XLA kernel for that would cost a tenth of its time.
    """

    matrix: Array
    start: int = dataclasses.field(metadata={"static": True})
    rank: int = dataclasses.field(metadata={"static": True})
    row_weights: Array | None = None

    def materialize(self) -> Array:
        values = self.matrix[:, self.start : self.start + self.rank]
        if self.row_weights is None:
            return values
        return (values * self.row_weights[:, None]).astype(values.dtype)

    def load_rows(self, row: Array) -> tuple[Array, Array | None]:
        """In a kernel, starts loading `TILE` rows and their weights into registers."""
        source: Ref = self.matrix
        window = source.at[pl.ds(row, TILE), pl.ds(self.start, self.rank)]
        weights = None if self.row_weights is None else load_per_row(self.row_weights, row)
        return plgpu.load(window, layout=WGMMA, optimized=False), weights


class Operands(NamedTuple):
    """Refs inside the kernel."""

    offsets: Array  # of the splits
    wide: Array | Gathered  # [R, N]
    narrow: NarrowOperand
    weights: Array | None  # [E, rank, N], or None to skip dgrad


class Scratch(NamedTuple):
    pipeline: Pipeline  # A stage has one tile of the wide operand for each consumer.
    narrow: Ref  # Each consumer's copy of the narrow operand's current rows, transposed.
    blocks: Ref  # Each consumer's block of the weight, and at the end that of its gradient.
    weights_ready: Ref


def compute_skinny_wgrad(
    name: str, groups: GroupOffsets, wide: Array | Gathered, narrow: NarrowOperand
) -> Array:
    """Each group's `narrow [R, rank]`, transposed, times its `wide [R, N]`: `[E, rank, N]`.

    N is a multiple of 64, and `rank` of 8. An empty group gives zero.
    """
    return _run_kernel(name, groups, wide, narrow, None)[1]


def compute_dgrad_and_wgrad(
    name: str, groups: GroupOffsets, wide: Array | Gathered, narrow: NarrowOperand, weights: Array
) -> tuple[Array, Array]:
    """`wide` times the transpose of `weights [E, rank, N]`, and `compute_skinny_wgrad`."""
    partial_sums, d_weights = _run_kernel(name, groups, wide, narrow, weights)

    def sum_blocks(atom: int) -> Array:  # Unlike a reduction, it fuses with the caller's padding.
        terms = (partial_sum[atom].astype(jnp.float32) for partial_sum in partial_sums)
        return functools.reduce(jnp.add, terms).astype(weights.dtype)

    return jnp.concatenate(list(map(sum_blocks, range(narrow.rank // ATOM_N))), 1), d_weights


def _run_kernel(
    name: str,
    groups: GroupOffsets,
    wide: Array | Gathered,
    narrow: NarrowOperand,
    weights: Array | None,
) -> tuple[Any, Array]:
    (row_count, width), rank, dtype = wide.shape, narrow.rank, narrow.matrix.dtype
    tiling = SkinnyTiling(groups.group_count, row_count, width, rank)
    narrow_shape = CONSUMER_COUNT, rank, TILE
    blocks_shape = CONSUMER_COUNT, tiling.block_tiles, rank, TILE

    def body(operands: Operands, partial_sums: Ref, d_weights: Ref, scratch: Scratch) -> None:
        def produce() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            _run_producer(tiling, operands, scratch.pipeline)

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            _run_consumer(tiling, operands, partial_sums, d_weights, scratch)

        role = 1 + lax.div(lax.axis_index("warpgroup"), CONSUMER_COUNT)
        lax.switch(role, [lambda: None, consume, produce])  # As in `run_gemm`.

    pipeline = Pipeline.allocate(
        [(CONSUMER_COUNT, TILE, TILE)],
        dtype,
        smem_bytes=memory.SMEM_BYTES - 2 * math.prod(blocks_shape) - 2 * math.prod(narrow_shape),
        producer_arrivals=1 if isinstance(wide, Gathered) else CONSUMER_COUNT,
        consumer_count=CONSUMER_COUNT,
    )
    swizzle = memory.get_swizzle_transforms(dtype)
    scratch = Scratch(
        pipeline,
        plgpu.SMEM(narrow_shape, dtype, transforms=swizzle),
        plgpu.SMEM(blocks_shape, dtype, transforms=swizzle),
        plgpu.Barrier(num_arrivals=tiling.block_tiles, num_barriers=CONSUMER_COUNT),
    )
    offsets = split_groups(groups.row_offsets, tiling.split_k, TILE)
    # The partial sums are stored one layout atom at a time, so that the stores coalesce.
    atoms_shape = tiling.block_count, rank // ATOM_N, row_count, ATOM_N
    partial_shape = jax.ShapeDtypeStruct(atoms_shape, dtype)
    gradient_shape = jax.ShapeDtypeStruct((len(offsets) - 1, rank, width), dtype)
    partial_sums, d_weights = make_kernel(
        name,
        body,
        out_type=[None if weights is None else partial_shape, gradient_shape],
        scratch_types=[scratch],
        grid=(tiling.ctas_per_row * (len(offsets) - 1),),
        grid_names=("cta",),
        num_threads=CONSUMER_COUNT + 1,
        thread_name="warpgroup",
    )(Operands(offsets, wide, narrow, weights))
    valid_sums = None if weights is None else partial_sums[: tiling.valid_block_count]
    return valid_sums, reduce_split_k(d_weights, tiling.split_k)


class CtaWork(NamedTuple):
    split: Array
    first_row: Array
    row_tiles: Array
    first_block: Array

    @classmethod
    def locate(cls, offsets: Ref) -> "CtaWork":
        cta, split_count = lax.axis_index("cta"), offsets.shape[0] - 1
        split, first_block = lax.rem(cta, split_count), lax.div(cta, split_count) * CONSUMER_COUNT
        row_tiles = lax.div(offsets[split + 1] - offsets[split], TILE)
        return cls(split, offsets[split], row_tiles, first_block)

    def get_row(self, i: Array | int, tiling: SkinnyTiling) -> Array:
        """The first row of the `i`-th row of tiles. It is safe to load for any `i`."""
        return jnp.minimum(self.first_row + i * TILE, tiling.row_count - TILE)


def _run_producer(tiling: SkinnyTiling, operands: Operands, pipeline: Pipeline) -> None:
    work, wide = CtaWork.locate(operands.offsets), operands.wide

    def load_row_indices(i: Array) -> Array | None:
        if not isinstance(wide, Gathered):
            return None
        return gather_copy.load_row_indices(wide.rows, work.get_row(i, tiling))

    def load_row_of_tiles(i: Array, row_indices: Any) -> Array | None:
        rows, next_indices = pl.ds(work.get_row(i, tiling), TILE), load_row_indices(i + 1)

        @pl.loop(0, tiling.block_tiles)
        def _(j: Array) -> None:
            stage = pipeline.producer_acquire(i * tiling.block_tiles + j)
            for consumer in range(CONSUMER_COUNT):
                # Out of bounds, the weight is zero and its gradient is not stored.
                tile = (work.first_block + consumer) * tiling.block_tiles + j
                column = jnp.minimum(tile, tiling.width // TILE - 1) * TILE
                target = stage.buffers[0].at[consumer]
                if isinstance(wide, Gathered):
                    gather_copy.start_gather(wide.matrix, row_indices, column, target)
                else:
                    stage.load_tma(wide.at[rows, pl.ds(column, TILE)], target)
            if isinstance(wide, Gathered):
                stage.commit_gathers()

        return next_indices

    lax.fori_loop(0, work.row_tiles, load_row_of_tiles, load_row_indices(jnp.int32(0)))
    pipeline.producer_tail(work.row_tiles * tiling.block_tiles)


def _run_consumer(
    tiling: SkinnyTiling, operands: Operands, partial_sums: Ref, d_weights: Ref, scratch: Scratch
) -> None:
    work, consumer = CtaWork.locate(operands.offsets), lax.axis_index("warpgroup")
    block_index, block = work.first_block + consumer, scratch.blocks.at[consumer]
    tiles, accumulator = range(tiling.block_tiles), plgpu.ACC((TILE, tiling.rank))
    columns = [pl.ds((block_index * len(tiles) + j) * TILE, TILE) for j in tiles]
    weights: Ref = operands.weights
    if weights is not None:
        ready, group = scratch.weights_ready.at[consumer], lax.div(work.split, tiling.split_k)
        for j in tiles:
            plgpu.copy_gmem_to_smem(weights.at[group, :, columns[j]], block.at[j], ready)
        plgpu.barrier_wait(ready)

    def multiply_with_dgrad(i: Array, wgrads: list[Ref], dgrad: Ref) -> None:
        _multiply_row_of_tiles(operands, scratch, i, wgrads, dgrad)
        rows, values = pl.ds(work.get_row(i, tiling), TILE), dgrad[...].astype(block.dtype)
        for atom, column in enumerate(range(0, tiling.rank, ATOM_N)):
            partial_sums[block_index, atom, rows] = values[:, column : column + ATOM_N]

    def accumulate(wgrads: list[Ref]) -> None:
        def process_rows(i: Array, narrow: Any) -> Any:
            values, row_weights = narrow
            if row_weights is not None:
                values = values.astype(jnp.float32) * broadcast_per_row(row_weights, tiling.rank)
            _store_transposed([scratch.narrow.at[consumer]], [values])
            next_narrow = operands.narrow.load_rows(work.get_row(i + 1, tiling))
            if weights is None:
                _multiply_row_of_tiles(operands, scratch, i, wgrads, None)
            else:
                pl.run_scoped(functools.partial(multiply_with_dgrad, i, wgrads), accumulator)
            return next_narrow

        first_narrow = operands.narrow.load_rows(work.get_row(0, tiling))
        lax.fori_loop(0, work.row_tiles, process_rows, first_narrow)
        _store_transposed([block.at[j] for j in tiles], [wgrad[...] for wgrad in wgrads])

    pl.run_scoped(accumulate, [accumulator] * len(tiles))

    @pl.when(block_index < tiling.valid_block_count)
    def _() -> None:
        for j in tiles:
            plgpu.copy_smem_to_gmem(block.at[j], d_weights.at[work.split, :, columns[j]])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _multiply_row_of_tiles(
    operands: Operands, scratch: Scratch, i: Array, wgrads: list[Ref], dgrad: Ref | None
) -> None:
    """Accumulates the products of a consumer's `i`-th row of tiles, and waits for them."""
    pipeline, first = scratch.pipeline, i * len(wgrads)
    for j, wgrad in enumerate(wgrads):
        pipeline.consumer_wait(stage_index := pipeline.get_stage_index(first + j))
        if isinstance(operands.wide, Gathered):
            gather_copy.fence_gathers()
        # Without the barrier, the compiler would keep every tile's descriptors in registers.
        consumer = lax.optimization_barrier(lax.axis_index("warpgroup"))
        tile = pipeline.buffers[0].at[stage_index, consumer]
        plgpu.wgmma(wgrad, tile.transpose((1, 0)), scratch.narrow.at[consumer].transpose((1, 0)))
        if dgrad is not None:
            plgpu.wgmma(dgrad, tile, scratch.blocks.at[consumer, j].transpose((1, 0)))
        if j:  # Only the WGMMAs of this tile stay in flight.
            plgpu.wgmma_wait(1 if dgrad is None else 2)
            pipeline.consumer_release(first + j - 1)
    plgpu.wgmma_wait(0)
    pipeline.consumer_release(first + len(wgrads) - 1)


def _store_transposed(buffers: list[Ref], values: list[Array]) -> None:
    """Overwrites SMEM `buffers` that finished WGMMAs have read, ready for WGMMA or TMA."""
    ptx.sync_warpgroup()
    for buffer, value in zip(buffers, values, strict=True):
        buffer.transpose((1, 0))[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
