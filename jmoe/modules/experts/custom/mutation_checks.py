"""Detects a custom expert's writes to variables, which `vmap` over tokens would discard."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from flax import errors, nnx
from jax.extend import core

from jmoe.core import compat

Writes = dict[str, tuple[Any, Any]]  # Each assigned variable's old and new value, by path.


@contextlib.contextmanager
def forbid_external_mutation() -> Iterator[None]:
    """Explains Flax's error for a write to a variable of an outer trace."""
    try:
        yield
    except errors.TraceContextError as error:
        raise ValueError(
            "An expert used an RNG stream or mutated a variable that it does not own, from "
            "expert_args or a closure. Experts run under jax.vmap, so create streams from the rngs "
            "argument of make_expert, or pass keys in token_args. "
            "If an nnx.remat or nnx.jit only wrote it back, put that around the layer instead."
        ) from error


def get_non_rng_arrays(module: nnx.Module) -> dict[str, Any]:
    """The arrays of `module` by dotted path, excluding RNG state."""
    state = nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngState)))
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def list_writes(before: dict[str, Any], after: dict[str, Any]) -> Writes:
    """Compares two results of `get_non_rng_arrays` by identity. Raises if a variable was added."""
    if added := sorted(after.keys() - before.keys()):
        raise _make_write_error(added[0])
    return {path: (before[path], new) for path, new in after.items() if new is not before[path]}


def check_writes(jaxpr: core.Jaxpr, writes: Writes) -> None:
    """Raises unless each write, given as variables of `jaxpr`, stores the old value again."""
    for path, (old, new) in writes.items():
        if _find_source(jaxpr, new) is not old:
            raise _make_write_error(path)


def _find_source(jaxpr: core.Jaxpr, value: Any) -> Any:
    """The input of `jaxpr` that `value` forwards, or None if it is computed.

    NNX transformations write every variable back, and `nnx.vmap` and `nnx.scan` move its axes.
    """
    equation = next((e for e in jaxpr.eqns if any(value is x for x in e.outvars)), None)
    if equation is None:
        return value
    if equation.primitive.name in ("transpose", "pvary"):
        return _find_source(jaxpr, equation.invars[0])
    index, sources = equation.outvars.index(value), []
    for body in compat.get_subjaxprs(equation):
        if len(body.outvars) == len(equation.outvars):  # It is not a loop's condition.
            source = _find_source(body, body.outvars[index])
            # Extra operands, such as the index of a `cond`, come first.
            operands = zip(body.invars[::-1], equation.invars[::-1], strict=False)
            sources.append(next((outer for inner, outer in operands if inner is source), None))
    if not sources or any(source is None or source is not sources[0] for source in sources):
        return None
    return _find_source(jaxpr, sources[0])


def _make_write_error(path: str) -> ValueError:
    return ValueError(
        f"An expert mutated its variable {path}. Experts run under jax.vmap, so the update would "
        "be lost. Keep mutable state outside the experts, and use LayerNorm instead of BatchNorm. "
        "For an update that is local to one call, as in nnx.WeightNorm, call nnx.clone(layer)."
    )
