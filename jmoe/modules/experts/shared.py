"""Shared experts, which are applied to every token."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.backend import Implementation
from jmoe.core.eager_modules import compile_eager_method
from jmoe.modules.common.masking import replace_masked
from jmoe.modules.common.partitioning import make_output_initializers, map_axis_names
from jmoe.modules.experts.dense import promote_operands, resolve_dense_implementation
from jmoe.ops import expert_mlp
from jmoe.ops.mlp.activations import Activation, apply_activation, check_activation
from jmoe.ops.router.logits import compute_logits
from jmoe.ops.router.scores import compute_scores
from jmoe.parallel.sharding.mesh import get_current_mesh


class SharedExperts(nnx.Module):
    """A gated MLP, for `MoE(..., shared=)`. N shared experts are one with N times the width.

    Its parts are the `nnx.Linear`s `gate`, `up`, `down` and, if requested, `output_gate`.

    Args:
        d_model: D.
        d_hidden: the hidden width of all shared experts together.
        output_gate: whether to multiply the output by `sigmoid(x @ kernel)`, as Qwen2-MoE does.
        d_out: O, the output width. By default, D.
        activation: as in `GatedMLPExperts`.
        use_bias: whether `gate`, `up` and `down` add a bias.
        dtype: the dtype of the computation, as in `nnx.Linear`.
        param_dtype: the dtype of the parameters.
        kernel_init: initializes each kernel.
        bias_init: initializes each bias.
        rngs: the source of their random values.

    Example:
        >>> shared = jmoe.SharedExperts(16, 32, output_gate=True, rngs=nnx.Rngs(0))
        >>> shared(jnp.ones((5, 16))).shape
        (5, 16)
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        output_gate: bool = False,
        d_out: int | None = None,
        activation: Activation = jax.nn.silu,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ):
        d_out = d_model if d_out is None else d_out
        validation.check_sizes(d_model=d_model, d_hidden=d_hidden, d_out=d_out)
        validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
        check_activation(activation, gated=True)
        linear = functools.partial(
            nnx.Linear,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.d_model = d_model
        self.activation = activation
        self.gate = linear(d_model, d_hidden)
        self.up = linear(d_model, d_hidden)
        self.down = linear(d_hidden, d_out, **make_output_initializers(kernel_init, bias_init))
        gate_init = map_axis_names(kernel_init, lambda names: (names[0], None))
        self.output_gate = (
            linear(d_model, 1, use_bias=False, kernel_init=gate_init) if output_gate else None
        )

    @compile_eager_method
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Maps `x [..., T, D]` to `[..., T, O]`."""
        x = validation.as_tokens(x, self.d_model)
        linears = [
            linear
            for linear in (self.gate, self.up, self.down, self.output_gate)
            if linear is not None
        ]
        if (implementation := resolve_dense_implementation(x, *linears)) != "xla":
            return self._run_as_routed_expert(x, implementation)
        y = self.down(apply_activation(self.activation, self.gate(x), self.up(x)))
        return y if self.output_gate is None else y * jax.nn.sigmoid(self.output_gate(x))

    def _run_as_routed_expert(self, x: jax.Array, implementation: Implementation) -> jax.Array:
        """On the routed experts' batch-invariant kernels, weighted by the output gate."""
        parameters: dict[str, Any] = {}
        for name in ("gate", "up", "down"):
            x, kernel, bias = promote_operands(getattr(self, name), x)
            parameters |= {name: kernel[None], f"{name}_bias": None if bias is None else bias[None]}
        weights = jnp.ones((*x.shape[:-1], 1), jnp.float32)
        if self.output_gate is not None:
            logits = compute_logits(*promote_operands(self.output_gate, x), x.dtype, implementation)
            weights = compute_scores("sigmoid", logits, None, None)
        expert_ids = jnp.zeros(weights.shape, jnp.int32)
        options: Any = {"activation": self.activation, "implementation": implementation}
        return expert_mlp(x, expert_ids, weights, **parameters, **options)


@jax.named_scope("moe_shared")
def add_shared(
    y: jax.Array,
    shared: Callable[[jax.Array], jax.Array] | None,
    x: jax.Array,
    mask: jax.Array | None,
) -> jax.Array:
    """Adds `shared(x)` to the routed experts' output `y`, for unmasked tokens only."""
    if shared is None:
        return y
    output = shared(replace_masked(x, mask))
    validation.check_shape("shared's output", output, y.shape, "like the routed experts'")
    if get_current_mesh().size > 1:
        # XLA would fuse the sum into the last matmul, which then could not overlap y's all-to-all.
        output = jax.lax.optimization_barrier(output)
    return y + replace_masked(output, mask, 0).astype(y.dtype)
