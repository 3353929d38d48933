"""The grouped GEMM with ragged M: each group of rows times its weight, for fprop and dgrad."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref, round_up
from pallas_kernels.interface.group_offsets import TILE_M, GroupOffsets
from pallas_kernels.sm90.gemm.epilogue import (
    DEFAULT_STAGING_SHAPE,
    SUBTILE_N,
    Epilogue,
    OutputFragment,
)
from pallas_kernels.sm90.gemm.gemm_spec import AcquireStage, Gathered, GemmSpec
from pallas_kernels.sm90.gemm.mainloop import run_gemm
from pallas_kernels.sm90.gemm.pipeline import Stage
from pallas_kernels.sm90.gemm.tiling import CONSUMER_COUNT, WorkTile, choose_tile_n, get_m_slice
from pallas_kernels.sm90.instructions import gather_copy
from pallas_kernels.sm90.instructions.fragment_layouts import (
    MMA_M,
    broadcast_per_row,
    load_per_column,
    load_per_row,
)
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS, get_tile_k

GROUP_M = 16  # Tile rasterization: this many M tiles use each B tile in turn, while it is in L2.
FP8_PROMOTION_INTERVAL = 32  # K iterations. Weights have both signs, so the error is about 0.1%.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmOperands:
    """`a [R, D]` times each of `bs [E, D, N]`, or `[E, N, D]` if `b_k_major`.

    In FP8, the result is multiplied by `b_scales`, `[E, N]` or `[E]`, and by any `a_scales [R]`.
    A `width` replaces N: it crops the result, or extends it with zeros.
    """

    a: Array | Gathered
    bs: tuple[Array, ...]
    output_dtype: Any = dataclasses.field(metadata={"static": True})
    b_k_major: bool = dataclasses.field(default=False, metadata={"static": True})
    a_scales: Array | None = None
    b_scales: Array | None = None
    tile_n_multiple: int = dataclasses.field(default=SWIZZLE_ELEMENTS, metadata={"static": True})
    width: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def is_fp8(self) -> bool:
        return self.b_scales is not None

    @property
    def output_shape(self) -> tuple[int, int]:
        n = self.width or self.bs[0].shape[1 if self.b_k_major else 2]
        return self.a.shape[0], round_up(n, SWIZZLE_ELEMENTS)

    @property
    def k_iterations(self) -> int:
        return self.a.shape[1] // get_tile_k(self.bs[0].dtype)

    @property
    def tile_n(self) -> int:
        return choose_tile_n(self.output_shape[1], len(self.bs), self.tile_n_multiple)


def as_gathered(rows: Array | Gathered) -> Gathered:
    """`rows` for a producer that only gathers."""
    if isinstance(rows, Gathered):
        return rows
    return Gathered(rows, jnp.arange(len(rows), dtype=jnp.int32))


def run_grouped_gemm(
    name: str,
    groups: GroupOffsets,
    gemms: Sequence[GemmOperands],
    make_epilogue: Callable[[Any, Any, OutputFragment], Epilogue],
    epilogue_inputs: Any,
    output_shapes: Any,
    *,
    staging_shape: tuple[int, int, int] = DEFAULT_STAGING_SHAPE,
) -> Any:
    """Sums `gemms`, which have equal output shapes and scales, in one accumulator.

    It calls `make_epilogue(epilogue_inputs, outputs, fragment)` on each M slice. A's width is a
    multiple of `tile_k`, and B's axes are aligned. Groups beyond the last weight give zero.
    """
    first, bs = gemms[0], gemms[0].bs
    weight_count, tile_k, tile_n = len(bs[0]), get_tile_k(bs[0].dtype), first.tile_n
    n_tiles = pl.cdiv(first.output_shape[1], tile_n)
    *first_ks, k_iterations = itertools.accumulate((g.k_iterations for g in gemms), initial=0)

    def get_tile(inputs: Any, tile_index: Array) -> WorkTile:
        tile = _rasterize_tile(inputs[0], tile_index, n_tiles, tile_n, k_iterations)
        if groups.group_count == weight_count:
            return tile
        return tile._replace(
            k_iterations=jnp.where(tile.group < weight_count, tile.k_iterations, 0)
        )

    def load_gemm(gemm: GemmOperands, tile: WorkTile, acquire: AcquireStage, first_k: int) -> None:
        load_a = _make_a_loader(gemm.a, tile)

        @pl.loop(0, jnp.minimum(tile.k_iterations, gemm.k_iterations))
        def _(k: Array) -> None:
            stage = acquire(first_k + k)
            start = (tile.column, k * tile_k) if gemm.b_k_major else (k * tile_k, tile.column)
            for i, b in enumerate(gemm.bs):
                stage.load_weight_tile(b, (tile.group, *start), stage.buffers[1].at[i])
            load_a(stage, k * tile_k)

    def load_tile(inputs: Any, tile: WorkTile, acquire: AcquireStage) -> None:
        for gemm, first_k in zip(inputs[1], first_ks, strict=True):
            load_gemm(gemm, tile, acquire, first_k)

    needs_promotion = first.is_fp8 and k_iterations > FP8_PROMOTION_INTERVAL
    spec = GemmSpec(
        name=name,
        operand_dtype=bs[0].dtype,
        output_dtype=first.output_dtype,
        count_tiles=lambda inputs: inputs[0].tile_offsets[groups.group_count] * n_tiles,
        get_tile=get_tile,
        load_tile=load_tile,
        producer_arrivals=len(bs) + (1 if isinstance(first.a, Gathered) else CONSUMER_COUNT),
        make_epilogue=lambda inputs, outputs, fragment: make_epilogue(inputs[2], outputs, fragment),
        expected_k_iterations=k_iterations,
        tile_n=tile_n,
        has_gathers=isinstance(first.a, Gathered),
        b_count=len(bs),
        b_k_major=first.b_k_major,
        staging_shape=staging_shape,
        load_scales=lambda inputs, tile, m_slice: _load_scales(inputs[1][0], tile, m_slice),
        promotion_interval=FP8_PROMOTION_INTERVAL if needs_promotion else None,
    )
    return run_gemm(spec, (groups, tuple(gemms), epilogue_inputs), output_shapes)


def sum_grouped_gemms(name: str, groups: GroupOffsets, gemms: list[GemmOperands]) -> Array:
    """`run_grouped_gemm` with one B in each of `gemms`, and the default epilogue: `[R, N]`."""

    def make_epilogue(_: None, output: Ref, fragment: OutputFragment) -> Epilogue:
        store = functools.partial(store_columns, fragment, output)
        return lambda interleaver: fragment.store_subtiles(interleaver, store)

    output_shape = jax.ShapeDtypeStruct(gemms[0].output_shape, gemms[0].output_dtype)
    return run_grouped_gemm(name, groups, gemms, make_epilogue, None, output_shape)


def store_columns(fragment: OutputFragment, output: Ref, buffer: Ref, offset: int) -> None:
    """Starts the TMA store of `buffer`, the tile's columns from `offset`, to `output [R, N]`."""
    columns = pl.ds(fragment.tile.column + offset, buffer.shape[1])
    fragment.store_tma(buffer, output.at[fragment.rows, columns])


