"""Replaces padding tokens or rows before they are passed to a user's module."""

import jax
import jax.numpy as jnp


def replace_masked(x: jax.Array, mask: jax.Array | None, fill: jax.Array | float = 1) -> jax.Array:
    """Returns `x [..., *rest]`, with `fill` where `mask [...]` is False.

    Masking only the output would not suffice: the weight gradient would contain NaN * 0.
    The default is 1 because a module that divides by a norm would turn 0 into NaN again.
    """
    if mask is None:
        return x
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, fill)
