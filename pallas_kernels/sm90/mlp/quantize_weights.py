"""Quantizes weights to the two FP8 layouts that the backward and the forward pass read.

The transpose has one scale for each expert, so it cannot start until all of that expert's rows have
been read. Where an expert fits in L2, one kernel does both steps, and the second reads from L2.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref, make_kernel, pad_to, round_up
from pallas_kernels.dispatch.row_segments import get_row_segments
from pallas_kernels.interface.quantization import E4M3, Quantized
from pallas_kernels.sm90.instructions import semaphores
from pallas_kernels.sm90.mlp.quantize import (
    TILE,
    allocate_tile_scratch,
    compute_amax,
    load_row_factors,
    quantize_and_store_rows,
    quantize_rows,
    store_transposed,
    transpose_and_rescale,
)

# In weights. Below the minimum, all experts stay in L2 between two kernels.
MIN_FUSED_TOTAL_SIZE, MAX_FUSED_EXPERT_SIZE = 8 * 2**20, 4 * 2**20
MAX_FUSED_WIDTH = TILE * TILE  # Of all the weights together. A CTA holds at least a row.


def quantize_weights(weights: Sequence[Array]) -> tuple[list[Quantized], list[Quantized]]:
    """Quantizes `[E, D, N]` weights with shared scales. N, and then D, are rounded up to 128.

    Returns:
        `[E, D, N]` with a scale for each row, and `[E, N, D]` with each expert's largest scale.
    """
    num_experts, row_count, width = weights[0].shape
    size = len(weights) * row_count * width
    is_aligned = row_count % TILE == 0 and width % TILE == 0
    fits = size <= MAX_FUSED_EXPERT_SIZE and len(weights) * width <= MAX_FUSED_WIDTH
    if is_aligned and fits and num_experts * size >= MIN_FUSED_TOTAL_SIZE:
        by_row, transposes = _quantize_and_transpose(weights)
        expert_scales = by_row[0].scales.max(1)
    else:
        by_row = quantize_rows(weights)
        expert_scales = by_row[0].scales.max(1)
        factors = pad_to(by_row[0].scales / expert_scales[:, None], round_up(row_count, TILE))
        transposes = [transpose_and_rescale(weight.data, factors.ravel()) for weight in by_row]
    return by_row, [Quantized(transpose, expert_scales) for transpose in transposes]


def _quantize_and_transpose(weights: Sequence[Array]) -> tuple[list[Quantized], list[Array]]:
    """Each CTA quantizes a few rows of one expert, then transposes a tile of the previous expert.

    It waits only for CTAs with lower indices, which the hardware starts first.
    """
    num_experts, row_count, width = weights[0].shape
    grid = num_experts, row_count // TILE, len(weights), width // TILE
    tiles_per_expert, tile_count = math.prod(grid[1:]), math.prod(grid)
    rows_per_cta = pl.cdiv(row_count, tiles_per_expert)
    signal_count = pl.cdiv(row_count, rows_per_cta)

    def body(
        inputs: list[Ref],
        outputs: list[Ref],
        scales: Ref,
        transposes: list[Ref],
        smem: Ref,
        full: Ref,
    ) -> None:
        cta, counters = lax.axis_index("cta"), semaphores.allocate_semaphores(num_experts)
        expert, index = lax.div(cta, tiles_per_expert), lax.rem(cta, tiles_per_expert)

        @pl.when((cta < tile_count) & (index < signal_count))
        def _() -> None:
            rows = [
                jnp.minimum(index * rows_per_cta + i, row_count - 1) for i in range(rows_per_cta)
            ]
            sources, targets = ([ref.at[expert] for ref in refs] for refs in (inputs, outputs))
            quantize_and_store_rows(sources, targets, scales.at[expert], rows)
            semaphores.signal_stores(counters.at[expert])

        @pl.when(cta >= tiles_per_expert)
        def _() -> None:
            expert, m, weight_index, n = _unravel_index(cta - tiles_per_expert, grid)
            row, column = m * TILE, n * TILE
            semaphores.wait_for_stores(counters.at[expert], signal_count)

            def transpose_tile(source: Ref, target: Ref) -> None:
                window = expert, pl.ds(row, TILE), pl.ds(column, TILE)
                plgpu.copy_gmem_to_smem(source.at[window], smem, full)
                row_scales = load_row_factors(scales.at[expert], row)
                largest = compute_amax([s.load(scales, expert) for s in get_row_segments(scales)])
                factors = row_scales * (1 / largest)
                store_transposed(smem, factors, target.at[expert], row, column, full)

            for i, refs in enumerate(zip(outputs, transposes, strict=True)):
                pl.when(weight_index == i)(functools.partial(transpose_tile, *refs))

    outputs, scales, transposes = make_kernel(
        "fp8_quantize_transpose",
        body,
        out_type=(
            [jax.ShapeDtypeStruct((num_experts, row_count, width), E4M3)] * len(weights),
            jax.ShapeDtypeStruct((num_experts, row_count), jnp.float32),
            [jax.ShapeDtypeStruct((num_experts, width, row_count), E4M3)] * len(weights),
        ),
        scratch_types=allocate_tile_scratch(),
        grid=(tile_count + tiles_per_expert,),
        grid_names=("cta",),
    )(list(weights))
    return [Quantized(output, scales) for output in outputs], transposes


def _unravel_index(index: Array, shape: Sequence[int]) -> list[Array]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [lax.rem(lax.div(index, s), size) for s, size in zip(strides, shape, strict=True)]
