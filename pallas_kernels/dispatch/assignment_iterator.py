"""Iterates over one token's routed assignments, in batches whose loads are in flight together."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import WARP_SIZE, Ref, round_up

MAX_SCALAR_TOP_K = 16  # Each thread loads this many row indices. More are divided among a warp.
LOOP_BATCH_SIZE, MAX_BATCH_SIZE = 2, 8  # In a loop, large batches would reduce occupancy.
_PER_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((WARP_SIZE,), (1,))), (plgpu.Replicated(4),), (-2,), -1
)


class Batch(NamedTuple):
    """Assignments in order of choice. One with row -1 is padding, but its choice is in bounds."""

    choices: list[Array | int]
    rows: list[Array]

    def fold[T](self, visit: Callable[["Batch", T], T], carry: T) -> T:
        return visit(self, carry)


def pad_choices(pair_rows: Array) -> Array:
    """Pads `pair_rows [T, K]` with -1, to a width that `AssignmentIterator` accepts."""
    top_k = pair_rows.shape[1]
    if top_k <= MAX_SCALAR_TOP_K or top_k % WARP_SIZE == 0:
        return pair_rows
    return jnp.pad(pair_rows, [(0, 0), (0, round_up(top_k, WARP_SIZE) - top_k)], constant_values=-1)


class AssignmentIterator:
    """Inside a kernel, one token's row of `pair_rows [T, K]`.

    If most assignments can have a row, all K are one batch. Otherwise it searches for routed ones.
    """

    def __init__(self, pair_rows: Ref, token: Array, row_count: int):
        token_count, self._top_k = pair_rows.shape
        self.token, self._rows = token, pair_rows.at[token]
        self._rows_per_token = pl.cdiv(row_count, token_count)
        self._is_dense = self._top_k <= min(MAX_SCALAR_TOP_K, 2 * self._rows_per_token - 1)
        if self._top_k <= MAX_SCALAR_TOP_K:
            self._all = Batch([*range(self._top_k)], [self._rows[k] for k in range(self._top_k)])
        else:
            rows = plgpu.load(self._rows, layout=_PER_WARP, optimized=False)
            choices = plgpu.broadcasted_iota(jnp.int32, rows.shape, 0, layout=_PER_WARP)
            self._routed = jnp.where(rows >= 0, choices, self._top_k)
        self._first = self._find_next_choice(-1)

    @property
    def is_sparse(self) -> bool:
        """Whether most assignments have no row, and a token has at most two on average."""
        return not self._is_dense and self._rows_per_token <= 2

    def fold[T](
        self, visit: Callable[[Batch, T], T], carry: T, batch_size: int = LOOP_BATCH_SIZE
    ) -> T:
        """Calls `visit(batch, carry)` until every routed assignment has been in a batch.

        `batch_size` applies unless all K are one batch. A batch of 1 has no padding.
        """

        def visit_next(state: tuple[Array, T]) -> tuple[Array, T]:
            batch, next_choice = self._load_batch(state[0], batch_size)
            return next_choice, visit(batch, state[1])

        if self._is_dense:
            return visit(self._all, carry)
        return lax.while_loop(lambda s: s[0] < self._top_k, visit_next, (self._first, carry))[1]

    def run_with_cached_fold(self, body: Callable[[Any], None]) -> None:
        """Calls `body(fold)`. If the assignments fit in one batch, `fold` searches only once."""
        if self._is_dense:
            return body(self.fold)
        batch, next_choice = self._load_batch(self._first, MAX_BATCH_SIZE)
        lax.cond(next_choice < self._top_k, lambda: body(self.fold), lambda: body(batch.fold))

    def store_zeros(self, output: Ref) -> None:
        """Zeroes the token's row of a float32 `output [T, K]`."""
        if self._top_k <= MAX_SCALAR_TOP_K:
            for choice in range(self._top_k):
                output[self.token, choice] = jnp.float32(0)
        else:
            zeros = plgpu.layout_cast(jnp.zeros(self._top_k, jnp.float32), _PER_WARP)
            output[self.token, pl.ds(0, self._top_k)] = zeros

    def _load_batch(self, choice: Array, max_size: int) -> tuple[Batch, Array]:
        """The batch that starts at `choice`, and the routed choice that follows it."""
        batch = Batch([], [])
        for _ in range(min(self._rows_per_token, max_size)):
            in_bounds = choice < self._top_k
            batch.choices.append(jnp.where(in_bounds, choice, 0))
            batch.rows.append(jnp.where(in_bounds, self._rows[batch.choices[-1]], -1))
            choice = self._find_next_choice(choice)
        return batch, choice

    def _find_next_choice(self, choice: Array | int) -> Array:
        """The first choice after `choice` that has a row, or K."""
        if self._top_k > MAX_SCALAR_TOP_K:
            return jnp.where(self._routed > choice, self._routed, self._top_k).min()
        pairs = zip(*self._all, strict=True)
        candidates = [jnp.where((row >= 0) & (k > choice), k, self._top_k) for k, row in pairs]
        return functools.reduce(jnp.minimum, candidates)
