"""The grouped matmul in plain XLA: a loop over the groups, and in each over tiles of its rows.

Both loops have dynamic trip counts, so the cost is O(R) and not O(R * E). A CPU multiplies short
groups row by row. A TPU has a native grouped matmul, and runs no loop. A GPU uses `xla_gpu`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.ops.common.arrays import (
    from_bits,
    get_accumulator_dtype,
    multiply_in_accumulator_dtype,
    read_index,
    to_bits,
)
from jmoe.ops.matmul import ragged_dot, vector_matrix

_TILE_ALIGNMENT = 16
_MAX_CPU_TILE_M = 512  # Larger tiles are no more efficient, and exceed the cache.


def grouped_matmul(
    rows: jax.Array, kernels: jax.Array, group_sizes: jax.Array, *, transpose_weights: bool = False
) -> jax.Array:
    """Multiplies each group of `rows [R, D]` by its kernel, giving `[R, N]`.

    `kernels` is `[E, D, N]`, or `[E, N, D]` with `transpose_weights`, and is cast to the dtype of
    `rows`. Padding rows give zero.
    """
    if rows.size == 0 or kernels.size == 0:
        return jnp.zeros((len(rows), kernels.shape[1 if transpose_weights else 2]), rows.dtype)
    branches: dict[str, Callable[..., jax.Array]] = {
        "tpu": functools.partial(ragged_dot.grouped_matmul, transpose_weights=transpose_weights),
        "default": functools.partial(_multiply_in_loops, transpose_weights=transpose_weights),
    }
    if not transpose_weights and vector_matrix.is_preferred(rows, kernels):
        branches["cpu"] = vector_matrix.multiply_row_by_row
    return lax.platform_dependent(rows, kernels, group_sizes, **branches)


def _multiply_in_loops(
    rows: jax.Array, kernels: jax.Array, group_sizes: jax.Array, *, transpose_weights: bool
) -> jax.Array:
    kernel_bits = to_bits(kernels)

    def load_kernel(group: jax.Array) -> jax.Array:
        # A CPU copies what it bitcasts, so the barrier keeps that in the loop, fused with the read.
        def read_after_barrier() -> jax.Array:
            stack, index = lax.optimization_barrier((kernels, group))
            return read_index(to_bits(stack), index)

        bits = lax.platform_dependent(
            cpu=read_after_barrier, default=lambda: read_index(kernel_bits, group)
        )
        return from_bits(bits, kernels.dtype).astype(rows.dtype)

    width = kernels.shape[1 if transpose_weights else 2]
    return multiply_group_by_group(
        rows, load_kernel, group_sizes, width, transpose_weights=transpose_weights
    )


def multiply_group_by_group(
    rows: jax.Array,
    load_kernel: Callable[[jax.Array], jax.Array],
    group_sizes: jax.Array,
    width: int,
    *,
    transpose_weights: bool,
) -> jax.Array:
    """`grouped_matmul` to `[R, width]`, which calls `load_kernel` for each group that has rows."""
    out = jnp.zeros((len(rows), width), rows.dtype)
    if rows.size == 0:
        return out
    tiles = _Tiles(len(rows), group_sizes)
    row_bits = to_bits(rows)

    def multiply_group(group: jax.Array, out: jax.Array) -> jax.Array:
        kernel = load_kernel(group)

        def multiply_tile(start: jax.Array, in_tile: jax.Array, out: jax.Array) -> jax.Array:
            tile = from_bits(tiles.read(row_bits, start), rows.dtype)
            product = _matmul(tile, kernel.T if transpose_weights else kernel)
            merged = jnp.where(in_tile, to_bits(product.astype(rows.dtype)), tiles.read(out, start))
            return lax.dynamic_update_slice_in_dim(
                out, merged, start, 0, allow_negative_indices=False
            )

        return tiles.for_each_tile(group, multiply_tile, out)

    return from_bits(tiles.for_each_group(multiply_group, to_bits(out)), rows.dtype)


def grouped_matmul_wgrad(
    rows: jax.Array, cotangents: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """`rows.T @ cotangents` within each group: `[R, D]` and `[R, N]` give `[E, D, N]`."""
    shape = len(group_sizes), rows.shape[1], cotangents.shape[1]
    if rows.size == 0 or 0 in shape:
        return jnp.zeros(shape, rows.dtype)
    return lax.platform_dependent(
        rows, cotangents, group_sizes, tpu=ragged_dot.grouped_matmul_wgrad, default=_sum_in_loops
    )


def _sum_in_loops(rows: jax.Array, cotangents: jax.Array, group_sizes: jax.Array) -> jax.Array:
    out = jnp.zeros((len(group_sizes), rows.shape[1], cotangents.shape[1]), rows.dtype)
    tiles = _Tiles(len(rows), group_sizes)
    row_bits, cotangent_bits = to_bits(rows), to_bits(cotangents)

    def add_tile(start: jax.Array, in_tile: jax.Array, total: jax.Array) -> jax.Array:
        # Both operands are masked, because zero times NaN is NaN. Transposing first keeps
        # the transpose out of the matmul, where it would select a slower routine on a CPU.
        lhs = jnp.where(in_tile.T, tiles.read(row_bits, start).T, 0)
        rhs = jnp.where(in_tile, tiles.read(cotangent_bits, start), 0)
        return total + _matmul(from_bits(lhs, rows.dtype), from_bits(rhs, rows.dtype))

    def sum_group(group: jax.Array, out: jax.Array) -> jax.Array:
        zeros = jnp.zeros(out.shape[1:], get_accumulator_dtype(rows.dtype))
        total = tiles.for_each_tile(group, add_tile, zeros).astype(rows.dtype)
        return lax.dynamic_update_index_in_dim(
            out, to_bits(total), group, 0, allow_negative_indices=False
        )

    return from_bits(tiles.for_each_group(sum_group, to_bits(out)), rows.dtype)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return multiply_in_accumulator_dtype(jnp.matmul, a, b)


def _choose_tile_m(num_rows: int, num_groups: int) -> int:
    """Half the mean group size. A group wastes half a tile on average, a quarter of its work."""
    tile_m = min(num_rows, _TILE_ALIGNMENT * -(-num_rows // (2 * num_groups * _TILE_ALIGNMENT)))
    return min(tile_m, _MAX_CPU_TILE_M) if jax.default_backend() == "cpu" else tile_m


class _Tiles:
    """Splits each group's range of rows into tiles of one static row count."""

    def __init__(self, num_rows: int, sizes: jax.Array):
        self._num_rows = num_rows
        self._tile_m = _choose_tile_m(num_rows, len(sizes))
        self._sizes = sizes
        self._ends = jnp.cumsum(sizes, dtype=jnp.int32)

    def read(self, x: jax.Array, start: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, start, self._tile_m, allow_negative_indices=False)

    def for_each_group(self, body: Callable[..., jax.Array], carry: jax.Array) -> jax.Array:
        """Folds `body(group, carry)` over the groups that have rows."""
        groups = jnp.argsort(self._sizes == 0)
        count = jnp.count_nonzero(self._sizes)
        return lax.fori_loop(0, count, lambda i, carry: body(read_index(groups, i), carry), carry)

    def for_each_tile(
        self, group: jax.Array, body: Callable[..., jax.Array], carry: jax.Array
    ) -> jax.Array:
        """Folds `body(start, in_tile, carry)` over the tiles of one group.

        A tile can extend past its group, and `start` is clamped to keep it inside the buffer.
        `in_tile [tile_m, 1]` marks the rows that the tile is responsible for.
        """
        end = read_index(self._ends, group)

        def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            remaining_rows, carry = state
            first = end - remaining_rows
            start = jnp.minimum(first, self._num_rows - self._tile_m)
            row = start + jnp.arange(self._tile_m, dtype=jnp.int32)[:, None]
            return remaining_rows - self._tile_m, body(start, (first <= row) & (row < end), carry)

        initial_state = read_index(self._sizes, group), carry
        return lax.while_loop(lambda state: state[0] > 0, step, initial_state)[1]
