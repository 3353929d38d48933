"""Reads the state of qwix, which patches JAX's matmuls while a quantized model runs.

jmoe never imports qwix: it has no effect unless the caller has imported it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from flax import linen as nn
from flax.core import Scope

_INTERCEPTION = "qwix._src.interception"


def get_interceptor_ids() -> tuple[int, ...]:
    """The ids of the qwix providers that intercept this thread's operations."""
    if (interception := sys.modules.get(_INTERCEPTION)) is None:
        return ()
    ids = interception.interception_manager.disable_interception()
    interception.interception_manager.enable_interception(ids)
    return tuple(ids)


def disable_interception[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorates a function whose matmuls qwix must not change."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not get_interceptor_ids():
            return function(*args, **kwargs)
        return sys.modules[_INTERCEPTION].disable_interceptions(function)(*args, **kwargs)

    return cast(Function, wrapper)


def find_rule(path: tuple[Any, ...], op_name: str) -> Any:
    """The active provider's rule for an operation in the module at `path`, or None."""
    scope = Scope({}, path=tuple(map(str, path)))
    return _RuleProbe(parent=scope)(op_name)  # type: ignore[arg-type]


class _RuleProbe(nn.Module):
    """qwix matches the path of the innermost Linen module that runs, even in an NNX model."""

    def __call__(self, op_name: str) -> Any:
        return sys.modules["qwix._src.qconfig"].get_current_rule(op_name)
