"""The gate's matmul, to float32 precision."""

import functools
import math
import types
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe.core.backend import Backends, Implementation
from jmoe.core.primitive import operation

_COLUMN_ALIGNMENT = 8  # GPU matmuls are several times slower on rows that are not 16-byte aligned.


def compute_logits(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    gradient_dtype: DTypeLike,
    implementation: Implementation,
    output_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns `x [..., D] @ kernel [D, E] + bias`. Its gradient's matmuls run in `gradient_dtype`.

    `implementation` comes from `resolve_gate_implementation`. The product is rounded to
    `output_dtype` before the bias is added. By default it is at least float32.
    """
    num_experts = kernel.shape[-1]
    if padding := -num_experts % _COLUMN_ALIGNMENT:
        kernel = jnp.pad(kernel, [(0, 0), (0, padding)])
    logits = _compute_products(x, kernel, gradient_dtype, implementation, output_dtype)
    logits = logits[..., :num_experts]
    return logits if bias is None else logits + bias


def resolve_gate_implementation(x: jax.Array, *parameters: jax.Array | None) -> Implementation:
    """The implementation of the enclosing layer, or `"xla"` if the kernel cannot take these."""
    if any(array is not None and array.dtype.itemsize > 4 for array in parameters):
        return "xla"
    return _BACKENDS.resolve_implementation(x, *parameters)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _compute_products(
    x: jax.Array,
    kernel: jax.Array,
    gradient_dtype: DTypeLike,
    implementation: Implementation,
    output_dtype: DTypeLike | None,
) -> jax.Array:
    if implementation == "xla":
        return _multiply_in_xla(x, kernel, output_dtype)
    return _gate(
        x,
        kernel,
        dtype=jnp.float32 if output_dtype is None else output_dtype,
        implementation=implementation,
    )


@_compute_products.defjvp
def _compute_products_jvp(
    dtype: DTypeLike,
    implementation: Implementation,
    output_dtype: DTypeLike | None,
    primals: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    # Widening comes last here, so the transpose narrows first and its matmuls run in `dtype`.
    logits = _compute_products(*primals, dtype, implementation, output_dtype)
    x, kernel, x_dot, kernel_dot = (array.astype(dtype) for array in (*primals, *tangents))
    return logits, (x_dot @ kernel + x @ kernel_dot).astype(logits.dtype)


def _multiply_in_xla(x: jax.Array, kernel: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    if x.dtype.itemsize > 2:
        products = jnp.matmul(x, kernel, precision="highest")  # A GPU's default rounds to TF32.
    elif kernel.dtype == x.dtype:
        products = jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
    else:
        products = _matmul_by_terms(x, kernel.astype(jnp.float32))
    return products if dtype is None else products.astype(dtype)


def _matmul_by_terms(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies 16-bit x by a float32 kernel on tensor cores, with no wide copy of x.

    The kernel is split into 16-bit terms, which are concatenated for one matmul.
    """
    narrow = jnp.finfo(x.dtype)
    bits = narrow.nmant + 1
    terms = []
    for _ in range(math.ceil((jnp.finfo(kernel.dtype).nmant + 1) / bits)):
        term = jax.lax.reduce_precision(kernel, narrow.nexp, narrow.nmant)  # XLA may skip a cast.
        terms.append(term.astype(x.dtype))
        kernel = (kernel - term) * 2.0**bits  # Scaled up, or it would underflow in float16.
    products = jnp.matmul(x, jnp.hstack(terms), preferred_element_type=jnp.float32)
    parts = jnp.split(products, len(terms), axis=-1)
    return functools.reduce(lambda small, large: large + small * 2.0**-bits, reversed(parts))


_BACKENDS = Backends(
    types.SimpleNamespace(compute_logits=_multiply_in_xla),
    "pallas_kernels.sm90.router.gate_gemm",
    (jnp.bfloat16, jnp.float16),
)


@operation(_BACKENDS)
def _gate(backend: Any, x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    return backend.compute_logits(x, kernel, dtype)


_gate.define_token_vmap(token_operand_count=1)
