"""Loop-invariant code motion for one primitive, out of a jaxpr and the jaxprs that it calls.

JAX's partial evaluation would hoist everything that depends only on the known inputs, such as every
layer's casts and all-gathers, and nothing from inside `jax.checkpoint`. This hoists only the chosen
equations. One that it cannot reach, as in a `cond` or a `while_loop`, stays where it is.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from jmoe.core import compat
from pallas_kernels.interface.jaxpr_evaluation import bind_equation, evaluate_jaxpr

type IsHoisted = Callable[[core.JaxprEqn], bool]

# For a primitive whose last results are its last operands, unchanged: a function that counts them.
FORWARDED_COUNTS: dict[core.Primitive, Callable[[core.JaxprEqn], int]] = {}


class Split(NamedTuple):
    """A jaxpr or an equation, in two stages.

    Attributes:
        precompute: `(*operands)` returns the hoisted values. It reads only `dependencies`.
        run: `(values, *operands)` returns the original results.
        dependencies: the indices of the operands that the values are computed from.
        varying_axes: for each value, the manual mesh axes along which it varies.
    """

    precompute: Callable[..., list[Array]]
    run: Callable[..., Sequence[Array]]
    dependencies: frozenset[int]
    varying_axes: list[frozenset[str]]


class _Known(NamedTuple):
    """A variable that depends only on known inputs. Equal `number`s mean equal values."""

    number: int
    dependencies: frozenset[int]


def split_jaxpr(jaxpr: core.Jaxpr, is_known: Sequence[bool], is_hoisted: IsHoisted) -> Split:
    """Hoists each equation that `is_hoisted` and depends only on known inputs. Repeats are merged.

    Their results must have at least one axis, and no derivative.
    """
    numbers: dict[Hashable, int] = {}

    def make_known(key: Hashable, *dependencies: int) -> _Known:
        return _Known(numbers.setdefault(key, len(numbers)), frozenset(dependencies))

    known = {variable: make_known(variable) for variable in jaxpr.constvars}
    known |= {v: make_known(v, i) for i, v in enumerate(jaxpr.invars) if is_known[i]}

    def get_known(atom: Any) -> _Known | None:
        if isinstance(atom, core.Literal):
            return make_known((atom.aval, np.asarray(atom.val).tobytes()))
        return known.get(atom)

    splits: dict[Hashable, Split] = {}
    keys: dict[core.JaxprEqn, Hashable] = {}
    dependencies: set[int] = set()
    for equation in jaxpr.eqns:
        inputs = list(map(get_known, equation.invars))
        key = equation.primitive, *equation.params.items(), *inputs
        split = _split_equation(equation, [x is not None for x in inputs], is_hoisted)
        if split is not None and split.varying_axes:
            splits[key], keys[equation] = split, key
            dependencies.update(_list_dependencies(_select_operands(inputs, split.dependencies)))
        elif None not in inputs and not compat.has_side_effects(equation):
            sources = _list_dependencies(inputs)
            known |= {v: make_known((key, i), *sources) for i, v in enumerate(equation.outvars)}
        forwarded = zip(equation.outvars, _get_forwarded(equation, inputs), strict=True)
        known |= {variable: source for variable, source in forwarded if source is not None}

    def precompute(*operands: Array | None) -> list[Array]:
        values: dict[Hashable, list[Array]] = {}

        def apply_equation(equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
            if equation in keys:
                if keys[equation] not in values:
                    with equation.ctx.manager:
                        values[keys[equation]] = splits[keys[equation]].precompute(*operands)
            elif all(x is not None for x in operands) and not compat.has_side_effects(equation):
                return bind_equation(equation, *operands)
            return _get_forwarded(equation, operands)

        evaluate_jaxpr(jaxpr, _select_operands(operands, dependencies), apply_equation)
        return [value for key in splits for value in values[key]]

    def run(flat_values: Sequence[Array], *operands: Array) -> list[Array]:
        remaining = iter(flat_values)
        values = {k: [*itertools.islice(remaining, len(s.varying_axes))] for k, s in splits.items()}

        def apply_equation(equation: core.JaxprEqn, *operands: Array) -> Sequence[Array]:
            if equation not in keys:
                return bind_equation(equation, *operands)
            with equation.ctx.manager:
                return splits[keys[equation]].run(values[keys[equation]], *operands)

        return evaluate_jaxpr(jaxpr, operands, apply_equation)

    varying_axes = [axes for split in splits.values() for axes in split.varying_axes]
    return Split(precompute, run, frozenset(dependencies), varying_axes)


def find_forwarded_inputs(jaxpr: core.Jaxpr) -> list[int | None]:
    """For each output of `jaxpr`, the index of the input that it returns unchanged, or None."""
    sources: dict[Any, int | None] = {variable: i for i, variable in enumerate(jaxpr.invars)}

    def get_source(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else sources.get(atom)

    for equation in jaxpr.eqns:
        forwarded = _get_forwarded(equation, list(map(get_source, equation.invars)))
        sources.update(zip(equation.outvars, forwarded, strict=True))
    return list(map(get_source, jaxpr.outvars))


def _split_equation(
    equation: core.JaxprEqn, is_known: list[bool], is_hoisted: IsHoisted
) -> Split | None:
    if is_hoisted(equation) and all(is_known):
        return Split(
            lambda *operands: list(bind_equation(equation, *operands)),
            lambda values, *_: values,
            frozenset(range(len(is_known))),
            [cast(Any, v.aval).manual_axis_type.varying for v in equation.outvars],
        )
    params, name = compat.get_params(equation), equation.primitive.name
    if name == "scan":
        return _split_scan(params, is_known, is_hoisted)
    if name == "shard_map":
        return _split_shard_map(params, split_jaxpr(params["jaxpr"], is_known, is_hoisted))
    if name == "jit":
        transform, names = jax.jit, ("in_shardings", "out_shardings")
    elif compat.is_checkpoint(equation) and not params.get("differentiated"):
        transform, names = jax.checkpoint, ("policy", "prevent_cse")  # type: ignore[assignment]
    else:
        return None
    body = split_jaxpr(params["jaxpr"], is_known, is_hoisted)

    def run(values: Sequence[Array], *operands: Array) -> Sequence[Array]:
        options = {name: params[name] for name in names}
        return transform(lambda *operands: tuple(body.run(values, *operands)), **options)(*operands)

    return body._replace(run=run)


def _split_scan(params: dict[str, Any], is_known: list[bool], is_hoisted: IsHoisted) -> Split:
    """If the values depend on the scanned inputs, they are stacked, and are scanned over too."""
    first_carry, first_x, _ = itertools.accumulate(map(len, params["ft_in"].unpack()))
    is_known = [known and not first_carry <= i < first_x for i, known in enumerate(is_known)]
    body = split_jaxpr(params["jaxpr"], is_known, is_hoisted)
    is_stacked = any(index >= first_x for index in body.dependencies)

    def precompute(*operands: Array | None) -> list[Array]:
        selected = _select_operands(operands, body.dependencies)
        return lax.map(lambda xs: body.precompute(*selected[:first_x], *xs), selected[first_x:])

    def run(values: Sequence[Array], *operands: Array) -> Sequence[Array]:
        def run_body(carry: list[Array], xs: tuple[Any, Any]) -> tuple[list[Array], list[Array]]:
            step_values = xs[0] if is_stacked else values
            results = list(body.run(step_values, *operands[:first_carry], *carry, *xs[1]))
            return results[: len(carry)], results[len(carry) :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        xs = values if is_stacked else None, operands[first_x:]
        carry, ys = lax.scan(run_body, list(operands[first_carry:first_x]), xs, **options)
        return [*carry, *ys]

    return body._replace(precompute=precompute if is_stacked else body.precompute, run=run)


def _split_shard_map(params: dict[str, Any], body: Split) -> Split:
    """The devices' values are concatenated along their first axis, so each stays on its device."""
    mesh, axes, check_vma = params["mesh"], params["newly_manual_axes"], params["check_vma"]
    shard_map = functools.partial(jax.shard_map, mesh=mesh, axis_names=axes, check_vma=check_vma)
    sharded_axes = [axes & varying if check_vma else axes for varying in body.varying_axes]
    specs = [jax.P(tuple(n for n in mesh.axis_names if n in s) or None) for s in sharded_axes]

    def precompute(*operands: Array | None) -> list[Array]:
        in_specs = tuple(_select_operands(params["in_specs"], body.dependencies))
        mapped = shard_map(body.precompute, in_specs=in_specs, out_specs=specs)
        return mapped(*_select_operands(operands, body.dependencies))

    def run(values: Sequence[Array], *operands: Array) -> Sequence[Array]:
        in_specs, out_specs = (specs, *params["in_specs"]), list(params["out_specs"])
        return shard_map(body.run, in_specs=in_specs, out_specs=out_specs)(list(values), *operands)

    return body._replace(precompute=precompute, run=run)


