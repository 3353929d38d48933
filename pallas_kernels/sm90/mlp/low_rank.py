"""The adapters' part of the fused MLP, for base weights of any type.

A projection with an adapter is `rows @ W + u @ b`, where `u = rows @ a`. Once `u` is known, `u @ b`
is a few more K tiles of the base GEMM, and so is `du @ a.T` in dgrad. This module computes the
rest: `u`, `du`, and the gradients of `a` and `b`.

The functions take the adapters of projections that have the same input, such as gate and up. Their
`a`s are concatenated along the rank, so that one pass over that input serves all of them.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.launch import pad_to, round_up
from pallas_kernels.interface.group_offsets import WEIGHT_ROW_ALIGNMENT, GroupOffsets
from pallas_kernels.interface.mlp_operands import Adapter
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm import skinny_wgrad
from pallas_kernels.sm90.grouped_gemm.fprop_dgrad import (
    GemmOperands,
    as_gathered,
    sum_grouped_gemms,
)
from pallas_kernels.sm90.grouped_gemm.skinny_wgrad import NarrowOperand
from pallas_kernels.sm90.grouped_gemm.wgrad import compute_wgrad
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS

type OptionalAdapters = Sequence[Adapter | None]


class LowRankTerm(NamedTuple):
    """What a base GEMM adds to its accumulator: `rows` times each group's matrix of a factor.

    Attributes:
        rows: `[R, P]`, where P is the total rank, zero-padded to a multiple of 64.
        factors: one for each result of the GEMM: `[E, p, N]` in fprop, and `[E, N, p]` in dgrad.
            p is a multiple of 8, and the values from p to P count as zero.
    """

    rows: Array
    factors: tuple[Array, ...]


def get_padded_rank(adapters: OptionalAdapters) -> int:
    """P in `LowRankTerm`, or 0 if all `adapters` are None."""
    return round_up(_get_rank_offsets(adapters)[-1], SWIZZLE_ELEMENTS)


def make_fprop_term(
    name: str, rows: Array | Gathered, adapters: OptionalAdapters, groups: GroupOffsets
) -> LowRankTerm | None:
    """Returns `u = rows @ a` and each projection's `b`, or None if all `adapters` are None."""
    if not any(adapters):
        return None
    a = _concatenate_a_factors(adapters)
    u = sum_grouped_gemms(name, groups, [GemmOperands(rows, (a,), a.dtype)])
    width = next(adapter.b.shape[2] for adapter in adapters if adapter)

    def make_factor(adapter: Adapter | None, offset: int) -> Array:
        if adapter is None:
            return jnp.zeros((len(a), WEIGHT_ROW_ALIGNMENT, width), a.dtype)
        # Zeros meet the columns of `u` that belong to the preceding projections.
        return jnp.pad(adapter.b, ((0, 0), (offset, 0), (0, 0)))

    return LowRankTerm(u, tuple(map(make_factor, adapters, _get_rank_offsets(adapters))))


def make_dgrad_term(
    name: str,
    d_outputs: Sequence[Array | Gathered],
    u: Array | None,
    adapters: OptionalAdapters,
    groups: GroupOffsets,
    row_weights: Array | None = None,
) -> tuple[LowRankTerm | None, list[Array | None]]:
    """Returns `du = d_output @ b.T` with `a`, and the gradient of each `b`.

    `u` is from `make_fprop_term`, or None to skip those gradients. `row_weights [R]` scale the
    rows of `d_outputs` in them, but not in `du`.
    """
    if not any(adapters):
        return None, [None] * len(adapters)
    dus, d_bs = [], []
    ranges = itertools.pairwise(_get_rank_offsets(adapters))
    for d_output, adapter, (start, end) in zip(d_outputs, adapters, ranges, strict=True):
        d_b = None
        if adapter is not None:
            own_u = None if u is None else NarrowOperand(u, start, end - start, row_weights)
            du, d_b = _backpropagate_b(name, d_output, own_u, adapter.b, groups)
            dus.append(du)
        d_bs.append(d_b)
    return LowRankTerm(_concatenate_ranks(dus), (_concatenate_a_factors(adapters),)), d_bs


def compute_adapter_gradients(
    name: str,
    rows: Array | Gathered,
    dgrad_term: LowRankTerm | None,
    d_bs: Sequence[Array | None],
    adapters: OptionalAdapters,
    groups: GroupOffsets,
    row_weights: Array | None = None,
) -> tuple[Adapter | None, ...]:
    """Adds to `make_dgrad_term`'s `d_bs` each `a`'s gradient, `rows.T @ (row_weights * du)`."""
    if dgrad_term is None:
        return (None,) * len(adapters)
    offsets, input_width = _get_rank_offsets(adapters), dgrad_term.factors[0].shape[1]
    d_a = _compute_factor_gradient(
        name, rows, NarrowOperand(dgrad_term.rows, 0, offsets[-1], row_weights), groups
    )
    return tuple(
        None if d_b is None else Adapter(d_a[:, start:end, :input_width].mT, d_b)
        for d_b, (start, end) in zip(d_bs, itertools.pairwise(offsets), strict=True)
    )


def _backpropagate_b(
    name: str, d_output: Array | Gathered, u: NarrowOperand | None, b: Array, groups: GroupOffsets
) -> tuple[Array, Array | None]:
    """Returns the gradient of `u [R, rank]` and, unless `u` is None, that of `b [E, rank, N]`."""
    rank = b.shape[1]
    if u is not None and rank <= skinny_wgrad.MAX_RANK:
        return skinny_wgrad.compute_dgrad_and_wgrad(name, groups, d_output, u, b)
    gemm = GemmOperands(d_output, (b,), b.dtype, b_k_major=True)
    du = sum_grouped_gemms(name, groups, [gemm])[:, :rank]
    return du, None if u is None else _compute_factor_gradient(name, d_output, u, groups)


def _compute_factor_gradient(
    name: str, wide: Array | Gathered, narrow: NarrowOperand, groups: GroupOffsets
) -> Array:
    """Each group's `narrow [R, rank]`, transposed, times its `wide [R, N]`: `[E, rank, N]`."""
    if narrow.rank <= skinny_wgrad.MAX_RANK:
        return skinny_wgrad.compute_skinny_wgrad(name, groups, wide, narrow)
    operands = as_gathered(wide), [_concatenate_ranks([narrow.materialize()])]
    shape = narrow.rank, wide.shape[1]
    return compute_wgrad(name, groups, *operands, shape, transpose_output=True)[0]


def _get_rank_offsets(adapters: OptionalAdapters) -> list[int]:
    """Each adapter's first column in `u`, and then the total rank."""
    ranks = (adapter.b.shape[1] if adapter else 0 for adapter in adapters)
    return list(itertools.accumulate(ranks, initial=0))


def _concatenate_a_factors(adapters: OptionalAdapters) -> Array:
    """`[E, in, p]`. TMA zero-fills the rest of a K tile, but only if it is the only one."""
    factors = [adapter.a for adapter in adapters if adapter]
    if get_padded_rank(adapters) > SWIZZLE_ELEMENTS:
        return _concatenate_ranks(factors)
    return jnp.concatenate(factors, -1)


def _concatenate_ranks(arrays: Sequence[Array]) -> Array:
    """Concatenates along the last axis, and zero-pads it to whole K tiles."""
    joined = jnp.concatenate(arrays, -1)
    return pad_to(joined, round_up(joined.shape[-1], SWIZZLE_ELEMENTS))
