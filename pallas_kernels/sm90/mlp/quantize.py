"""Quantizes and transposes the operands of FP8 GEMMs, which WGMMA needs K-major."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref, make_kernel, pad_to, round_up
from pallas_kernels.dispatch.row_segments import RowSegment, get_row_segments
from pallas_kernels.interface.quantization import E4M3, Quantized, compute_scale
from pallas_kernels.sm90.instructions import fragment_layouts
from pallas_kernels.sm90.instructions.memory import get_swizzle_transforms

ELEMENTS_IN_FLIGHT = 4096  # A CTA loads this many at once, to saturate the memory bandwidth.
TILE = 128  # rows and columns of a transposed tile


@jax.jit
def quantize_rows(matrices: Sequence[Array]) -> list[Quantized]:
    """Quantizes 16-bit `[..., N]` matrices to FP8, with one scale for each row of all of them.

    N is a multiple of 64. The results are zero-padded to a multiple of 128, which is a K tile.
    """
    *leading, width = matrices[0].shape
    if width < WARPGROUP_SIZE:
        return _quantize_narrow_rows(matrices)
    flat = [matrix.reshape(-1, width) for matrix in matrices]
    row_count, rows_per_cta = len(flat[0]), min(pl.cdiv(ELEMENTS_IN_FLIGHT, len(flat) * width), 8)

    def body(inputs: list[Ref], outputs: list[Ref], scales: Ref) -> None:
        rows = [
            jnp.minimum(lax.axis_index("cta") * rows_per_cta + i, row_count - 1)
            for i in range(rows_per_cta)
        ]
        quantize_and_store_rows(inputs, outputs, scales, rows)

    shapes = [jax.ShapeDtypeStruct((row_count, round_up(width, TILE)), E4M3)] * len(flat)
    outputs, scales = make_kernel(
        "fp8_quantize",
        body,
        out_type=(shapes, jax.ShapeDtypeStruct((row_count,), jnp.float32)),
        grid=(pl.cdiv(row_count, rows_per_cta),),
        grid_names=("cta",),
    )(flat)
    scales = scales.reshape(leading)
    return [Quantized(output.reshape(*leading, -1), scales) for output in outputs]


def quantize_and_store_rows(
    inputs: list[Ref], outputs: list[Ref], scales: Ref, rows: Sequence[Array]
) -> None:
    """The part of `quantize_rows` for one CTA's `rows`."""
    segments, output_width = get_row_segments(inputs[0]), outputs[0].shape[1]
    loaded = [[s.load(matrix, row) for matrix in inputs for s in segments] for row in rows]
    for row, vectors in zip(rows, loaded, strict=True):
        if output_width > inputs[0].shape[1]:  # The reduction's barriers order the two stores.
            tail = RowSegment(output_width - WARPGROUP_SIZE, 1)
            for output in outputs:
                tail.store(output, row, tail.make_zeros(E4M3))
        scale = compute_scale(compute_amax(vectors))
        targets = [(segment, output) for output in outputs for segment in segments]
        for (segment, output), vector in zip(targets, vectors, strict=True):
            segment.store(output, row, (vector.astype(jnp.float32) * (1 / scale)).astype(E4M3))
        scales[row] = scale


def _quantize_narrow_rows(matrices: Sequence[Array]) -> list[Quantized]:
    """In XLA, since the kernel needs a column for each thread. The barrier keeps any downcast."""
    values = [matrix.astype(jnp.float32) for matrix in lax.optimization_barrier(matrices)]
    scales = compute_scale(functools.reduce(jnp.maximum, map(jnp.abs, values)).max(-1))
    return [Quantized(pad_to((v / scales[..., None]).astype(E4M3), TILE), scales) for v in values]


def compute_amax(vectors: list[Array]) -> Array:
    """Vectors of one size are combined first, since each reduction takes two barriers."""
    sizes = sorted({vector.size for vector in vectors})
    by_size = [[jnp.abs(vector) for vector in vectors if vector.size == size] for size in sizes]
    maxima = [functools.reduce(jnp.maximum, group).astype(jnp.float32).max() for group in by_size]
    return functools.reduce(jnp.maximum, maxima)


