"""Shards the experts' weights, and all-gathers the shards that a device computes with."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.sharding.mesh import (
    MeshAxes,
    count_devices,
    filter_manual_axes,
    filter_non_manual_axes,
    get_axis_roles,
    get_current_mesh,
)
from jmoe.parallel.sharding.rules import (
    Partition,
    WeightSpec,
    as_spec,
    get_expert_axes,
    get_weight_partition,
)

PyTree = Any


def stack_experts(make: Callable[[PyTree], PyTree], keys: PyTree) -> PyTree:
    """`jax.vmap(make)(keys)`, in which each device makes only its own experts."""
    partition = (get_expert_axes(len(jax.tree.leaves(keys)[0])),)
    if not filter_non_manual_axes(partition[0]):
        return jax.vmap(make)(keys)
    keys = jax.tree.map(lambda leaf: _constrain_sharding(leaf, partition), keys)
    axes, spec = set(filter_non_manual_axes(get_current_mesh().axis_names)), as_spec(partition)
    return jax.shard_map(
        jax.vmap(make), in_specs=spec, out_specs=spec, axis_names=axes, check_vma=False
    )(keys)


def shard_weight(value: jax.Array, weight: WeightSpec) -> jax.Array:
    """Shards a weight by the table in `rules`. Extra leading axes, as of a scan, are unsharded."""
    axes = get_axis_roles().all if weight.partition is None else get_current_mesh().axis_names
    if not filter_non_manual_axes(axes):
        return value
    extra_axes = value.ndim - len(weight.shape)
    return _constrain_sharding(value, ((),) * extra_axes + get_weight_partition(weight))


def _constrain_sharding(value: jax.Array, partition: Partition) -> jax.Array:
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(sharding=jax.NamedSharding(jax.sharding.get_mesh(), as_spec(partition)))
    if not isinstance(value, jax.core.Tracer):
        return jax.device_put(value, as_spec(partition))
    mesh = get_current_mesh()

    def restrict_spec(names: MeshAxes) -> jax.P:
        return as_spec(tuple(tuple(name for name in axes if name in names) for axes in partition))

    if mesh.explicit_axes:
        value = jax.reshard(value, restrict_spec(mesh.explicit_axes))
    if mesh.auto_axes:
        value = lax.with_sharding_constraint(value, restrict_spec(mesh.auto_axes))
    return value


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    """How one weight is sharded inside the layer's `shard_map`.

    Attributes:
        spec: describes the global array.
        partition: the mesh axes that shard each of its axes.
        global_bytes: the size of the global array.
    """

    spec: WeightSpec
    partition: Partition
    global_bytes: int

    @classmethod
    def create(cls, value: jax.Array, spec: WeightSpec) -> "WeightSharding":
        """Follows the table, except for manual axes along which the caller replicated `value`."""
        expected, partition = get_weight_partition(spec), []
        for size, global_size, axes in zip(value.shape, spec.shape, expected, strict=True):
            manual_axes = filter_manual_axes(axes)
            if size not in (global_size, global_size // count_devices(manual_axes)):
                raise ValueError(
                    f"A weight of shape {spec.shape} entered your shard_map as {value.shape}. "
                    f"Pass it replicated, or with its original sharding: {jax.P(*expected)}. An "
                    "axis of your shard_map can shard it only if it has a role: build and call "
                    'the layer inside jmoe.mesh_axes(expert="name").'
                )
            is_sharded = size * count_devices(manual_axes) == global_size
            partition.append((manual_axes if is_sharded else ()) + filter_non_manual_axes(axes))
        return cls(spec, tuple(partition), math.prod(spec.shape) * value.dtype.itemsize)

    @property
    def tensor_axes(self) -> MeshAxes | None:
        """The mesh axes that shard its hidden axis, or None if it has none."""
        return None if self.spec.hidden_axis is None else self.partition[self.spec.hidden_axis]

    def all_gather(
        self, shard: jax.Array, expert_axes: MeshAxes, tensor_axes: MeshAxes
    ) -> jax.Array:
        """All-gathers `shard`, but leaves E sharded over `expert_axes` and H over `tensor_axes`.

        If H stays sharded, a weight with no H is a scale factor or an output bias. Only the first
        tensor-parallel device keeps a bias, since those devices' outputs are summed.
        """
        stays_sharded = {0: expert_axes, self.spec.hidden_axis: tensor_axes}
        for axis, axes in reversed(list(enumerate(self.partition))):
            if count_devices(axes) > 1 and not stays_sharded.get(axis):
                shard = lax.all_gather(shard, axes, axis=axis, tiled=True)
        if tensor_axes and self.tensor_axes is None and not self.spec.is_factor:
            shard = jnp.where(lax.axis_index(tensor_axes) == 0, shard, 0)
        return shard


def get_common_axes(axes_per_weight: Iterable[MeshAxes | None]) -> MeshAxes:
    """The mesh axes that shard one array axis of all weights. None is a weight without it."""
    distinct = {axes for axes in axes_per_weight if axes is not None}
    if len(distinct) > 1:
        raise ValueError(
            f"The experts' weights entered your shard_map with different shardings: {distinct}. "
            "Shard all of them along a mesh axis, or none."
        )
    return distinct.pop() if distinct else ()
