"""Experts that a router has beyond the stack, which run on each token's own device."""

from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.core import validation
from jmoe.modules.common.choices import Choices
from jmoe.modules.common.masking import replace_masked
from jmoe.ops.router.scores import compute_prefix_sums
from jmoe.routing.ranking import NO_EXPERT


class ExtraExperts(Protocol):
    """What `MoE(extra_experts=)` accepts."""

    num_experts: int

    def __call__(self, x: jax.Array, expert_ids: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns `[..., T, O]` or a scalar, given ids from 0, with -1 and weight 0 for others."""


class _ZeroComputationExperts(nnx.Module):
    def __init__(self, num_experts: int):
        validation.check_size("num_experts", num_experts)
        self.num_experts = num_experts


class IdentityExperts(_ZeroComputationExperts):
    """Zero-computation experts that return their input, for `MoE(..., extra_experts=)`.

    Args:
        num_experts: how many experts the router has beyond the stack's.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> router, experts = jmoe.Router(16, 6, rngs=rngs), jmoe.MLPExperts(16, 32, 4, rngs=rngs)
        >>> layer = jmoe.MoE(router, experts, extra_experts=jmoe.IdentityExperts(2))
        >>> layer(jnp.ones((1, 16)), expert_ids=jnp.array([[5]]))[1].counts.tolist()
        [0, 0, 0, 0, 0, 1]
    """

    def __call__(self, x: jax.Array, expert_ids: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns x, times each token's sum of `weights [..., T, K]`."""
        total = compute_prefix_sums(weights)[..., -1]
        return x * jnp.expand_dims(total, range(total.ndim, x.ndim))


class NullExperts(_ZeroComputationExperts):
    """Zero-computation experts that return 0, for `MoE(..., extra_experts=)`.

    Args:
        num_experts: how many experts the router has beyond the stack's.
    """

    def __call__(self, x: jax.Array, expert_ids: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns a scalar 0."""
        return jnp.zeros((), x.dtype)


@jax.named_scope("moe_extra")
def add_extra_experts(
    y: jax.Array, experts: ExtraExperts, x: jax.Array, choices: Choices, mask: jax.Array | None
) -> jax.Array:
    """Adds to `y` the output of the router's last `experts.num_experts` experts."""
    ids = choices.expert_ids - (choices.num_experts - experts.num_experts)
    weights = jnp.where(ids >= 0, choices.weights, 0)
    output = experts(replace_masked(x, mask), jnp.maximum(ids, NO_EXPERT), weights)
    if output.ndim:
        validation.check_shape("extra_experts' output", output, y.shape, "like the routed experts'")
    return y + replace_masked(jnp.broadcast_to(output, y.shape), mask, 0).astype(y.dtype)
