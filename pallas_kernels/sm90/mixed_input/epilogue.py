"""Transposes a consumer's accumulators through SMEM, so that epilogues see rows of tokens."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.mixed_tiling import ROW_ALIGNMENT
from pallas_kernels.sm90.instructions import fragment_layouts, stores
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.mixed_input.weight_tiles import WeightTiles

STAGING_ROWS = 32
STAGING_PITCH = 2 * MMA_M + 8  # The padding avoids bank conflicts.


class OutputBlock(NamedTuple):
    """`[ROW_ALIGNMENT, MMA_M]` values of the result, and their position.

    A block past its group's rows or a matrix's columns loads other values, and stores nothing.
    """

    values: Array
    group: Array
    row: Array
    end_row: Array  # of the group
    column: Array
    layout: Any

    def load(self, matrix: Ref) -> Array:
        """The same block of `matrix [R, N]`."""
        block = matrix.at[self._clamp_rows(), self._clamp_columns(matrix)]
        return plgpu.load(block, layout=self.layout, optimized=False)

    def load_per_row(self, vector: Ref) -> Array:
        """The rows' values of `vector [R]`, broadcast."""
        return self._load_and_broadcast(vector.at[self._clamp_rows()], 0)

    def load_per_column(self, matrix: Ref) -> Array:
        """The columns' values in the group's row of `matrix [E, N]`, broadcast."""
        return self._load_and_broadcast(matrix.at[self.group, self._clamp_columns(matrix)], 1)

    def store(self, matrix: Ref, values: Array) -> None:
        @pl.when((self.row < self.end_row) & (self.column < matrix.shape[1]))
        def _() -> None:
            block = pl.ds(self.row, ROW_ALIGNMENT), pl.ds(self.column, MMA_M)
            stores.store_strided(values.astype(matrix.dtype), matrix.at[block], self.layout)

    def store_interleaved(self, matrix: Ref, values: Array, per_half: int) -> None:
        """Stores `fragment_layouts.interleave_columns(values, per_half)`."""
        block = self._replace(layout=fragment_layouts.get_row_major_layout(per_half, True))
        block.store(matrix, fragment_layouts.interleave_in_registers(values, per_half))

    def store_row_sums(self, sums: Ref, values: Array) -> None:
        """Stores the sums of `values` in this block's row of `sums [N / MMA_M, R]`."""
        index = lax.div(self.column, MMA_M)

        @pl.when((self.row < self.end_row) & (index < sums.shape[0]))
        def _() -> None:
            target = sums.at[index, pl.ds(self.row, ROW_ALIGNMENT)]
            stores.store_strided(values.sum(1), target, self.layout.reduce(1))

    def _clamp_rows(self) -> Any:
        return pl.ds(jnp.minimum(self.row, self.end_row - ROW_ALIGNMENT), ROW_ALIGNMENT)

    def _clamp_columns(self, matrix: Ref) -> Any:
        return pl.ds(jnp.minimum(self.column, matrix.shape[1] - MMA_M), MMA_M)

    def _load_and_broadcast(self, vector: Ref, axis: int) -> Array:
        values = plgpu.load(vector, layout=self.layout.reduce(1 - axis), optimized=False)
        broadcast = lax.broadcast_in_dim(values, self.values.shape, [axis])
        return plgpu.layout_cast(broadcast, self.layout)


def visit_blocks(
    visit: Callable[[list[OutputBlock]], None],
    accumulators: Sequence[Array],
    staging: Ref,
    tiles: WeightTiles,
    group: Array,
    rows: tuple[Array, Array],
    columns: Sequence[Array],
) -> None:
    """Calls `visit` on the blocks of each `STAGING_ROWS` of two `accumulators [MMA_M, tokens]`.

    The blocks come in pairs, one of each accumulator.
    """
    per_half, token_count = tiles.values_per_half, accumulators[0].shape[1]
    layout = fragment_layouts.get_row_major_layout(per_half)
    staged_layout = fragment_layouts.get_row_major_layout(per_half, tiles.transposed)
    offset, warp_stride = (16, 32) if tiles.shares_words else (MMA_M, 16)

    def load_block(index: int, first: int, row: int) -> OutputBlock:
        source = staging.at[pl.ds(row, ROW_ALIGNMENT), pl.ds(index * MMA_M, MMA_M)]
        values = plgpu.load(source, layout=staged_layout, optimized=False)
        if tiles.transposed:
            values = fragment_layouts.deinterleave_in_registers(values, per_half)
        return OutputBlock(values, group, rows[0] + first + row, rows[1], columns[index], layout)

    for first in range(0, token_count, STAGING_ROWS):
        count = min(STAGING_ROWS, token_count - first)
        ptx.sync_warpgroup()
        for i, values in enumerate(accumulators):
            part = values[:, first : first + count]
            stores.store_transposed(part, staging, i * offset, warp_stride)
        ptx.sync_warpgroup()
        starts = range(0, count, ROW_ALIGNMENT)
        visit([load_block(i, first, row) for row in starts for i in range(2)])


def store_blocks(_: None, output: Ref, blocks: list[OutputBlock]) -> None:
    """The default epilogue."""
    for block in blocks:
        block.store(output, block.values)