@jax.jit
def transpose_and_rescale(matrices: Array, factors: Array, end_row: Array | None = None) -> Array:
    """Transposes FP8 `[B, R, N]` to `[B, N, R]`. N is a multiple of 128, and R is padded to one.

    Each padded row is multiplied by its entry in `factors [B * R]`, a power of two up to 1. It
    stops at entry `end_row[0]`.
    """
    batch_count, _, width = matrices.shape
    row_count = len(factors) // batch_count

    def visit(inputs: Any, outputs: Any, row: Array, column: Array, smem: Ref, full: Ref) -> None:
        (matrices, factors), batch = inputs, lax.div(row, row_count)
        window = batch, pl.ds(lax.rem(row, row_count), TILE), pl.ds(column, TILE)
        plgpu.copy_gmem_to_smem(matrices.at[window], smem, full)
        factors = load_row_factors(factors, row)
        store_transposed(smem, factors, outputs[0].at[batch], window[1].start, column, full)

    shapes, inputs = [(batch_count, width, row_count)], (matrices, factors)
    return map_tiles("fp8_transpose", visit, (len(factors), width), end_row, inputs, shapes)[0]


def map_tiles(
    name: str,
    visit: Callable[[Any, Any, Array, Array, Ref, Ref], None],
    shape: tuple[int, ...],
    end_row: Array | None,
    inputs: Any,
    output_shapes: Sequence[tuple[int, ...]],
) -> list[Array]:
    """Calls `visit(inputs, outputs, row, column, smem, barrier)` in one CTA for each tile."""
    m_tiles, n_tiles = (size // TILE for size in shape)

    def body(end_row: Ref, inputs: Any, outputs: Any, *scratch: Ref) -> None:
        tile = lax.axis_index("tile")
        row, column = lax.div(tile, n_tiles) * TILE, lax.rem(tile, n_tiles) * TILE
        in_bounds = end_row is None or row < end_row[0]
        pl.when(in_bounds)(lambda: visit(inputs, outputs, row, column, *scratch))

    return make_kernel(
        name,
        body,
        out_type=[[jax.ShapeDtypeStruct(shape, E4M3) for shape in output_shapes]],
        scratch_types=allocate_tile_scratch(),
        grid=(m_tiles * n_tiles,),
        grid_names=("tile",),
    )(end_row, inputs)[0]


def allocate_tile_scratch() -> list[Any]:
    """One tile of SMEM, and the barrier of its TMA load."""
    swizzle = get_swizzle_transforms(E4M3)
    return [plgpu.SMEM((TILE, TILE), E4M3, transforms=swizzle), plgpu.Barrier()]


def load_row_factors(factors: Ref, row: Array | int) -> Array:
    """Loads one tile's `factors` from `row`, in the layout that `store_transposed` takes."""
    layout = fragment_layouts.TRANSPOSABLE.reduce(1)
    return plgpu.load(factors.at[pl.ds(row, TILE)], layout=layout, optimized=False)


def store_transposed(
    smem: Ref, factors: Array, output: Ref, row: Array | int, column: Array, full: Ref = None
) -> None:
    """One tile of `transpose_and_rescale`. It reads `smem` after waiting on the barrier `full`."""
    layout, factors = fragment_layouts.TRANSPOSABLE, factors.astype(jnp.float16)
    if full is not None:
        plgpu.barrier_wait(full)
    values = plgpu.load(smem, layout=layout, optimized=False).astype(jnp.float16)
    values *= plgpu.layout_cast(lax.broadcast_in_dim(factors, values.shape, [0]), layout)
    transposed = fragment_layouts.transpose_tile(values).astype(E4M3)
    output[pl.ds(column, TILE), pl.ds(row, TILE)] = transposed
