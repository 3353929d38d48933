"""Shards modules' parameters with `jmoe.parallel`, which handles only arrays.

A module that holds arrays stacked over experts describes them in its attribute `weight_specs`:
pairs of a dotted name, such as "up.kernel", and a `WeightSpec`. These do not depend on the mesh,
so neither do a model's structure and its checkpoints.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jmoe.modules.common.partitioning import is_variable, resolve_partition
from jmoe.parallel.sharding.mesh import find_mesh, get_current_mesh, use_mesh
from jmoe.parallel.sharding.rules import WeightSpec, as_spec
from jmoe.parallel.sharding.weights import shard_weight


def shard_experts(model: nnx.Module, optimizer: nnx.Optimizer | None = None) -> None:
    """Shards every expert's weights, and their optimizer state, over the current mesh, in place.

    Experts that are built under a mesh are sharded already. Call this for weights that were loaded
    or built without it, and for a model from `nnx.eval_shape` that a checkpoint is to be restored
    into. Any other array that is abstract, or committed to one device, moves to the mesh too: as
    its sharding metadata says, or else replicated.

    Args:
        model: any module that holds experts.
        optimizer: the `nnx.Optimizer` of that same module.

    Example:
        >>> experts = jmoe.MLPExperts(16, 32, num_experts=4, rngs=nnx.Rngs(0))
        >>> with jax.set_mesh(jmoe.make_mesh(data=1, expert=1)):
        ...     jmoe.shard_experts(experts)
        >>> tuple(experts.up.kernel.sharding.spec)
        ('expert', 'data', 'tensor')
    """
    if jax.sharding.get_abstract_mesh().empty:
        raise ValueError("shard_experts needs a mesh. Call it under jax.set_mesh(...).")
    specs = _collect_specs(model)
    _shard_arrays(model, specs, include_others=True)
    if optimizer is not None:
        _shard_arrays(optimizer, specs, include_others=True)


def shard_weights(module: nnx.Module) -> None:
    """Shards a new module's arrays, if there is a mesh, and later their optimizer state."""
    specs = _collect_specs(module)
    for name, node in _get_nodes(module).items():
        is_expert_weight = name in specs and isinstance(node, nnx.Param)
        # A user's hook stays. That of an inner module is replaced, since it has too few axes.
        if is_expert_weight and not node.get_metadata("on_create_value", None):
            node.set_metadata(on_create_value=_ShardOnCreate(specs[name]))
    _shard_arrays(module, specs)


def get_arrays(module: nnx.Module) -> dict[str, jax.Array]:
    """A module's arrays, by dotted name."""
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(nnx.state(module))}


def get_weight_specs(module: nnx.Module, num_experts: int) -> dict[str, WeightSpec]:
    """Returns the spec of each array of a set of experts, by dotted name."""
    recorded, nodes, specs = _collect_specs(module), _get_nodes(module), {}
    for name, array in get_arrays(module).items():
        weight = WeightSpec((num_experts, *array.shape[1:]))
        if name in recorded:
            # The record has the global shape. An array may also have been replaced since.
            may_be_shard = bool(get_current_mesh().manual_axes)
            shape = recorded[name].shape if may_be_shard else weight.shape
            weight = dataclasses.replace(recorded[name], shape=shape)
        partition = resolve_partition(nodes.get(name), len(weight.shape))
        specs[name] = dataclasses.replace(weight, partition=partition)
    return specs


