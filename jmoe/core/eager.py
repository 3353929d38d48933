"""Runs an eager call as one cached program, where JAX would compile and dispatch each operation.

A cached program runs no Python, so it would freeze a function that reads a global, prints, or
branches on a value. A call is therefore compiled only if all of its code belongs to JAX, NNX or
jmoe. Any other call runs operation by operation, and the jmoe functions in it are compiled singly.
"""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmoe.core import compat, qwix_hooks, validation

_LIBRARIES = (
    "jax.",
    "flax.nnx.",
    "flax.typing.",
    "jmoe.",
    "pallas_kernels.",
    "numpy.",
    "builtins.",
)
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})

# While `run_compiled` traces: the state of that trace, and the error conditions recorded in it.
_conditions = contextvars.ContextVar[tuple[Any, list[jax.Array]] | None]("conditions", default=None)


class NotCompilableError(Exception):
    """The call must run operation by operation."""


def is_eager() -> bool:
    """Whether the caller is outside every transformation, mesh, `jax.disable_jit` and qwix."""
    return (
        compat.is_outside_transformations()
        and not jax.config.jax_disable_jit
        and jax.sharding.get_abstract_mesh().empty
        and not qwix_hooks.get_interceptor_ids()
    )


def compile_eager_calls[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorates a pure function whose arguments are pytrees of arrays, or static values."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_eager():
            with contextlib.suppress(NotCompilableError):
                return run_compiled(function, (), args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, wrapper)


def run_compiled(
    function: Callable[..., Any], static: tuple, args: tuple, kwargs: dict[str, Any]
) -> Any:
    """Returns `function(*static, *args, **kwargs)` from a cached program.

    Raises:
        NotCompilableError: If an argument cannot be part of a cache key or of a program's inputs,
            or if a condition from `record_error_condition` holds.
    """
    constants: dict[Any, Any] = {}
    operands: dict[Any, Any] = {}
    for name, value in (*enumerate(args), *kwargs.items()):
        leaves = jax.tree.leaves(value)
        is_leaf = len(leaves) == 1 and leaves[0] is value
        # A scalar argument is an option, such as `top_k`, even if it is an array.
        is_array = isinstance(value, jax.Array | np.ndarray) and value.ndim > 0
        if callable(value) or (is_leaf and not is_array):
            constants[name] = value
        elif all(map(_is_operand, leaves)):
            operands[name] = value
        else:
            raise NotCompilableError
    key = function, make_key(static), make_key(constants), tuple(operands)
    call = _Call(key, functools.partial(function, *static), constants, tuple(operands))
    result, has_error = _run_program(call, *operands.values())
    if has_error is not None and has_error:
        raise NotCompilableError
    return result


def record_error_condition(condition: jax.Array) -> None:
    """Replaces a check that needs concrete values. It has no effect outside `run_compiled`.

    If the scalar `condition` holds, the call is repeated operation by operation, and so raises.
    """
    if (recorder := _conditions.get()) and recorder[0] == core.get_opaque_trace_state():
        recorder[1].append(condition)


def cache_eager_result[Result](compute: Callable[[], Result], spec: Any) -> Result:
    """Returns `compute()`. Eager calls compute it once for each `spec`, which is all it reads."""
    if is_eager():
        with contextlib.suppress(NotCompilableError):
            entry = _get_cache_entry(make_key(spec))
            if not entry:
                entry.append(compute())
            return entry[0]
    return compute()


@functools.lru_cache(maxsize=256)
def _get_cache_entry(key: Hashable) -> list[Any]:
    """A list to store the result in. As an argument, `compute` would keep its arrays alive."""
    return []


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static part of a call. Arguments are named by their index or their keyword."""

    key: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)
    constants: dict[int | str, Any] = dataclasses.field(compare=False)
    operand_names: tuple[int | str, ...] = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _run_program(call: _Call, *operands: Any) -> tuple[Any, jax.Array | None]:
    """Returns the result, and whether an error condition holds, or None if there is none."""
    arguments = call.constants | dict(zip(call.operand_names, operands, strict=True))
    kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
    args = [arguments[index] for index in range(len(arguments) - len(kwargs))]
    conditions: list[jax.Array] = []
    token = _conditions.set((core.get_opaque_trace_state(), conditions))
    try:
        result = call.function(*args, **kwargs)
    finally:
        _conditions.reset(token)
    return result, jnp.stack(conditions).any() if conditions else None


def _is_operand(leaf: Any) -> bool:
    """Whether `leaf` is an array on one device that `jax.jit` passes on unchanged."""
    if type(leaf) is np.ndarray:
        is_numeric = jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
        return is_numeric and not validation.overflows_jax_integer(leaf)
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and leaf.sharding.num_devices == 1


def make_key(value: Any) -> Any:
    """A hashable deep snapshot of `value`. It includes types, since 1, 1.0 and True are equal."""
    kind: Any = type(value)
    if kind in _SCALAR_TYPES:
        return kind, value
    if kind is tuple or kind is list:  # Most entries are attribute names, which need no call.
        return kind, *[entry if type(entry) is str else make_key(entry) for entry in value]
    if (field_names := _get_library_fields(kind)) is not None:
        return kind, *[make_key(getattr(value, name)) for name in field_names]
    if value is type(None) or (callable(value) and _is_library_name(value)):
        return value
    if isinstance(value, np.dtype | np.number | np.bool_ | enum.Enum):
        return kind, value
    if kind is jax.tree_util.PyTreeDef:
        return kind, make_key((value.node_data(), value.children()))
    if kind is functools.partial:
        return kind, make_key((value.func, value.args, value.keywords))
    if _is_library_name(kind):
        if isinstance(value, tuple):
            return kind, *map(make_key, value)
        if isinstance(value, Mapping):
            return kind, *map(make_key, value.items())
    raise NotCompilableError


@functools.lru_cache(maxsize=256)
def _get_library_fields(kind: Any) -> tuple[str, ...] | None:
    """The field names of a library's dataclass, and None for any other type."""
    is_plain_dataclass = not issubclass(kind, tuple | Mapping) and dataclasses.is_dataclass(kind)
    return (
        tuple(kind.__dataclass_fields__) if is_plain_dataclass and _is_library_name(kind) else None
    )


def _is_library_name(value: Any) -> bool:
    """Whether `value` is a library's top-level function or class, and so holds no user's code."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    is_exported = getattr(sys.modules.get(module or ""), name, None) is value
    return is_exported and f"{module}.".startswith(_LIBRARIES)
