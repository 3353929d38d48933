"""A row order in which one batched matmul computes nearly all of a grouped matmul.

The buffer is `[E, blocks_per_bucket, block_size]` rows, flattened. Each group fills its own bucket
from the start. The blocks that do not fit there are *overflow blocks*, and are stored in the unused
blocks of other buckets, as in a hash table with open addressing. The buffer has enough blocks for
any group sizes, so nothing is dropped.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jmoe.core import validation
from jmoe.ops.common.chunks import get_chunk_indices
from jmoe.routing.row_map import RowMap

# A bucket has up to one more block, so it holds 1.25 times the mean group size.
BLOCKS_PER_MEAN_GROUP = 4
_BLOCK_ALIGNMENT = 8  # XLA copies a GEMM's operands to pad other row counts.


@dataclasses.dataclass(frozen=True)
class PaddedLayout:
    """The position of each group's rows.

    Attributes:
        group_sizes: int32 `[E]`.
        packed_row_count: the positive row count of a *packed* buffer, in which the groups are
            consecutive. `group_sizes` sum to at most this.
    """

    group_sizes: jax.Array
    packed_row_count: int

    @property
    def block_size(self) -> int:
        divisor = len(self.group_sizes) * BLOCKS_PER_MEAN_GROUP * _BLOCK_ALIGNMENT
        return _BLOCK_ALIGNMENT * -(-self.packed_row_count // divisor)

    @property
    def blocks_per_bucket(self) -> int:
        group_count, block_size = len(self.group_sizes), self.block_size
        max_block_count = (self.packed_row_count + group_count * (block_size - 1)) // block_size
        return -(-max_block_count // group_count)

    @property
    def block_count(self) -> int:
        return len(self.group_sizes) * self.blocks_per_bucket

    @property
    def row_count(self) -> int:
        return self.block_count * self.block_size

    @functools.cached_property
    def group_block_counts(self) -> jax.Array:
        """`[E]`, overflow blocks included."""
        return -(-self.group_sizes // self.block_size)

    @functools.cached_property
    def overflow_block_counts(self) -> jax.Array:
        """`[E]`."""
        return jnp.maximum(self.group_block_counts - self.blocks_per_bucket, 0)

    def locate_blocks(self, groups: jax.Array, ranks: jax.Array) -> jax.Array:
        """The index in the buffer of block `ranks` of `groups`, or -1 past a group's last block."""
        bucket_size, counts = self.blocks_per_bucket, self.overflow_block_counts
        starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
        overflow_blocks = self._unused_blocks[starts[groups] + ranks - bucket_size]
        blocks = jnp.where(ranks < bucket_size, groups * bucket_size + ranks, overflow_blocks)
        return jnp.where(ranks < self.group_block_counts[groups], blocks, -1)

    def mark_shared_buckets(self) -> jax.Array:
        """`[E]`: whether a bucket holds an overflow block of another group."""
        is_overflow = jnp.argsort(self._unused_blocks) < self.overflow_block_counts.sum()
        return is_overflow.reshape(-1, self.blocks_per_bucket).any(axis=1)

    def make_row_map(self, pair_rows: jax.Array | None = None) -> RowMap:
        """The map to this layout from `pair_rows [T, K]` of a packed buffer, or from its rows."""
        validation.check_row_count("The padded rows", self.row_count)
        if pair_rows is None:
            pair_rows = jnp.arange(self.packed_row_count, dtype=jnp.int32)[:, None]
        ends = jnp.cumsum(self.group_sizes, dtype=jnp.int32)
        groups = get_chunk_indices(pair_rows, ends[:-1])
        ranks, offsets = jnp.divmod(pair_rows - (ends - self.group_sizes)[groups], self.block_size)
        rows = self.locate_blocks(groups, ranks) * self.block_size + offsets
        is_in_group = (pair_rows >= 0) & (pair_rows < ends[-1])
        return RowMap.from_pair_rows(jnp.where(is_in_group, rows, -1), self.row_count)

    @functools.cached_property
    def _unused_blocks(self) -> jax.Array:
        """All blocks, starting with the unused ones of the emptiest buckets, so few are shared."""
        counts = self.group_block_counts[:, None]
        is_used = jnp.arange(self.blocks_per_bucket, dtype=jnp.int32) < counts
        keys = jnp.where(is_used, self.blocks_per_bucket, counts)
        return jnp.argsort(keys.ravel()).astype(jnp.int32)
