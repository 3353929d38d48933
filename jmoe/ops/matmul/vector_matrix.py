"""The grouped matmul for few rows on a CPU: one vector-matrix product for each row.

XLA's dot needs its matrix in a buffer of its own, in float32, and with few rows that copy costs
more than the arithmetic. An elementwise fusion reads the kernel where it is stored.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.ops.common.arrays import from_bits, get_accumulator_dtype, to_bits

_SPLIT_K = 8  # XLA does not fuse 16 slices of one operand.
_MAX_MEAN_GROUP_SIZE = 4  # Above this, a tile costs less than its rows do one by one.


def is_preferred(rows: jax.Array, kernels: jax.Array) -> bool:
    """Whether `multiply_row_by_row` takes these shapes, and is faster than a loop over tiles."""
    return len(rows) <= _MAX_MEAN_GROUP_SIZE * len(kernels) and rows.shape[1] % _SPLIT_K == 0


def multiply_row_by_row(rows: jax.Array, kernels: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """As `xla.grouped_matmul`, for operands that are not empty, and `kernels [E, D, N]`."""
    ends = jnp.cumsum(group_sizes, dtype=jnp.int32)
    row_bits = to_bits(rows)

    def multiply_row(index: jax.Array, out: jax.Array) -> jax.Array:
        group = jnp.sum(ends <= index, dtype=jnp.int32)
        product = _multiply_vector(from_bits(row_bits[index], rows.dtype), kernels, group)
        return lax.dynamic_update_index_in_dim(out, to_bits(product), index, axis=0)

    zeros = jnp.zeros((len(rows), kernels.shape[2]), rows.dtype)
    return from_bits(lax.fori_loop(0, ends[-1], multiply_row, to_bits(zeros)), rows.dtype)


def _multiply_vector(vector: jax.Array, kernels: jax.Array, group: jax.Array) -> jax.Array:
    """`vector @ kernels[group]`. One fusion adds the slices of D, and a dot sums what remains."""
    dtype, (_, depth, width) = get_accumulator_dtype(vector.dtype), kernels.shape
    length = depth // _SPLIT_K
    # Without the barrier, XLA hoists the casts out of the loop, and so copies every kernel.
    kernels, group = lax.optimization_barrier((kernels, group))
    bits = to_bits(kernels)

    def scale_slice(start: int) -> jax.Array:
        indices = group, jnp.int32(start), jnp.int32(0)
        matrix = from_bits(lax.dynamic_slice(bits, indices, (1, length, width))[0], kernels.dtype)
        scales = vector[start : start + length, None]
        return scales.astype(dtype) * matrix.astype(vector.dtype).astype(dtype)

    partial_sums = functools.reduce(jnp.add, map(scale_slice, range(0, depth, length)))
    return (jnp.ones(length, dtype) @ partial_sums).astype(vector.dtype)
