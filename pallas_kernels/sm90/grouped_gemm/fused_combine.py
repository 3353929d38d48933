"""A memory-bound `combine`, overlapped with the K iterations of a compute-bound GEMM.

Each tile owns a range of tokens, in proportion to its K iterations. So the tile scheduler balances
the combine too, and a cluster that starts late has no tokens of its own to reduce.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref
from pallas_kernels.dispatch.dispatch_combine import load_rows, sum_rows
from pallas_kernels.dispatch.row_segments import get_row_segments
from pallas_kernels.sm90.gemm.epilogue_interleaver import EpilogueInterleaver
from pallas_kernels.sm90.gemm.tiling import M_SLICES, get_m_slice
from pallas_kernels.sm90.grouped_gemm.wgrad_tiling import WgradTiling

MAX_TOP_K = 8  # One segment of each of a token's rows is held in registers.
EPILOGUE_FRACTION = 0.1  # The fraction of a tile's time reserved for storing the previous tile.


class FusedCombine(NamedTuple):
    """The arguments of an unweighted `combine`. Refs inside a kernel."""

    rows: Array
    pair_rows: Array

    def can_overlap(self, tiling: WgradTiling, k_iterations: int) -> bool:
        """Whether `k_iterations` of each tile are enough to hide the combine."""
        token_count, top_k = self.pair_rows.shape
        if not token_count or top_k > MAX_TOP_K or self.rows.shape[1] < WARPGROUP_SIZE:
            return False
        tokens_per_consumer = pl.cdiv(token_count, tiling.tile_count * M_SLICES)
        return tokens_per_consumer * len(get_row_segments(self.rows)) <= k_iterations // 2

    def run(
        self, output: Ref, interleaver: EpilogueInterleaver, tokens: tuple[Array, Array]
    ) -> None:
        """Reduces the range `tokens`. WGMMAs are issued while its loads are in flight."""
        (token_count, top_k), segments = self.pair_rows.shape, get_row_segments(self.rows)
        start, end = tokens

        def load_indices(token: Array) -> list[Array]:
            return [self.pair_rows[jnp.minimum(token, token_count - 1), k] for k in range(top_k)]

        def reduce_token(i: Array, indices: list[Array]) -> list[Array]:
            next_indices = load_indices(start + i + 1)
            for j, segment in enumerate(segments):
                values = load_rows(segment, self.rows, indices)
                issue_step(1 + i * len(segments) + j)
                segment.store(output, start + i, sum_rows(values).astype(output.dtype))
            return next_indices

        indices = load_indices(start)
        issue_step = interleaver.divide_remainder(1 + (end - start) * len(segments))
        issue_step(0)
        lax.fori_loop(0, end - start, reduce_token, indices)


def assign_tokens(
    token_count: int,
    tiling: WgradTiling,
    offsets: Ref,
    max_group_size: Ref,
    interleaver: EpilogueInterleaver,
    tile_index: Array,
) -> tuple[Array, Array]:
    """This consumer's range of tokens in a tile. It is empty for an index beyond the last tile.

    Groups divide the tokens by their rows, with the unused rows counted equally for all of them.
    """
    group_count = offsets.shape[0] - 1
    group, index_in_group, tiles_per_group = tiling.locate_tile(max_group_size, tile_index)
    rows = [offsets[jnp.minimum(index, group_count)] for index in (group, group + 1, group_count)]
    interleaver.advance_by(1)  # It hides those loads, and the arithmetic below.
    padding = lax.div(tiling.row_count - rows[2], group_count)

    def get_first_token(group: Array, row: Array) -> Array:
        # The int32 product could overflow. Rounding is monotonic, so the ranges stay disjoint.
        position = (row + group * padding).astype(jnp.float32)
        token = (position * (token_count / tiling.row_count)).astype(jnp.int32)
        return jnp.where(group < group_count, jnp.minimum(token, token_count), token_count)

    first = get_first_token(group, rows[0])
    count, consumer_count = get_first_token(group + 1, rows[1]) - first, tiles_per_group * M_SLICES
    consumer = index_in_group * M_SLICES + get_m_slice(lax.axis_index("warpgroup"))
    quotient = lax.div(count, consumer_count)
    remainder = count - quotient * consumer_count
    start = first + consumer * quotient + jnp.minimum(consumer, remainder)
    return start, start + quotient + (consumer < remainder).astype(jnp.int32)
