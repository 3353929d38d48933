"""Index arithmetic for buffers that are split into consecutive chunks of rows."""

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing.row_map import RowMap


def clip_sizes(sizes: jax.Array, num_rows: int) -> jax.Array:
    """Returns int32 `sizes`, clamped to be non-negative and to sum to at most `num_rows`."""
    sizes = jnp.clip(sizes, 0, min(num_rows, jnp.iinfo(sizes.dtype).max)).astype(jnp.uint32)
    # The running sum can wrap around only after it has passed num_rows, where cummax holds it.
    ends = lax.cummax(jnp.minimum(jnp.cumsum(sizes), num_rows)).astype(jnp.int32)
    return jnp.diff(ends, prepend=0)


def make_chunk_map(sizes: jax.Array, chunk_order: jax.Array, num_rows: int) -> RowMap:
    """Returns the map that puts chunk `chunk_order[i]` at index i. Trailing rows are unchanged.

    Args:
        sizes: int32 `[S]`, which sum to at most `num_rows`.
        chunk_order: `[S]`, a permutation.
        num_rows: the number of rows in the buffer.
    """
    sorted_sizes = sizes[chunk_order]
    destinations = _compute_source_rows(sorted_sizes, jnp.argsort(chunk_order), num_rows)
    return RowMap(destinations[:, None], _compute_source_rows(sizes, chunk_order, num_rows))


def _compute_source_rows(sizes: jax.Array, chunk_order: jax.Array, num_rows: int) -> jax.Array:
    """Returns the source index of each row of the reordered buffer."""
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    new_ends = jnp.cumsum(sizes[chunk_order], dtype=jnp.int32)
    shifts = jnp.pad(ends[chunk_order] - new_ends, (0, 1))
    rows = jnp.arange(num_rows, dtype=jnp.int32)
    return rows + shifts[get_chunk_indices(rows, new_ends)]


def get_chunk_indices(rows: jax.Array, ends: jax.Array) -> jax.Array:
    """Counts the chunks that end at or before each row, by binary search.

    `jnp.searchsorted` is equivalent, but fails in a partly manual `shard_map` on JAX 0.11.2.
    """
    counts = jnp.zeros_like(rows)
    for bit in reversed(range(len(ends).bit_length())):
        candidate = jnp.minimum(counts + 2**bit, len(ends))
        counts = jnp.where(ends[candidate - 1] <= rows, candidate, counts)
    return counts
