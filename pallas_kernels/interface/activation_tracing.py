"""Traces a user's activation to a jaxpr that a GEMM epilogue can evaluate on a tile."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from pallas_kernels.interface.jaxpr_evaluation import evaluate_jaxpr

_CALL_PRIMITIVES = {"jit", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
_NATIVE_PRIMITIVES = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "square", "sqrt", "rsqrt"),
    *("exp", "exp2", "log", "tanh", "erf", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
}
_REWRITE_RULES: dict[str, Callable[..., Array]] = {
    "add_any": lambda a, b, **_: a + b,
    "broadcast_in_dim": lambda scalar, **_: scalar,
    "convert_element_type": lambda x, new_dtype, **_: x.astype(_widen_dtype(new_dtype)),
    "copy": lambda x, **_: x,
    "exp_neg_sq": lambda x, **_: jnp.exp(-x * x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "one_minus_square": lambda x, **_: 1 - x * x,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "integer_pow": lambda x, y: x**y if y > 1 else x if y == 1 else 1 / x**-y if y else 1 + 0 * x,
    "logistic": lambda x, **_: 0.5 + 0.5 * jnp.tanh(0.5 * x),  # one instruction, and no division
    "select_n": lambda predicate, on_false, on_true, **_: jnp.where(predicate, on_true, on_false),
    "stop_gradient": lambda x, **_: x,
}
_IMPRECISE_NEAR_ZERO = {"erfc", "expm1", "log1p", "logistic"}  # in `_REWRITE_RULES`


@dataclasses.dataclass(frozen=True)
class TracedActivation:
    """An elementwise function of one or more float32 arrays, and its gradient.

    Instances with equal jaxprs compare equal, so equivalent functions share compiled kernels.
    """

    jaxpr_text: str
    function: Callable[..., Array] = dataclasses.field(compare=False)
    forward: Jaxpr = dataclasses.field(compare=False)
    backward: Jaxpr = dataclasses.field(compare=False)

    @classmethod
    def trace(
        cls, function: Callable[..., Array], num_inputs: int, shape: tuple[int, ...]
    ) -> Self | None:
        """Returns None unless `function` is elementwise, has no array constants and can lower."""

        def compute_vjp(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
            output, pullback = jax.vjp(function, *inputs)
            return output, *pullback(cotangent)

        input_type = jax.ShapeDtypeStruct(shape, jnp.float32)
        forward = _trace_jaxpr(function, *[input_type] * num_inputs)
        if [(out.shape, out.dtype) for out in forward.out_avals] != [(shape, jnp.float32)]:
            return None
        if not _is_elementwise(forward) or _amplifies_error(forward):
            return None
        try:
            backward = _trace_jaxpr(compute_vjp, *[input_type] * (1 + num_inputs))
        except Exception:  # The unfused path raises it, and only if it is differentiated.
            return None
        if not _is_elementwise(backward):
            return None
        return cls(f"{forward}{backward}", function, forward, backward)

    def __repr__(self) -> str:
        return f"TracedActivation({self.function.__name__})"

    @property
    def operation_count(self) -> int:
        """The number of primitive operations in `compute_vjp`."""
        jaxprs = _walk_jaxprs(self.backward)
        return sum(_get_name(e) not in _CALL_PRIMITIVES for body in jaxprs for e in body.eqns)

    def __call__(self, *inputs: Array) -> Array:
        return _evaluate_on_tile(self.forward, inputs)[0]

    def compute_vjp(self, cotangent: Array, *inputs: Array) -> list[Array]:
        """Returns the output, followed by the gradient of each input."""
        return _evaluate_on_tile(self.backward, (cotangent, *inputs))


def _trace_jaxpr(function: Callable[..., Any], *inputs: jax.ShapeDtypeStruct) -> Jaxpr:
    """Like `make_jaxpr`, without dead code or the opaque primitives of `jax_custom_jvp3`."""
    jaxpr = jax.make_jaxpr(function)(*inputs)
    if jaxpr.consts:  # `_is_elementwise` rejects it.
        return jaxpr
    if jaxpr.is_high:
        jaxpr = jax.jit(jaxpr_as_fun(jaxpr)).trace(*inputs).lojax.jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def _widen_dtype(dtype: Any) -> Any:
    """16-bit floats stay in float32 between operations, as they do in XLA's fusions."""
    return jnp.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype


def _get_body(equation: Any) -> Jaxpr:
    return next(jaxprs_in_params(equation.params))


def _get_name(equation: Any) -> str:
    """The primitive's name, or `exp_neg_sq` for JAX's bitwise helper in the `erf` derivative."""
    name = equation.primitive.name
    is_gaussian = (
        name in _CALL_PRIMITIVES and _get_body(equation).debug_info.func_name == "exp_neg_sq"
    )
    return "exp_neg_sq" if is_gaussian else name


def _walk_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    yield jaxpr
    for equation in jaxpr.eqns:
        if _get_name(equation) in _CALL_PRIMITIVES:
            yield from _walk_jaxprs(_get_body(equation))


def _is_elementwise(jaxpr: Jaxpr) -> bool:
    def is_supported(equation: Any) -> bool:
        name, operands = _get_name(equation), equation.invars
        if any(isinstance(operand, Literal) and jnp.ndim(operand.val) for operand in operands):
            return False
        if name == "broadcast_in_dim":
            # Inputs have rank 2 and no supported primitive reduces rank, so no axis can move.
            return operands[0].aval.ndim < 2 or equation.params["broadcast_dimensions"] == (0, 1)
        if name == "select_n":
            return operands[0].aval.dtype == bool
        return name in _NATIVE_PRIMITIVES or name in _REWRITE_RULES or name in _CALL_PRIMITIVES

    return all(not p.constvars and all(map(is_supported, p.eqns)) for p in _walk_jaxprs(jaxpr))


def _amplifies_error(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` may amplify a rewrite rule's error near zero, as `log(sigmoid(z))` does."""

    def is_amplifying(equation: Any) -> bool:
        if _get_name(equation) == "div":
            return bool(equation.invars[1].aval.shape)
        return _get_name(equation) in ("log", "sqrt", "rsqrt") or equation.params.get("y", 0) < 0

    equations = [equation for body in _walk_jaxprs(jaxpr) for equation in body.eqns]
    return any(_get_name(e) in _IMPRECISE_NEAR_ZERO for e in equations) and any(
        map(is_amplifying, equations)
    )


def _evaluate_on_tile(jaxpr: Jaxpr, inputs: Sequence[Array]) -> list[Array]:
    """Evaluates `jaxpr`, and broadcasts scalar results to the inputs' shape and layout."""
    results = evaluate_jaxpr(jaxpr, inputs, _apply_equation, _read_literal)
    return [r if r.shape else jnp.where(inputs[0] > 0, r, r) for r in results]


def _read_literal(literal: Any) -> Array:
    return jnp.asarray(literal.val, _widen_dtype(literal.aval.dtype))


def _apply_equation(equation: Any, *operands: Array) -> list[Array]:
    """Evaluates `equation` on operands of another shape than it was traced for."""
    name = _get_name(equation)
    if name in _CALL_PRIMITIVES:
        return evaluate_jaxpr(_get_body(equation), operands, _apply_equation, _read_literal)
    return [_REWRITE_RULES.get(name, equation.primitive.bind)(*operands, **equation.params)]
