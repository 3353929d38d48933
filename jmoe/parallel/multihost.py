"""Multi-host input: pads the hosts' batches to one global batch, after checking that they agree."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.parallel.sharding.mesh import count_devices, get_axis_roles

PyTree = Any

BUCKET_BITS = 3  # Four sizes for each doubling, so padding adds less than a quarter.


def pad_batch(
    batch: PyTree,
    mask: ArrayLike | None = None,
    *,
    multiple_of: Sequence[int | None] = (None, None),
) -> tuple[PyTree, jax.Array]:
    """Pads this host's batch to a shape that all hosts agree on, and shards it over the mesh.

    Every host must call it, outside `jax.jit`. One that has run out of data passes zero rows. The
    data set has ended when the mask is all False.

    Args:
        batch: this host's `[b, t, *rest]`, or a pytree of such arrays. b and t may differ between
            hosts, and may be 0.
        mask: bool `[b, t]`, if some of those tokens are padding already.
        multiple_of: an entry for each axis to pad, so `(None,)` for flat tokens `[n, *rest]`. A
            host's size is rounded up to a multiple of it. None rounds up to 1, 2, ..., 8, 10, 12,
            14, 16, 20 and so on, so that few shapes are ever compiled.

    Returns:
        The global `[B, T, *rest]` for each leaf, padded with zeros, and bool `[B, T]`, True for
        real tokens.

    Example:
        >>> with jax.set_mesh(jmoe.make_mesh(data=1, expert=1)):
        ...     tokens, mask = jmoe.pad_batch(jnp.array([[7, 8, 9]]), multiple_of=(1, 4))
        >>> tokens.tolist(), mask.tolist()
        ([[7, 8, 9, 0]], [[True, True, True, False]])
    """
    batch = jax.tree.map(np.asarray, batch)
    shape = _get_leading_shape(batch, multiple_of)
    mask = np.ones(shape, bool) if mask is None else np.asarray(mask)
    if mask.shape != shape or mask.dtype.kind not in "biu":
        raise ValueError(
            f"mask must be boolean with shape {shape}, one flag for each token; "
            f"got {mask.dtype} with shape {mask.shape}."
        )
    sharding, shard_counts = _get_batch_sharding(len(shape))
    largest = _get_max_shape(batch, shape, list(zip(multiple_of, shard_counts, strict=True)))
    padded = list(map(_round_up_size, largest, multiple_of, shard_counts))

    def make_global_array(leaf: np.ndarray) -> jax.Array:
        local = np.zeros((*padded, *leaf.shape[len(shape) :]), leaf.dtype)
        local[tuple(map(slice, shape))] = leaf
        return jax.make_array_from_process_local_data(sharding, local)

    return jax.tree.map(make_global_array, (batch, mask.astype(bool)))


def all_gather_hosts(numbers: Sequence[int]) -> np.ndarray:
    """Returns int32 `[hosts, n]`, given this host's n numbers. Every host must call it."""
    return multihost_utils.process_allgather(np.array(numbers, np.int32))


def compute_fingerprint(value: object) -> int:
    """An int32 hash of `str(value)`. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(str(value).encode()) >> 1


def _get_leading_shape(batch: PyTree, multiple_of: Sequence[int | None]) -> tuple[int, ...]:
    if not isinstance(multiple_of, Sequence) or not multiple_of:
        raise TypeError(
            f"multiple_of needs an entry for each axis to pad, as in (8, 128); got {multiple_of}."
        )
    for multiple in multiple_of:
        validation.check_size("Each entry of multiple_of", 1 if multiple is None else multiple)
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    if not shapes or () in shapes:
        raise ValueError(
            f"batch must hold arrays with a leading batch axis, got shapes {shapes}. Convert a "
            "list of numbers with np.asarray: each entry of a list counts as an array of its own."
        )
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"The arrays in batch must have equal sizes on axis 0, got shapes {shapes}. pad_batch "
            "equalizes hosts, not the arrays of one host: pad ragged sequences into one array "
            "first, and mark the padding in mask."
        )
    for axis in range(1, len(multiple_of)):
        if any(len(shape) <= axis or shape[axis] != shapes[0][axis] for shape in shapes):
            raise ValueError(
                f"batch must hold arrays that share their first {len(multiple_of)} axes, got "
                f"shapes {shapes}. To pad only the axes that they share, pass "
                f"multiple_of={tuple(multiple_of[:axis])}."
            )
    return shapes[0][: len(multiple_of)]


def _get_max_shape(
    batch: PyTree, shape: tuple[int, ...], rounding: list[tuple[int | None, int]]
) -> list[int]:
    """The largest of the hosts' shapes. Any other difference would make the hosts hang."""
    types = [
        f"batch{jax.tree_util.keystr(path)}: {jax.dtypes.canonicalize_dtype(leaf.dtype)}"
        f"[{', '.join(map(str, ('...', *leaf.shape[len(shape) :])))}]"
        for path, leaf in jax.tree.leaves_with_path(batch)
    ]
    hosts = all_gather_hosts([compute_fingerprint((types, rounding)), *shape])
    if len(set(hosts[:, 0])) > 1:
        raise ValueError(
            "pad_batch needs the same dtypes, trailing axes, multiple_of and number of devices on "
            f"every host. Host {jax.process_index()} has {', '.join(types)}. A host with no data "
            "passes zero rows of the usual types, such as x[:0]."
        )
    return hosts[:, 1:].max(axis=0).tolist()


def _get_batch_sharding(num_axes: int) -> tuple[jax.NamedSharding, list[int]]:
    """The global sharding, and the number of shards of each axis of one host's batch."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        raise ValueError("pad_batch needs a mesh. Call it under jax.set_mesh(jmoe.make_mesh(...)).")
    # Hosts have different sequences, so only an axis within a host can shard T.
    # Not `mesh.local_mesh`, which needs a host's devices to form a box within the mesh.
    hosts = np.vectorize(lambda device: device.process_index)(mesh.devices)
    cross_host_axes = {
        name for i, name in enumerate(mesh.axis_names) if np.diff(hosts, axis=i).any()
    }
    sequence_axes = get_axis_roles().sequence if num_axes > 1 else ()
    sequence_axes = tuple(name for name in sequence_axes if name not in cross_host_axes)
    rows = tuple(name for name in mesh.axis_names if name not in sequence_axes)
    shard_counts = [
        len(mesh.local_devices) // count_devices(sequence_axes),
        count_devices(sequence_axes),
        *[1] * num_axes,
    ]
    spec = jax.P(rows, sequence_axes) if sequence_axes else jax.P(rows)
    return jax.NamedSharding(mesh, spec), shard_counts[:num_axes]


def _round_up_size(size: int, multiple: int | None, shard_count: int) -> int:
    """The padded size of an axis with `shard_count` shards. It is never 0."""
    size = max(size, 1)
    if multiple is None:
        multiple = shard_count << max(0, (-(-size // shard_count)).bit_length() - BUCKET_BITS)
    return size + -size % math.lcm(multiple, shard_count)
