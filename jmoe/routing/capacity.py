"""Expert capacity, and the priority order in which assignments get slots."""

import math
import numbers
from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp

from jmoe.core import validation
from jmoe.core.remat import keep_for_backward
from jmoe.routing.ranking import rank_assignments
from jmoe.routing.row_map import flatten_assignments, invert_indices

Priority = Literal["position", "choice", "score"]


def check_capacity(capacity_factor: float | None, capacity: int | None) -> None:
    """Requires at most one of `capacity_factor` and `capacity`, with a positive value."""
    if capacity is not None and capacity_factor is not None:
        raise ValueError("Pass capacity_factor or capacity, not both.")
    if capacity is not None:
        validation.check_size("capacity", capacity)
    if capacity_factor is None:
        return
    if not isinstance(capacity_factor, numbers.Real):
        raise TypeError(
            f"capacity_factor must be a Python number, got {capacity_factor!r}. "
            "Under jax.jit, mark it as static."
        )
    if not capacity_factor > 0:
        raise ValueError(
            f"capacity_factor must be above 0, got {capacity_factor}. To drop nothing, as with "
            "Tutel's 0, pass capacity_factor=math.inf. For Tutel's -f, pass f."
        )


def compute_capacity(
    num_tokens: int,
    top_k: int,
    num_experts: int,
    capacity_factor: float | None,
    capacity: int | None,
) -> int | None:
    """Returns the maximum number of assignments per expert, or None if there is no limit."""
    check_capacity(capacity_factor, capacity)
    if capacity_factor is None or capacity_factor == math.inf:
        return capacity
    return max(1, top_k * math.floor(capacity_factor * math.ceil(num_tokens / num_experts)))


def assign_slots(
    expert_ids: jax.Array, num_experts: int, priority: Priority, token_scores: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Numbers each expert's assignments from 0, in order of priority.

    Args:
        expert_ids: int32 `[..., T, K]`, each in `[0, E)` or `NO_EXPERT`.
        num_experts: E.
        priority: the order of slot assignment; see `route`.
        token_scores: `[..., T]`. Under `"score"`, tokens with higher scores come first.

    Returns:
        int32 `[..., T, K]`, the slots (-1 for `NO_EXPERT`), and int32 `[..., E]`, the counts.
    """
    validation.check_option("priority", priority, get_args(Priority))
    chex.assert_shape(token_scores, expert_ids.shape[:-1])
    if priority == "position":
        return _rank_in_row_major_order(expert_ids, num_experts)
    if priority == "choice":
        slots, counts = _rank_in_row_major_order(expert_ids.mT, num_experts)
        return slots.mT, counts
    descending_order = jnp.argsort(-jax.lax.stop_gradient(token_scores), axis=-1, stable=True)
    descending_order = keep_for_backward(descending_order.astype(jnp.int32))
    sorted_ids = jnp.take_along_axis(expert_ids, descending_order[..., None], axis=-2)
    slots, counts = assign_slots(sorted_ids, num_experts, "choice", token_scores)
    inverse_order = invert_indices(descending_order, descending_order.shape[-1])
    return jnp.take_along_axis(slots, inverse_order[..., None], axis=-2), counts


def _rank_in_row_major_order(
    expert_ids: jax.Array, num_experts: int
) -> tuple[jax.Array, jax.Array]:
    ranks, counts = rank_assignments(flatten_assignments(expert_ids), num_experts)
    return ranks.reshape(expert_ids.shape), counts
