"""Detects replicated tokens by value, where neither types nor `token_axes` declare the sharding.

Devices whose tokens differ in any bit are not replicas, which decides an ordinary batch. Equal
tokens are ambiguous: they may be replicas, or a batch with repeated data.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.parallel.sharding.mesh import MeshAxes, filter_non_manual_axes, get_current_mesh


def detect_differences(arrays: Sequence[jax.Array], axes: MeshAxes) -> jax.Array:
    """Returns bool `[len(axes)]`: whether any devices along each axis hold different values."""
    checksums = jnp.concatenate([_compute_checksums(array) for array in arrays])
    differs = jnp.stack([(lax.pmax(checksums, name) != checksums).any() for name in axes])
    return lax.pmax(differs.astype(jnp.int32), axes) > 0


def check_not_replicated(total: jax.Array, differs: jax.Array, axes: MeshAxes) -> jax.Array:
    """Returns a sum over `axes`, or stops the program if it may have counted replicas.

    The check has no other effect, so it is compiled only if the sum is used.
    """

    def run_check(is_ambiguous: jax.Array) -> jax.Array:
        zero, callback = jnp.zeros((), jnp.int32), functools.partial(_raise_if_ambiguous, axes)
        on_host = functools.partial(jax.pure_callback, callback, zero, vmap_method="sequential")
        return lax.cond(is_ambiguous.any(), on_host, lambda _: zero, is_ambiguous)

    # A callback needs every axis to be manual.
    if auto_axes := set(filter_non_manual_axes(get_current_mesh().axis_names)):
        run_check = jax.shard_map(
            run_check, in_specs=jax.P(), out_specs=jax.P(), axis_names=auto_axes, check_vma=False
        )
    return total + run_check(~differs & (total != 0).any()).astype(total.dtype)


def _raise_if_ambiguous(axes: MeshAxes, is_ambiguous: jax.Array) -> np.int32:
    equal = tuple(name for name, flag in zip(axes, np.asarray(is_ambiguous), strict=True) if flag)
    if not equal:  # Under `vmap`, both branches of a `cond` run.
        return np.int32(0)
    others = ", ".join(repr(name) for name in axes if name not in equal)
    raise ValueError(
        f"The devices along {equal} hold equal tokens. With check_vma=False, a layer cannot tell "
        "whether to count them once or on each device. Call it inside jmoe.token_axes(...) with "
        f"the axes that shard x: jmoe.token_axes({others}) if these are replicas."
    )


def _compute_checksums(array: jax.Array) -> jax.Array:
    """uint32 `[F]` for `[..., F]`. Odd factors lose no bit, and make the rows' order matter."""
    bits = lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    factors = 2 * jnp.arange(array.size, dtype=jnp.uint32).reshape(array.shape) + 1
    return (bits * factors).sum(axis=tuple(range(array.ndim - 1)), dtype=jnp.uint32)
