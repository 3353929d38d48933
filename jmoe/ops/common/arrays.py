"""Small array helpers for the portable back end."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def get_accumulator_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which sums of `dtype` accumulate: float32, or `dtype` if that is wider."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.float32)


def to_bits(x: jax.Array) -> jax.Array:
    """Views floats narrower than float32 as unsigned integers, and returns other dtypes unchanged.

    XLA may upcast such floats even to copy them, which takes time and rewrites NaN payloads.
    """
    if jnp.issubdtype(x.dtype, jnp.floating) and (bits := jnp.finfo(x.dtype).bits) in (4, 8, 16):
        return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}"))
    return x


def from_bits(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The inverse of `to_bits`."""
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]` bit for bit, with zero where an index is -1."""
    bits = to_bits(x)
    rows = jnp.zeros((*indices.shape, *x.shape[1:]), bits.dtype)
    if len(x):
        taken = bits.at[jnp.maximum(indices, 0)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        rows = jnp.where(jnp.expand_dims(indices >= 0, range(1 - x.ndim, 0)), taken, rows)
    return from_bits(rows, x.dtype)


def read_index(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for `index >= 0`. XLA would compile a kernel to wrap a negative index."""
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def multiply_in_accumulator_dtype(
    multiply: Callable[..., jax.Array], a: jax.Array, b: jax.Array
) -> jax.Array:
    """`multiply(a, b)` in float32. On a CPU, XLA cannot give that from bfloat16 at every shape."""
    dtype = get_accumulator_dtype(a.dtype)
    return jax.lax.platform_dependent(
        cpu=lambda: multiply(a.astype(dtype), b.astype(dtype)),
        default=lambda: multiply(a, b, preferred_element_type=dtype),
    )
