"""Keeps entries whose results are discarded out of every gradient.

Static shapes make padding rows, experts with no tokens and untaken branches run too. Their
cotangent is zero, but zero times a derivative that is NaN or infinite is NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.modules.common.masking import replace_masked

PyTree = Any


def is_differentiable(x: Array) -> bool:
    """Whether the dtype of `x` has a gradient."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def mask_gradient(is_active: Array, tree: PyTree) -> PyTree:
    """Returns the same values. An inactive entry's gradient is zero, even in place of NaN."""

    def mask(x: Array) -> Array:
        return replace_masked(x, is_active, lax.stop_gradient(x)) if is_differentiable(x) else x

    return jax.tree.map(mask, tree)


def replace_inactive(is_active: Array, tree: PyTree) -> PyTree:
    """Replaces the inactive entries of each `[N, ...]` by the last active one, with no gradient.

    This also protects the gradient of an operand that all N entries share, unless none is active.
    """
    index = find_last_active(is_active)

    def replace(x: Array) -> Array:
        return replace_masked(x, is_active, lax.stop_gradient(jnp.asarray(x)[index]))

    return jax.tree.map(replace, tree)


def find_last_active(is_active: Array) -> Array:
    """The index of the last True in `is_active [N]`, or 0 if there is none."""
    return jnp.max(jnp.where(is_active, jnp.arange(len(is_active)), 0))
