"""Routers that give each token a variable number of experts, up to a static K."""

from typing import Any

import jax
import jax.numpy as jnp

from jmoe.core import validation
from jmoe.modules.routers.top_k import Router
from jmoe.ops.router.scores import compute_prefix_sums, compute_scores
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.top_k import gather_scores


class TopPRouter(Router):
    """Gives each token its best experts until their probabilities sum to `top_p`, and at most K.

    Args:
        d_model: D.
        num_experts: E.
        top_k: K, the maximum number of experts per token. It sizes the buffers.
        top_p: in `(0, 1]`.
        **options: as in `Router`.

    Example:
        >>> router = jmoe.TopPRouter(16, num_experts=4, top_k=3, top_p=0.4, rngs=nnx.Rngs(0))
        >>> router(jnp.zeros((1, 16))).expert_ids.tolist()
        [[0, 1, -1]]
    """

    def __init__(self, d_model: int, num_experts: int, top_k: int, *, top_p: float, **options: Any):
        validation.check_positive(top_p=top_p)
        if top_p > 1:
            raise ValueError(f"top_p must be at most 1, got {top_p}.")
        super().__init__(d_model, num_experts, top_k, **options)
        self.top_p = top_p

    def select_ids(self, logits: jax.Array, top_ids: jax.Array, **router_args: Any) -> jax.Array:
        probabilities = compute_scores(self.score, logits, top_ids, "all")
        preceding_sum = compute_prefix_sums(probabilities) - probabilities
        return jnp.where(preceding_sum >= self.top_p, NO_EXPERT, top_ids)


class ReLURouter(Router):
    """Gives each token the experts with a positive logit, at most K, weighted by that logit.

    Args:
        d_model: D.
        num_experts: E.
        top_k: K, the maximum number of experts per token. It sizes the buffers. By default, E.
        **options: as in `Router`, except `score`. `normalize` is False by default.

    Example:
        >>> router = jmoe.ReLURouter(3, num_experts=3, gate=lambda x: x)
        >>> choices = router(jnp.array([[-1.0, 1.0, 0.0]]))
        >>> choices.expert_ids.tolist(), choices.weights.tolist()
        ([[1, -1, -1]], [[1.0, 0.0, 0.0]])
    """

    def __init__(self, d_model: int, num_experts: int, top_k: int | None = None, **options: Any):
        top_k = num_experts if top_k is None else top_k
        options.setdefault("normalize", False)
        super().__init__(d_model, num_experts, top_k, score=jax.nn.relu, **options)

    def select_ids(self, logits: jax.Array, top_ids: jax.Array, **router_args: Any) -> jax.Array:
        return jnp.where(gather_scores(logits, top_ids) <= 0, NO_EXPERT, top_ids)
