"""The auxiliary losses and the counters that a layer reports."""

import dataclasses

import jax
import jax.numpy as jnp

from jmoe.core import formatting
from jmoe.core.eager import compile_eager_calls
from jmoe.modules.common.choices import Choices
from jmoe.modules.routers import losses
from jmoe.parallel.sharding.manual_axes import sum_over_batch
from jmoe.parallel.sharding.tokens import count_assignments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MoEStats:
    """One call's statistics, over the unmasked tokens of the whole batch.

    Under `jax.jit`, those that are not used are not computed.

    Attributes:
        balance_loss: float32, the router's `balance_loss`. By default, E * sum over experts of
            (mean probability * fraction of assignments): 1 for a uniform router, 0 for an empty
            batch.
        z_loss: float32, the mean squared logsumexp of the logits.
        counts: int32 `[E]`, each expert's token-expert assignments, before drops.
        dropped: int32, the assignments dropped because their expert was at capacity.
        num_tokens: int32, the number of unmasked tokens.
    """

    balance_loss: jax.Array
    z_loss: jax.Array
    counts: jax.Array
    dropped: jax.Array
    num_tokens: jax.Array

    def __repr__(self) -> str:
        return formatting.format_record(self, MoEStats._format_lines)

    def _format_lines(self) -> list[str]:
        stack = self.counts.shape[:-1]
        note = f" (means and totals of a stack of {list(stack)})" if stack else ""
        drop_rate = formatting.format_drop_rate(self.dropped, self.counts)
        return [
            f"{self.num_tokens.sum():d} tokens, {drop_rate}",
            f"balance_loss {self.balance_loss.mean():.4g}, z_loss {self.z_loss.mean():.4g}{note}",
            *formatting.format_load_table(
                self.counts.reshape(-1, self.counts.shape[-1]).sum(axis=0)
            ),
        ]


@compile_eager_calls
@jax.named_scope("moe_stats")
def collect_stats(
    x: jax.Array,
    choices: Choices,
    kept_ids: jax.Array,
    balance_loss: losses.Loss = losses.all_choices,
) -> MoEStats:
    """Summarizes a router's choices for x. `kept_ids` is their `expert_ids`, with -1 for drops."""

    def all_reduce(local_sum: jax.Array) -> jax.Array:
        # Not `choices.total`: a gate that starts at zero gives different tokens equal logits.
        return sum_over_batch(local_sum, choices.logits, choices.mask[..., None], x)

    return MoEStats(
        balance_loss=balance_loss(choices),
        z_loss=losses.z_loss(choices),
        counts=all_reduce(count_assignments(choices.expert_ids, choices.num_experts, axis=0)),
        dropped=all_reduce(jnp.sum(kept_ids != choices.expert_ids, dtype=jnp.int32)),
        num_tokens=all_reduce(choices.mask.sum(dtype=jnp.int32)),
    )
