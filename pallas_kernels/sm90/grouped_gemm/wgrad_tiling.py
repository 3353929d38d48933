"""Tiles wgrad, with split-K and half tiles, so that few or uneven groups still occupy every SM.

A tile's rows are columns of A, and its K iterations run along one group's rows.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.group_offsets import TILE_M
from pallas_kernels.sm90.gemm.tiling import M_SLICES, WorkTile, choose_tile_n
from pallas_kernels.sm90.instructions.cluster import get_cluster_count
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M

SPLIT_K_COST = 8  # The cost of storing and reducing one partial sum, in K iterations.
HALVING_THRESHOLD = 0.9  # Halving helps only tiles longer than this fraction of the ideal time.


@dataclasses.dataclass(frozen=True)
class WgradTiling:
    """The tiles of `b_count` results `[group_count, m, n]`, concatenated along N."""

    group_count: int
    row_count: int
    m: int
    n: int
    b_count: int
    tile_k: int

    @property
    def tile_n(self) -> int:
        return choose_tile_n(self.n)

    @property
    def m_tiles(self) -> int:
        return pl.cdiv(self.m, TILE_M)

    @property
    def n_tiles(self) -> int:
        return self.b_count * pl.cdiv(self.n, self.tile_n)

    @property
    def tile_count(self) -> int:
        """The number of tiles, unless they are halved."""
        return self.group_count * self.split_k * self.m_tiles * self.n_tiles

    @functools.cached_property
    def split_k(self) -> int:
        """The number of K splits of each group that minimizes waves times the cost of a tile."""
        tiles, clusters = self.group_count * self.m_tiles * self.n_tiles, get_cluster_count()
        if tiles > 2 * clusters:
            return 1
        k = self._group_k_iterations
        candidates = range(1, min(k // SPLIT_K_COST, clusters) + 2)
        return min(candidates, key=lambda s: pl.cdiv(s * tiles, clusters) * (k / s + SPLIT_K_COST))

    @property
    def expected_k_iterations(self) -> int:
        return self._group_k_iterations // self.split_k

    def split_offsets(self, row_offsets: Array) -> Array:
        """The row offsets of the `group_count * split_k` splits, from those of the groups."""
        return split_groups(row_offsets, self.split_k, self.tile_k)

    def reduce_split_k(self, partials: Array) -> Array:
        return reduce_split_k(partials, self.split_k)

    def count_tiles(self, max_group_size: Ref) -> Array:
        return jnp.int32(self.tile_count) << self._is_halved(max_group_size)

    def locate_tile(self, max_group_size: Ref, tile_index: Array) -> tuple[Array, Array, Array]:
        """A tile's `group`, its index among that group's tiles, and the number of those."""
        halved, count = self._is_halved(max_group_size), self.m_tiles * self.n_tiles
        group = lax.div(tile_index >> halved, count)
        return group, tile_index - ((group * count) << halved), jnp.int32(count) << halved

    def get_tile(self, offsets: Ref, max_group_size: Ref, tile_index: Array) -> WorkTile:
        """`offsets` come from `split_offsets`, and the tile's `group` is an index into them."""
        halved = self._is_halved(max_group_size)
        group, index_in_group = _divmod(tile_index >> halved, self.m_tiles * self.n_tiles)
        # Concurrent tiles should share operands, so the shorter dimension varies fastest.
        if self.m_tiles < self.n_tiles:
            n_index, m_index = _divmod(index_in_group, self.m_tiles)
        else:
            m_index, n_index = _divmod(index_in_group, self.n_tiles)
        row = m_index * TILE_M + (tile_index & halved) * (TILE_M // 2)
        m_slices = jnp.minimum(lax.div(self.m - row, MMA_M), M_SLICES - 2 * halved)
        is_valid = m_slices > 0
        k_iterations = jnp.where(
            is_valid, lax.div(offsets[group + 1] - offsets[group], self.tile_k), 0
        )
        return WorkTile(m_slices, k_iterations, group, row, n_index * self.tile_n)

    def locate_column(self, tile: WorkTile) -> tuple[Array, Array]:
        """The index of the B operand of `tile`, and the tile's first column in it."""
        return _divmod(tile.column, self.n_tiles // self.b_count * self.tile_n)

    @property
    def _group_k_iterations(self) -> int:
        return max(self.row_count // self.tile_k // self.group_count - 1, 1)

    def _is_halved(self, max_group_size: Ref) -> Array:
        """1 if the largest group would occupy too few clusters for too long, and otherwise 0.

        Tiles then have two M slices. There are twice as many, and each takes 0.64 of the time.
        """
        occupancy = self.split_k * self.m_tiles * self.n_tiles / get_cluster_count()
        if occupancy > 0.5:
            return jnp.int32(0)
        # The group must also be over twice the mean size.
        limit = int(self.row_count * max(HALVING_THRESHOLD * occupancy, 2 / self.group_count))
        return (max_group_size[0] > min(limit, self.row_count)).astype(jnp.int32)


def split_groups(row_offsets: Array, split_k: int, tile_k: int) -> Array:
    """The row offsets of `split_k` splits of each group, each a whole number of K tiles."""
    if split_k == 1:
        return row_offsets
    k_iterations = jnp.diff(row_offsets) // tile_k
    lengths = (k_iterations + split_k - 1) // split_k * tile_k
    starts = row_offsets[:-1, None] + lengths[:, None] * jnp.arange(split_k, dtype=jnp.int32)[None]
    return jnp.append(jnp.minimum(starts, row_offsets[1:, None]), row_offsets[-1])


def reduce_split_k(partials: Array, split_k: int) -> Array:
    """Sums each group's `split_k` consecutive results."""
    if split_k == 1:
        return partials
    by_group = partials.reshape(-1, split_k, *partials.shape[1:])
    return by_group.sum(1, dtype=jnp.float32).astype(partials.dtype)


def _divmod(index: Array, size: int) -> tuple[Array, Array]:
    return lax.div(index, size), lax.rem(index, size)
