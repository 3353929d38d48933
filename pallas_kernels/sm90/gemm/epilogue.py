"""The finished accumulator as an epilogue receives it, and its stores through SMEM."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.gemm.epilogue_interleaver import EpilogueInterleaver
from pallas_kernels.sm90.gemm.tiling import WorkTile
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M

type Epilogue = Callable[[EpilogueInterleaver], None]

SUBTILE_N = 64  # columns of an epilogue subtile
DEFAULT_STAGING_SHAPE = (2, MMA_M, SUBTILE_N)  # It fits beside four of the widest pipeline stages.


class OutputFragment(NamedTuple):
    """A consumer's M slice of a finished tile."""

    values: Array  # [MMA_M, b_count * tile_n], rounded to 16 bits, in registers
    tile: WorkTile
    m_slice: Array
    staging: Ref  # [buffers, rows, columns] of SMEM, private to this consumer

    @property
    def is_valid(self) -> Array:
        """If False, `values` are undefined, and must not be stored."""
        return self.m_slice < self.tile.valid_m_slices

    @property
    def rows(self) -> pl.Slice:
        return pl.ds(self.tile.get_first_row(self.m_slice), MMA_M)

    def write_to_smem(self, *values: Array, transposed: bool = False, index: int = 0) -> list[Ref]:
        """Writes each of `values` to a staging buffer, ready for a TMA store.

        Single values that get one TMA store each may pass `index` 0, 1, 2... They then rotate
        through the buffers, and do not wait for the latest store.
        """
        count = self.staging.shape[0]
        buffers = [self.staging.at[(index + i) % count] for i in range(len(values))]
        plgpu.wait_smem_to_gmem(count - 1 if index else 0, wait_read_only=True)
        for buffer, value in zip(buffers, values, strict=True):
            target = buffer.transpose((1, 0)) if transposed else buffer
            target[...] = value
        plgpu.commit_smem()
        return buffers

    def store_tma(self, buffer: Ref, target: Ref, when: Array | bool = True) -> None:
        """Starts a TMA store of a staging `buffer`, if this M slice is valid."""
        pl.when(self.is_valid & when)(lambda: plgpu.copy_smem_to_gmem(buffer, target))

    def store_subtiles(
        self,
        interleaver: EpilogueInterleaver,
        store: Callable[[Ref, int], None],
        transposed: bool = False,
        end_fraction: float = 1,
    ) -> None:
        """The default epilogue: stages each subtile in SMEM, and calls `store(buffer, offset)`."""
        width = self.values.shape[1]
        for index, offset in enumerate(range(0, width, SUBTILE_N)):  # A loop slows short tiles.
            interleaver.advance_to(end_fraction * offset / width)
            subtile = self.values[:, offset : offset + SUBTILE_N]
            [buffer] = self.write_to_smem(subtile, transposed=transposed, index=index)
            store(buffer, offset)

    def visit_subtiles(
        self,
        visit: Callable[[EpilogueInterleaver, Any, list[Array]], None],
        tile_n: int,
        eager_columns: int,
        start_fraction: float = 0,
    ) -> Epilogue:
        """Calls `visit(interleaver, offset, subtiles)`, with one subtile for each B operand.

        The first `eager_columns` are visited now, and the rest by a loop in the returned epilogue.
        """
        deferred_columns = tile_n - eager_columns

        def slice_each(offset: int, width: int) -> list[Array]:
            starts = range(offset, self.values.shape[1], tile_n)
            return [self.values[:, start : start + width] for start in starts]

        def visit_next(interleaver: EpilogueInterleaver, i: Any, rest: list[Array]) -> list[Array]:
            visit(interleaver, eager_columns + i * SUBTILE_N, [v[:, :SUBTILE_N] for v in rest])
            if deferred_columns == SUBTILE_N:
                return rest
            # Registers cannot be indexed dynamically, so the remaining subtiles shift left.
            return [jnp.concatenate([v[:, SUBTILE_N:], v[:, -SUBTILE_N:]], 1) for v in rest]

        def run_epilogue(interleaver: EpilogueInterleaver) -> None:
            if deferred_columns:
                rest = slice_each(eager_columns, deferred_columns)
                interleaver.run_loop(
                    deferred_columns // SUBTILE_N, visit_next, rest, start_fraction
                )

        for offset in range(0, eager_columns, SUBTILE_N):
            visit(EpilogueInterleaver.make_idle(), offset, slice_each(offset, SUBTILE_N))
        return run_epilogue
