"""Dispatch, combine and the gradients of combine.

One CTA handles one token, so a token is loaded or stored once however many rows it has. Nothing is
accumulated across CTAs, and results are bitwise deterministic.

`pair_rows [T, K]` is each assignment's row, and `row_pairs [R]` each row's assignment; -1 is none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref, make_kernel
from pallas_kernels.dispatch.assignment_iterator import AssignmentIterator, Batch, pad_choices
from pallas_kernels.dispatch.row_segments import (
    RowSegment,
    fold_segments,
    get_row_segments,
    pad_to_warpgroup,
    visit_segment_pairs,
)

MAX_ZEROED_ROWS_PER_CTA = 16


@jax.jit
def dispatch(x: Array, pair_rows: Array, row_pairs: Array, weights: Array | None = None) -> Array:
    """Copies each token of `x [T, D]`, times its weight if any, to its rows of an `[R, D]` buffer.

    Empty rows are zero. Without `weights`, any dtype of up to four bytes is copied bit for bit.
    """
    if weights is None and x.dtype.itemsize == 1 and x.dtype != jnp.uint8:
        return dispatch(x.view(jnp.uint8), pair_rows, row_pairs).view(x.dtype)

    def copy_token(iterator: AssignmentIterator, x: Ref, weights: Ref, rows: Ref) -> None:
        def copy_segment(segment: RowSegment, _: None) -> None:
            values = segment.load(x, iterator.token)

            def store_batch(batch: Batch, _: None) -> None:
                _store_rows(segment, rows, batch, values, _load_weights(weights, iterator, batch))

            iterator.fold(store_batch, None)

        fold_segments(copy_segment, x, None)

    inputs = pad_to_warpgroup(x), weights
    return _fill_rows("dispatch", copy_token, pair_rows, row_pairs, inputs)[0][:, : x.shape[1]]


@jax.jit
def combine(rows: Array, pair_rows: Array, weights: Array | None = None) -> Array:
    """Sums each token's rows of `rows [R, D]`, times their weights if any, in float32."""
    token_count, width = len(pair_rows), rows.shape[1]

    def body(rows: Ref, pair_rows: Ref, weights: Ref, y: Ref) -> None:
        iterator = AssignmentIterator(pair_rows, lax.axis_index("token"), rows.shape[0])

        def sum_segment(fold: Callable[..., Array], segment: RowSegment, _: None) -> None:
            def add_batch(batch: Batch, total: Array) -> Array:
                values = load_rows(segment, rows, batch.rows)
                terms = map(_apply_weight, values, _load_weights(weights, iterator, batch))
                return total + sum_rows(list(terms))

            total = fold(add_batch, segment.make_zeros(jnp.float32))
            segment.store(y, iterator.token, total.astype(y.dtype))

        def sum_segments(segments: list[RowSegment]) -> None:
            def add_row(batch: Batch, totals: list[Array]) -> list[Array]:
                [row], [weight] = batch.rows, _load_weights(weights, iterator, batch)
                terms = [_apply_weight(segment.load(rows, row), weight) for segment in segments]
                return list(map(sum_rows, zip(totals, terms, strict=True)))

            zeros = [segment.make_zeros(jnp.float32) for segment in segments]
            for segment, total in zip(segments, iterator.fold(add_row, zeros, 1), strict=True):
                segment.store(y, iterator.token, total.astype(y.dtype))

        # With a row or two for each token, only more segments can keep enough loads in flight.
        if iterator.is_sparse and len(get_row_segments(rows)) > 1:
            visit_segment_pairs(sum_segments, rows)
        else:
            iterator.run_with_cached_fold(
                lambda fold: fold_segments(functools.partial(sum_segment, fold), rows, None)
            )

    rows = pad_to_warpgroup(rows)
    y = jax.ShapeDtypeStruct((token_count, rows.shape[1]), rows.dtype)
    kernel = make_kernel("combine", body, out_type=y, grid=(token_count,), grid_names=("token",))
    return kernel(rows, pad_choices(pair_rows), weights)[:, :width]


