"""Quantizes to FP8 in an epilogue, which sees only a block of each row at a time.

Each block gets its own scale, and is stored in its register layout. `requantize_per_row` then
converts to one scale for each row, and can write the transpose in the same pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.quantization import E4M3, compute_scale
from pallas_kernels.sm90.gemm.epilogue import OutputFragment
from pallas_kernels.sm90.instructions import fragment_layouts
from pallas_kernels.sm90.instructions.fragment_layouts import (
    ATOM_N,
    MMA_M,
    PACKED,
    PACKED_N,
    broadcast_per_row,
    load_per_row,
)
from pallas_kernels.sm90.mlp.quantize import TILE, load_row_factors, map_tiles, store_transposed


def get_output_shapes(count: int, row_count: int, width: int, block_size: int) -> tuple[Any, Any]:
    """The shapes of `count` packed `[row_count, width]` matrices, and of their shared scales."""
    packed = jax.ShapeDtypeStruct((row_count // MMA_M, width // PACKED_N, MMA_M * PACKED_N), E4M3)
    return [packed] * count, jax.ShapeDtypeStruct((width // block_size, row_count), jnp.float32)


def quantize_and_store(
    blocks: Sequence[Array],
    outputs: Sequence[Ref],
    scales: Ref,
    fragment: OutputFragment,
    offset: int,
) -> None:
    """Stores one block of each matrix, which starts at column `offset` of the tile."""
    rows, column, block_size = fragment.rows, fragment.tile.column + offset, blocks[0].shape[1]

    @pl.when(fragment.is_valid & (column < len(scales) * block_size))
    def _() -> None:
        scale = compute_scale(_compute_row_amax(blocks))
        scales[lax.div(column, block_size), rows] = scale
        m, n = lax.div(rows.start, MMA_M), lax.div(column, PACKED_N)
        factor = broadcast_per_row(1 / scale, PACKED_N)
        for output, block in zip(outputs, blocks, strict=True):
            for i, values in enumerate(_split_columns(block, PACKED_N)):
                quantized = (values.astype(jnp.float32) * factor).astype(E4M3)
                output[m, n + i] = fragment_layouts.pack_fragment(quantized)


@jax.jit
def requantize_per_row(
    packed: Array,
    block_scales: Array,
    row_scales: Array,
    end_row: Array,
    factors: Array | None = None,
) -> list[Array]:
    """Converts one `packed` matrix to FP8 `[R, N]` with `row_scales`, up to row `end_row[0]`.

    With `factors`, it also returns its `transpose_and_rescale`, in batches of 128 rows.
    """
    row_count, width = len(packed) * MMA_M, packed.shape[1] * PACKED_N
    block_size = width // len(block_scales)

    def visit(inputs: Any, outputs: Any, row: Array, column: Array, smem: Ref, _: Ref) -> None:
        packed, block_scales, row_scales, factors = inputs

        def load_rescaled(row: Array, column: Array) -> Array:
            scale = load_per_row(block_scales.at[lax.div(column, block_size)], row)
            factor = (scale * (1 / load_per_row(row_scales, row))).astype(jnp.float16)
            source = packed.at[lax.div(row, MMA_M), lax.div(column, PACKED_N)]
            values = fragment_layouts.unpack_fragment(plgpu.load(source, layout=PACKED))
            return (values.astype(jnp.float16) * broadcast_per_row(factor, PACKED_N)).astype(E4M3)

        # A single SMEM store, so that no load waits behind one.
        offsets = range(0, TILE, PACKED_N)
        halves = [[load_rescaled(row + i, column + j) for j in offsets] for i in (0, MMA_M)]
        smem[...] = jnp.concatenate([jnp.concatenate(half, 1) for half in halves])
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, outputs[0].at[pl.ds(row, TILE), pl.ds(column, TILE)])
        if factors is not None:
            transposed = outputs[1].at[lax.div(row, TILE)]
            store_transposed(smem, load_row_factors(factors, row), transposed, 0, column)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    shapes = [(row_count, width)] + [(row_count // TILE, width, TILE)] * (factors is not None)
    inputs = packed, block_scales, row_scales, factors
    return map_tiles("fp8_align", visit, (row_count, width), end_row, inputs, shapes)


def _compute_row_amax(blocks: Sequence[Array]) -> Array:
    """It takes maxima in 16 bits first, where one instruction handles two values."""
    atoms = [atom for block in blocks for atom in _split_columns(block, ATOM_N)]
    return functools.reduce(jnp.maximum, map(jnp.abs, atoms)).astype(jnp.float32).max(1)


def _split_columns(values: Array, width: int) -> list[Array]:
    return [values[:, start : start + width] for start in range(0, values.shape[1], width)]