def _rasterize_tile(
    groups: GroupOffsets, tile_index: Array, n_tiles: int, tile_n: int, k_iterations: int
) -> WorkTile:
    """Orders tiles by group, then by set of `GROUP_M` M tiles, then by N, then by M."""
    group = groups.tile_groups[lax.div(tile_index, n_tiles)]
    start, end = groups.tile_offsets[group], groups.tile_offsets[group + 1]
    index_in_group = tile_index - start * n_tiles
    first_m = lax.div(index_in_group, GROUP_M * n_tiles) * GROUP_M
    index, m_tiles = index_in_group - first_m * n_tiles, jnp.minimum(end - start - first_m, GROUP_M)
    row = groups.row_offsets[group] + (first_m + lax.rem(index, m_tiles)) * TILE_M
    m_slices = lax.div(groups.row_offsets[group + 1] - row, MMA_M)
    return WorkTile(m_slices, jnp.int32(k_iterations), group, row, lax.div(index, m_tiles) * tile_n)


def _load_scales(gemm: GemmOperands, tile: WorkTile, m_slice: Array) -> list[Array]:
    if (b_scales := gemm.b_scales) is None:
        return []

    def load_row_scales(factor: Array | float) -> Array:
        scales = load_per_row(gemm.a_scales, tile.get_first_row(m_slice)) * factor
        return broadcast_per_row(scales, len(gemm.bs) * gemm.tile_n)

    def load_column_scales(offset: int) -> Array:
        # Out-of-bounds columns are not stored, so they may get any scale.
        column = jnp.minimum(tile.column + offset, gemm.output_shape[1] - SUBTILE_N)
        return load_per_column(b_scales.at[tile.group], column, SUBTILE_N)

    if b_scales.ndim == 1:
        return [load_row_scales(b_scales[tile.group])]
    subtiles = [load_column_scales(offset) for offset in range(0, gemm.tile_n, SUBTILE_N)]
    column_scales = jnp.concatenate(subtiles * len(gemm.bs), 1)
    return [column_scales] if gemm.a_scales is None else [column_scales, load_row_scales(1)]


def _make_a_loader(a: Any, tile: WorkTile) -> Callable[[Stage, Array], None]:
    """Returns `load(stage, column)`, which starts loading one K tile of this CTA's M slices."""
    m_slices = [get_m_slice(consumer) for consumer in range(CONSUMER_COUNT)]
    first_rows = [tile.get_first_row(m_slice) for m_slice in m_slices]

    def load_tma(stage: Stage, column: Array) -> None:
        columns = pl.ds(column, get_tile_k(a.dtype))
        for consumer, row in enumerate(first_rows):
            stage.load_tma(a.at[pl.ds(row, MMA_M), columns], stage.buffers[0].at[consumer])

    if not isinstance(a, Gathered):
        return load_tma
    row_indices = [gather_copy.load_row_indices(a.rows, row) for row in first_rows]

    def gather(stage: Stage, column: Array) -> None:
        for consumer, m_slice in enumerate(m_slices):
            target, is_valid = stage.buffers[0].at[consumer], m_slice < tile.valid_m_slices
            stage.gather_rows(a.matrix, row_indices[consumer], column, target, when=is_valid)
        stage.commit_gathers()

    return gather
