"""Seeded inputs for the kernel tests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

TOLERANCE = {jnp.bfloat16: 8e-3, jnp.float16: 1e-3, jnp.float32: 1e-6}


def sample_normal(seed, shape, dtype=jnp.bfloat16, scale=1.0, *, nan_where=False):
    """`nan_where` is a mask that broadcasts to `shape`. NumPy applies it, with no compilation."""
    values = np.where(nan_where, np.nan, np.random.default_rng(seed).normal(0, scale, shape))
    return jax.device_put(values.astype(dtype))


def mark_extended(*values):
    """A case that CI runs on the newest JAX alone. The unmarked cases cover every kernel."""
    return pytest.param(*values, marks=pytest.mark.extended)
