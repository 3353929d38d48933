"""Prunes and reorders a layer's experts."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.modules.common.parameter_sharding import get_arrays, shard_weights
from jmoe.modules.experts.base import RoutedExperts
from jmoe.modules.moe import MoE
from jmoe.modules.routers.expert_groups import ExpertGroups
from jmoe.modules.routers.hashing import HashRouter
from jmoe.modules.routers.top_k import BaseRouter, Gate, Router
from jmoe.parallel.sharding.mesh import find_mesh, use_mesh


def select_experts(layer: MoE, expert_ids: ArrayLike) -> MoE:
    """Returns a copy of `layer` whose expert i is its expert `expert_ids[i]`, in the router too.

    Extra experts stay, after the selected ones. With groups, each old group that is kept must
    become one contiguous group, all of one size.

    A gate or a `Router` subclass of your own names its per-expert variables in the class attribute
    `expert_axes`, as in `{"kernel": -1}`. A gate without it is unchanged, and its logits are
    selected at each call.

    Args:
        layer: the layer, which is not changed.
        expert_ids: concrete integers `[N]`, in `[0, E)`.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = jmoe.MoE(jmoe.Router(16, 4, rngs=rngs), jmoe.MLPExperts(16, 32, 4, rngs=rngs))
        >>> pruned = jmoe.select_experts(layer, [3, 0, 1])
        >>> pruned.router.gate.kernel.shape, pruned.experts.up.kernel.shape
        ((16, 3), (3, 16, 32))
    """
    if not isinstance(layer, MoE):
        raise TypeError(f"layer must be a jmoe.MoE, got {type(layer).__name__}.")
    ids, num_experts = np.asarray(expert_ids), layer.experts.num_experts
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"expert_ids must be a non-empty list of integers, got {expert_ids!r}.")
    if ids.min() < 0 or ids.max() >= num_experts:
        raise ValueError(f"expert_ids must be in [0, {num_experts}), got {ids.tolist()}.")
    return nnx.jit(_select_in_layer, static_argnums=1)(layer, tuple(ids.tolist()))


def _select_in_layer(layer: MoE, expert_ids: tuple[int, ...]) -> MoE:
    layer, ids = nnx.clone(layer), np.array(expert_ids, np.int32)
    extra_ids = np.arange(layer.experts.num_experts, layer.router.num_experts, dtype=np.int32)
    with use_mesh(find_mesh(nnx.state(layer))):
        _select_in_stack(layer.experts, ids)
        _select_in_router(layer.router, np.concatenate([ids, extra_ids]))
    return layer


class _SelectedGate(nnx.Module):
    """Returns some of a gate's logits."""

    def __init__(self, gate: Gate, expert_ids: np.ndarray):
        self.gate = gate
        self.expert_ids = tuple(expert_ids.tolist())

    def __call__(self, x: jax.Array, **router_args: Any) -> jax.Array:
        return self.gate(x, **router_args)[..., np.array(self.expert_ids)]


def _select_in_stack(experts: RoutedExperts, ids: np.ndarray) -> None:
    for path, module in nnx.iter_modules(experts):
        if path[:1] == ("stack",):  # A custom expert may hold experts of its own.
            continue
        if specs := getattr(module, "weight_specs", None):
            arrays = get_arrays(module)
            if any(name in arrays and arrays[name].ndim > len(s.shape) for name, s in specs):
                raise ValueError("layer is a stack of layers. Call select_experts under nnx.vmap.")
            module.weight_specs = tuple(  # type: ignore[attr-defined]
                (name, dataclasses.replace(spec, shape=(len(ids), *spec.shape[1:])))
                for name, spec in specs
            )
        if hasattr(module, "num_experts"):
            module.num_experts = len(ids)
    state = nnx.state(experts, nnx.Not(nnx.RngState))
    nnx.update(experts, jax.tree.map(lambda array: _take(array, ids, 0), state))
    shard_weights(experts)


def _select_in_router(router: BaseRouter, ids: np.ndarray) -> None:
    # Only a class's own declaration counts, since a subclass may add per-expert variables.
    if "expert_axes" in vars(type(router.gate)):
        _select_in_variables(router.gate, router.gate.expert_axes, ids)  # type: ignore[attr-defined]
    else:
        router.gate = nnx.data(_SelectedGate(router.gate, ids))
    known_names = {"gate", "noise", "balancing_bias"}
    if isinstance(router, HashRouter):
        known_names.add("table")
        _renumber_table(router, ids)
    if "expert_axes" not in vars(type(router)) and (names := set(nnx.state(router)) - known_names):
        raise TypeError(
            f"{type(router).__name__} has the variables {sorted(names)}. Declare which have an "
            'expert axis in the class, as in expert_axes = {"scale": -1}, or {} if none has.'
        )
    _select_in_variables(router, getattr(router, "expert_axes", {}), ids)
    if isinstance(router, Router):
        _select_in_variables(router, {"balancing_bias": -1}, ids)
        if router.groups is not None:
            router.groups = _select_groups(router.groups, router.num_experts, ids)
            router.groups.check(len(ids), router.top_k)
        validation.check_top_k(router.top_k, len(ids))
    router.num_experts = len(ids)


def _select_in_variables(module: Any, expert_axes: dict[str, int], ids: np.ndarray) -> None:
    for path, axis in expert_axes.items():
        if (variable := operator.attrgetter(path)(module)) is None:
            continue
        value = variable.get_value()  # It may have no entries for the extra experts.
        variable.set_value(_take(value, ids[ids < value.shape[axis]], axis))


def _renumber_table(router: HashRouter, ids: np.ndarray) -> None:
    if removed := sorted(set(range(router.num_experts)) - set(ids.tolist())):
        raise ValueError(
            f"expert_ids omits {removed}, whose tokens a HashRouter could send nowhere. Select all "
            "of its experts, or replace layer.router first."
        )
    new_ids = jnp.asarray(np.unique(ids, return_index=True)[1], jnp.int32)
    router.table.set_value(new_ids[router.table.get_value()])


def _select_groups(groups: ExpertGroups, num_experts: int, ids: np.ndarray) -> ExpertGroups:
    group_ids = ids // (num_experts // groups.num_groups)
    num_groups = len(set(group_ids.tolist()))
    if len(ids) % num_groups or np.ptp(group_ids.reshape(num_groups, -1), axis=1).any():
        raise ValueError(
            f"expert_ids are in the groups {group_ids.tolist()}, but groups must be contiguous and "
            "of one size. Select equally many from each group, or set layer.router.groups = None."
        )
    return dataclasses.replace(groups, num_groups=num_groups, keep=min(groups.keep, num_groups))


def _take(array: jax.Array, ids: np.ndarray, axis: int) -> jax.Array:
    index, sharding = (*[slice(None)] * (axis % array.ndim), ids), jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return jnp.asarray(array)[index]
    spec = [*sharding.spec, *[None] * (array.ndim - len(sharding.spec))]
    spec[axis] = None  # The mesh axes that split the old experts may not divide the new ones.
    return array.at[index].get(out_sharding=jax.P(*spec))
