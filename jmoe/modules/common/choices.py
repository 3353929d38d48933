"""The output of a router."""

import dataclasses

import jax
import jax.numpy as jnp

from jmoe.parallel.sharding.auto_axes import with_auto_axes
from jmoe.parallel.sharding.manual_axes import sum_over_batch
from jmoe.parallel.sharding.tokens import count_assignments, map_tokens
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.top_k import select_top_k


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Choices:
    """A router's output, before the layer drops any assignment.

    Attributes:
        expert_ids: int32 `[..., T, K]`, best first, or -1 for no expert. Under expert choice K = E,
            and column e holds e or -1.
        weights: float32 `[..., T, K]`, 0 where there is no expert.
        logits: float32 `[..., T, E]`, the gate's output. Finite for masked tokens.
        noisy_logits: the same plus any noise. The choices and their weights come from these.
        probabilities: float32 `[..., T, E]`, the scores of `noisy_logits`, scaled to sum to 1.
        mask: bool `[..., T]`, True for real tokens.
        noise_std: the standard deviation of the logit noise in training. Static.
        capacity: under expert choice, the number of tokens per expert; otherwise None. Static.
        segment_ids: integers `[..., T]`, each token's document, or None if the call had none.
    """

    expert_ids: jax.Array
    weights: jax.Array
    logits: jax.Array
    noisy_logits: jax.Array
    probabilities: jax.Array
    mask: jax.Array
    noise_std: float = dataclasses.field(default=0.0, metadata={"static": True})
    capacity: int | None = dataclasses.field(default=None, metadata={"static": True})
    segment_ids: jax.Array | None = None

    @property
    def num_experts(self) -> int:
        """E, the number of experts."""
        return self.logits.shape[-1]

    def total(self, local_sum: jax.Array) -> jax.Array:
        """All-reduces `local_sum` over the axes along which your `shard_map` shards the batch."""
        return sum_over_batch(local_sum, self.logits, self.mask[..., None])

    def count(self, expert_ids: jax.Array) -> jax.Array:
        """Returns int32 `[E]`, global assignment counts, given local `expert_ids [..., T, K]`."""
        return self.total(count_assignments(expert_ids, self.num_experts, axis=0))

    def unbiased(self) -> "Choices":
        """Returns a copy whose `expert_ids` are the top-k without the balancing bias or groups."""
        return dataclasses.replace(self, expert_ids=self._select_unbiased_top_k(self.noisy_logits))

    @with_auto_axes
    def _select_unbiased_top_k(self, logits: jax.Array) -> jax.Array:
        top_k, logits = self.expert_ids.shape[-1], jax.lax.stop_gradient(logits)
        ids = map_tokens(lambda shard: select_top_k(shard, top_k, None), logits, self.mask.shape)
        return jnp.where(self.mask[..., None], ids, NO_EXPERT)