def get_global_shapes(module: nnx.Module, num_experts: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The types of `num_experts` experts' arrays, even if a caller's `shard_map` sharded them."""
    specs = get_weight_specs(module, num_experts)
    return {
        name: jax.ShapeDtypeStruct((num_experts, *specs[name].shape[1:]), array.dtype)
        for name, array in get_arrays(module).items()
    }


def replace_arrays[Module: nnx.Module](module: Module, arrays: Mapping[str, Any]) -> Module:
    """A copy of `module` that holds `arrays` instead of its own."""
    graph, state = nnx.split(module)
    return nnx.merge(graph, _map_arrays(lambda name, _: arrays[name], state))


def _collect_specs(module: nnx.Module) -> dict[str, WeightSpec]:
    # The outermost comes last and wins, since it may have stacked the others again.
    components = sorted(nnx.iter_modules(module), key=lambda submodule: -len(submodule[0]))
    return {
        ".".join((*map(str, path), name)): weight
        for path, submodule in components
        for name, weight in getattr(submodule, "weight_specs", ())
    }


def _get_nodes(node: Any) -> dict[str, Any]:
    """The variables and bare arrays in `node`, by dotted name."""
    nodes = jax.tree.leaves_with_path(nnx.state(node), is_leaf=is_variable)
    return {_format_path(path): node for path, node in nodes}


def _shard_arrays(
    node: Any, specs: Mapping[str, WeightSpec], *, include_others: bool = False
) -> None:
    """Shards the arrays in `specs`. `include_others` moves all others to the mesh too."""
    nodes = _get_nodes(node)

    def shard(name: str, value: jax.Array) -> jax.Array:
        # An optimizer's state is named after its parameter. A factored moment has another shape.
        weight = next((specs[suffix] for suffix in _list_suffixes(name) if suffix in specs), None)
        if weight is not None and _has_shape(value, weight):
            return shard_value(value, nodes.get(name), weight)
        return _move_to_mesh(value, nodes.get(name)) if include_others else value

    nnx.update(node, _map_arrays(shard, nnx.state(node)))


def shard_value(value: jax.Array, variable: Any, weight: WeightSpec | None = None) -> jax.Array:
    """Shards `value` as the metadata of its `variable` says, else by the rules for `weight`."""
    mesh = variable.get_metadata("mesh", None) if is_variable(variable) else None
    if mesh is not None and get_current_mesh().empty:
        with use_mesh(mesh):
            spec = as_spec(resolve_partition(variable, value.ndim) or ())
        constrain = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        return constrain(value, jax.NamedSharding(mesh, spec))
    shape = value.shape if weight is None else weight.shape
    if partition := resolve_partition(variable, len(shape)):
        return shard_weight(value, WeightSpec(shape, partition=partition))
    return value if weight is None else shard_weight(value, weight)


def _move_to_mesh(value: jax.Array, variable: Any) -> jax.Array:
    """Gives the mesh's devices to an abstract array, or to one that is committed to one device."""
    if isinstance(value, jax.core.Tracer):
        return value
    sharding = getattr(value, "sharding", None)
    if isinstance(value, jax.ShapeDtypeStruct):
        if isinstance(sharding, jax.NamedSharding):
            if isinstance(sharding.mesh, jax.sharding.Mesh):
                return value
            if any(sharding.spec):
                return value.update(sharding=sharding.update(mesh=jax.sharding.get_mesh()))
    elif not (isinstance(value, jax.Array) and value.committed and len(value.devices()) == 1):
        return value
    partition = resolve_partition(variable, value.ndim) or ((),) * value.ndim
    return shard_weight(value, WeightSpec(value.shape, partition=partition))


def _has_shape(value: Any, weight: WeightSpec) -> bool:
    return getattr(value, "shape", ())[-len(weight.shape) :] == weight.shape


@dataclasses.dataclass(frozen=True)
class _ShardOnCreate:
    """An `on_create_value` hook that shards each variable that inherits a weight's metadata.

    `nnx.Optimizer` copies that metadata to its state. The state is `zeros_like(weight)`, which has
    no sharding under `jax.jit` with Auto axes. Static `out_sharding` metadata would depend on the
    mesh, and break under `nnx.vmap` and factored optimizers. `nnx.bridge.ToLinen` would move a
    subclass of `nnx.Param` out of `"params"`.
    """

    weight: WeightSpec

    def __call__(self, variable: nnx.Variable, value: Any) -> Any:
        if not (isinstance(value, jax.core.Tracer) and _has_shape(value, self.weight)):
            return value
        with use_mesh(find_mesh(value)):
            if get_current_mesh().manual_axes or not get_current_mesh().auto_axes:
                return value
            return shard_value(value, variable, self.weight)

    def __bool__(self) -> bool:
        return False  # Flax warns of a truthy hook in the caller's `nnx.Optimizer`, but runs both.


def _map_arrays(function: Callable[[str, jax.Array], Any], state: nnx.State) -> nnx.State:
    return jax.tree.map_with_path(lambda path, leaf: function(_format_path(path), leaf), state)


def _format_path(path: jax.tree_util.KeyPath) -> str:
    """The dotted name of `path`, without a variable's `value` attribute."""
    keys = tuple(key for key in path if key != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _list_suffixes(name: str) -> Iterator[str]:
    components = name.split(".")
    return (".".join(components[start:]) for start in range(len(components)))
