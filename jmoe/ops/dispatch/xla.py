"""Dispatch and combine in plain XLA. They only gather, at a cost linear in the row count."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.ops.common.arrays import get_accumulator_dtype, take_rows

_MAX_UNROLLED_CHOICES = 16


def dispatch(
    x: jax.Array, pair_rows: jax.Array, row_pairs: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    """Copies tokens `[T, D]` to rows `[R, D]`, times any `weights`. Empty rows are zero."""
    rows = take_rows(x, _get_row_tokens(pair_rows, row_pairs))
    if weights is None:
        return rows
    row_weights = take_rows(weights.ravel(), row_pairs)
    return (rows.astype(weights.dtype) * row_weights[:, None]).astype(x.dtype)


def combine(rows: jax.Array, pair_rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Sums each token's rows `[R, D]` into `[T, D]`, times any `weights [T, K]`."""
    num_tokens, num_choices = pair_rows.shape
    if rows.size == 0 or pair_rows.size == 0:
        return jnp.zeros((num_tokens, rows.shape[1]), rows.dtype)
    mostly_routed = num_choices <= 2 or pair_rows.size <= 2 * len(rows)
    if mostly_routed and num_choices <= _MAX_UNROLLED_CHOICES:
        return _sum_every_choice(rows, pair_rows, weights)
    return _sum_routed_choices(rows, pair_rows, weights)


def combine_gradients(
    dy: jax.Array, rows: jax.Array, pair_rows: jax.Array, row_pairs: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradients of a weighted `combine` for its rows `[R, D]` and its weights `[T, K]`."""
    row_dy = dispatch(dy, pair_rows, row_pairs)
    row_dots = jnp.sum(row_dy.astype(weights.dtype) * rows.astype(weights.dtype), axis=1)
    return dispatch(dy, pair_rows, row_pairs, weights), take_rows(row_dots, pair_rows)


def _get_row_tokens(pair_rows: jax.Array, row_pairs: jax.Array) -> jax.Array:
    return row_pairs // max(pair_rows.shape[1], 1)  # Floor division keeps -1.


def _gather_term(rows: jax.Array, indices: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Returns one choice's summand. Row index -1 gives zero, even if its weight is NaN."""
    term = take_rows(rows, indices).astype(get_accumulator_dtype(rows.dtype))
    return term if weights is None else term * jnp.where(indices >= 0, weights, 0)[:, None]


def _sum_every_choice(
    rows: jax.Array, pair_rows: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """Adds K gathers, which XLA fuses into a single pass."""
    terms = (
        _gather_term(rows, pair_rows[:, k], None if weights is None else weights[:, k])
        for k in range(pair_rows.shape[1])
    )
    return functools.reduce(jnp.add, terms).astype(rows.dtype)


def _sum_routed_choices(
    rows: jax.Array, pair_rows: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """Skips the assignments that have no row, which in a map made from a mask are nearly all.

    Tokens are sorted by their number of rows and split into tiles. A tile's trip count is its
    maximum row count. That wastes at most K iterations, so tiles of R / K tokens waste R rows.
    """
    num_tokens, num_choices = pair_rows.shape
    tile_size = min(num_tokens, -(-max(len(rows), num_tokens) // num_choices))
    ranks = jnp.cumsum(pair_rows >= 0, axis=1, dtype=jnp.int32)
    order = jnp.argsort(ranks[:, -1])

    def sum_tile(tokens: jax.Array) -> jax.Array:
        tile_ranks = take_rows(ranks, tokens)

        def add_next_row(step: jax.Array, total: jax.Array) -> jax.Array:
            choices = jnp.sum(tile_ranks <= step, axis=1)
            indices = jnp.where(choices < num_choices, pair_rows[tokens, choices], -1)
            step_weights = None if weights is None else weights[tokens, choices]
            return total + _gather_term(rows, indices, step_weights)

        zeros = jnp.zeros((tile_size, rows.shape[1]), get_accumulator_dtype(rows.dtype))
        return lax.fori_loop(0, tile_ranks.max(), add_next_row, zeros)

    tiles = jnp.pad(order, (0, -num_tokens % tile_size), constant_values=-1).reshape(-1, tile_size)
    sums = lax.collapse(lax.map(sum_tile, tiles), 0, 2)
    return take_rows(sums, jnp.argsort(order)).astype(rows.dtype)
