"""The grouped GEMM with ragged K, for wgrad: each group's rows of A, transposed, times B's."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref
from pallas_kernels.dispatch.dispatch_combine import combine
from pallas_kernels.interface.group_offsets import GROUP_ALIGNMENT, GroupOffsets
from pallas_kernels.sm90.gemm.epilogue import SUBTILE_N, Epilogue, OutputFragment
from pallas_kernels.sm90.gemm.epilogue_interleaver import EpilogueInterleaver
from pallas_kernels.sm90.gemm.gemm_spec import (
    AcquireStage,
    Gathered,
    GemmSpec,
    count_overlappable_iterations,
)
from pallas_kernels.sm90.gemm.mainloop import run_gemm
from pallas_kernels.sm90.gemm.pipeline import Stage
from pallas_kernels.sm90.gemm.tiling import CONSUMER_COUNT, WorkTile, get_m_slice
from pallas_kernels.sm90.grouped_gemm.fused_combine import (
    EPILOGUE_FRACTION,
    FusedCombine,
    assign_tokens,
)
from pallas_kernels.sm90.grouped_gemm.wgrad_tiling import WgradTiling
from pallas_kernels.sm90.instructions import gather_copy, ldmatrix
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS, get_tile_k

FP8_PROMOTION_INTERVAL = 20  # K iterations. If all products share a sign, the sum is up to 4% low.
MIN_FP8_K_ITERATIONS = 4  # Expecting fewer would leave all but the first until after the stores.


def compute_wgrad(
    name: str,
    groups: GroupOffsets,
    a: Gathered,
    bs: Sequence[Array] | Sequence[Gathered],
    weight_shape: tuple[int, ...],
    *,
    scales: Array | None = None,
    output_dtype: Any = None,
    transpose_output: bool = False,
    fused_combine: FusedCombine | None = None,
) -> list[Array]:
    """For `a [R, M]` and each of `bs [R, N]`, returns `[E, M, N]`. An empty group gives zero.

    M and N are multiples of 64. Each group's result, transposed if `transpose_output`, is cropped
    to `weight_shape`. In FP8, `bs` are K-major, `[R / 128, N, 128]`; each group's result is
    multiplied by `scales [E]`; and `output_dtype` is required.

    The result of `fused_combine` comes last. It gets its own kernel if this one cannot hide it.
    """
    (row_count, m), n, tile_k = a.shape, bs[0].shape[1], get_tile_k(a.matrix.dtype)
    output_dtype, is_fp8 = output_dtype or a.matrix.dtype, scales is not None
    tiling = WgradTiling(groups.group_count, row_count, m, n, len(bs), tile_k)
    needs_promotion = is_fp8 and row_count > FP8_PROMOTION_INTERVAL * tile_k
    interval = FP8_PROMOTION_INTERVAL if needs_promotion else None
    k_iterations = tiling.expected_k_iterations
    overlappable = count_overlappable_iterations(k_iterations, interval)
    is_fused = fused_combine is not None and fused_combine.can_overlap(tiling, overlappable)

    def load_tile(inputs: Any, tile: WorkTile, acquire: AcquireStage) -> None:
        offsets, _, a, scaled_bs, _ = inputs
        start, (b_index, column) = offsets[tile.group], tiling.locate_column(tile)

        def load_row_indices(k: Array) -> Array:
            row = jnp.minimum(start + k * tile_k, row_count - tile_k)
            return gather_copy.load_row_indices(a.rows, row, tile_k)

        def load_k_tile(k: Array, row_indices: Array) -> Array:
            row, next_indices = start + k * tile_k, load_row_indices(k + 1)
            stage = acquire(k)
            for i, (b, _) in enumerate(scaled_bs):
                pl.when(b_index == i)(functools.partial(_load_b, stage, b, row, column))
            _gather_a(stage, a.matrix, tile, row_indices)
            return next_indices

        lax.fori_loop(0, tile.k_iterations, load_k_tile, load_row_indices(jnp.int32(0)))

    def load_scales(inputs: Any, tile: WorkTile, m_slice: Array) -> list[Array]:
        _, scales = inputs[3][0]
        return [scales[lax.div(tile.group, tiling.split_k)]] if is_fp8 else []

    def make_epilogue(inputs: Any, outputs: Sequence[Ref], fragment: OutputFragment) -> Epilogue:
        tile, (b_index, column) = fragment.tile, tiling.locate_column(fragment.tile)

        def store(buffer: Ref, offset: int) -> None:
            rows = pl.ds(tile.row + fragment.m_slice * MMA_M, MMA_M)
            window = (rows, pl.ds(column + offset, SUBTILE_N))[:: -1 if transpose_output else 1]
            for i, output in enumerate(outputs[: len(bs)]):
                fragment.store_tma(buffer, output.at[tile.group, *window], when=b_index == i)

        def run_epilogue(interleaver: EpilogueInterleaver) -> None:
            ordered, end_fraction = fragment, EPILOGUE_FRACTION if is_fused else 1
            if is_fp8:
                interleaver.advance_to(0)
                ordered = fragment._replace(values=ldmatrix.restore_row_order(fragment.values))
            ordered.store_subtiles(interleaver, store, transpose_output, end_fraction)

        return run_epilogue

    def run_combine(
        inputs: Any, outputs: Sequence[Ref], interleaver: EpilogueInterleaver, tile_index: Array
    ) -> None:
        token_count = outputs[-1].shape[0]
        tokens = assign_tokens(token_count, tiling, inputs[0], inputs[1], interleaver, tile_index)
        inputs[-1].run(outputs[-1], interleaver, tokens)

    spec = GemmSpec(
        name=name,
        operand_dtype=a.matrix.dtype,
        output_dtype=output_dtype,
        count_tiles=lambda inputs: tiling.count_tiles(inputs[1]),
        get_tile=lambda inputs, tile_index: tiling.get_tile(inputs[0], inputs[1], tile_index),
        load_tile=load_tile,
        producer_arrivals=1 + (not isinstance(bs[0], Gathered)),
        make_epilogue=make_epilogue,
        expected_k_iterations=max(k_iterations, MIN_FP8_K_ITERATIONS) if is_fp8 else k_iterations,
        tile_n=tiling.tile_n,
        has_gathers=not is_fp8,  # In FP8, `ldmatrix` reads A.
        a_m_major=True,
        b_k_major=is_fp8,
        load_scales=load_scales,
        overlapped_work=run_combine if is_fused else None,
        promotion_interval=interval,
    )
    offsets, scaled_bs = tiling.split_offsets(groups.row_offsets), [(b, scales) for b in bs]
    inputs = offsets, groups.max_group_size, a, scaled_bs, fused_combine if is_fused else None
    shapes = [jax.ShapeDtypeStruct((len(offsets) - 1, *weight_shape), output_dtype)] * len(bs)
    if fused_combine and is_fused:
        shapes.append(jax.eval_shape(combine, *fused_combine))
    results = run_gemm(spec, inputs, shapes)
    combined = [combine(*fused_combine)] if fused_combine and not is_fused else results[len(bs) :]
    return [*map(tiling.reduce_split_k, results[: len(bs)]), *combined]


def compute_bias_gradients(
    d_zs: Sequence[Array], biases: Sequence[Array | None], groups: GroupOffsets
) -> tuple[Array | None, ...]:
    """For each bias `[E, H]`, each group's sum of its `d_z [R, H]`, in a fixed order."""

    def sum_groups(d_z: Array) -> Array:  # Rows beyond the last group are uninitialized.
        sums = d_z.reshape(1, -1, GROUP_ALIGNMENT, d_z.shape[1]).sum(2, dtype=jnp.float32)
        mask = groups.get_group_mask(len(d_z), GROUP_ALIGNMENT)
        return jnp.where(mask[:, :, None], sums, 0).sum(1)

    pairs = zip(d_zs, biases, strict=True)
    return tuple(None if b is None else sum_groups(d_z).astype(b.dtype) for d_z, b in pairs)


