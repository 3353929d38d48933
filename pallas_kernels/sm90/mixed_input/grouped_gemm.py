"""Prepares the operands of a mixed-input grouped GEMM, and chooses its tile."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array

from pallas_kernels.common import launch
from pallas_kernels.common.launch import pad_to, round_up
from pallas_kernels.interface.mixed_tiling import MAX_SHORT_TILE_M, ROW_ALIGNMENT
from pallas_kernels.interface.mlp_operands import AssignmentMap
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, interleave_columns
from pallas_kernels.sm90.mixed_input.mainloop import run_gemm
from pallas_kernels.sm90.mixed_input.spec import MixedGemm, MixedInputs, RunEpilogue, Term
from pallas_kernels.sm90.mixed_input.weight_tiles import (
    DenseTiles,
    WeightTiles,
    describe_weight,
)


def run_mixed_gemm(
    name: str,
    assignments: AssignmentMap,
    tile_m: int,
    terms: Sequence[Term],
    low_rank: Term | None,
    run_epilogue: RunEpilogue,
    output_shapes: Any,
    *,
    epilogue_inputs: Any = None,
    gathers_tokens: bool = False,
    transposed: bool = False,
) -> Any:
    """Sums `terms` and `low_rank`, and calls `run_epilogue(epilogue_inputs, outputs, blocks)`.

    Args:
        assignments: sorted for tiles of `tile_m` rows.
        terms: their weights are dense `[E, K, N]`, or `Quantized` `[E, N, K]`, or if `transposed`
            `Quantized` `[E, K, N]`. The columns of their rows are in the order that the weights
            need; see `interleaves_inputs`.
        low_rank: rows `[R, K]` times weights `[E, N, rank]`. Columns past the rank are zero.
        gathers_tokens: whether the terms' rows are the tokens `[T, K]`.
    """
    weights, top_k = terms[0].weights, assignments.pair_rows.shape[1]
    tiles = describe_weight(weights[0], transposed)
    max_row_tiles = min(len(assignments.groups.tile_groups), assignments.pair_rows.size)
    gemm = MixedGemm(
        name=name,
        tiles=tiles,
        run_epilogue=run_epilogue,
        width=weights[0].shape[1 if tiles.interleaves_inputs else 2],
        weight_count=len(weights),
        top_k=top_k,
        tile_m=tile_m,
        tile_k=_choose_tile_k(tiles, tile_m),
    )
    has_few_tiles = 2 * max_row_tiles * gemm.n_tiles <= launch.get_sm_count()
    if tile_m == ROW_ALIGNMENT:  # Smaller tiles balance better, and two producers hide latency.
        gemm = dataclasses.replace(gemm, consumer_count=1, ctas_per_sm=2)
    elif has_few_tiles or (isinstance(tiles, DenseTiles) and tile_m <= MAX_SHORT_TILE_M):
        gemm = dataclasses.replace(gemm, consumer_count=1)
    if low_rank is not None:
        rank = round_up(max(factor.shape[2] for factor in low_rank.weights), 16)
        factors = (_order_like_accumulators(factor, rank, tiles) for factor in low_rank.weights)
        low_rank = Term(low_rank.rows, tuple(factors))
    inputs = MixedInputs(
        assignments.groups,
        assignments.row_pairs[None] if gathers_tokens else None,
        [Term(term.rows, tuple(map(tiles.prepare_weight, term.weights))) for term in terms],
        low_rank,
        epilogue_inputs,
    )
    return run_gemm(gemm, inputs, output_shapes, max_row_tiles)


def _choose_tile_k(tiles: WeightTiles, tile_m: int) -> int:
    """A stage has twice the weights where DRAM is the limit, and not the space for the rows."""
    is_short = tile_m <= MAX_SHORT_TILE_M
    if isinstance(tiles, DenseTiles):
        return 128 if is_short else 64
    return (128 if is_short and not tiles.transposed else 64) * tiles.values_per_half // 2


def _order_like_accumulators(factor: Array, rank: int, tiles: WeightTiles) -> Array:
    """Permutes the features of `factor [E, N, rank]` as dequantization does. It pads both."""
    factor = pad_to(factor, round_up(factor.shape[1], 2 * MMA_M), rank)
    if not tiles.transposed:
        return factor
    factor = interleave_columns(factor, tiles.values_per_half)
    if not tiles.shares_words:
        return factor
    return factor.reshape(-1, 4, 2, 16 * rank).swapaxes(1, 2).reshape(factor.shape)
