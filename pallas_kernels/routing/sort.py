"""A stable counting sort of assignments by expert, in two kernels: histogram, then scatter.

Each warp owns a chunk of consecutive assignments, and a counter for each expert. Counting from zero
gives its histogram. Counting again, from the prefix sums of the histograms, gives the rows. With
few assignments the first kernel is skipped, and each CTA counts all of them itself.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access, launch, ptx
from pallas_kernels.common.launch import WARP_SIZE, WARPGROUP_SIZE, Ref, round_up
from pallas_kernels.interface.group_offsets import GROUP_ALIGNMENT, TILE_M, GroupOffsets
from pallas_kernels.interface.mlp_operands import AssignmentMap
from pallas_kernels.routing.warp_rows import ROW_PER_WARP, WARP_COUNT

BATCH_SIZE = 16 * WARP_SIZE  # assignments that a warp loads at once
MAX_ONE_KERNEL_ASSIGNMENTS = 4096


@functools.partial(jax.jit, static_argnames=("num_experts", "row_count", "alignment", "tile_m"))
def sort_assignments(
    expert_ids: Array,
    num_experts: int,
    row_count: int,
    alignment: int = GROUP_ALIGNMENT,
    tile_m: int = TILE_M,
) -> AssignmentMap:
    """Sorts `expert_ids [T, K]` into groups of rows. An id outside `[0, E)` gets no row.

    Each group is padded to a multiple of `alignment`, a power of two, and then divided into tiles
    of `tile_m` rows.
    """
    ids = expert_ids.reshape(1, -1)
    cta_count = pl.cdiv(ids.size, WARP_COUNT * _get_chunk_size(ids.size))
    # More CTAs fill the experts' padding rows sooner, but each has a histogram to count or to sum.
    cta_count = max(cta_count, min(num_experts, 128 if ids.size <= 1024 else 32))
    width, offset_count = (round_up(n, WARPGROUP_SIZE) for n in (num_experts, num_experts + 1))
    is_one_kernel = ids.size <= MAX_ONE_KERNEL_ASSIGNMENTS
    histograms = [] if is_one_kernel else _compute_histograms(ids, cta_count, num_experts)

    def body(ids: Ref, histograms: list[Ref], output: Any, counters: Ref, *smem: Ref) -> None:
        cta, (totals, *scans), groups = lax.axis_index("cta"), smem, output.groups
        if is_one_kernel:
            prefix, by_warp, counts = _count_all_assignments(ids, counters, num_experts)
        else:
            prefix, counts = _sum_histograms(histograms[1], cta)
            by_warp = [_load_vector(histograms[0].at[cta, warp]) for warp in range(WARP_COUNT)]
        totals[...] = counts
        offsets, tile_offsets = _compute_offsets(counts, scans, alignment, tile_m)
        first_rows = _load_vector(offsets.at[:width]) + prefix
        for warp, count in enumerate(by_warp):
            counters[pl.ds(warp * width, width)] = first_rows
            first_rows += count

        def store_maps(assignments: Array, rows: Array) -> None:
            element_access.scatter_elements(output.pair_rows, assignments, rows, ROW_PER_WARP)
            element_access.scatter_elements(output.row_pairs, rows, assignments, ROW_PER_WARP)

        _rank_assignments(ids, counters, num_experts, store_maps)

        @pl.loop(cta, num_experts, step=cta_count)
        def _(expert: Array) -> None:
            _fill_range(output.row_pairs, offsets[expert] + totals[expert], offsets[expert + 1], -1)
            _fill_range(groups.tile_groups, tile_offsets[expert], tile_offsets[expert + 1], expert)

        rows_per_cta = pl.cdiv(row_count, cta_count)
        end = jnp.minimum((cta + 1) * rows_per_cta, row_count)
        _fill_range(
            output.row_pairs, jnp.maximum(cta * rows_per_cta, offsets[num_experts]), end, -1
        )

        @pl.when(cta == cta_count - 1)
        def _() -> None:
            groups.max_group_size[0] = (counts.max() + alignment - 1) & -alignment
            indices, layout = _make_iota(offset_count), _get_layout(offset_count)
            indices = jnp.where(indices <= num_experts, indices, -1)
            for target, source in zip(groups[:2], (offsets, tile_offsets), strict=True):
                values = _load_vector(source.at[:offset_count])
                element_access.scatter_elements(target, indices, values, layout)

    groups = jax.eval_shape(
        lambda sizes: GroupOffsets.from_sizes(sizes, row_count, tile_m), _int32(num_experts)
    )
    output = AssignmentMap(groups, _int32(ids.size), _int32(row_count))
    smem = [(WARP_COUNT + 2) * width, width, *[4 * width + WARPGROUP_SIZE] * 2]
    [result] = _make_kernel("sort_scatter", body, cta_count, [output], smem)(ids, histograms)
    return result._replace(pair_rows=result.pair_rows.reshape(expert_ids.shape))


def _get_chunk_size(assignment_count: int) -> int:
    """The number of assignments that each warp owns."""
    size = round_up(pl.cdiv(assignment_count, WARP_COUNT * launch.get_sm_count()), WARP_SIZE)
    return round_up(size, BATCH_SIZE) if size > BATCH_SIZE else size


def _compute_histograms(ids: Array, cta_count: int, num_experts: int) -> list[Array]:
    """Counts each expert's assignments in each warp's chunk, and in each CTA's."""
    width = round_up(num_experts, WARPGROUP_SIZE)

    def body(ids: Ref, by_warp: Ref, by_cta: Ref, counters: Ref) -> None:
        cta = lax.axis_index("cta")
        counters[...] = _make_iota(WARP_COUNT * width) * 0
        _rank_assignments(ids, counters, num_experts, lambda *_: None)
        ptx.sync_warpgroup()
        counts = [_load_vector(counters.at[pl.ds(i * width, width)]) for i in range(WARP_COUNT)]
        for warp, count in enumerate(counts):
            by_warp[cta, warp] = count
        by_cta[cta] = sum(counts[1:], counts[0])

    outputs = [_int32(cta_count, WARP_COUNT, width), _int32(cta_count, width)]
    return _make_kernel("sort_count", body, cta_count, outputs, [WARP_COUNT * width])(ids)


