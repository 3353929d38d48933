"""Rotary position embeddings."""

import jax.numpy as jnp
from jax import Array

from jmoe.ops.common.arrays import get_accumulator_dtype
from pallas_kernels.interface.attention_operands import compute_rope_frequencies


def apply_rotary_embeddings(x: Array, positions: Array, base: float) -> Array:
    """Rotates `x [..., heads, W]` by `positions [...]`, pairing the two halves of each head."""
    dtype = get_accumulator_dtype(x.dtype)
    frequencies = compute_rope_frequencies(x.shape[-1], base, dtype)
    angles = positions[..., None, None].astype(dtype) * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)
