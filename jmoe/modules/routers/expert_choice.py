"""Expert-choice routing, in which each expert selects its tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.modules.common.choices import Choices
from jmoe.modules.common.masking import replace_masked
from jmoe.modules.routers import losses
from jmoe.modules.routers.noise import RouterNoise
from jmoe.modules.routers.top_k import BaseRouter, Gate, RouterArguments
from jmoe.ops.router.scores import Score, compute_log_scores
from jmoe.parallel.sharding.auto_axes import with_auto_axes
from jmoe.parallel.sharding.tokens import map_tokens
from jmoe.routing.capacity import check_capacity, compute_capacity
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.row_map import invert_indices
from jmoe.routing.top_k import select_top_k


class ExpertChoiceRouter(BaseRouter):
    """Expert-choice routing: each expert selects its top C tokens of each sequence.

    It is not causal: a token's selection depends on later tokens. A token may have any number of
    experts, each weighted by its score. With one expert, this is Mixture-of-Depths.

    Args:
        d_model: D.
        num_experts: E.
        capacity_factor: f, the mean number of experts per token, for C = floor(f * ceil(T / E)),
            between 1 and T. T counts padding. By default, 1.
        capacity: C, set explicitly.
        gate: as in `Router`.
        score: as in `Router`. One expert needs `"sigmoid"` or `"sqrt_softplus"`.
        scale: as in `Router`.
        noise: as in `Router`.
        dtype: as in `Router`.
        param_dtype: as in `Router`.
        kernel_init: as in `Router`.
        rngs: as in `Router`.

    Example:
        >>> router = jmoe.ExpertChoiceRouter(16, num_experts=2, capacity=2, rngs=nnx.Rngs(0))
        >>> router(jnp.zeros((3, 16))).expert_ids.tolist()
        [[0, 1], [0, 1], [-1, -1]]
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        capacity_factor: float | None = None,
        capacity: int | None = None,
        gate: Gate | None = None,
        score: Score = "softmax",
        scale: float = 1.0,
        noise: RouterNoise | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs | None = None,
    ):
        options = dict(dtype=dtype, param_dtype=param_dtype, kernel_init=kernel_init)
        super().__init__(
            d_model, num_experts, gate, score, scale, noise, losses.all_choices, rngs, **options
        )
        check_capacity(capacity_factor, capacity)
        if num_experts == 1 and score == "softmax":
            raise ValueError('A softmax over one expert is always 1. Pass score="sigmoid".')
        self.capacity_factor = (
            1.0 if (capacity, capacity_factor) == (None, None) else capacity_factor
        )
        self.capacity = capacity

    @with_auto_axes
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        router_args: RouterArguments | None = None,
        capacity_factor: float | None = None,
        capacity: int | None = None,
    ) -> Choices:
        """Selects the tokens of each expert. Ties go to the earlier one.

        Args:
            x: `[..., T, D]`.
            mask: bool `[..., T]`, True for real tokens. Others are not selected, and may be NaN.
            segment_ids: as in `Router`. They do not affect the selection.
            router_args: keyword arguments for the gate.
            capacity_factor: replaces the router's limit for this call only.
            capacity: replaces the router's limit for this call only.
        """
        x = validation.as_tokens(x, self.d_model)
        if capacity_factor is None and capacity is None:
            capacity_factor, capacity = self.capacity_factor, self.capacity
        num_tokens = x.shape[-2]
        limit = compute_capacity(num_tokens, 1, self.num_experts, capacity_factor, capacity)
        tokens_per_expert = min(limit or num_tokens, num_tokens)
        return self._route(
            x,
            mask,
            segment_ids,
            router_args,
            lambda logits, mask: self._select_tokens(logits, mask, tokens_per_expert),
            tokens_per_expert,
        )

    def _select_tokens(
        self, logits: jax.Array, mask: jax.Array | None, tokens_per_expert: int
    ) -> tuple[jax.Array, jax.Array]:
        scores = compute_log_scores(self.score, logits)

        def select_tokens(scores: jax.Array) -> jax.Array:
            # In XLA: the kernel is designed for small K and short rows.
            token_ids = select_top_k(scores.mT, tokens_per_expert, "xla")
            return invert_indices(token_ids, scores.shape[-2]).mT >= 0

        sort_keys = jax.lax.stop_gradient(replace_masked(scores, mask, -jnp.inf))
        is_selected = map_tokens(
            select_tokens, sort_keys, sort_keys.shape[:-1], full_sequences=True
        )
        expert_ids = jnp.where(
            is_selected, jnp.arange(self.num_experts, dtype=jnp.int32), NO_EXPERT
        )
        return expert_ids, jnp.where(is_selected, jnp.exp(scores), 0)
