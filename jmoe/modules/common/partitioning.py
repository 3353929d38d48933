"""Reads and writes the axis names that a user gives to variables, as `nnx.with_partitioning` does.

An initializer names the axes of one expert's weight. The stacked variable has one more name, for E.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from flax import nnx
from flax.linen import get_logical_axis_rules

from jmoe.parallel.sharding.mesh import as_names, get_axis_roles, get_current_mesh, use_mesh
from jmoe.parallel.sharding.rules import Partition, select_expert_axes
from jmoe.parallel.sharding.weights import stack_experts

PyTree = Any
AxisNames = tuple[Any, ...]  # For each array axis: None, or logical or mesh axis names.

SHARDING_KEY = "out_sharding"  # The metadata key that Flax NNX reads.
LINEN_AXES_KEY = "linen_axes"  # The names of a Linen box, which `jmoe.linen` resolves.


def is_variable(node: Any) -> bool:
    """An `is_leaf` predicate for pytrees of variables."""
    return isinstance(node, nnx.Variable)


def stack_variables(make: Callable[[PyTree], PyTree], keys: PyTree) -> PyTree:
    """`stack_experts` for a `make` that returns variables. Call `add_expert_axis` on them next."""
    eager_sharding = nnx.using_eager_sharding()
    # Flax cannot apply a variable's sharding inside the `shard_map` that creates it.
    with nnx.use_eager_sharding(False):
        stacked = stack_experts(make, keys)

    def restore_setting(node: Any) -> Any:
        if not is_variable(node):
            return node
        metadata = node.get_metadata() | {"eager_sharding": eager_sharding}
        return type(node).from_metadata(node.get_raw_value(), metadata)

    return jax.tree.map(restore_setting, stacked, is_leaf=is_variable)


def add_expert_axis(module: nnx.Module) -> None:
    """Prepends a name for E to the sharding metadata of stacked variables, if any has metadata."""
    state = nnx.state(module, nnx.Not(nnx.RngState))
    variables = [node for node in jax.tree.leaves(state, is_leaf=is_variable) if is_variable(node)]
    annotated = [variable for variable in variables if _get_axis_names(variable)]
    if not annotated:
        return
    with use_mesh(annotated[0].get_metadata("mesh", None)):
        expert_name = _select_expert_name(annotated)
    for variable in variables:
        names = _get_axis_names(variable)
        if len(names) > variable.ndim:
            raise ValueError(
                f"An initializer names the axes {names}, but one expert's weight has shape "
                f"{variable.shape[1:]}. Give one name for each of its axes."
            )
        if len(names) < variable.ndim:
            names = (expert_name, *names, *[None] * (variable.ndim - 1 - len(names)))
        variable.set_metadata(SHARDING_KEY, names)


def _select_expert_name(annotated: Sequence[nnx.Variable]) -> Any:
    """The caller's name for E, else the logical name `"expert"`, else the mesh's expert axes."""
    for variable in annotated:
        if len(names := _get_axis_names(variable)) == variable.ndim:
            return names[0]
    if "expert" in _get_rules(annotated[0]):
        return "expert"
    used = {name for variable in annotated for axes in _apply_rules(variable) for name in axes}
    return select_expert_axes_name(annotated[0].shape[0], used)


def select_expert_axes_name(num_experts: int, excluded: Collection[str]) -> Any:
    """The `PartitionSpec` entry for E, for a weight whose other axes use the `excluded` ones."""
    if get_current_mesh().empty:
        return "expert"
    axes = select_expert_axes(num_experts, excluded)
    return axes[0] if len(axes) == 1 else axes or None


def resolve_partition(variable: Any, rank: int) -> Partition | None:
    """The mesh axes that a variable's metadata gives to each of its last `rank` axes.

    None if it has no metadata, or names an axis that neither the rules nor the mesh has.
    """
    partition = _apply_rules(variable) if is_variable(variable) else ()
    mesh = get_current_mesh()
    if not partition or not set(sum(partition, ())) <= set(mesh.axis_names):
        return None
    # A manual axis with no role may be a pipeline's, along which the weights are different layers.
    ignored = set(mesh.manual_axes) - set(get_axis_roles().all)
    partition += ((),) * (rank - len(partition))
    partition = partition[len(partition) - rank :]
    return tuple(tuple(name for name in axes if name not in ignored) for axes in partition)


def _get_axis_names(variable: nnx.Variable) -> AxisNames:
    return _as_axis_names(variable.get_metadata(SHARDING_KEY, None))


def _as_axis_names(sharding: Any) -> AxisNames:
    return tuple(getattr(sharding, "spec", sharding) or ())


def _get_rules(variable: nnx.Variable) -> dict[str, Any]:
    return dict((*get_logical_axis_rules(), *(variable.get_metadata("sharding_rules", None) or ())))


def _apply_rules(variable: nnx.Variable) -> Partition:
    rules = _get_rules(variable)
    return tuple(as_names(rules.get(name, name)) for name in _get_axis_names(variable))


def map_axis_names(
    initializer: nnx.Initializer, function: Callable[[AxisNames], AxisNames]
) -> nnx.Initializer:
    """Wraps an initializer, so that any axis names that it returns pass through `function`."""

    def initialize(*args: Any) -> Any:
        value = initializer(*args)
        if not isinstance(value, nnx.VariableMetadata):
            return value
        keys = [key for key in (SHARDING_KEY, LINEN_AXES_KEY) if value.metadata.get(key)]
        changes = {key: function(_as_axis_names(value.metadata[key])) for key in keys}
        return dataclasses.replace(value, metadata={**value.metadata, **changes})

    return initialize


def make_output_initializers(
    kernel_init: nnx.Initializer, bias_init: nnx.Initializer
) -> dict[str, Any]:
    """Adapts the initializers of a `[D, H]` projection to the `[H, D]` one that follows it."""

    def transpose_names(names: AxisNames) -> AxisNames:
        *expert, model, hidden = names + (None,) * (2 - len(names))
        return (*expert, hidden, model)

    return {
        "kernel_init": map_axis_names(kernel_init, transpose_names),
        "bias_init": map_axis_names(bias_init, lambda names: (*names[:-1], None)),
    }


def copy_partitioning(variable: nnx.Variable, *, transpose: bool = False) -> dict[str, Any]:
    """The sharding metadata for a copy of `variable`, optionally with its last two axes swapped."""
    if not (names := _get_axis_names(variable)):
        return {}
    names = (*names[:-2], names[-1], names[-2]) if transpose else names
    rules = variable.get_metadata("sharding_rules", None) or ()
    return {SHARDING_KEY: names, "sharding_rules": rules, "eager_sharding": False}