def _gather_a(stage: Stage, matrix: Ref, tile: WorkTile, row_indices: Array) -> None:
    for consumer in range(CONSUMER_COUNT):
        m_slice, target = get_m_slice(consumer), stage.buffers[0].at[consumer]
        column = tile.row + m_slice * MMA_M
        stage.gather_rows(matrix, row_indices, column, target, when=m_slice < tile.valid_m_slices)
    stage.commit_gathers()


def _load_b(stage: Stage, b: Any, row: Array, column: Array) -> None:
    target = stage.buffers[1].at[0]
    if isinstance(b, Gathered):
        row_indices = gather_copy.load_row_indices(b.rows, row)
        for offset in range(0, target.shape[1], SWIZZLE_ELEMENTS):
            subtile = target.at[:, pl.ds(offset, SWIZZLE_ELEMENTS)]
            in_bounds = column + offset < b.shape[1]
            stage.gather_rows(b.matrix, row_indices, column + offset, subtile, when=in_bounds)
    elif len(b.shape) == 3:  # K-major
        source = b.at[lax.div(row, b.shape[2]), pl.ds(column, target.shape[0])]
        stage.load_tma(source, target, multicast=True)
    else:
        source = b.at[pl.ds(row, target.shape[0]), pl.ds(column, target.shape[1])]
        stage.load_tma(source, target, multicast=True)
