"""The all-to-all that sends each expert's slots to its device, and its inverse."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.core import validation
from jmoe.parallel.sharding.mesh import (
    AxisNames,
    MeshAxes,
    as_names,
    count_devices,
    filter_manual_axes,
    get_axis_roles,
)

PyTree = Any


def exchange(
    buffer: PyTree, axis_name: AxisNames | None = None, *, devices_per_host: int | None = None
) -> PyTree:
    """All-to-all: sends each expert's slots to its device. Call it inside `jax.shard_map`.

    Device d of the W along the axis holds experts `d * E / W` onward.

    Args:
        buffer: `[E, C, *rest]`, as from `encode`, or a pytree of such arrays, of any dtypes.
        axis_name: one mesh axis or several. By default, those with the role `"expert"`.
        devices_per_host: if given, slots move within each host first, and then across hosts, in
            fewer and larger messages. It counts devices along the axis. The result is the same.

    Returns:
        `[E / W, W * C, *rest]` for each leaf, with rows in order of the device they came from.

    Example:
        >>> @jax.shard_map(in_specs=jax.P("expert"), out_specs=jax.P("expert"))
        ... def double(buffer):
        ...     return jmoe.exchange_back(2 * jmoe.exchange(buffer))
        >>> with jax.set_mesh(jmoe.make_mesh(data=1, expert=1)):
        ...     double(jnp.array([[1, 2], [3, 4]])).tolist()
        [[2, 4], [6, 8]]
    """
    axes = _resolve_axes(axis_name, devices_per_host)

    def exchange_leaf(leaf: jax.Array) -> jax.Array:
        by_device = _split_by_device(leaf, 0, count_devices(axes), "[E, C, ...]")
        return lax.collapse(_all_to_all(by_device, axes, devices_per_host).swapaxes(0, 1), 1, 3)

    return jax.tree.map(exchange_leaf, buffer)


def exchange_back(
    buffer: PyTree, axis_name: AxisNames | None = None, *, devices_per_host: int | None = None
) -> PyTree:
    """Undoes `exchange`, with its arguments: `[E / W, W * C, *rest]` to `[E, C, *rest]`."""
    axes = _resolve_axes(axis_name, devices_per_host)

    def exchange_leaf(leaf: jax.Array) -> jax.Array:
        by_device = _split_by_device(leaf, 1, count_devices(axes), "[E / W, W * C, ...]")
        return lax.collapse(_all_to_all(by_device.swapaxes(0, 1), axes, devices_per_host), 0, 2)

    return jax.tree.map(exchange_leaf, buffer)


def group_by_host(axes: MeshAxes, devices_per_host: int | None) -> np.ndarray:
    """The device indices along `axes`, in a row for each host, or in one with no hierarchy."""
    indices = np.arange(count_devices(_resolve_axes(axes, devices_per_host)))
    if devices_per_host is None or devices_per_host == 1 or devices_per_host >= len(indices):
        return indices[None]
    return indices.reshape(-1, devices_per_host)


def _all_to_all(parts: jax.Array, axes: MeshAxes, devices_per_host: int | None) -> jax.Array:
    """Sends `parts[d]` to device d, and returns the part from device d at index d."""
    hosts = group_by_host(axes, devices_per_host)
    if len(hosts) == 1:
        return lax.all_to_all(parts, axes, 0, 0)
    grid = parts.reshape(*hosts.shape, *parts.shape[1:])
    grid = lax.all_to_all(grid, axes, 1, 1, axis_index_groups=hosts.tolist())
    grid = lax.all_to_all(grid, axes, 0, 0, axis_index_groups=hosts.T.tolist())
    return grid.reshape(parts.shape)


def _split_by_device(leaf: jax.Array, axis: int, num_devices: int, expected: str) -> jax.Array:
    shape = jnp.shape(leaf)
    if len(shape) < 2 or shape[axis] % num_devices:
        raise ValueError(
            f"buffer must have shape {expected}, with axis {axis} a multiple of the "
            f"W={num_devices} devices that exchange it; got {shape}."
        )
    return leaf.reshape(*shape[:axis], num_devices, shape[axis] // num_devices, *shape[axis + 1 :])


def _resolve_axes(axis_name: AxisNames | None, devices_per_host: int | None) -> MeshAxes:
    axes = get_axis_roles().expert if axis_name is None else as_names(axis_name)
    if not axes or filter_manual_axes(axes) != axes:
        raise ValueError(
            f"The exchange must be called inside a jax.shard_map over {axes or 'an expert axis'}. "
            "If that axis has another name, pass it as axis_name."
        )
    if devices_per_host is not None:
        validation.check_size("devices_per_host", devices_per_host)
        if devices_per_host < count_devices(axes) and count_devices(axes) % devices_per_host:
            raise ValueError(
                f"devices_per_host={devices_per_host} must divide the {count_devices(axes)} "
                "devices along the expert axis. Count only a host's devices along that axis."
            )
    return axes
