"""Vectorized copies of one row between GMEM and a warpgroup's registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access
from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref, pad_to


class RowSegment(NamedTuple):
    """The columns of a row that a warpgroup copies with one instruction."""

    start: Array | int
    vector_size: int  # columns per thread
    overlap: int = 0  # leading columns that belong to the previous segment

    @property
    def size(self) -> int:
        return WARPGROUP_SIZE * self.vector_size

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), self.vector_size)

    def load(self, matrix: Ref, row: Array) -> Array:
        return plgpu.load(matrix.at[row, pl.ds(self.start, self.size)], layout=self.layout)

    def load_or_zero(self, matrix: Ref, row: Array) -> Array:
        """`load`, which gives zeros for `row` -1."""
        return element_access.load_row_or_zero(matrix, row, self.start, self.size, self.layout)

    def store(self, matrix: Ref, row: Array, values: Array) -> None:
        matrix[row, pl.ds(self.start, self.size)] = values

    def make_zeros(self, dtype: Any) -> Array:
        return plgpu.layout_cast(jnp.zeros(self.size, dtype), self.layout)

    def mask_overlap(self, values: Array) -> Array:
        if not self.overlap:
            return values
        columns = plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout)
        return jnp.where(columns >= self.overlap, values, 0)


def get_row_segments(matrix: Ref) -> list[RowSegment]:
    """Covers a row with equal aligned segments, and a last one that ends where the row does."""
    width, itemsize = matrix.shape[1], matrix.dtype.itemsize
    limit = min(16 // itemsize, width // WARPGROUP_SIZE)
    vector_sizes = [size for size in (1, 2, 4, 8, 16) if size <= limit and width % size == 0]
    stride = vector_sizes[-1] * WARPGROUP_SIZE
    remainder = width % stride or stride
    size = next(size for size in vector_sizes if size * WARPGROUP_SIZE >= remainder)
    last = RowSegment(width - size * WARPGROUP_SIZE, size, size * WARPGROUP_SIZE - remainder)
    return [*(RowSegment(i, vector_sizes[-1]) for i in range(0, width - remainder, stride)), last]


def fold_segments[T](visit: Callable[[RowSegment, T], T], matrix: Ref, carry: T) -> T:
    """Calls `visit(segment, carry)` along a row of `matrix`, in a loop if the row is long."""
    *equal, last = get_row_segments(matrix)

    def visit_equal(i: Array, carry: T) -> T:
        return visit(equal[0]._replace(start=i * equal[0].size), carry)

    if equal:
        carry = lax.fori_loop(0, len(equal), visit_equal, carry, unroll=len(equal) < 4)
    return visit(last, carry)


def visit_segment_pairs(visit: Callable[[list[RowSegment]], None], matrix: Ref) -> None:
    """Calls `visit(segments)` along a row of `matrix`, with two segments or, at its end, one."""
    *equal, last = get_row_segments(matrix)

    def visit_equal(pair: Array) -> None:
        visit([equal[0]._replace(start=(2 * pair + i) * equal[0].size) for i in range(2)])

    if pair_count := len(equal) // 2:
        pl.loop(0, pair_count)(visit_equal)
    visit([*equal[2 * pair_count :], last])


def pad_to_warpgroup(matrix: Array) -> Array:
    """Every thread of a warpgroup needs at least one column."""
    return pad_to(matrix, max(matrix.shape[1], WARPGROUP_SIZE))