def _list_dependencies(variables: Sequence[_Known | None]) -> list[int]:
    return [index for variable in variables if variable for index in variable.dependencies]


def _select_operands(operands: Sequence[Any], indices: set[int] | frozenset[int]) -> list[Any]:
    return [operand if i in indices else None for i, operand in enumerate(operands)]


def _get_forwarded(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """For each result of `equation`, the item of `operands` that it equals, or None."""
    if equation.primitive.name in ("jit", "scan", "shard_map") or compat.is_checkpoint(equation):
        # `nnx.remat` and others return every variable, and assign it to the module again.
        sources = find_forwarded_inputs(compat.get_params(equation)["jaxpr"])
        return [
            operands[source] if source is not None and _is_preserved(equation, source, i) else None
            for i, source in enumerate(sources)
        ]
    count = FORWARDED_COUNTS.get(equation.primitive, lambda _: 0)(equation)
    return [None] * (len(equation.outvars) - count) + list(operands[len(operands) - count :])


def _is_preserved(equation: core.JaxprEqn, operand_index: int, result_index: int) -> bool:
    """Whether an operand equals a result, given that the body of `equation` forwards it there."""
    params, name = equation.params, equation.primitive.name
    operand, result = equation.invars[operand_index], equation.outvars[result_index]
    if operand.aval.str_short() != result.aval.str_short():  # Unlike `==`, it omits the mesh.
        return False
    if name == "scan":
        constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
        return result_index >= carry_count or operand_index == constant_count + result_index
    if name == "shard_map":
        return params["in_specs"][operand_index] == params["out_specs"][result_index]
    return True
