"""Converts between Linen's partitioning boxes and the sharding metadata of NNX variables."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from jmoe.linen.axes import LogicalAxes, get_logical_axes, remove_rank_axis
from jmoe.modules.common.parameter_sharding import shard_value
from jmoe.modules.common.partitioning import LINEN_AXES_KEY, SHARDING_KEY, select_expert_axes_name
from jmoe.parallel.sharding.mesh import as_names, find_mesh, use_mesh

_BOX_KEY = "linen_box"


@dataclasses.dataclass(frozen=True)
class _BoxTemplate:
    """An initializer's box without its value. Metadata must be hashable, and `rules` may not be."""

    box: nn.Partitioned = dataclasses.field(compare=False)


def is_box(value: Any) -> bool:
    """Whether `value` comes from `nn.with_partitioning` or `nn.with_logical_partitioning`."""
    return isinstance(value, nn.Partitioned)


def convert_box(value: Any) -> Any:
    """Turns a box into a value with metadata for `nnx.Param`. Other values pass through."""
    if not is_box(value):
        return value
    template = _BoxTemplate(value.replace_boxed(None))
    metadata = {LINEN_AXES_KEY: tuple(value.names), _BOX_KEY: template}
    return nnx.VariableMetadata(value.value, metadata=metadata)


def convert_initializer(initializer: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a Linen initializer, which may return a box, to an NNX module."""
    return lambda *args: convert_box(initializer(*args))


def make_boxes(
    variables: Mapping[str, nnx.Variable], logical_axes: LogicalAxes, *, is_stacked: bool
) -> dict[str, nn.Partitioned]:
    """Returns a box with no value for each parameter that the user has named the axes of.

    Args:
        variables: a module's variables, by dotted path.
        logical_axes: as in `jmoe.linen.MoE`. Paths that it names override their initializers.
        is_stacked: whether the module is itself a set of experts, and not a layer that holds one.
    """
    parameters = {path: v for path, v in variables.items() if isinstance(v, nnx.Param)}
    overridden = logical_axes if isinstance(logical_axes, Mapping) else {}
    boxes: dict[str, nn.Partitioned] = {}
    for path, names in get_logical_axes(parameters, logical_axes, is_stacked=is_stacked).items():
        parameter = parameters[path]
        template = parameter.get_metadata(_BOX_KEY, None)
        if template is None or path in overridden:
            if logical_axes is not False:
                boxes[path] = nn.LogicallyPartitioned(None, names)
            continue
        own_names = parameter.get_metadata(LINEN_AXES_KEY)
        has_default_name = names[0] == "expert" and len(own_names) < parameter.ndim
        if has_default_name and not isinstance(template.box, nn.LogicallyPartitioned):
            with use_mesh(template.box.mesh):
                used = {name for entry in own_names for name in as_names(entry)}
                names = (select_expert_axes_name(parameter.shape[0], used), *names[1:])
        boxes[path] = template.box.replace(names=names)
    for path, parameter in parameters.items():  # An adapter is sharded as its kernel is.
        prefix, _, name = path.rpartition(".")
        is_adapter = isinstance(parameter, nnx.LoRAParam) and name in ("lora_a", "lora_b")
        if is_adapter and path not in overridden and (box := boxes.get(f"{prefix}.kernel")):
            boxes[path] = box.replace(names=remove_rank_axis(path, box.names))
    return boxes


def apply_box(variable: nnx.Variable, box: nn.Partitioned) -> None:
    """Records the mesh axes that `box` resolves to in `variable`'s metadata, and shards it so.

    Linen's own `unbox` would only assert the sharding under Explicit axes.
    """
    names: Any = box.names
    if isinstance(box, nn.LogicallyPartitioned):
        rules = nn.get_logical_axis_rules() if box.rules is None else box.rules
        if not rules:
            return
        names = nn.logical_to_mesh_axes(names, rules)
    # Tuples, which NNX's rules do not map a second time.
    partition = tuple(() if entry is jax.P.UNCONSTRAINED else as_names(entry) for entry in names)
    variable.set_metadata(**{SHARDING_KEY: partition, "mesh": box.mesh})
    value = variable.get_value()
    with use_mesh(find_mesh(value) if isinstance(value, jax.core.Tracer) else None):
        variable.set_value(shard_value(value, variable))
