"""A jaxpr interpreter that runs a per-token expert on rows sorted by expert, with grouped GEMMs.

`vmap` would gather a copy of the weight matrices for each row. This interpreter selects a rule for
each equation from the kinds of its operands instead.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core, source_info_util

from jmoe.core import compat
from jmoe.modules.experts.custom.gradient_masking import mask_gradient, replace_inactive
from jmoe.modules.experts.custom.sorted_rows import SortedRows
from pallas_kernels.interface.jaxpr_evaluation import bind_equation, evaluate_jaxpr

Rule = Callable[..., Sequence[Array]]  # `rule(rows, *operands)` returns an equation's results.

_MATMUL_DTYPES = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
# Their derivatives do not depend on their operands, so an unused expert cannot make them NaN.
_DATA_MOVEMENT = {"convert_element_type", "reshape", "transpose"}


class Kind(enum.IntEnum):
    """What a value depends on. A result has the maximum kind of its operands."""

    CONSTANT = enum.auto()
    SHARED = enum.auto()  # The same for all experts and rows, and possibly differentiated.
    PER_EXPERT = enum.auto()  # `[E, ...]`
    PER_ROW = enum.auto()  # `[R, ...]`


class UnsupportedJaxprError(Exception):
    """The jaxpr cannot run on sorted rows, or would copy a weight for each row."""


class Interpreter:
    """Evaluates a jaxpr, as `interpreter(rows, *arguments)`, on arrays of the given kinds.

    Attributes:
        result_kinds: the kind of each result.
        matmul_dtypes: the dtypes of its grouped matmuls.
    """

    def __init__(self, jaxpr: core.Jaxpr, kinds: Sequence[Kind]):
        self._jaxpr, self._kinds = jaxpr, dict.fromkeys(jaxpr.constvars, Kind.SHARED)
        self._kinds.update(zip(jaxpr.invars, kinds, strict=True))
        self.matmul_dtypes: set[jnp.dtype] = set()
        self._rules: dict[core.JaxprEqn, Rule] = {}
        for equation in jaxpr.eqns:
            rule, result_kinds = self._select_rule(equation, self._get_kinds(equation.invars))
            self._rules[equation] = rule
            self._kinds.update(zip(equation.outvars, result_kinds, strict=True))
        self.result_kinds = self._get_kinds(jaxpr.outvars)

    @classmethod
    def trace(cls, function: Callable[..., Array], per_expert: Any, *per_row: Any) -> Self:
        """Traces `function` on one entry of each pytree. The interpreter takes their leaves.

        Raises:
            UnsupportedJaxprError: If `function` cannot run on sorted rows.
        """
        entries = get_entry_types((per_expert, *per_row))
        kinds = [Kind.PER_EXPERT for _ in jax.tree.leaves(per_expert)]
        kinds += [Kind.PER_ROW for _ in jax.tree.leaves(per_row)]
        interpreter = cls(jax.make_jaxpr(function)(*entries), kinds)
        if interpreter.result_kinds != [Kind.PER_ROW]:
            raise UnsupportedJaxprError
        return interpreter

    def __call__(self, rows: SortedRows, *arguments: Array) -> list[Array]:
        def apply_equation(equation: core.JaxprEqn, *operands: Array) -> Sequence[Array]:
            source = equation.source_info  # Errors and profiles point at the expert's own code.
            name_stack = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=name_stack):
                return self._rules[equation](rows, *operands)

        return evaluate_jaxpr(self._jaxpr, arguments, apply_equation)

    def _get_kinds(self, operands: Sequence[Any]) -> list[Kind]:
        return [Kind.CONSTANT if isinstance(x, core.Literal) else self._kinds[x] for x in operands]

    def _select_rule(self, equation: core.JaxprEqn, kinds: list[Kind]) -> tuple[Rule, list[Kind]]:
        if not all(isinstance(x.aval, ShapedArray) for x in equation.outvars):
            raise UnsupportedJaxprError  # A `jax.Ref` cannot pass from one `vmap` to the next.
        kind = max(kinds, default=Kind.CONSTANT)
        result_kinds = [kind] * len(equation.outvars)
        if kind != Kind.PER_ROW:
            return functools.partial(_apply_per_expert, equation, kinds), result_kinds
        copies_shared = _may_copy_shared_weights(equation, kinds)
        if Kind.PER_EXPERT in kinds or copies_shared:
            if equation.primitive.name == "jit" or compat.is_checkpoint(equation):
                return self._make_call_rule(equation, kinds)
            if (dtype := _get_matmul_dtype(equation)) is not None:
                self.matmul_dtypes.add(dtype)
                rule = functools.partial(_apply_grouped_matmul, equation, kinds, dtype)
                return rule, result_kinds
            if copies_shared or not _has_small_weights(equation, kinds):
                raise UnsupportedJaxprError
        return functools.partial(_apply_per_row, equation, kinds), result_kinds

    def _make_call_rule(
        self, equation: core.JaxprEqn, kinds: list[Kind]
    ) -> tuple[Rule, list[Kind]]:
        """Interprets the body of a `jax.jit` or a `jax.checkpoint`."""
        params, is_jit = compat.get_params(equation), equation.primitive.name == "jit"
        inner = Interpreter(params["jaxpr"], kinds)
        self.matmul_dtypes |= inner.matmul_dtypes

        def apply_checkpointed(rows: SortedRows, *operands: Array) -> list[Array]:
            options = {name: params[name] for name in ("policy", "prevent_cse")}
            return jax.checkpoint(functools.partial(inner, rows), **options)(*operands)

        return inner if is_jit else apply_checkpointed, inner.result_kinds


def get_entry_types(tree: Any) -> Any:
    """The type of `x[0]` for each leaf `x`, including its varying mesh axes."""
    return jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], tree))


def _apply_per_expert(
    equation: core.JaxprEqn, kinds: list[Kind], rows: SortedRows, *operands: Array
) -> Sequence[Array]:
    if Kind.PER_EXPERT not in kinds:
        return bind_equation(equation, *operands)
    axes = [0 if kind == Kind.PER_EXPERT else None for kind in kinds]
    apply_to_experts = jax.vmap(functools.partial(bind_equation, equation), axes)
    if equation.primitive.name in _DATA_MOVEMENT:
        return apply_to_experts(*operands)
    needs_valid_values = Kind.SHARED in kinds or _has_loop_or_effect(equation)
    mask_unused = replace_inactive if needs_valid_values else mask_gradient
    inputs = [
        x if a is None else mask_unused(rows.has_tokens, x)
        for x, a in zip(operands, axes, strict=True)
    ]
    return mask_gradient(rows.has_tokens, apply_to_experts(*inputs))


def _apply_per_row(
    equation: core.JaxprEqn, kinds: list[Kind], rows: SortedRows, *operands: Array
) -> Sequence[Array]:
    mapped = [i for i, kind in enumerate(kinds) if kind >= Kind.PER_EXPERT]

    @jax.vmap
    def apply_to_row(*entries: Array) -> Sequence[Array]:
        batched = dict(zip(mapped, entries, strict=True))
        return bind_equation(equation, *(batched.get(i, x) for i, x in enumerate(operands)))

    arrays = [
        operands[i] if kinds[i] == Kind.PER_ROW else rows.gather_per_expert(operands[i])
        for i in mapped
    ]
    if Kind.SHARED in kinds or _has_loop_or_effect(equation):  # Shared gradients sum over rows.
        return rows.map_valid_rows(apply_to_row, arrays)
    return apply_to_row(*arrays)


def _has_loop_or_effect(equation: core.JaxprEqn) -> bool:
    """Whether padding values could make a loop infinite, or reach a host callback."""
    if equation.effects or equation.primitive.name in ("while", "pure_callback"):
        return True
    bodies = compat.get_subjaxprs(equation)
    return any(_has_loop_or_effect(inner) for body in bodies for inner in body.eqns)


def _has_small_weights(equation: core.JaxprEqn, kinds: list[Kind]) -> bool:
    """Whether each per-expert operand is no larger than a row, as a bias is."""
    return _get_max_size(equation, kinds, Kind.PER_EXPERT) <= _get_row_size(equation, kinds)


def _may_copy_shared_weights(equation: Any, kinds: list[Kind]) -> bool:
    """Whether batching `equation` by rows may broadcast a shared operand larger than a row.

    Every result gets a row axis, even one that only forwards a weight.
    """
    row_size, results = _get_row_size(equation, kinds), equation.outvars
    if _get_max_size(equation, kinds, Kind.SHARED, Kind.CONSTANT) <= row_size:
        return False
    return len(results) > 1 and any(result.aval.size > row_size for result in results)


def _get_row_size(equation: Any, kinds: list[Kind]) -> int:
    """The maximum of the per-row operands' sizes and the results' axis lengths."""
    widths = [width for result in equation.outvars for width in result.aval.shape]
    return max([_get_max_size(equation, kinds, Kind.PER_ROW), *widths])


def _get_max_size(equation: Any, kinds: list[Kind], *selected_kinds: Kind) -> int:
    operands = zip(equation.invars, kinds, strict=True)
    return max((x.aval.size for x, kind in operands if kind in selected_kinds), default=0)


def _get_matmul_dtype(equation: Any) -> jnp.dtype | None:
    """The dtype of a grouped matmul that computes `equation`, or None if none does."""
    if equation.primitive.name != "dot_general":
        return None
    dtypes = [x.aval.dtype for x in (*equation.invars, *equation.outvars)]
    _, (batch_axes, _) = equation.params["dimension_numbers"]
    has_algorithm = not isinstance(equation.params["precision"], tuple | None)
    if batch_axes or has_algorithm or any(dtype not in _MATMUL_DTYPES for dtype in dtypes):
        return None
    return functools.reduce(jnp.promote_types, dtypes)


def _apply_grouped_matmul(
    equation: Any, kinds: list[Kind], dtype: jnp.dtype, rows: SortedRows, *operands: Array
) -> list[Array]:
    contracted = [[1 + axis for axis in axes] for axes in equation.params["dimension_numbers"][0]]
    rows_first = kinds[0] == Kind.PER_ROW
    (x, kernels), contracted = (
        (operands, contracted) if rows_first else (operands[::-1], contracted[::-1])
    )
    precisions = equation.params["precision"]
    precision = precisions and max(precisions, key=lambda p: p.value).name.lower()
    with jax.default_matmul_precision(precision):
        product = rows.tensordot(x, kernels.astype(dtype), *contracted)
    if not rows_first:  # The left operand's axes come first.
        free_ndim = x.ndim - 1 - len(contracted[0])
        product = jnp.moveaxis(product, range(1, 1 + free_ndim), range(-free_ndim, 0))
    return [product.astype(equation.outvars[0].aval.dtype)]
