"""Runs `nnx.Linear`s on the kernels, where XLA's matmul would sum in another order for each T."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.core import qwix_hooks
from jmoe.core.backend import Implementation
from jmoe.ops.router.logits import compute_logits, resolve_gate_implementation


def apply_linear(linear: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`linear(x)`, on the gate's GEMM if `resolve_dense_implementation` allows it."""
    implementation = resolve_dense_implementation(x, linear)
    if implementation == "xla":
        return linear(x)
    x, kernel, bias = promote_operands(linear, x)
    return compute_logits(x, kernel, bias, x.dtype, implementation, output_dtype=x.dtype)


def resolve_dense_implementation(x: jax.Array, *linears: Any) -> Implementation:
    """`"xla"`, unless all are unmodified `nnx.Linear`s that compute in one dtype of the kernels."""
    if qwix_hooks.get_interceptor_ids() or not all(map(_is_unmodified, linears)):
        return "xla"
    arrays = [jax.tree.leaves((linear.kernel, linear.bias)) for linear in linears]
    dtypes = {
        jnp.result_type(x, *leaves) if linear.dtype is None else jnp.dtype(linear.dtype)
        for linear, leaves in zip(linears, arrays, strict=True)
    }
    if len(dtypes) > 1:
        return "xla"
    return resolve_gate_implementation(x.astype(dtypes.pop()), *jax.tree.leaves(arrays))


def promote_operands(linear: Any, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns x, the kernel and the bias, in the dtype that `linear` computes in."""
    bias = None if linear.bias is None else linear.bias[...]
    return linear.promote_dtype((x, linear.kernel[...], bias), dtype=linear.dtype)


def _is_unmodified(linear: Any) -> bool:
    return (
        type(linear) is nnx.Linear
        and linear.dot_general is jax.lax.dot_general
        and linear.promote_dtype is nnx.nn.dtypes.promote_dtype
        and linear.preferred_element_type is None
        and isinstance(linear.kernel, nnx.Variable)
        and isinstance(linear.kernel.get_value(), jax.Array)
    )
