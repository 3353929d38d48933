"""The only module of this package that uses JAX's private names.

Each is looked up on use, so that a rename in JAX breaks only its caller, and no import.
"""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core


@functools.cache
def _get_private(name: str) -> Any:
    """Resolves a `module:attribute` name under `jax._src`."""
    try:
        return pkgutil.resolve_name(f"jax._src.{name}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"jmoe needs jax._src.{name}, which JAX {jax.__version__} does not have. "
            "Upgrade jmoe, or install an earlier JAX."
        ) from error


def _get_interpret_params() -> Any:
    return _get_private("config:pallas_tpu_interpret_mode_context_manager").value


def _get_ref_effect() -> Any:
    return _get_private("core:internal_mutable_array_effect")


def is_outside_transformations() -> bool:
    """Whether operations run at once, with no `jit`, `grad`, `vmap` or `shard_map` around them."""
    return _get_private("core:trace_state_clean")()


def is_interpreting_pallas() -> bool:
    """Whether the caller is inside `plgpu.force_gpu_interpret_mode`."""
    return _get_interpret_params() is not None


def get_pallas_effects() -> core.Effects:
    """The side effects of a Pallas call: none on a GPU, host callbacks in the interpreter."""
    if not is_interpreting_pallas():
        return core.no_effects
    return _get_private("pallas.core:get_interpret_effects")(_get_interpret_params())


def get_outer_effects(jaxpr: Any) -> core.Effects:
    """The effects of a closed jaxpr, excluding those of the `jax.Ref`s that it creates."""
    return set(jaxpr.effects) - {_get_ref_effect()}


def discharge_refs(jaxpr: Any) -> Any:
    """Converts the `jax.Ref`s that a closed jaxpr creates to pure values.

    This drops custom derivative rules, so call it only once the jaxpr has been differentiated.
    """
    if _get_ref_effect() not in jaxpr.effects:
        return jaxpr
    return _get_private("state.discharge:discharge_state")(jaxpr)


def has_side_effects(equation: core.JaxprEqn) -> bool:
    """Whether `equation` has an effect other than using a named axis."""
    return _get_private("interpreters.partial_eval:has_effects")(equation)


def get_primal(x: Any) -> Any:
    """`x` without the tracers of any enclosing `jax.grad`, `jax.vjp` or `jax.jvp`."""
    tracer_types = tuple(_get_private(f"interpreters.ad:{n}Tracer") for n in ("JVP", "Linearize"))
    return get_primal(x.primal) if isinstance(x, tracer_types) else x


def get_varying_axes(x: jax.Array) -> frozenset[str]:
    """The manual mesh axes along which `x` differs from device to device in a `shard_map`."""
    return jax.typeof(x).manual_axis_type.varying


@functools.cache
def always_save_under_checkpoint(primitive: core.Primitive) -> None:
    """Stops `jax.checkpoint` from recomputing a primitive with one operand and one result.

    The public API, `checkpoint_name`, works only if the user's policy saves the name.
    """

    def split_equation(
        _: Any, unknown: Sequence[bool], instantiated: Sequence[bool], equation: Any
    ) -> Any:
        """Returns (forward equation, backward equation, unknown, instantiated, new residuals)."""
        if not any(unknown):
            return equation, None, [False], [False], []
        return None, equation, [True], [True], [] if all(instantiated) else list(equation.invars)

    def save_result(_: Any, operand: jax.Array) -> Any:
        """The `jax_remat3` rule: returns (result, residuals, function that replays the result)."""
        result = primitive.bind(operand)
        # In JAX 0.11 the function closes over its residuals, as the default rule shows.
        if len(_get_private("hijax:HiPrim").remat(lambda: None, None)) == 2:
            return result, lambda _: result
        return result, result, lambda saved, _: saved

    rules = _get_private("interpreters.partial_eval:partial_eval_jaxpr_custom_rules")
    rules[primitive] = split_equation
    _get_private("interpreters.remat:rules")[primitive] = save_result


def is_checkpoint(equation: core.JaxprEqn) -> bool:
    """Whether `equation` is a call of `jax.checkpoint`, with or without `jax_remat3`."""
    is_remat3 = isinstance(equation.params.get("_prim"), _get_private("ad_checkpoint:RematTraced"))
    return is_remat3 or equation.primitive is core.primitives.remat_p


def get_params(equation: core.JaxprEqn) -> dict[str, Any]:
    """`equation.params`, unwrapped if `jax_remat3` or `jax_custom_jvp3` made it a `HiPrim`."""
    return equation.params.get("_prim", equation).params


def get_subjaxprs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    """The bodies and branches that `equation` calls."""
    params = get_params(equation)
    return [params["traced"].jaxpr] if "traced" in params else [*core.jaxprs_in_params(params)]


def map_subjaxprs(
    function: Callable[[core.Jaxpr], core.Jaxpr], equation: core.JaxprEqn
) -> core.JaxprEqn:
    """Applies `function` to the jaxprs in `equation`. Returns `equation` if none changes."""

    def map_value(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(map_value, value))
        return function(value) if isinstance(value, core.Jaxpr) else value

    params = {name: map_value(value) for name, value in get_params(equation).items()}
    if [*core.jaxprs_in_params(params)] == [*core.jaxprs_in_params(get_params(equation))]:
        return equation
    if "_prim" in equation.params:
        hi_primitive = equation.params["_prim"]
        is_rebuildable = is_checkpoint(equation)
        params = {"_prim": type(hi_primitive)(**params)} if is_rebuildable else equation.params
    return equation.replace(params=params)
