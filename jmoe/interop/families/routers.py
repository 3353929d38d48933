"""The gates and routers that only particular model families have."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.interop.activations import soft_cap
from jmoe.modules import BalancingBias, LinearGate, Router
from jmoe.modules.common.choices import Choices
from jmoe.modules.routers import losses
from jmoe.routing.top_k import gather_scores


def normalize_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """Divides x by the root mean square of its last axis, in at least float32."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon)


class ScaledGate(LinearGate):
    """Multiplies the logits by the constant `factor`, then soft-caps them if `limit` is not 0."""

    expert_axes = LinearGate.expert_axes

    def __init__(self, *sizes: int, factor: float = 1.0, limit: float = 0.0, **options: Any):
        super().__init__(*sizes, **options)
        self.factor = factor
        self.limit = limit

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = super().__call__(x) * self.factor
        return soft_cap(logits, self.limit) if self.limit else logits


class RMSNormGate(LinearGate):
    """Gemma 4's gate: its input is RMS-normalized, and multiplied by `scale [D] / sqrt(D)`."""

    expert_axes = LinearGate.expert_axes

    def __init__(self, d_model: int, num_experts: int, *, epsilon: float, **options: Any):
        super().__init__(d_model, num_experts, **options)
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(d_model))

    def __call__(self, x: jax.Array) -> jax.Array:
        normalized = normalize_rms(x, self.epsilon) * self.scale[...] * x.shape[-1] ** -0.5
        return super().__call__(normalized)


class MLPGate(nnx.Module):
    """ZAYA's gate: an MLP on a narrow state, to which the previous layer's state is added."""

    expert_axes: ClassVar[dict[str, int]] = {"output.kernel": -1}

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        d_hidden: int,
        epsilon: float,
        has_previous_state: bool,
        dtype: DTypeLike | None,
        rngs: nnx.Rngs,
    ):
        self.epsilon = epsilon
        self.down = LinearGate(d_model, d_hidden, use_bias=True, dtype=dtype, rngs=rngs)
        self.state_scale = nnx.Param(jnp.ones(d_hidden)) if has_previous_state else nnx.data(None)
        self.norm_scale = nnx.Param(jnp.ones(d_hidden))
        self.hidden1 = LinearGate(d_hidden, d_hidden, use_bias=True, dtype=dtype, rngs=rngs)
        self.hidden2 = LinearGate(d_hidden, d_hidden, use_bias=True, dtype=dtype, rngs=rngs)
        self.output = LinearGate(d_hidden, num_experts, dtype=dtype, rngs=rngs)

    def compute_state(self, x: jax.Array, previous_state: jax.Array | None = None) -> jax.Array:
        """Returns `[..., T, d_hidden]`, the next layer's `previous_state`."""
        if self.state_scale is None:
            return self.down(x)
        if previous_state is None:
            raise TypeError(
                'This gate needs router_args={"previous_state": ...}: the result of the previous '
                "layer's router.gate.compute_state."
            )
        return self.down(x) + previous_state * self.state_scale[...]

    def __call__(self, x: jax.Array, previous_state: jax.Array | None = None) -> jax.Array:
        hidden = normalize_rms(self.compute_state(x, previous_state), self.epsilon)
        hidden = jax.nn.gelu(self.hidden1(hidden * self.norm_scale[...]), approximate=False)
        return self.output(jax.nn.gelu(self.hidden2(hidden), approximate=False))


class ExpertScaleRouter(Router):
    """Gemma 4's router: each weight is multiplied by its expert's entry of `expert_scale [E]`."""

    expert_axes: ClassVar[dict[str, int]] = {"expert_scale": -1}

    def __init__(self, *sizes: int, **options: Any):
        super().__init__(*sizes, **options)
        self.expert_scale = nnx.Param(jnp.ones(self.num_experts))

    def compute_weights(self, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
        scales = jnp.broadcast_to(self.expert_scale[...].astype(logits.dtype), logits.shape)
        scales = gather_scores(scales, jnp.maximum(expert_ids, 0))
        return super().compute_weights(logits, expert_ids) * scales


class LogitBiasRouter(Router):
    """Kolibri's router: the balancing bias is added to the logits instead of the scores."""

    def _compute_sort_keys(self, logits: jax.Array) -> jax.Array:
        assert self.balancing_bias is not None
        return logits + self.balancing_bias[...]


class SparseMixerRouter(Router):
    """Phi-MoE's router, as it runs in evaluation.

    Each choice is weighted by a softmax over the logits that are within a relative `tolerance` of
    its own, without the earlier choices.
    """

    def __init__(self, *sizes: int, tolerance: float, **options: Any):
        super().__init__(*sizes, **options)
        self.tolerance = tolerance

    def compute_weights(self, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
        is_choice = jax.nn.one_hot(expert_ids, self.num_experts, dtype=bool)  # [..., K, E]
        is_earlier_choice = jnp.cumsum(is_choice, axis=-2) > is_choice
        chosen = gather_scores(logits, jnp.maximum(expert_ids, 0))[..., None]
        logits = logits[..., None, :]
        is_distant = chosen - logits > self.tolerance * jnp.maximum(jnp.abs(logits), chosen)
        is_excluded = (is_distant | is_earlier_choice) & ~is_choice
        scores = jax.nn.softmax(jnp.where(is_excluded, jnp.finfo(logits.dtype).min, logits))
        return scores.sum(axis=-1, where=is_choice)


class SharedSinkRouter(Router):
    """Inkling's router: every token also gets the last `num_shared` experts.

    Their weights are normalized together with those of the K others, and all are multiplied by
    `global_scale [1]`. The balancing bias and the balance loss cover only the others.
    """

    expert_axes: ClassVar[dict[str, int]] = {}

    def __init__(self, *sizes: int, num_shared: int, **options: Any):
        super().__init__(*sizes, balance_loss=_RoutedBalanceLoss(num_shared), **options)
        self.num_shared = num_shared
        self.balancing_bias = BalancingBias(jnp.zeros(self.num_experts - num_shared, jnp.float32))
        self.global_scale = nnx.Param(jnp.ones(1))

    def _compute_sort_keys(self, logits: jax.Array) -> jax.Array:
        return super()._compute_sort_keys(logits[..., : -self.num_shared])

    def select_ids(self, logits: jax.Array, top_ids: jax.Array, **router_args: Any) -> jax.Array:
        shared_ids = jnp.arange(self.num_experts - self.num_shared, self.num_experts)
        shared_ids = jnp.broadcast_to(shared_ids, (*top_ids.shape[:-1], self.num_shared))
        return jnp.concatenate([top_ids, shared_ids], axis=-1)

    def compute_weights(self, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
        return super().compute_weights(logits, expert_ids) * self.global_scale[...]


@dataclasses.dataclass(frozen=True)
class _RoutedBalanceLoss:
    """`losses.all_choices` without the last `num_shared` experts and choices."""

    num_shared: int

    def __call__(self, choices: Choices) -> jax.Array:
        names = ("expert_ids", "weights", "logits", "noisy_logits")
        routed = {name: getattr(choices, name)[..., : -self.num_shared] for name in names}
        routed["probabilities"] = jax.nn.softmax(jax.nn.log_sigmoid(routed["noisy_logits"]))
        return losses.all_choices(dataclasses.replace(choices, **routed))
