"""Batch reductions and token indices inside the user's own `jax.shard_map`."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.core import compat
from jmoe.parallel.sharding.mesh import (
    MeshAxes,
    count_devices,
    filter_manual_axes,
    get_axis_roles,
    get_current_mesh,
)
from jmoe.parallel.sharding.replication import check_not_replicated, detect_differences

_declared_axes = jax.make_user_context(None)  # The names given to `token_axes`.


@contextlib.contextmanager
def token_axes(*names: str) -> Iterator[None]:
    """Declares which axes shard the tokens in your `jax.shard_map` that has `check_vma=False`.

    There JAX does not tell a layer whether two devices hold different tokens or replicas, so the
    layer compares them at run time. This removes the comparison. It is required only to read
    counts, such as `stats.num_tokens`, when all the devices along an axis hold equal tokens.

    Args:
        *names: the mesh axes in the `in_specs` of x.

    Example:
        >>> router = jmoe.Router(16, num_experts=4, rngs=nnx.Rngs(0))
        >>> @jax.shard_map(in_specs=jax.P("data"), out_specs=jax.P(), check_vma=False)
        ... def count(x):
        ...     with jmoe.token_axes("data"):
        ...         return router(x).total(len(x))
        >>> with jax.set_mesh(jmoe.make_mesh(data=1, expert=1)):
        ...     int(jax.jit(count)(jnp.ones((6, 16))))
        6
    """
    with _declared_axes(names):
        yield


def add_token_axes(names: MeshAxes) -> contextlib.AbstractContextManager[None]:
    """Extends `token_axes` for a nested `shard_map` that also shards the tokens over `names`."""
    if _get_unknown_replication_axes():
        return contextlib.nullcontext()
    return token_axes(*(_declared_axes.value or ()), *names)


def is_vma_checked() -> bool:
    """Whether this is inside a `shard_map` with `check_vma`, whose types say what varies."""
    axes = get_current_mesh().manual_axes
    return bool(axes) and bool(compat.get_varying_axes(lax.axis_index(axes)))


def _get_batch_axes(per_token: jax.Array) -> MeshAxes:
    """The manual axes along which devices hold different tokens of one batch, or may do."""
    names = get_current_mesh().axis_names
    if is_vma_checked() or _declared_axes.value is None or not get_current_mesh().manual_axes:
        return get_possible_batch_axes(per_token)
    declared = _declared_axes.value
    if unknown := [name for name in declared if name not in names]:
        raise ValueError(
            f"token_axes names {unknown[0]!r}, but the mesh has only {names}. Give each of those "
            "that shard x as an argument of its own."
        )
    return filter_manual_axes(tuple(name for name in names if name in declared))


def get_possible_batch_axes(per_token: jax.Array) -> MeshAxes:
    """The manual axes with a role, except those along which the tokens' type is replicated."""
    axes = filter_manual_axes(get_axis_roles().all)
    if not is_vma_checked():
        return axes
    return tuple(name for name in axes if name in compat.get_varying_axes(per_token))


def _get_unknown_replication_axes() -> MeshAxes:
    """The manual axes along which it is unknown whether the tokens are replicated."""
    if is_vma_checked() or _declared_axes.value is not None:
        return ()
    return tuple(
        name for name in filter_manual_axes(get_axis_roles().all) if count_devices((name,)) > 1
    )


def sum_over_batch(local_sum: jax.Array, per_token: jax.Array, *others: jax.Array) -> jax.Array:
    """All-reduces a sum over local tokens. `others`, each `[..., F]`, help detect replicas."""
    total = all_reduce_sum(local_sum, per_token)
    if axes := _get_unknown_replication_axes():
        return check_not_replicated(
            jnp.asarray(total), detect_differences((per_token, *others), axes), axes
        )
    return total


def all_reduce_sum(local_sum: jax.Array, per_token: jax.Array) -> jax.Array:
    """`sum_over_batch` for the terms of a ratio, which may count all replicas of a token."""
    return lax.psum(local_sum, _get_batch_axes(per_token))


def check_full_sequences() -> None:
    """Requires that the caller has not sharded T."""
    if axes := filter_manual_axes(get_axis_roles().sequence):
        raise ValueError(
            f"This layer needs full sequences, but your shard_map shards them over {axes}. "
            "Leave that axis out of its axis_names, or call the layer outside it."
        )


def fold_in_shard_index(key: jax.Array, per_token: jax.Array) -> jax.Array:
    """Gives devices that hold different tokens different RNG keys."""
    if not _get_batch_axes(per_token):
        return key
    return jax.random.fold_in(key, _get_shard_index(per_token))


def offset_token_indices(token_indices: jax.Array, per_token: jax.Array) -> jax.Array:
    """Converts local token indices to global ones."""
    if not _get_batch_axes(per_token):
        return token_indices
    return token_indices + _get_shard_index(per_token) * token_indices.size


def _get_shard_index(per_token: jax.Array) -> jax.Array:
    """The index of this device's shard of the batch. Replicas get the same index."""
    axes = _get_unknown_replication_axes()
    if not axes:
        return lax.axis_index(_get_batch_axes(per_token))
    index = jnp.zeros((), jnp.int32)
    for name, differs in zip(axes, detect_differences([per_token], axes), strict=True):
        index = jnp.where(differs, index * lax.axis_size(name) + lax.axis_index(name), index)
    return index


def restore_replication(y: jax.Array, x: jax.Array) -> jax.Array:
    """Marks a layer's output `y` as replicated along the manual axes that replicate its input."""
    added = compat.get_varying_axes(y) - compat.get_varying_axes(x)
    axes = tuple(name for name in filter_manual_axes(get_axis_roles().all) if name in added)
    return lax.pmean(y, axes) if axes else y
