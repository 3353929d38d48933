"""Runs a module's global-array code on any mesh, with Explicit axes converted to Auto.

XLA then partitions ordinary operations, such as a gate or a loss. Steps that need per-device code
use `tokens.map_tokens`. `jax.sharding.auto_axes` would need the result's shardings before the call.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen import get_logical_axis_rules
from jax.sharding import AbstractMesh, AxisType, Mesh

from jmoe.core import qwix_hooks, validation
from jmoe.core.eager_modules import compile_eager_method
from jmoe.parallel.sharding.mesh import (
    as_names,
    filter_non_manual_axes,
    find_mesh,
    get_current_mesh,
    use_mesh,
)
from jmoe.parallel.sharding.rules import Partition

PyTree = Any

_input_partition = jax.make_user_context(None)  # See `get_input_partition`.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _StaticArray:
    """Passes a 64-bit NumPy array through `jax.jit` unnarrowed, for the method to validate."""

    value: Any


def with_auto_axes[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorates `method(module, x, ...)`, so that it sees Auto axes in place of Explicit ones.

    Results that have an entry for each token keep x's sharding. If no mesh is set, that of the
    arguments or the module's arrays is used. With no mesh at all, an eager call is compiled.
    """

    @functools.wraps(method)
    def wrapper(module: nnx.Module, x: Any, *args: Any, **kwargs: Any) -> Any:
        mesh = _infer_mesh((module, x, args, kwargs)) if get_current_mesh().empty else None
        with use_mesh(mesh):
            return call_on_current_mesh(module, x, *args, **kwargs)

    def call_on_current_mesh(module: nnx.Module, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = _input_partition.value is not None
        if is_nested or not filter_non_manual_axes(get_current_mesh().axis_names):
            return method(module, x, *args, **kwargs)
        graph, state = nnx.flatten((module, args, kwargs))
        token_ndim = getattr(module, "token_ndim", 1)
        # The rules may hold lists, which are not hashable.
        rules = repr((get_logical_axis_rules(), qwix_hooks.get_interceptor_ids()))
        call: Callable[..., Any] = functools.partial(
            _call_with_auto_axes, method, graph, token_ndim, rules
        )
        if get_current_mesh().manual_axes and get_current_mesh().explicit_axes:
            # The caller's `shard_map` refuses residuals that were made under Auto axes.
            call = jax.checkpoint(call)
        leaves = [
            _StaticArray(leaf) if validation.overflows_jax_integer(leaf) else leaf
            for leaf in state.leaves
        ]
        result, changes = call(leaves, jnp.asarray(x))
        for index, value in changes.items():
            state.leaves[index].set_value(value)
        return result

    return compile_eager_method(cast(Method, wrapper))


def _infer_mesh(node: Any) -> Mesh | AbstractMesh | None:
    """The mesh of an array in `node`, else the one in a variable's sharding metadata."""
    leaves = nnx.flatten(node)[1].leaves
    variables = (leaf for leaf in leaves if isinstance(leaf, nnx.Variable))
    meshes = (variable.get_metadata("mesh", None) for variable in variables)
    return find_mesh(leaves) or next((mesh for mesh in meshes if mesh is not None), None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # Or `shard_map` would run op by op.
def _call_with_auto_axes(
    method: Callable[..., Any], graph: Any, token_ndim: int, rules: str, leaves: list, x: jax.Array
) -> tuple[Any, dict[int, Any]]:
    """Returns the result, and the new value of each variable that the call changed.

    `rules` is only a cache key: JAX cannot see the logical axis rules, or qwix's providers.
    """
    mesh, x_spec = get_current_mesh(), _get_explicit_spec(x)
    token_axes = x_spec[:-token_ndim]
    input_partition = (
        sum(map(as_names, token_axes[:-1]), ()),
        sum(map(as_names, token_axes[-1:]), ()),
    )
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto), _input_partition(input_partition):
        # With no Explicit axis left, this changes types and transfers nothing.
        inputs, auto_x = jax.reshard((leaves, x), jax.P()) if mesh.explicit_axes else (leaves, x)
        inputs = [leaf.value if isinstance(leaf, _StaticArray) else leaf for leaf in inputs]
        variables = {i: v for i, v in enumerate(inputs) if isinstance(v, nnx.Variable)}
        before = {i: v.get_raw_value() for i, v in variables.items()}
        module, args, kwargs = nnx.unflatten(graph, inputs)
        result = method(module, auto_x, *args, **kwargs)
        changes = {
            i: v.get_value() for i, v in variables.items() if v.get_raw_value() is not before[i]
        }
    if not mesh.explicit_axes:
        return result, changes

    def reshard_like_x(leaf: jax.Array) -> jax.Array:
        shared = len(list(itertools.takewhile(bool, map(operator.eq, leaf.shape, x.shape))))
        return jax.reshard(leaf, jax.P(*x_spec[: shared if leaf.ndim > 1 else 0]))

    changes = reshard_like(changes, {i: leaves[i].get_value() for i in changes})
    return jax.tree.map(reshard_like_x, result), changes


def get_input_partition() -> Partition:
    """The Explicit axes that shard the batch and T of x in the enclosing `with_auto_axes`."""
    return _input_partition.value or ((), ())


def reshard_like(tree: PyTree, reference: PyTree) -> PyTree:
    """Gives each array the Explicit sharding of its counterpart in `reference`."""
    with use_mesh(find_mesh(tree)):
        if not get_current_mesh().explicit_axes:
            return tree
        return jax.tree.map(
            lambda leaf, like: jax.reshard(leaf, jax.P(*_get_explicit_spec(like))), tree, reference
        )


def _get_explicit_spec(array: jax.Array) -> tuple[Any, ...]:
    """An entry for each axis: the Explicit mesh axes that shard it."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))
