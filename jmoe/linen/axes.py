"""The logical names of the parameters' axes."""

from collections.abc import Mapping

from flax import nnx

from jmoe.modules.common.partitioning import LINEN_AXES_KEY

Axes = tuple[str | None, ...]
LogicalAxes = bool | Mapping[str, Axes]

# For a projection of each name, its kernel's inputs and outputs.
_PROJECTIONS: dict[str, Axes] = {
    "gate": ("embed", "mlp"),
    "up": ("embed", "mlp"),
    "down": ("mlp", "embed"),
    "query": ("embed", "heads"),
    "key": ("embed", "heads"),
    "value": ("embed", "heads"),
    "out": ("heads", "embed"),
}


def get_logical_axes(
    parameters: Mapping[str, nnx.Variable], logical_axes: LogicalAxes, *, is_stacked: bool
) -> dict[str, Axes]:
    """Names the axes of each parameter, by dotted path. `logical_axes` overrides defaults."""
    overrides = logical_axes if isinstance(logical_axes, Mapping) else {}
    for path, axes in overrides.items():
        if path not in parameters:
            raise ValueError(f"logical_axes names {path!r}. The parameters are {list(parameters)}.")
        if len(axes) != parameters[path].ndim:
            raise ValueError(
                f"logical_axes gives {path} the axes {axes}, but it has {parameters[path].ndim}."
            )
    return {
        path: tuple(overrides.get(path) or _get_default_axes(path, p, is_stacked))
        for path, p in parameters.items()
    }


def _get_default_axes(path: str, parameter: nnx.Variable, is_stacked: bool) -> Axes:
    attribute, *subpath = path.split(".")
    own_names = parameter.get_metadata(LINEN_AXES_KEY, None)
    stacked: Axes = ("expert",) if attribute == "experts" or (is_stacked and own_names) else ()
    rank = parameter.ndim - len(stacked)
    if own_names:
        if len(own_names) > parameter.ndim:
            raise ValueError(
                f"The initializer of {path} names the axes {own_names}, but it has {rank}."
            )
        if len(own_names) == parameter.ndim:
            return own_names
        return stacked + own_names + (None,) * (rank - len(own_names))
    if attribute in ("experts", "shared") and len(subpath) == 2 and subpath[0] in _PROJECTIONS:
        return remove_rank_axis(path, stacked + _PROJECTIONS[subpath[0]][-rank:])
    return stacked + (None,) * rank


def remove_rank_axis(path: str, kernel_axes: Axes) -> Axes:
    """The axes of an adapter's matrix at `path`, given its kernel's. Other paths keep them."""
    rank_axis = {"lora_a": 2, "lora_b": 1}.get(path.rpartition(".")[2])
    return tuple(None if axis == rank_axis else name for axis, name in enumerate(kernel_axes))
