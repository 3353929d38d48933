"""Dropless dispatch with static buffers: a differentiable sum over a dynamic number of rounds.

Buffers are slightly larger than balanced routing needs. The remainder is processed by smaller
overflow rounds, in a while loop that saves no residuals and is recomputed in the backward pass.

JAX cannot transpose a while loop. But the tangent of a sum over rounds is the sum of the rounds'
tangents, and likewise its transpose, so one primitive implements all derivatives:

    (totals, operands) -> (totals + sum over rounds of body(mask, operands), operands)

It returns its operands so that its transpose accumulates into their gradients in place. With no
overflow there is then neither a pass over the weight gradients nor a second copy of them.

To accumulate in place, the loop must follow the regular rounds in both passes. Transposition
reverses the order, so the primitive is applied twice: before the regular rounds for its
derivatives, and after them for its value.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmoe.core import compat, hoisting
from jmoe.core.primitive import compute_jvp, is_zero, move_batch_to_front
from jmoe.parallel.dispatcher.buffer_sizes import BufferCapacity, RoundPlan
from jmoe.parallel.dispatcher.cursor import DispatchCursor

Arrays = list[Any]


def sum_over_rounds(
    process_round: Callable[..., jax.Array],
    operands: tuple[Any, ...],
    cursor: DispatchCursor,
    plan: RoundPlan,
) -> jax.Array:
    """Sums `process_round(*operands, mask, capacity)` over rounds that cover each assignment once.

    Args:
        process_round: returns `[N, ...]`, given the bool `mask [N, K]` of a round's assignments
            and its `BufferCapacity`. It must not close over any array.
        operands: pytrees.
        cursor: a new cursor over all the assignments.
        plan: the capacities of the rounds.
    """
    (token_count, top_k), capacity = cursor.destinations.shape, plan.regular
    min_tokens_per_round = min(capacity.token_count, capacity.assignment_count // top_k)
    max_round_count = -(-token_count // min_tokens_per_round)
    masks = []
    for _ in range(min(plan.regular_count, max_round_count)):
        mask, cursor = cursor.advance(capacity)
        masks.append(mask)

    leaves, tree = jax.tree.flatten(operands)

    def sum_regular_rounds(leaves: Arrays) -> jax.Array:
        operands = jax.tree.unflatten(tree, leaves)
        return functools.reduce(jnp.add, (process_round(*operands, m, capacity) for m in masks))

    def body(mask: jax.Array, leaves: Arrays) -> Arrays:
        return [process_round(*jax.tree.unflatten(tree, leaves), mask, plan.overflow)]

    if max_round_count <= plan.regular_count:
        return sum_regular_rounds(leaves)
    loop = _trace_loop(body, plan.overflow, cursor, leaves)
    [zeros], forwarded = loop.restrict(_Part.DERIVATIVES).apply(cursor, [None], leaves)
    total = sum_regular_rounds(forwarded) + zeros
    return loop.restrict(_Part.VALUE).apply(cursor, [total], leaves)[0][0]


class _Part(enum.Flag):
    """The parts of the sum over rounds that a primitive adds. It treats any other as zero."""

    VALUE = enum.auto()
    DERIVATIVES = enum.auto()


@dataclasses.dataclass(frozen=True)
class _LoopParams:
    """The primitive's static parameters. `tree` holds the cursor, the totals and the operands."""

    body: Any
    capacity: BufferCapacity
    parts: _Part = _Part.VALUE | _Part.DERIVATIVES
    tree: Any = None

    @property
    def runs_body(self) -> bool:
        return _Part.VALUE in self.parts

    def __call__(self, mask: jax.Array, operands: Sequence[Any]) -> Arrays:
        return core.jaxpr_as_fun(self.body)(mask, *operands)

    def discharge_refs(self) -> "_LoopParams":
        """JAX can neither lower nor transpose a `jax.Ref` that it finds inside a primitive."""
        return dataclasses.replace(self, body=compat.discharge_refs(self.body))

    def restrict(self, parts: _Part) -> "_LoopParams":
        return dataclasses.replace(self, parts=parts)

    def apply(
        self, cursor: DispatchCursor, totals: Arrays, operands: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Applies the primitive. A total that is None starts from zero."""
        leaves, tree = jax.tree.flatten((cursor, totals, operands))
        return dataclasses.replace(self, tree=tree).bind(*leaves)

    def bind(self, *leaves: Any) -> tuple[Arrays, Arrays]:
        results, count = _rounds_p.bind(*leaves, loop=self), len(self.body.out_avals)
        return results[:count], results[count:]


def _trace_loop(
    body: Callable[[jax.Array, Arrays], Arrays],
    capacity: BufferCapacity,
    cursor: DispatchCursor,
    operands: Arrays,
) -> _LoopParams:
    return _LoopParams(jax.make_jaxpr(body)(cursor.destinations >= 0, operands), capacity)


def _run_loop(*leaves: jax.Array, loop: _LoopParams) -> Arrays:
    cursor, totals, operands = loop.tree.unflatten(leaves)
    avals = zip(totals, loop.body.out_avals, strict=True)
    totals = [ad.zeros_like_aval(aval) if total is None else total for total, aval in avals]
    if not loop.runs_body:
        return totals + operands
    loop = loop.discharge_refs()

    def add_round(state: tuple[Any, DispatchCursor, Arrays]) -> tuple[Any, DispatchCursor, Arrays]:
        mask, remaining = state[1].advance(loop.capacity)
        totals = list(map(lax.add, state[2], loop(mask, operands)))
        return remaining.is_unfinished(), remaining, totals

    # The host waits for the condition. As a carry, its first all-reduce can run long before that.
    state = cursor.is_unfinished(), cursor, totals
    *_, totals = lax.while_loop(lambda state: state[0], add_round, state)
    return totals + operands


def _get_result_types(*types: Any, loop: _LoopParams) -> tuple[Arrays, core.Effects]:
    result_types = [*loop.body.out_avals, *loop.tree.unflatten(types)[2]]
    return result_types, compat.get_outer_effects(loop.body) if loop.runs_body else core.no_effects


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], loop: _LoopParams
) -> tuple[Arrays, Arrays]:
    cursor, _, operands = loop.tree.unflatten(primals)
    _, d_totals, d_operands = loop.tree.unflatten(tangents)
    totals, _ = loop.bind(*primals)
    if _Part.DERIVATIVES not in loop.parts:
        return totals + operands, d_totals + d_operands
    has_tangent, count = [not is_zero(d) for d in d_operands], len(operands)

    def body(mask: jax.Array, inputs: Arrays) -> Arrays:
        dense = _replace_flagged(d_operands, has_tangent, inputs[count:])
        return compute_jvp(lambda *operands: loop(mask, operands), inputs[:count], dense)[1]

    inputs = operands + _select_flagged(d_operands, has_tangent)
    tangent_loop = _trace_loop(body, loop.capacity, cursor, inputs)
    d_totals, forwarded = tangent_loop.apply(cursor, _replace_zeros_with_none(d_totals), inputs)
    d_operands = _replace_flagged(d_operands, has_tangent, forwarded[count:])
    return totals + operands, d_totals + d_operands


def _transpose(cotangents: Sequence[Any], *leaves: Any, loop: _LoopParams) -> Arrays:
    cursor, totals, operands = loop.tree.unflatten(leaves)
    loop = loop.discharge_refs()
    d_totals, d_operands = list(cotangents[: len(totals)]), list(cotangents[len(totals) :])
    linear = list(map(ad.is_undefined_primal, operands))
    known = [operand for operand in operands if not ad.is_undefined_primal(operand)]

    def body(mask: jax.Array, inputs: Arrays) -> Arrays:
        filled = _replace_flagged(operands, [not flag for flag in linear], inputs)
        zeros = [ad.zeros_like_aval(operand.aval) for operand in _select_flagged(operands, linear)]
        transposed = jax.linear_transpose(
            lambda values: loop(mask, _replace_flagged(filled, linear, values)), zeros
        )
        return transposed(inputs[len(known) :])[0]

    sums = _select_flagged(d_operands, linear)
    if _Part.DERIVATIVES in loop.parts:
        inputs = known + list(map(ad.instantiate_zeros, d_totals))
        transposed_loop = _trace_loop(body, loop.capacity, cursor, inputs)
        sums, _ = transposed_loop.apply(cursor, _replace_zeros_with_none(sums), inputs)
    results = [d for d, total in zip(d_totals, totals, strict=True) if total is not None]
    results = [None, None, *results, *_replace_flagged(d_operands, linear, sums)]
    return [d if ad.is_undefined_primal(x) else None for d, x in zip(results, leaves, strict=True)]


def _vmap(
    leaves: Sequence[Any], axes: Sequence[int | None], loop: _LoopParams
) -> tuple[Arrays, Arrays]:
    cursor, totals, _ = loop.tree.unflatten(move_batch_to_front(leaves, axes))
    operands, operand_axes = loop.tree.unflatten(leaves)[2], loop.tree.unflatten(axes)[2]
    batched = _trace_loop(jax.vmap(loop, (0, operand_axes)), loop.capacity, cursor, operands)
    totals, operands = batched.restrict(loop.parts).apply(cursor, totals, operands)
    return totals + operands, [0] * len(totals) + operand_axes


def _count_forwarded(equation: core.JaxprEqn) -> int:
    return len(equation.outvars) - len(equation.params["loop"].body.out_avals)


def _select_flagged(items: Arrays, flags: list[bool]) -> Arrays:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _replace_flagged(items: Arrays, flags: list[bool], values: Arrays) -> Arrays:
    """Puts `values`, in order, at the indices of the flagged items."""
    remaining = iter(values)
    return [next(remaining) if flag else item for item, flag in zip(items, flags, strict=True)]


def _replace_zeros_with_none(items: Arrays) -> Arrays:
    return [None if is_zero(item) else item for item in items]


_rounds_p = core.Primitive("overflow_rounds")
_rounds_p.multiple_results = True
_rounds_p.def_impl(_run_loop)
_rounds_p.def_effectful_abstract_eval(_get_result_types)
mlir.register_lowering(_rounds_p, mlir.lower_fun(_run_loop, multiple_results=True))
ad.primitive_jvps[_rounds_p] = _jvp
ad.primitive_transposes[_rounds_p] = _transpose
batching.primitive_batchers[_rounds_p] = _vmap
hoisting.FORWARDED_COUNTS[_rounds_p] = _count_forwarded