@jax.jit
def combine_gradients(
    dy: Array, rows: Array, pair_rows: Array, row_pairs: Array, weights: Array
) -> tuple[Array, Array]:
    """The gradients of `combine` for `rows` and, in float32, for `weights`, in one pass."""

    def process_token(
        iterator: AssignmentIterator, dy: Ref, rows: Ref, weights: Ref, d_rows: Ref, dots: Ref
    ) -> None:
        def process_batch(batch: Batch, _: None) -> None:
            batch_weights, token = _load_weights(weights, iterator, batch), iterator.token

            def process_segment(segment: RowSegment, sums: list[Array]) -> list[Array]:
                gradient, outputs = segment.load(dy, token), load_rows(segment, rows, batch.rows)
                _store_rows(segment, d_rows, batch, gradient, batch_weights)
                gradient = gradient.astype(jnp.float32)
                products = [segment.mask_overlap(gradient * o.astype(jnp.float32)) for o in outputs]
                # A reduction also synchronizes the warps, so `store_zeros` cannot overwrite it.
                return [total + terms.sum() for total, terms in zip(sums, products, strict=True)]

            sums = fold_segments(process_segment, dy, [jnp.float32(0)] * len(batch.rows))
            for choice, row, dot in zip(*batch, sums, strict=True):
                pl.when(row >= 0)(functools.partial(dots.__setitem__, (token, choice), dot))

        iterator.store_zeros(dots)
        iterator.fold(process_batch, None)

    inputs = (pad_to_warpgroup(dy), pad_to_warpgroup(rows), weights)
    dots = jax.ShapeDtypeStruct(jax.eval_shape(pad_choices, pair_rows).shape, jnp.float32)
    d_rows, d_weights = _fill_rows(
        "combine_gradients", process_token, pair_rows, row_pairs, inputs, dots
    )
    return d_rows[:, : dy.shape[1]], d_weights[:, : pair_rows.shape[1]]


def _fill_rows(
    name: str,
    write_token: Callable[..., None],
    pair_rows: Array,
    row_pairs: Array,
    inputs: tuple[Any, ...],
    *other_outputs: jax.ShapeDtypeStruct,
) -> tuple[Array, ...]:
    """Runs `write_token(iterator, *inputs, rows, *other_outputs)`, and zeroes the empty rows.

    `inputs[0]` is the `[T, D]` array of tokens, which gives the rows their width and dtype.
    """
    (token_count, width), row_count = inputs[0].shape, len(row_pairs)
    cta_count = max(token_count, pl.cdiv(row_count, MAX_ZEROED_ROWS_PER_CTA))
    rows_per_cta = pl.cdiv(row_count, cta_count)

    def body(pair_rows: Ref, row_pairs: Ref, inputs: Any, rows: Ref, *other_outputs: Ref) -> None:
        cta = lax.axis_index("cta")

        @pl.when(cta < token_count)
        def _() -> None:
            write_token(
                AssignmentIterator(pair_rows, cta, row_count), *inputs, rows, *other_outputs
            )

        @pl.loop(cta * rows_per_cta, jnp.minimum((cta + 1) * rows_per_cta, row_count))
        def _(row: Array) -> None:
            def store_zeros(segment: RowSegment, _: None) -> None:
                segment.store(rows, row, segment.make_zeros(rows.dtype))

            pl.when(row_pairs[row] < 0)(lambda: fold_segments(store_zeros, rows, None))

    outputs = (jax.ShapeDtypeStruct((row_count, width), inputs[0].dtype), *other_outputs)
    kernel = make_kernel(name, body, out_type=outputs, grid=(cta_count,), grid_names=("cta",))
    return kernel(pad_choices(pair_rows), row_pairs, inputs)


def load_rows(segment: RowSegment, rows: Ref, indices: Sequence[Array]) -> list[Array]:
    """A segment of each indexed row, and zeros for index -1."""
    return [segment.load_or_zero(rows, index) for index in indices]


def sum_rows(values: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, (value.astype(jnp.float32) for value in values))


def _store_rows(
    segment: RowSegment, rows: Ref, batch: Batch, values: Array, weights: Sequence[Array | None]
) -> None:
    def store(row: Array, weight: Array | None) -> None:
        segment.store(rows, row, _apply_weight(values, weight).astype(rows.dtype))

    for row, weight in zip(batch.rows, weights, strict=True):
        pl.when(row >= 0)(functools.partial(store, row, weight))


def _load_weights(weights: Ref, iterator: AssignmentIterator, batch: Batch) -> list[Array | None]:
    """Padding gets 0, since the weight of an assignment with no row may be NaN."""
    if weights is None:
        return [None] * len(batch.rows)
    return [
        jnp.where(row >= 0, weights[iterator.token, k], 0) for k, row in zip(*batch, strict=True)
    ]


def _apply_weight(values: Array, weight: Array | None) -> Array:
    return values if weight is None else values.astype(jnp.float32) * weight
