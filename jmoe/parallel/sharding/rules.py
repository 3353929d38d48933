"""The sharding rules: which mesh axes shard each array axis.

| Array | Axis | Is sharded over |
|---|---|---|
| Tokens | the batch, and T | every axis with a role; `sequence` always takes T |
| Experts' weights | E | `expert` |
| | an MLP's H | `tensor` |
| | the largest other that divides | `data`, and `tensor` too if the weight has no H |
| All else | | nothing |

With no expert axis, unassigned axes act as `expert` while they divide E, and else as `data`.
A weight whose axes the user has named, in sharding metadata or logical rules, follows those names.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping

import jax

from jmoe.parallel.sharding.mesh import (
    MeshAxes,
    check_experts_divide,
    count_devices,
    filter_non_manual_axes,
    get_axis_roles,
    get_current_mesh,
    suggest_mesh,
)

Partition = tuple[MeshAxes, ...]  # For each axis of an array, the mesh axes that shard it.


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """Describes an array that is stacked over experts, independently of the mesh.

    Attributes:
        shape: its global shape, `[E, ...]`.
        hidden_axis: the axis of hidden units, if an expert's output is a sum over them.
        is_factor: whether it scales that sum's terms, so that each partial sum needs it.
        partition: the user's mesh axes for each axis, which replace the table's. It is set only
            during one call, since it depends on the mesh.
        hidden_block_count: for quantized weights, the most parts that H can be split into without
            splitting a block. Mesh axes that do not divide it treat the weight as having no H.
    """

    shape: tuple[int, ...]
    hidden_axis: int | None = None
    is_factor: bool = False
    partition: Partition | None = None
    hidden_block_count: int | None = None

    def avoid_splitting_blocks(self, tensor_axes: MeshAxes) -> "WeightSpec":
        """This weight, without its `hidden_axis` if `tensor_axes` would split a block."""
        splits_block = (self.hidden_block_count or 0) % count_devices(tensor_axes)
        return dataclasses.replace(self, hidden_axis=None) if splits_block else self


def get_expert_axes(num_experts: int) -> MeshAxes:
    """The axes whose devices hold different experts. Later, innermost ones are preferred."""
    roles = get_axis_roles()
    check_experts_divide(num_experts, count_devices(roles.expert), get_current_mesh().size)
    axes = roles.expert
    for name in reversed(roles.unassigned):
        if num_experts % count_devices((name, *axes)) == 0:
            axes = (name, *axes)
    return axes


def select_expert_axes(num_experts: int, excluded: Collection[str]) -> MeshAxes:
    """The mesh axes for E of a weight whose other axes the user has partitioned over `excluded`."""
    axes = get_axis_roles().expert or get_expert_axes(num_experts)
    return tuple(name for name in filter_non_manual_axes(axes) if name not in excluded)


def align_partitions(weights: Mapping[str, WeightSpec]) -> dict[str, WeightSpec]:
    """Gives all weights the user's mesh axes for E and H, on which a device's shards must agree.

    The first of the largest annotated weights decides. Any other partition that conflicts with
    these, or does not divide its axis, is dropped, so XLA reshards that weight for each call.
    """
    by_size = sorted(weights.values(), key=lambda weight: -math.prod(weight.shape))
    annotated = [(weight, weight.partition) for weight in by_size if weight.partition is not None]
    if not annotated:
        return {
            name: w.avoid_splitting_blocks(get_axis_roles().tensor) for name, w in weights.items()
        }
    first, (expert_axes, *_) = annotated[0]
    check_experts_divide(first.shape[0], count_devices(expert_axes), get_current_mesh().size)
    hidden = (axes[weight.hidden_axis] for weight, axes in annotated if weight.hidden_axis)
    tensor_axes = tuple(name for name in next(hidden, ()) if name not in expert_axes)

    def align_weight(weight: WeightSpec) -> WeightSpec:
        reserved = expert_axes + (tensor_axes if weight.hidden_axis else ())
        partition = []
        for axis, size in enumerate(weight.shape):
            requested = weight.partition[axis] if weight.partition else ()
            others = tuple(name for name in requested if name not in reserved)
            axes = {0: expert_axes, weight.hidden_axis: tensor_axes}.get(axis, others)
            partition.append(() if size % count_devices(axes) else axes)
        return dataclasses.replace(weight, partition=tuple(partition))

    return {
        name: align_weight(w.avoid_splitting_blocks(tensor_axes)) for name, w in weights.items()
    }


def get_weight_partition(weight: WeightSpec) -> Partition:
    """How a weight is stored on the current mesh."""
    if weight.partition is not None:
        return weight.partition
    roles, shape = get_axis_roles(), weight.shape
    weight = weight.avoid_splitting_blocks(roles.tensor)
    partition = {0: get_expert_axes(shape[0])}
    data = roles.data + tuple(name for name in roles.unassigned if name not in partition[0])
    fsdp_axes = data + roles.tensor
    if weight.hidden_axis is not None:
        _check_hidden_units_divide(shape[weight.hidden_axis], count_devices(roles.tensor), shape[0])
        partition[weight.hidden_axis], fsdp_axes = roles.tensor, data
    divisible_axes = [
        i
        for i, size in enumerate(shape)
        if i not in partition and size % count_devices(fsdp_axes) == 0
    ]
    if divisible_axes:
        partition[max(divisible_axes, key=shape.__getitem__)] = fsdp_axes
    return tuple(partition.get(axis, ()) for axis in range(len(shape)))


def get_token_partition(batch: int, length: int, input_partition: Partition) -> Partition:
    """How `[B, T]` tokens are sharded: with the least padding, and else along B.

    Args:
        batch: B.
        length: T.
        input_partition: the caller's sharding of B and T, which is kept.
    """
    roles = get_axis_roles()
    on_batch, on_length = input_partition
    unused_axes = tuple(
        name for name in filter_non_manual_axes(roles.all) if name not in on_batch + on_length
    )

    def make_partition(to_length: tuple[bool, ...]) -> Partition:
        moved = tuple(itertools.compress(unused_axes, to_length))
        remaining = tuple(name for name in unused_axes if name not in moved)
        return on_batch + remaining, on_length + moved

    options = [(True,) if name in roles.sequence else (False, True) for name in unused_axes]
    partitions = map(make_partition, itertools.product(*options))
    return min(
        partitions, key=lambda partition: math.prod(get_padded_shape((batch, length), partition))
    )


def as_spec(partition: Partition) -> jax.P:
    """Converts the non-manual axes of `partition` to a `PartitionSpec`."""
    return jax.P(*(filter_non_manual_axes(axes) or None for axes in partition))


def get_padded_shape(shape: tuple[int, ...], partition: Partition) -> tuple[int, ...]:
    """The smallest shape that holds `shape` and gives each device an equal, nonempty shard."""
    parts = map(count_devices, partition)
    return tuple(max(size + -size % n, n) for size, n in zip(shape, parts, strict=True))


def _check_hidden_units_divide(d_hidden: int, tensor: int, num_experts: int) -> None:
    if d_hidden % tensor:
        raise ValueError(
            f"d_hidden={d_hidden} cannot be sharded over a tensor axis of {tensor} devices. "
            + suggest_mesh(get_current_mesh().size, num_experts, math.gcd(d_hidden, tensor))
        )
