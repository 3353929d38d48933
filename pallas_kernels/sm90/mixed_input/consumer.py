"""A consumer warpgroup: it dequantizes weights, issues WGMMAs and runs the epilogue."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.gemm.pipeline import Pipeline
from pallas_kernels.sm90.instructions import gather_copy
from pallas_kernels.sm90.instructions.dequantize import FRAGMENT_K
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, WGMMA
from pallas_kernels.sm90.mixed_input import epilogue
from pallas_kernels.sm90.mixed_input.scales import has_global_scale, split_global_scale
from pallas_kernels.sm90.mixed_input.spec import GetTile, MixedGemm, MixedInputs, Term, WorkTile
from pallas_kernels.sm90.mixed_input.weight_tiles import LoadFragment, Window


def compute_tile(
    gemm: MixedGemm,
    inputs: MixedInputs,
    outputs: Any,
    pipeline: Pipeline,
    staging: Ref,
    get_tile: GetTile,
    first: Array,
) -> Array:
    """Empties the tile's stages from iteration `first`, and returns the next iteration."""
    consumer, low_rank = lax.axis_index("warpgroup"), inputs.low_rank

    def locate_tile() -> tuple[WorkTile, list[Array]]:
        tile = get_tile()
        return tile, [gemm.get_feature(tile, consumer, i) for i in range(2)]

    def load_weights(k_count: int, stage_index: Array) -> Iterable[LoadFragment]:
        buffers = [buffer.at[stage_index, consumer] for buffer in pipeline.buffers[1:]]
        for k in range(0, k_count, FRAGMENT_K):
            yield from gemm.tiles.load_fragments(buffers, k)

    def load_low_rank(term: Term, k: int, _: Array) -> Iterable[LoadFragment]:
        tile, features = locate_tile()
        windows = (Window(term.get_weight(i), tile.group, features[i], k) for i in range(2))
        return list(map(_load_low_rank_fragment, windows))

    def accumulate(*accumulators: Ref) -> tuple[list[Array], Array]:
        iteration, multiply = first, functools.partial(_multiply_stages, pipeline, accumulators)
        for term, next_term in itertools.pairwise([*inputs.terms, None]):
            assert term is not None
            stage_count, remainder = divmod(term.rows.shape[1], gemm.tile_k)
            iteration = multiply(
                functools.partial(load_weights, gemm.tile_k), iteration, stage_count
            )
            iteration = multiply(
                functools.partial(load_weights, remainder), iteration, remainder > 0
            )
            if has_global_scale(term.weights[0]):
                _change_units(accumulators, term, next_term, get_tile().group)
        if low_rank is not None:
            for k in range(0, low_rank.rows.shape[1], FRAGMENT_K):
                iteration = multiply(functools.partial(load_low_rank, low_rank, k), iteration, 1)
        rounded = [accumulator[...].astype(staging.dtype) for accumulator in accumulators]
        return lax.optimization_barrier(rounded), iteration

    results, end = pl.run_scoped(accumulate, *[plgpu.ACC((MMA_M, gemm.tile_m))] * 2)
    visit = functools.partial(gemm.run_epilogue, inputs.epilogue_inputs, outputs)
    tile, features = locate_tile()
    position = tile.group, (tile.row, tile.end_row), features
    epilogue.visit_blocks(visit, results, staging.at[consumer], gemm.tiles, *position)
    return end


def _multiply_stages(
    pipeline: Pipeline,
    accumulators: Sequence[Ref],
    load_fragments: Callable[[Array], Iterable[LoadFragment]],
    first: Array,
    stage_count: int,
) -> Array:
    """`load_fragments(stage_index)` gives a stage's weights, alternately for each accumulator."""

    def multiply_stage(offset: Array) -> None:
        stage_index = pipeline.get_stage_index(first + offset)
        pipeline.consumer_wait(stage_index)
        gather_copy.fence_gathers()
        for i, get_fragment in enumerate(load_fragments(stage_index)):
            rows = pipeline.buffers[0].at[stage_index, i // 2]
            plgpu.wgmma(accumulators[i % 2], get_fragment(), rows.transpose((1, 0)))
            plgpu.wgmma_wait(1)  # It frees the registers of the previous fragment.
        plgpu.wgmma_wait(0)  # With one in flight across iterations, ptxas would serialize them all.
        pipeline.consumer_release(first + offset)

    if stage_count:
        pl.loop(0, int(stage_count))(multiply_stage)
    return first + int(stage_count)


def _change_units(
    accumulators: Sequence[Ref], term: Term, next_term: Term | None, group: Array
) -> None:
    """A term's sums are in units of its global scales' mantissas. After the last, the unit is 1."""
    for i, accumulator in enumerate(accumulators):
        _, ratio = split_global_scale(term.get_weight(i), group)
        if next_term is not None:
            ratio /= split_global_scale(next_term.get_weight(i), group)[1]
        accumulator[...] = accumulator[...] * ratio


def _load_low_rank_fragment(window: Window) -> LoadFragment:
    """Past the rank, the other operand is zero, so the fragment repeats its columns."""
    _, width, rank = window.weight.shape
    column_count = min(rank - window.k, FRAGMENT_K)
    block = pl.ds(jnp.minimum(window.feature, width - MMA_M), MMA_M), pl.ds(window.k, column_count)
    values = plgpu.load(window.weight.at[window.group, *block], layout=WGMMA, optimized=False)
    return lambda: jnp.concatenate([values] * pl.cdiv(FRAGMENT_K, column_count), 1)[:, :FRAGMENT_K]