def _count_all_assignments(
    ids: Ref, counters: Ref, num_experts: int
) -> tuple[Array, list[Array], Array]:
    """Each expert's count in the CTAs before this one, in each of its warps, and in all CTAs."""
    size, width = round_up(ids.shape[1], WARPGROUP_SIZE), round_up(num_experts, WARPGROUP_SIZE)
    flat, layout = _make_iota(size), _get_layout(size)
    clamped = jnp.minimum(flat, ids.shape[1] - 1)
    experts = element_access.gather_elements(ids, flat * 0, clamped, layout)
    counters[...] = _make_iota(counters.shape[0]) * 0
    ptx.sync_warpgroup()
    warps = lax.div(flat, _get_chunk_size(ids.shape[1])) - lax.axis_index("cta") * WARP_COUNT
    indices = (jnp.clip(warps, -1, WARP_COUNT) + 1) * width + experts
    valid = (flat == clamped) & (experts >= 0) & (experts < num_experts)
    element_access.add_to_counters(counters, jnp.where(valid, indices, -1), layout)
    ptx.sync_warpgroup()
    counts = [_load_vector(counters.at[pl.ds(i * width, width)]) for i in range(WARP_COUNT + 2)]
    return counts[0], counts[1:-1], sum(counts[1:], counts[0])


