"""Refuses qwix rules that match routed experts, whose grouped matmuls qwix cannot rewrite."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, cast

from flax import nnx

from jmoe.core import qwix_hooks

_OP_NAMES = ("dot_general", "einsum", "ragged_dot")


def reject_qwix_rules[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorates a method of experts or of their layer. It must be outside any cached program."""

    @functools.wraps(method)
    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        experts = getattr(module, "experts", module)
        if (path := getattr(experts, "qwix_path", None)) is not None:  # qwix sets it, in NNX.
            check_qwix_rules(experts, path)
            if getattr(experts, "qwix_rngs", None) is not None:  # It has no expert axis to shard.
                experts.set_attributes(qwix_rngs=None)
        return method(module, *args, **kwargs)

    return cast(Method, wrapper)


def check_qwix_rules(experts: Any, path: tuple, owner_path: tuple | None = None) -> None:
    """Requires `experts` to have the adapters and quantization that matching rules request.

    Args:
        experts: with the attributes `has_adapters` and `is_quantized`.
        path: theirs, in the model.
        owner_path: that of their Linen module, whose rule applies if they have none.
    """
    if not qwix_hooks.get_interceptor_ids():
        return
    for (subpath, _), op_name in itertools.product(nnx.iter_modules(experts), _OP_NAMES):
        rule = qwix_hooks.find_rule((*path, *subpath), op_name)
        if rule is None and owner_path is not None:
            rule = qwix_hooks.find_rule(owner_path, op_name)
        if rule is None:
            continue
        has_qtype = rule.weight_qtype is not None or rule.act_qtype is not None
        if hasattr(rule, "rank") and not experts.has_adapters:
            fix = f"jmoe.LoRAExperts(experts, rank={rule.rank}, alpha={rule.alpha})"
        elif has_qtype and not experts.is_quantized:
            fix = "jmoe.FrozenExperts(experts, format=...), or build them with fp8=True"
        else:
            continue
        name = "/".join(map(str, path))
        raise ValueError(
            f"The qwix rule with module_path={rule.module_path!r} matches the routed experts at "
            f"{name!r}, but qwix cannot change their matmuls. Wrap MLP experts in {fix}. To leave "
            f"them as they are, put qwix.QuantizationRule(module_path={re.escape(name) + '.*'!r}) "
            "before that rule."
        )


def check_linen_shared(shared: Any, owner_path: tuple) -> None:
    """qwix finds no `Module.param` call in a shared part, so it would give that no adapters."""
    if not (isinstance(shared, nnx.Module) and qwix_hooks.get_interceptor_ids()):
        return
    rule = qwix_hooks.find_rule((*owner_path, "shared"), "dot_general")
    if hasattr(rule, "rank"):
        raise ValueError(
            f"The qwix rule with module_path={rule.module_path!r} matches shared=, but qwix cannot "
            "add adapters to a part from jmoe.linen. Pass a Linen module of nn.Dense layers."
        )
