"""The grouped matmul on `lax.ragged_dot_general`, which is native on a TPU and dense elsewhere.

It specifies no value for padding rows or empty groups, so they are masked here.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.ops.common.arrays import get_accumulator_dtype


def grouped_matmul(
    rows: jax.Array, kernels: jax.Array, group_sizes: jax.Array, *, transpose_weights: bool
) -> jax.Array:
    """As `xla.grouped_matmul`, for operands that are not empty."""
    dimensions = lax.RaggedDotDimensionNumbers(
        dot_dimension_numbers=(((1,), (2 if transpose_weights else 1,)), ((), ())),
        lhs_ragged_dimensions=[0],
        rhs_group_dimensions=[0],
    )
    products = _multiply(rows, kernels.astype(rows.dtype), group_sizes, dimensions)
    return _mask_padding_rows(products, group_sizes)


def grouped_matmul_wgrad(
    rows: jax.Array, cotangents: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """As `xla.grouped_matmul_wgrad`, for operands that are not empty."""
    dimensions = lax.RaggedDotDimensionNumbers(
        dot_dimension_numbers=(((0,), (0,)), ((), ())),
        lhs_ragged_dimensions=[0],
        rhs_group_dimensions=[],
    )
    # Both operands are masked, because zero times NaN is NaN.
    lhs, rhs = (_mask_padding_rows(x, group_sizes) for x in (rows, cotangents))
    sums = _multiply(lhs, rhs, group_sizes, dimensions)
    return jnp.where(group_sizes[:, None, None] > 0, sums, 0)


def _multiply(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    dimensions: lax.RaggedDotDimensionNumbers,
) -> jax.Array:
    dtype = get_accumulator_dtype(lhs.dtype)
    out = lax.ragged_dot_general(lhs, rhs, group_sizes, dimensions, preferred_element_type=dtype)
    return out.astype(lhs.dtype)


def _mask_padding_rows(x: jax.Array, group_sizes: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(x))[:, None] < group_sizes.sum(), x, 0)
