"""A consumer warpgroup's view of a tile: its loop over the streamed rows, masks and stores."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access, ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.attention.spec import AttentionSpec
from pallas_kernels.sm90.attention.tile_scheduler import WorkTile
from pallas_kernels.sm90.gemm.pipeline import Pipeline
from pallas_kernels.sm90.instructions import ragged_copy
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, WGMMA
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS

PER_ROW = WGMMA.reduce(1)
MASK_COLUMNS = 8  # The narrowest slice of an accumulator.

type Chunks = list[Ref]  # The `[rows, 64]` chunks of one head.


class StreamedTile(NamedTuple):
    """One iteration's operands in SMEM. Rows past the segment's end are zero."""

    matrices: list[Chunks]
    vectors: list[Ref]
    mask: Callable[[Array], Array]  # Sets the invisible logits of `[MMA_M, tile_n]` to -inf.


class Consumer(NamedTuple):
    """The `MMA_M` resident rows that one warpgroup computes."""

    spec: AttentionSpec
    tile: WorkTile
    resident: list[Chunks]
    pipeline: Pipeline
    get_vectors: Callable[[Array], list[Ref]]
    first_iteration: Array

    @property
    def first_row(self) -> Array:
        return self.tile.first_row + MMA_M * lax.axis_index("warpgroup")

    def reduce[Carry](self, body: Callable[[StreamedTile, Carry], Carry], carry: Carry) -> Carry:
        """Folds `body` over the streamed tiles that these rows can see, in a fixed order."""
        spec, tile, pipeline = self.spec, self.tile, self.pipeline
        origin, count = spec.get_iterations(tile)
        start, end = spec.get_visible_rows(tile, self.first_row, MMA_M)
        stop = jnp.where(self.first_row < tile.segment_end, spec.count_iterations(end - origin), 0)
        first = jnp.minimum(lax.div(start - origin, spec.tiling.tile_n) * spec.group_size, stop)

        def skip(i: Array) -> None:  # Only the tile's other consumers need this stage.
            pipeline.consumer_wait(pipeline.get_stage_index(self.first_iteration + i))
            pipeline.consumer_release(self.first_iteration + i)

        def visit(i: Array, carry: Carry) -> Carry:
            index = pipeline.get_stage_index(self.first_iteration + i)
            pipeline.consumer_wait(index)
            matrices = [split_chunks(buffer.at[index]) for buffer in pipeline.buffers]
            mask = functools.partial(self._mask_logits, origin + spec.get_row_offset(i))
            carry = body(StreamedTile(matrices, self.get_vectors(index), mask), carry)
            pipeline.consumer_release(self.first_iteration + i)
            return carry

        if spec.window.left is not None:
            pl.loop(0, first)(skip)
        carry = lax.fori_loop(first, stop, visit, carry)
        pl.loop(stop, count)(skip)
        return carry

    def load_per_row(self, x: Ref, index: Array | int) -> Array:
        """Loads these rows of `x[index]`, for `x [n, R]`. Rows past the segment get its last."""
        rows = jnp.minimum(self._make_row_indices(), self.tile.segment_end - 1)
        return element_access.gather_elements(x, 0 * rows + index, rows, PER_ROW)

    def store_per_row(self, output: Ref, values: Array) -> None:
        """Stores `values [MMA_M]` in `output [heads, R]`."""
        rows = self._make_row_indices()
        rows = jnp.where(rows < self.tile.segment_end, rows, -1)
        element_access.scatter_elements(output.at[self.tile.head], rows, values, PER_ROW)

    def store(self, outputs: Sequence[Ref], results: Sequence[Sequence[Array]]) -> None:
        """Stores the chunks of each result by TMA, through the SMEM of a resident operand."""
        rows = ragged_copy.RowRange(self.first_row, self.tile.segment_end, self.tile.head)
        ptx.sync_warpgroup()  # Every warp's WGMMAs have finished reading that SMEM.
        for buffers, chunks in zip(self.resident, results, strict=False):
            for buffer, chunk in zip(buffers, chunks, strict=True):
                buffer[...] = chunk.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffers, output in zip(self.resident, outputs, strict=False):
            for i, buffer in enumerate(buffers):
                ragged_copy.start_store(output, rows, i * SWIZZLE_ELEMENTS, buffer)
        plgpu.commit_smem_to_gmem_group()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _make_row_indices(self) -> Array:
        return self.first_row + plgpu.broadcasted_iota(jnp.int32, (MMA_M,), 0, layout=PER_ROW)

    def _mask_logits(self, streamed_row: Array, logits: Array) -> Array:
        """Only tiles on an edge of the segment or of the window pay for the comparisons."""
        left, right, tile_n = self.spec.window.left, self.spec.window.right, logits.shape[1]
        diagonal, valid_count = self.first_row - streamed_row, self.tile.segment_end - streamed_row
        is_partial = valid_count < tile_n
        if right is not None:
            is_partial |= diagonal + right < tile_n - 1
        if left is not None:
            is_partial |= diagonal - left > 1 - MMA_M

        def apply_mask(logits: Array) -> Array:
            # The indices of every column would be hoisted out of the loop, and spill registers.
            row, column = (
                plgpu.broadcasted_iota(jnp.int32, (MMA_M, MASK_COLUMNS), axis, layout=WGMMA)
                for axis in range(2)
            )
            end = valid_count - column
            if right is not None:
                end = jnp.minimum(end, row - column + (diagonal + right + 1))
            start = None if left is None else row - column + (diagonal - left)

            def mask_columns(offset: int) -> Array:
                visible = end > offset if start is None else (end > offset) & (start <= offset)
                return jnp.where(visible, logits[:, offset : offset + MASK_COLUMNS], -jnp.inf)

            return jnp.concatenate(list(map(mask_columns, range(0, tile_n, MASK_COLUMNS))), axis=1)

        return lax.cond(is_partial, apply_mask, lambda logits: logits, logits)


def split_chunks(buffer: Ref) -> Chunks:
    return [buffer.at[i] for i in range(buffer.shape[0])]
