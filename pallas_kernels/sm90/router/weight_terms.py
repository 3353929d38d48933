"""Splits a float32 weight into 16-bit terms, so that tensor cores multiply it without rounding."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.launch import pad_to, round_up


def split_weight(weight: Array, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """Returns `terms [D, N, E']` of `dtype`, whose sum times `scales [E]` is `weight [D, E]`.

    E' is a multiple of 8, as TMA requires. Only float16 has scales, which are powers of two.
    """
    terms, scales, narrow = [weight], None, jnp.finfo(dtype)
    if weight.dtype != dtype:
        terms, remainder = [], weight.astype(jnp.float32)
        if dtype == jnp.float16:  # Each column is scaled to 2**14, or its terms would underflow.
            exponents = jnp.maximum(jnp.frexp(jnp.abs(remainder).max(0))[1] - 14, -126)
            scales = lax.bitcast_convert_type((exponents + 127) << 23, jnp.float32)
            remainder /= scales
        for _ in range(3):
            terms.append(lax.reduce_precision(remainder, 8, narrow.nmant))  # XLA may skip a cast.
            remainder -= terms[-1]
    stacked = jnp.stack(terms, axis=1).astype(dtype)
    return pad_to(stacked, round_up(weight.shape[1], 8)), scales
