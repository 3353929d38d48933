"""Group-limited routing."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jmoe.core import validation
from jmoe.core.backend import Implementation
from jmoe.ops.router.scores import compute_prefix_sums
from jmoe.routing.top_k import gather_scores, select_top_k


@dataclasses.dataclass(frozen=True)
class ExpertGroups:
    """Splits the experts into equal contiguous groups, and limits each token to its top groups.

    Attributes:
        num_groups: the number of groups.
        keep: the number of groups selected per token (`group_topk`, `topk_group`).
        rated_by: a group's score is the sum of this many of its top scores, balancing bias
            included: 2 in DeepSeek-V3, 1 in DeepSeek-V2. By default K // keep, at least 1, as in
            TransformerEngine.
        sum_logits: whether to sum logits instead of scores, as TransformerEngine does when its
            softmax comes after the top-k. It excludes a balancing bias.

    Example:
        >>> groups = jmoe.ExpertGroups(num_groups=2, keep=1)
        >>> router = jmoe.Router(16, num_experts=8, top_k=4, groups=groups, rngs=nnx.Rngs(0))
        >>> len(set((router(jnp.ones((1, 16))).expert_ids[0] // 4).tolist()))
        1
    """

    num_groups: int
    keep: int
    rated_by: int | None = None
    sum_logits: bool = False

    def __post_init__(self) -> None:
        validation.check_sizes(num_groups=self.num_groups, keep=self.keep)
        validation.check_option("sum_logits", self.sum_logits, (True, False))
        if self.rated_by is not None:
            validation.check_size("rated_by", self.rated_by)
        if self.keep > self.num_groups:
            raise ValueError(f"keep={self.keep} must be at most num_groups={self.num_groups}.")

    def check(self, num_experts: int, top_k: int) -> None:
        """Requires the groups to be compatible with `num_experts` and `top_k`."""
        group_size, remainder = divmod(num_experts, self.num_groups)
        if remainder:
            raise ValueError(f"num_groups={self.num_groups} must divide num_experts={num_experts}.")
        if top_k > self.keep * group_size:
            raise ValueError(
                f"top_k={top_k} exceeds the {self.keep * group_size} experts in keep={self.keep} "
                "groups. Raise keep, or lower top_k."
            )
        if (self.rated_by or 1) > group_size:
            raise ValueError(
                f"rated_by={self.rated_by} must be at most a group's size, {group_size}."
            )

    def limit(
        self,
        scores: jax.Array,
        top_k: int,
        implementation: Implementation,
        score_group: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """Returns `scores [..., E]`, with minus infinity outside each token's top groups.

        `score_group` reduces a group's `rated_by` highest `scores`, on the last axis, to one value.
        By default it is their sum.
        """
        group_size = scores.shape[-1] // self.num_groups
        grouped = scores.reshape(*scores.shape[:-1], self.num_groups, group_size)
        top_ids = select_top_k(grouped, self.rated_by or max(1, top_k // self.keep), implementation)
        top_scores = gather_scores(grouped, top_ids)
        group_scores = (
            compute_prefix_sums(top_scores)[..., -1]
            if score_group is None
            else score_group(top_scores)
        )
        kept = select_top_k(group_scores, self.keep, implementation)
        is_kept = (kept[..., None] == jnp.arange(self.num_groups)).any(axis=-2)
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
