"""Makes meshes, and assigns a parallelism role to each mesh axis."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from jmoe.core import validation

MeshAxes = tuple[str, ...]
AxisNames = str | Sequence[str]

# (role, names) pairs. `jax.jit` retraces when they change.
_role_mapping = jax.make_user_context(())


@dataclasses.dataclass(frozen=True)
class AxisRoles:
    """The mesh axes of each role. `mesh_axes` describes the roles.

    Attributes:
        unassigned: the axes with no role, if no other axis shards the experts. Each acts as
            `expert` if it divides E, and else as `data`.
    """

    replica: MeshAxes
    data: MeshAxes
    expert: MeshAxes
    tensor: MeshAxes
    sequence: MeshAxes
    unassigned: MeshAxes = ()

    @property
    def all(self) -> MeshAxes:
        """Every axis with a role, in the mesh's order."""
        used = sum(dataclasses.astuple(self), ())
        return tuple(name for name in get_current_mesh().axis_names if name in used)


def make_mesh(
    num_experts: int | None = None,
    *,
    data: int | None = None,
    expert: int | None = None,
    tensor: int = 1,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """Makes a mesh with the Auto axes `"data"`, `"expert"` and `"tensor"`.

    Later axes join nearer devices, so the axes that move tokens stay within a host if they fit.

    Args:
        num_experts: E, which `"expert"` must divide.
        data: the FSDP size: devices that shard the batch and each expert's weights. By default,
            all remaining devices.
        expert: the expert-parallel size: devices that hold different experts. By default, the
            largest number that divides both E and the remaining devices.
        tensor: the tensor-parallel size: devices that shard each MLP expert's hidden units.
        devices: by default, those of all hosts. On one host, a smaller mesh takes the first ones.

    Example:
        >>> dict(jmoe.make_mesh(num_experts=8, devices=jax.devices()[:1]).shape)
        {'data': 1, 'expert': 1, 'tensor': 1}
    """
    devices = list(jax.devices() if devices is None else devices)
    given = {"data": data, "expert": expert, "tensor": tensor}
    given = {name: size for name, size in given.items() if size is not None}
    validation.check_sizes(**given, num_experts=1 if num_experts is None else num_experts)
    if num_experts is None and data is None and expert is None:
        raise ValueError("make_mesh needs num_experts, or the size of data or expert.")

    remaining_count = max(1, len(devices) // math.prod(size or 1 for size in given.values()))
    expert = expert or math.gcd(num_experts or remaining_count, remaining_count)
    shape = (data or max(1, len(devices) // (expert * tensor)), expert, tensor)
    may_be_smaller = "data" in given and "expert" in given and jax.process_count() == 1
    if math.prod(shape) > len(devices) or (math.prod(shape) < len(devices) and not may_be_smaller):
        sizes = ", ".join(f"{name}={size}" for name, size in given.items())
        raise ValueError(
            f"A mesh with {sizes} does not fit {len(devices)} devices. "
            + suggest_mesh(len(devices), num_experts or expert)
        )
    if num_experts is not None:
        check_experts_divide(num_experts, expert, math.prod(shape))
    # Not `jax.make_mesh`, which refuses GPUs of several hosts.
    grid = mesh_utils.create_device_mesh(shape, devices[: math.prod(shape)])
    return Mesh(grid, ("data", "expert", "tensor"))


@contextlib.contextmanager
def mesh_axes(
    *,
    replica: AxisNames | None = None,
    data: AxisNames | None = None,
    expert: AxisNames | None = None,
    tensor: AxisNames | None = None,
    sequence: AxisNames | None = None,
) -> Iterator[None]:
    """Gives roles to a mesh's own axis names. Build and call the model inside it.

    Each argument is one name or several. A role that is left out goes to the axis of that name.
    Axes that are still without one replicate the weights, if an expert axis shards them.
    Otherwise each acts as `expert` if it divides E, and as `data` if not.

    Args:
        replica: data parallelism: axes that shard the batch and replicate the weights.
        data: FSDP: axes that shard the batch and each expert's weights, which are all-gathered.
        expert: expert parallelism: axes that shard the batch and hold different experts.
        tensor: tensor parallelism: axes that shard the batch and each MLP expert's hidden units.
        sequence: sequence parallelism: axes that shard T and replicate the weights.

    Example:
        >>> with jax.set_mesh(jax.make_mesh((1,), ("ep",))), jmoe.mesh_axes(expert="ep"):
        ...     experts = jmoe.MLPExperts(16, 32, num_experts=4, rngs=nnx.Rngs(0))
        >>> experts.up.kernel.sharding.spec[0]
        'ep'
    """
    given = dict(replica=replica, data=data, expert=expert, tensor=tensor, sequence=sequence)
    mapping = {role: as_names(names) for role, names in given.items() if names is not None}
    named = sum(mapping.values(), ())
    if len(set(named)) < len(named):
        raise ValueError(f"Each mesh axis can have one role, but mesh_axes got {mapping}.")
    with _role_mapping(tuple(mapping.items())):
        yield


def get_current_mesh() -> AbstractMesh:
    """The mesh of `jax.set_mesh` or of the enclosing `jax.shard_map`. It may be empty."""
    return jax.sharding.get_abstract_mesh()


def find_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh in the type of the first array in `tree` that has one of several devices."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.size > 1), None)


def use_mesh(mesh: Mesh | AbstractMesh | None) -> contextlib.AbstractContextManager[None]:
    """Makes `mesh` the current mesh, unless it is None or there is one already."""
    if mesh is None or not get_current_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh)


def get_axis_roles() -> AxisRoles:
    """The roles of the current mesh's axes."""
    names = get_current_mesh().axis_names
    mapping = dict(_role_mapping.value) if names else {}
    named = sum(mapping.values(), ())
    if missing := [name for name in named if name not in names]:
        raise ValueError(
            f"mesh_axes names {missing[0]!r}, but the mesh has only {names}. Name one of those."
        )
    for role in ("replica", "data", "expert", "tensor", "sequence"):
        mapping.setdefault(role, (role,) if role in names and role not in named else ())
    assigned = sum(mapping.values(), ())
    # A manual axis with no role is excluded, since it may be a pipeline axis.
    remaining_axes = tuple(name for name in filter_non_manual_axes(names) if name not in assigned)
    if count_devices(mapping["expert"]) == 1:
        mapping["unassigned"] = remaining_axes
    elif "replica" not in dict(_role_mapping.value):
        mapping["replica"] += remaining_axes
    return AxisRoles(**mapping)


def as_names(names: AxisNames | None) -> MeshAxes:
    """Converts one name, several or None, as in an entry of a `PartitionSpec`."""
    return (names,) if isinstance(names, str) else tuple(names or ())


def filter_manual_axes(axes: MeshAxes) -> MeshAxes:
    """Those of `axes` that an enclosing `jax.shard_map` has made manual."""
    return tuple(name for name in axes if name in get_current_mesh().manual_axes)


def filter_non_manual_axes(axes: MeshAxes) -> MeshAxes:
    """Those of `axes` that are Auto or Explicit."""
    return tuple(name for name in axes if name not in get_current_mesh().manual_axes)


def count_devices(axes: MeshAxes) -> int:
    """The number of devices along `axes` together."""
    return math.prod(get_current_mesh().shape[name] for name in axes)


def check_experts_divide(num_experts: int, expert_devices: int, num_devices: int) -> None:
    """Requires each device along the expert axes to hold the same number of experts."""
    if num_experts % expert_devices:
        raise ValueError(
            f"{num_experts} experts cannot be sharded over an expert axis of {expert_devices} "
            f"devices. {suggest_mesh(num_devices, num_experts)}"
        )


def suggest_mesh(num_devices: int, num_experts: int, tensor: int = 1) -> str:
    """Returns a sentence that names a valid mesh, for an error message."""
    expert = math.gcd(num_experts, num_devices // tensor)
    data = num_devices // (expert * tensor)
    return f"jmoe.make_mesh(data={data}, expert={expert}, tensor={tensor}) works."
