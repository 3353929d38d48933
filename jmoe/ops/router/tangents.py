"""Differentiates a kernel's result as the XLA function that it equals."""

import functools
from collections.abc import Callable
from typing import Any

import jax


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_tangent(reference: Callable[..., jax.Array], value: jax.Array, *operands: Any) -> Any:
    """Returns `value`, with the derivatives of `reference(*operands)`."""
    return value


@attach_tangent.defjvp
def _attach_tangent_jvp(reference: Callable[..., jax.Array], primals: Any, tangents: Any) -> Any:
    return attach_tangent(reference, *primals), jax.jvp(reference, primals[1:], tangents[1:])[1]
