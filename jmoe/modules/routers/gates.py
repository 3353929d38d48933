"""Gates, which give each token a logit for each expert."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.ops.router.logits import compute_logits, resolve_gate_implementation


class LinearGate(nnx.Module):
    """Computes `x @ kernel` to float32 precision, since rounding would change the choices.

    Args:
        d_model: D.
        num_experts: E.
        use_bias: whether to add `bias [E]`, which starts at zero.
        dtype: the dtype of the gradient's matmuls, by default that of x. The forward pass rounds
            neither x nor the kernel.
        param_dtype: the dtype of `kernel [D, E]`.
        kernel_init: its initializer.
        rngs: the source of its random values.
    """

    expert_axes: ClassVar[dict[str, int]] = {"kernel": -1, "bias": -1}

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        rngs: nnx.Rngs,
    ):
        validation.check_sizes(d_model=d_model, num_experts=num_experts)
        validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
        self.dtype = dtype
        self.kernel = nnx.Param(kernel_init(rngs.params(), (d_model, num_experts), param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_experts, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x [..., D]` to float32 logits `[..., E]`."""
        kernel, bias = self.kernel[...], None if self.bias is None else self.bias[...]
        implementation = resolve_gate_implementation(x, kernel, bias)
        gradient_dtype = x.dtype if self.dtype is None else self.dtype
        return compute_logits(x, kernel, bias, gradient_dtype, implementation)


class CosineGate(nnx.Module):
    """Compares a projection of the token with an embedding of each expert, as Tutel does.

    A logit is their cosine times `exp(log_scale)`, a learned factor that stops at 100. The other
    parameters are `projection.kernel [D, P]`, `projection.bias [P]` and `embeddings [P, E]`.

    Args:
        d_model: D.
        num_experts: E.
        d_projection: P.
        temperature: the factor starts at its inverse.
        param_dtype: the dtype of the parameters. Logits are float32.
        rngs: the source of their random values.

    Example:
        >>> gate = jmoe.CosineGate(16, num_experts=4, d_projection=8, rngs=nnx.Rngs(0))
        >>> jmoe.Router(16, num_experts=4, gate=gate)(jnp.ones((5, 16))).logits.shape
        (5, 4)
    """

    expert_axes: ClassVar[dict[str, int]] = {"embeddings": -1}

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        d_projection: int = 256,
        temperature: float = 0.5,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ):
        validation.check_sizes(num_experts=num_experts, d_projection=d_projection)
        validation.check_positive(temperature=temperature)
        self.projection = LinearGate(
            d_model, d_projection, use_bias=True, param_dtype=param_dtype, rngs=rngs
        )
        init = nnx.initializers.normal(0.01)
        self.embeddings = nnx.Param(init(rngs.params(), (d_projection, num_experts), param_dtype))
        self.log_scale = nnx.Param(jnp.array(-math.log(temperature), param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x [..., D]` to float32 logits `[..., E]`."""
        projected = self.projection(x)
        embeddings, log_scale = (
            parameter[...].astype(projected.dtype)
            for parameter in (self.embeddings, self.log_scale)
        )
        cosines = jnp.matmul(
            _normalize(projected, -1), _normalize(embeddings, 0), precision="highest"
        )
        return cosines * jnp.exp(jnp.minimum(log_scale, math.log(100)))


def _normalize(vectors: jax.Array, axis: int) -> jax.Array:
    """Scales to unit L2 norm. The clamp precedes `sqrt`, so zeros have a finite gradient."""
    return vectors / jnp.sqrt(jnp.maximum(jnp.sum(vectors**2, axis, keepdims=True), 1e-24))
