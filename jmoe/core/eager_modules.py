"""The counterpart of `eager` for NNX modules, whose methods may update variables."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from flax import nnx

from jmoe.core import eager


def compile_eager_method[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorates `method(module, ...)`. Every attribute of the module is part of the cache key."""

    def call_unflattened(graph: Any, leaves: list, /, *args: Any, **kwargs: Any) -> Any:
        return _track_updates(leaves, lambda: method(nnx.unflatten(graph, leaves), *args, **kwargs))

    def call_compiled(module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        graph, state = nnx.flatten(module)
        variables = (leaf for leaf in state.leaves if isinstance(leaf, nnx.Variable))
        # A container, as `nnx.capture` adds, can be updated in place.
        if not all(isinstance(variable.get_raw_value(), jax.Array) for variable in variables):
            raise eager.NotCompilableError
        operands = state.leaves, *args
        result, updates = eager.run_compiled(call_unflattened, (graph,), operands, kwargs)
        for index, value in updates.items():
            state.leaves[index].set_raw_value(value)
        return result

    @functools.wraps(method)
    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if eager.is_eager():
            with contextlib.suppress(eager.NotCompilableError):
                return call_compiled(module, args, kwargs)
        return method(module, *args, **kwargs)

    return cast(Method, wrapper)


def _track_updates(leaves: list, run: Callable[[], Any]) -> tuple[Any, dict[int, Any]]:
    """Returns `run()`, and by index, the raw value of each variable that it assigned."""
    before = {i: v.get_raw_value() for i, v in enumerate(leaves) if isinstance(v, nnx.Variable)}
    result = run()
    after = {index: leaves[index].get_raw_value() for index in before}
    return result, {index: value for index, value in after.items() if value is not before[index]}
