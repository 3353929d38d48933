"""The evaluation loop that every jaxpr interpreter in this project shares."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal


def evaluate_jaxpr(
    jaxpr: Jaxpr,
    inputs: Sequence[Array],
    apply_equation: Callable[..., Sequence[Array]],
    read_literal: Callable[[Literal], Any] = lambda literal: literal.val,
) -> list[Array]:
    """Evaluates `jaxpr` by calling `apply_equation(equation, *operands)` for each equation."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *inputs), strict=True))

    def read_operand(operand: Any) -> Array:
        return read_literal(operand) if isinstance(operand, Literal) else values[operand]

    for equation in jaxpr.eqns:
        results = apply_equation(equation, *map(read_operand, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_operand, jaxpr.outvars))


def bind_equation(equation: JaxprEqn, *operands: Any) -> Sequence[Array]:
    """Applies `equation`, unchanged, to new `operands`."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
