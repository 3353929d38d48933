"""The experts, projections and layers that only particular model families have."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.interop.families.routers import normalize_rms
from jmoe.modules import Experts, LatentProjection, MoE, SharedExperts
from jmoe.modules.common.choices import Choices
from jmoe.modules.common.masking import replace_masked
from jmoe.ops.mlp.activations import Activation


class MLP(nnx.Module):
    """`down(activation(up(x)))`, followed by an RMSNorm unless `epsilon` is None."""

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: Activation,
        use_bias: bool = False,
        epsilon: float | None = None,
        **options: Any,
    ):
        self.activation = activation
        self.up = nnx.Linear(d_model, d_hidden, use_bias=use_bias, **options)
        self.down = nnx.Linear(d_hidden, d_model, use_bias=use_bias, **options)
        self.norm = None if epsilon is None else nnx.RMSNorm(d_model, epsilon=epsilon, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.down(self.activation(self.up(x)))
        return y if self.norm is None else self.norm(y)


class ScaledNormExpert(SharedExperts):
    """Muse Spark's expert: a gated MLP, times `1 + scale`, then RMS-normalized."""

    def __init__(self, *sizes: int, epsilon: float, **options: Any):
        super().__init__(*sizes, **options)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:  # type: ignore[override]
        y = super().__call__(x[None])[0]
        return normalize_rms(y * (1 + scale.astype(jnp.float32)), self.epsilon).astype(y.dtype)


def stack_experts(
    make_expert: Callable[..., nnx.Module],
    d_model: int,
    d_hidden: int,
    num_experts: int,
    *,
    rngs: nnx.Rngs,
    **options: Any,
) -> Experts:
    """Builds custom experts from the arguments of `GatedMLPExperts`."""
    make_expert = functools.partial(make_expert, d_model, d_hidden, **options)
    return Experts(lambda rngs: make_expert(rngs=rngs), num_experts, rngs=rngs)


class NormalizedSharedExperts(SharedExperts):
    """Gemma 4's dense branch: a gated MLP between two RMSNorms."""

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: Activation,
        epsilon: float,
        **options: Any,
    ):
        super().__init__(d_model, d_hidden, activation=activation, **options)
        self.input_norm = nnx.RMSNorm(d_model, epsilon=epsilon, **options)
        self.output_norm = nnx.RMSNorm(d_model, epsilon=epsilon, **options)

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return self.output_norm(super().__call__(self.input_norm(x)))


class WeightedSharedExperts(nnx.Module):
    """Inkling's shared experts: gated MLPs that run on every token, with the router's weights."""

    def __init__(self, num_experts: int, *, d_model: int, d_hidden: int, activation: Activation):
        self.num_experts = num_experts
        self.activation = activation
        self.gate = nnx.Dict(kernel=nnx.Param(jnp.zeros((num_experts, d_model, d_hidden))))
        self.up = nnx.Dict(kernel=nnx.Param(jnp.zeros((num_experts, d_model, d_hidden))))
        self.down = nnx.Dict(kernel=nnx.Param(jnp.zeros((num_experts, d_hidden, d_model))))

    def __call__(self, x: jax.Array, expert_ids: jax.Array, weights: jax.Array) -> jax.Array:
        gate, up, down = (p["kernel"][...].astype(x.dtype) for p in (self.gate, self.up, self.down))
        weights = (jax.nn.one_hot(expert_ids, self.num_experts) * weights[..., None]).sum(axis=-2)
        project = functools.partial(jnp.einsum, "...d,edh->...eh", x)
        hidden = self.activation(project(gate)) * project(up) * weights[..., None].astype(x.dtype)
        return jnp.einsum("...eh,ehd->...d", hidden, down)


class RMSNormPair(nnx.Module):
    """Gemma 4's norms of the routed experts' input and output, in the role of a projection."""

    def __init__(self, d_model: int, d_latent: int, **options: Any):
        self.down = nnx.RMSNorm(d_model, **options)
        self.up = nnx.RMSNorm(d_latent, **options)


class NormalizedLatentProjection(LatentProjection):
    """Muse Spark's projection, with an RMSNorm after `down`. It holds the experts' `scale` too."""

    def __init__(self, d_model: int, d_latent: int, *, epsilon: float, **options: Any):
        super().__init__(d_model, d_latent, **options)
        self.down = nnx.Sequential(self.down, _OffsetRMSNorm(d_latent, epsilon))  # type: ignore[assignment, has-type]
        self.expert_scale = nnx.Param(jnp.zeros(d_latent))


class _OffsetRMSNorm(nnx.Module):
    """An RMSNorm that multiplies by `1 + scale`."""

    def __init__(self, width: int, epsilon: float):
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = 1 + self.scale[...].astype(jnp.float32)
        return (normalize_rms(x, self.epsilon) * scale).astype(x.dtype)


class SharedScaleMoE(MoE):
    """Muse Spark's layer: all experts get the one `latent.expert_scale` as their `scale`."""

    def _get_expert_args(self, expert_args: Any) -> Any:
        assert isinstance(self.latent, NormalizedLatentProjection)
        return {**(expert_args or {}), "scale": self.latent.expert_scale[...]}


class PostprocessedMoE(MoE):
    """A layer whose output, shared experts included, passes through the module `output`."""

    def __init__(
        self, router: Any, experts: Any, *, make_output: Callable[..., nnx.Module], **options: Any
    ):
        super().__init__(router, experts, **options)
        self.output: Any = make_output(router.d_model, rngs=nnx.Rngs(0))

    def _combine_outputs(
        self, y: jax.Array, x: jax.Array, choices: Choices, mask: jax.Array | None
    ) -> jax.Array:
        y = super()._combine_outputs(y, x, choices, mask)
        return replace_masked(self.output(y), mask, 0).astype(y.dtype)


class Affine(nnx.Module):
    """Multiplies by the constant `factor`, and adds `bias [D]` if `use_bias`."""

    def __init__(
        self, d_model: int, *, factor: float = 1.0, use_bias: bool = False, rngs: nnx.Rngs
    ):
        self.factor = factor
        self.bias = nnx.Param(jnp.zeros(d_model)) if use_bias else nnx.data(None)

    def __call__(self, y: jax.Array) -> jax.Array:
        return y * self.factor if self.bias is None else y * self.factor + self.bias[...]
