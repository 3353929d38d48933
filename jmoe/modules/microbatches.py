"""Quantizes the weights of FP8 experts once, for several calls of a function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from jmoe.core import compat
from jmoe.core.hoisting import find_forwarded_inputs, split_jaxpr
from jmoe.modules.common.partitioning import is_variable
from jmoe.ops.mlp.primitives import is_weight_quantization


def quantize_once[Result](
    function: Callable[..., Result], params: Any, /, *args: Any
) -> Callable[..., Result]:
    """Quantizes the weights of the `fp8=True` experts in `function` now, and not at each call.

    Call it at the start of each training step, and differentiate the result for each microbatch.
    Outputs and gradients equal those of `function`. The result holds two bytes for each weight.

    Args:
        function: `function(params, *args)`, such as a loss. It is traced as by
            `nnx.jit`, and may use `scan`, `checkpoint` and meshes.
        params: a pytree or an NNX module that holds the weights.
        *args: one microbatch. Only the types of its arrays are read. Anything else is static.

    Returns:
        A function that takes the same `params`, and other arguments of the same types. It raises
        ValueError if an array in `params` was replaced, since the quantized weights could be
        stale. NNX variables that are not `nnx.Param`s may change.

    Example:
        >>> rngs, microbatches = nnx.Rngs(0), jnp.ones((2, 5, 16))
        >>> experts = jmoe.MLPExperts(16, 32, 4, fp8=True, rngs=rngs)
        >>> layer = jmoe.MoE(jmoe.Router(16, 4, rngs=rngs), experts)
        >>> loss = jmoe.quantize_once(lambda layer, x: layer(x)[0].sum(), layer, microbatches[0])
        >>> jax.eval_shape(lambda x: loss(layer, x), microbatches[1]).shape
        ()
    """
    call, state = _describe_call(function, (params, *args))
    leaves, weights = jax.tree.leaves(state), _get_weights(state)
    jaxpr, (_, result_shape) = _make_trace_function(call)(leaves)
    result_tree = jax.tree.structure(result_shape)
    precompute, run = _jit_stages(jaxpr, tuple(index in weights for index in range(len(leaves))))
    values = precompute([x if i in weights else None for i, x in enumerate(leaves)])

    def call_with_quantized_weights(params: Any, /, *args: Any) -> Result:
        new_call, new_state = _describe_call(function, (params, *args))
        if new_call != call:
            raise TypeError(
                "The arguments differ from those given to quantize_once, in their structure or in "
                "a value that is not an array. Pass a value that varies as an array."
            )
        new_leaves = jax.tree.leaves(new_state)
        _check_types(new_leaves, jaxpr.in_avals)
        for index, name in weights.items():
            _check_unchanged(name, new_leaves[index], leaves[index])
        updates, results = run(values, new_leaves)
        if updates:
            _apply_updates((params, *args), new_state, updates)
        return jax.tree.unflatten(result_tree, results)

    return call_with_quantized_weights


@dataclasses.dataclass(frozen=True)
class _Call:
    """A function, and everything about its arguments but the arrays."""

    function: Callable[..., Any]
    graph: Any
    tree: Any


def _describe_call(function: Callable[..., Any], arguments: tuple) -> tuple[_Call, nnx.State]:
    graph, state = nnx.split(arguments)
    return _Call(function, graph, jax.tree.structure(state)), state


def _cache_eager_calls[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """A small cache, since a user's closure may hold arrays, or in a transformation, tracers.

    JAX keeps a function's programs only while it exists, but its static arguments for longer.
    """
    cached = functools.lru_cache(maxsize=8)(function)
    return lambda *args: (cached if compat.is_outside_transformations() else function)(*args)


@_cache_eager_calls
def _make_trace_function(call: _Call) -> Callable[..., Any]:
    def call_with_leaves(leaves: list[jax.Array]) -> tuple[list[jax.Array], Any]:
        """Returns the arguments' leaves after the call, and its result."""
        arguments = nnx.merge(call.graph, call.tree.unflatten(leaves))
        result = call.function(*arguments)
        new_call, state = _describe_call(call.function, arguments)
        if new_call != call:
            raise ValueError(
                "The function given to quantize_once adds or changes an attribute of its "
                "arguments, which would be lost. Return that value instead."
            )
        return jax.tree.leaves(state), result

    return jax.make_jaxpr(call_with_leaves, return_shape=True)


@_cache_eager_calls
def _jit_stages(jaxpr: core.Jaxpr, is_known: tuple[bool, ...]) -> tuple[Callable[..., Any], ...]:
    split = split_jaxpr(jaxpr, is_known, is_weight_quantization)
    sources = find_forwarded_inputs(jaxpr)

    def precompute(leaves: list) -> list[jax.Array]:
        return split.precompute(*leaves)

    def run(values: list, leaves: list) -> tuple[dict[int, jax.Array], Sequence[jax.Array]]:
        """Returns the new value of each leaf that changes, by index, and the result's leaves."""
        outputs = split.run(values, *leaves)
        updates = {i: outputs[i] for i in range(len(leaves)) if sources[i] != i}
        return updates, outputs[len(leaves) :]

    return jax.jit(precompute), jax.jit(run)


def _apply_updates(arguments: tuple, state: nnx.State, updates: dict[int, jax.Array]) -> None:
    """Assigns only the updated nodes, since a `scan` body cannot assign those it closes over."""
    leaves, tree = jax.tree.flatten(state)
    unflatten = functools.partial(jax.tree.unflatten, tree)
    is_updated = dict(nnx.to_flat_state(unflatten([i in updates for i in range(len(leaves))])))
    new_state = unflatten([updates.get(i, leaf) for i, leaf in enumerate(leaves)])
    updated = nnx.filter_state(new_state, lambda path, _: any(jax.tree.leaves(is_updated[path])))
    nnx.update(arguments, updated)


def _get_weights(state: nnx.State) -> dict[int, str]:
    """By leaf index, the name of each array of `params` that is not in a non-parameter variable."""
    names = []
    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_variable):
        name = "params" + jax.tree_util.keystr(path[1:])
        is_weight = path[0].key == 0 and (isinstance(node, nnx.Param) or not is_variable(node))
        for leaf in jax.tree.leaves(node):
            if is_weight and isinstance(leaf, np.ndarray):
                raise TypeError(
                    f"{name} is a NumPy array, which could change in place after it is quantized. "
                    "Convert it with jax.device_put."
                )
            names.append(name if is_weight else None)
    return {index: name for index, name in enumerate(names) if name}


def _check_types(leaves: Sequence[Any], types: Sequence[Any]) -> None:
    for actual, expected in zip(map(jax.typeof, leaves), types, strict=True):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise TypeError(
                f"An argument is {actual.str_short()}, but quantize_once was given "
                f"{expected.str_short()}. Pad every microbatch to one shape."
            )


def _check_unchanged(name: str, array: Any, original: Any) -> None:
    if compat.get_primal(array) is not compat.get_primal(original):
        raise ValueError(
            f"{name} is not the array that was given to quantize_once, so the quantized weights "
            "could be stale. Call quantize_once again after each update. Call it inside the jit "
            "of the training step, and let a scan's body close over params."
        )