def _rank_assignments(
    ids: Ref, counters: Ref, num_experts: int, visit: Callable[[Array, Array], None]
) -> None:
    """Counts this CTA's assignments, and calls `visit(assignments, old_counts)` on each batch."""
    assignment_count, chunk_size, layout = ids.shape[1], _get_chunk_size(ids.shape[1]), ROW_PER_WARP
    shape = WARP_COUNT, min(chunk_size, BATCH_SIZE)
    warps, offsets = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=layout) for i in (0, 1))
    ptx.sync_warpgroup()

    @pl.loop(0, chunk_size, step=shape[1])
    def _(start: Array) -> None:
        flat = (warps + lax.axis_index("cta") * WARP_COUNT) * chunk_size + start + offsets
        valid = (flat >= 0) & (flat < assignment_count)  # The last indices may overflow.
        experts = element_access.gather_elements(
            ids, offsets * 0, jnp.where(valid, flat, 0), layout
        )
        indices = experts + warps * round_up(num_experts, WARPGROUP_SIZE)
        indices = jnp.where(valid & (experts >= 0) & (experts < num_experts), indices, -1)
        assignments = jnp.where(valid, flat, -1)
        visit(assignments, element_access.fetch_and_increment(counters, indices, layout))


def _sum_histograms(by_cta: Ref, cta: Array) -> tuple[Array, Array]:
    """Each expert's count in the CTAs before `cta`, and in all CTAs."""
    cta_count, width = by_cta.shape
    in_flight = min(cta_count, max(64 * WARPGROUP_SIZE // width, 1))

    def add_batch(batch: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        prefix, total = sums
        for other in (batch * in_flight + i for i in range(in_flight)):
            count = _load_vector(by_cta.at[jnp.minimum(other, cta_count - 1)])
            prefix += jnp.where(other < cta, count, 0)
            total += jnp.where(other < cta_count, count, 0)
        return prefix, total

    return lax.fori_loop(0, pl.cdiv(cta_count, in_flight), add_batch, (_make_iota(width) * 0,) * 2)


def _compute_offsets(counts: Array, scans: Sequence[Ref], alignment: int, tile_m: int) -> list[Ref]:
    """Returns the exclusive prefix sums of the padded row counts and of the tile counts, in SMEM.

    It is a Hillis-Steele scan. Each of `scans` has two buffers, which both follow `width` zeros.
    """
    width, sizes = len(counts), (counts + alignment - 1) & -alignment
    sums = [sizes, lax.div(sizes + (tile_m - 1), tile_m)]
    step_count = (width - 1).bit_length()
    for scan, start in itertools.product(scans, (0, 2 * width)):
        scan[pl.ds(start, width)] = counts * 0
    for step in range(step_count + 1):
        start = width + step % 2 * 2 * width
        for scan, values in zip(scans, sums, strict=True):
            scan[pl.ds(start, width)] = values
        ptx.sync_warpgroup()
        if step < step_count:
            earlier = (_load_vector(scan.at[pl.ds(start - 2**step, width)]) for scan in scans)
            sums = list(map(operator.add, sums, earlier))
    return [scan.at[pl.ds(start - 1, width + WARPGROUP_SIZE)] for scan in scans]


def _fill_range(target: Ref, start: Array, end: Array, value: Array | int) -> None:
    @pl.loop(start, end, step=WARPGROUP_SIZE)
    def _(first: Array) -> None:
        indices = _make_iota(WARPGROUP_SIZE) + first
        values, layout = jnp.full(WARPGROUP_SIZE, value, jnp.int32), _get_layout(WARPGROUP_SIZE)
        element_access.scatter_elements(
            target, jnp.where(indices < end, indices, -1), values, layout
        )


def _make_kernel(name: str, body: Any, cta_count: int, outputs: Any, smem_sizes: list[int]) -> Any:
    smem = [plgpu.SMEM((size,), jnp.int32) for size in smem_sizes]
    grid = {"grid": (cta_count,), "grid_names": ("cta",)}
    return launch.make_kernel(name, body, out_type=outputs, scratch_types=smem, **grid)


def _int32(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _get_layout(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), 1)


def _make_iota(size: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=_get_layout(size))


def _load_vector(ref: Ref) -> Array:
    return plgpu.load(ref, layout=_get_layout(ref.shape[0]))
