"""The producer warpgroup: it gathers rows, starts the weights' TMA loads and converts scales."""

import functools
import itertools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.gemm.pipeline import Pipeline
from pallas_kernels.sm90.instructions import gather_copy
from pallas_kernels.sm90.instructions.dequantize import FRAGMENT_K
from pallas_kernels.sm90.instructions.gather_copy import STRIDED_ROWS
from pallas_kernels.sm90.mixed_input.spec import GetTile, MixedGemm, MixedInputs, Term, WorkTile
from pallas_kernels.sm90.mixed_input.weight_tiles import Window


def count_arrivals(gemm: MixedGemm) -> int:
    """For each stage: one for each TMA load, one for the rows, and one for the factors."""
    return gemm.consumer_count * gemm.tiles.box_count + 2


def load_tile(
    gemm: MixedGemm, inputs: MixedInputs, pipeline: Pipeline, get_tile: GetTile, first: Array
) -> Array:
    """Fills the tile's stages from iteration `first`, and returns the next iteration."""
    tile = get_tile()
    rows = _get_source_rows(gemm, tile, inputs.row_pairs)
    boxes = list(itertools.product(range(gemm.consumer_count), range(gemm.tiles.box_count)))

    def load_stage(term: Term, first: Array, k_iteration: Array) -> None:
        k = k_iteration * gemm.tile_k
        windows = [
            Window(term.get_weight(i), tile.group, gemm.get_feature(tile, consumer, i), k)
            for consumer, i in boxes
        ]
        pending_factors = [gemm.tiles.load_factors(window, gemm.tile_k) for window in windows]
        stage = pipeline.producer_acquire(first + k_iteration)
        rows_smem, weights_smem, *factors_smem = stage.buffers
        for box, window in zip(boxes, windows, strict=True):
            gemm.tiles.load_box(stage, window, weights_smem.at[box])
        gather_copy.start_strided_gather(term.rows, rows, k, rows_smem)
        stage.commit_gathers()
        for box, store_factors in zip(boxes, pending_factors, strict=True):
            store_factors([smem.at[box] for smem in factors_smem])
        stage.commit()

    for term in inputs.terms:
        k_iterations = pl.cdiv(term.rows.shape[1], gemm.tile_k)
        pl.loop(0, k_iterations)(functools.partial(load_stage, term, first))
        first += k_iterations
    if inputs.low_rank is None:
        return first
    matrix, rows = inputs.low_rank.rows, _get_source_rows(gemm, tile, None)
    for k in range(0, matrix.shape[1], FRAGMENT_K):
        stage, first = pipeline.producer_acquire(first), first + 1
        gather_copy.start_strided_gather(matrix, rows, jnp.int32(k), stage.buffers[0].at[:1])
        stage.commit_gathers()
        for _ in range(count_arrivals(gemm) - 1):  # Consumers load these weights themselves.
            stage.commit()
    return first


def _get_source_rows(gemm: MixedGemm, tile: WorkTile, row_pairs: Ref | None) -> Array:
    """The rows of the tile, or with `row_pairs` their tokens; -1 is padding."""
    rows = plgpu.broadcasted_iota(jnp.int32, (gemm.tile_m,), 0, layout=STRIDED_ROWS) + tile.row
    if row_pairs is None:
        return jnp.where(rows < tile.end_row, rows, -1)
    clamped = jnp.minimum(rows, tile.end_row - 1)
    pairs = element_access.gather_elements(row_pairs, rows * 0, clamped, STRIDED_ROWS)
    return jnp.where((rows < tile.end_row) & (pairs >= 0), lax.div(pairs, gemm.top_k), -1)
