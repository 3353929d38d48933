"""Assigns each token's choices of expert to the slots of an `[E, C]` buffer."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmoe.core import formatting, validation
from jmoe.core.backend import Implementation
from jmoe.core.eager import compile_eager_calls, record_error_condition
from jmoe.routing.capacity import Priority, assign_slots, compute_capacity
from jmoe.routing.ranking import NO_EXPERT, count_per_expert, sanitize_expert_ids
from jmoe.routing.row_map import RowMap
from jmoe.routing.top_k import gather_scores, select_top_k


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Maps token-expert assignments to capacity slots and back. See `top_k_routing` and `route`.

    Attributes:
        expert_ids: int32 `[..., T, K]`, or -1 for a masked token or a choice of no expert.
        weights: `[..., T, K]`, 0 where there is no expert. A dropped assignment keeps its weight.
        slots: int32 `[..., T, K]`, the index in the expert's buffer, or -1 if there is no expert.
            An assignment is dropped if its slot is `capacity` or more.
        kept: bool `[..., T, K]`, whether the assignment has an expert and is not dropped.
        counts: int32 `[..., E]`, the number of assignments per expert, before drops.
        row_map: the same slots as a `RowMap`, whose row `e * C + slot` is that slot.
        capacity: C, the number of slots per expert. Static.
    """

    expert_ids: jax.Array
    weights: jax.Array
    slots: jax.Array
    kept: jax.Array
    counts: jax.Array
    row_map: RowMap
    capacity: int = dataclasses.field(metadata={"static": True})

    @property
    def num_experts(self) -> int:
        """E, the number of experts."""
        return self.counts.shape[-1]

    @property
    def dropped(self) -> jax.Array:
        """int32 `[...]`, the number of assignments that exceed their expert's capacity."""
        return jnp.sum(self.slots >= self.capacity, axis=(-2, -1), dtype=jnp.int32)

    @property
    def token_ids(self) -> jax.Array:
        """int32 `[..., E, C]`, the token in each slot, or -1 if it is empty."""
        return self._slot_assignments // self.expert_ids.shape[-1]  # Floor division keeps -1.

    @property
    def choice_ids(self) -> jax.Array:
        """int32 `[..., E, C]`, which of its token's choices each slot holds, or -1."""
        return jnp.where(
            self._slot_assignments < 0, -1, self._slot_assignments % self.expert_ids.shape[-1]
        )

    def sequence_ids(self, seq_len: int) -> jax.Array:
        """Returns int32 `[..., E, C]`: the index of each slot's sequence, or -1 if it is empty.

        Sequences of `seq_len` tokens are numbered in row-major order over `[..., T]`.
        """
        validation.check_size("seq_len", seq_len)
        *batch_shape, num_tokens, _ = self.expert_ids.shape
        if num_tokens % seq_len:
            raise ValueError(
                f"seq_len={seq_len} does not divide the {num_tokens} routed tokens. "
                "Pass the length that the sequences had before they were flattened."
            )
        batch_ids = jnp.arange(math.prod(batch_shape), dtype=jnp.int32).reshape(*batch_shape, 1, 1)
        sequence_ids = batch_ids * (num_tokens // seq_len) + self.token_ids // seq_len
        return jnp.where(self.token_ids < 0, -1, sequence_ids)

    def __repr__(self) -> str:
        return formatting.format_record(self, Routing._format_lines)

    def _format_lines(self) -> list[str]:
        *token_shape, top_k = self.expert_ids.shape
        counts = self.counts.reshape(-1, self.num_experts).sum(axis=0)
        dropped = np.bincount(self.expert_ids[self.slots >= self.capacity], minlength=len(counts))
        return [
            f"tokens {token_shape}, top_k {top_k}, capacity {self.capacity}, "
            + formatting.format_drop_rate(dropped, counts),
            *formatting.format_load_table(counts, dropped),
        ]

    @property
    def _slot_assignments(self) -> jax.Array:
        return self.row_map.row_pairs.reshape(*self.counts.shape, self.capacity)


@compile_eager_calls
def top_k_routing(
    scores: ArrayLike,
    top_k: int,
    *,
    normalize: bool = True,
    mask: ArrayLike | None = None,
    capacity_factor: float | None = None,
    capacity: int | None = None,
    priority: Priority = "position",
    alignment: int = 1,
    implementation: Implementation = None,
) -> Routing:
    """Routes each token to the experts with its highest scores. Ties go to the lower index.

    Args:
        scores: `[..., T, E]`, such as softmax probabilities. Leading axes are independent.
        top_k: K, the number of experts per token.
        normalize: whether to divide a token's weights by their sum, before any drops. A single
            choice keeps its score, or the router would get no gradient. A negative score among
            a token's top K raises a `ValueError`, or under `jax.jit` makes its weights NaN.
        mask: bool `[..., T]`, as in `route`.
        capacity_factor: as in `route`.
        capacity: as in `route`.
        priority: as in `route`, but `"score"` orders tokens by their best raw score.
        alignment: as in `route`.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Example:
        >>> scores = jnp.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]])
        >>> routing = jmoe.top_k_routing(scores, top_k=1, capacity=1)
        >>> routing.token_ids.tolist(), routing.kept.tolist()
        ([[0], [2]], [[True], [False], [True]])
    """
    scores = validation.as_floats("scores", scores)
    validation.check_axes("scores", scores, "T", "E")
    num_tokens, num_experts = scores.shape[-2:]
    validation.check_top_k(top_k, num_experts)
    validation.check_row_count("scores", num_tokens * top_k)
    mask = validation.as_token_mask(mask, scores.shape[:-1])
    limit = compute_capacity(num_tokens, top_k, num_experts, capacity_factor, capacity)

    if mask is not None:
        scores = jnp.where(mask[..., None], scores, 0)
    expert_ids = select_top_k(scores, top_k, implementation)
    weights = gather_scores(scores, expert_ids)
    best_scores = weights[..., 0]
    if normalize and top_k > 1:
        weights = _normalize_weights(weights)
    if mask is not None:
        expert_ids = jnp.where(mask[..., None], expert_ids, NO_EXPERT)
    return _build_routing(expert_ids, weights, best_scores, num_experts, limit, priority, alignment)


@compile_eager_calls
def route(
    expert_ids: ArrayLike,
    weights: ArrayLike,
    num_experts: int,
    *,
    mask: ArrayLike | None = None,
    capacity_factor: float | None = None,
    capacity: int | None = None,
    priority: Priority = "position",
    alignment: int = 1,
) -> Routing:
    """Assigns capacity slots to precomputed `expert_ids`.

    With neither `capacity_factor` nor `capacity`, C = T and nothing is dropped. A token's duplicate
    expert ids then share one slot, and the first occurrence has the sum of their weights: an
    unweighted `decode` reads that slot once. With a capacity, each duplicate needs its own slot.

    Args:
        expert_ids: integers `[..., T, K]`. An id outside `[0, E)` means "no expert". Leading axes
            are independent: flatten a batch to route it jointly.
        weights: `[..., T, K]`, the weight of each choice.
        num_experts: E.
        mask: bool `[..., T]`, True for real tokens. Others take no slot, and may hold NaN.
        capacity_factor: f, for C = K * floor(f * ceil(T / E)), at least 1. T counts padding.
        capacity: C, set explicitly.
        priority: the order of slot assignment. `"position"` is token order, so it is causal.
            `"choice"` assigns all first choices, then all second choices, and so on. `"score"`
            does the same with the tokens in order of their largest weight.
        alignment: C is rounded up to a multiple of this, and the extra slots are used.

    Example:
        >>> routing = jmoe.route(jnp.array([[1, 0], [1, -1]]), jnp.ones((2, 2)), num_experts=2)
        >>> routing.counts.tolist(), routing.token_ids.tolist()
        ([1, 2], [[0, -1], [0, 1]])
    """
    expert_ids = validation.as_integers("expert_ids", expert_ids)
    weights = validation.as_floats("weights", weights)
    validation.check_axes("expert_ids", expert_ids, "T", "K")
    validation.check_shape("weights", weights, expert_ids.shape, "like expert_ids")
    validation.check_size("num_experts", num_experts)
    num_tokens, top_k = expert_ids.shape[-2:]
    validation.check_size("The last axis of expert_ids", top_k)
    validation.check_row_count("expert_ids", num_tokens * top_k)
    mask = validation.as_token_mask(mask, expert_ids.shape[:-1])
    limit = compute_capacity(num_tokens, top_k, num_experts, capacity_factor, capacity)

    expert_ids = sanitize_expert_ids(expert_ids, num_experts)
    if mask is not None:
        expert_ids = jnp.where(mask[..., None], expert_ids, NO_EXPERT)
    has_expert = expert_ids != NO_EXPERT
    best_weights = weights.max(axis=-1, where=has_expert, initial=-jnp.inf)
    weights = jnp.where(has_expert, weights, 0)
    if limit is None:
        return _build_dropless_routing(
            expert_ids, weights, best_weights, num_experts, priority, alignment
        )
    return _build_routing(
        expert_ids, weights, best_weights, num_experts, limit, priority, alignment
    )


def merge_duplicate_assignments(
    expert_ids: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Merges each token's duplicate expert ids into the first occurrence, summing their weights."""
    first_indices, choices = _find_first_occurrences(expert_ids), jnp.arange(expert_ids.shape[-1])
    merges_into = first_indices[..., None, :] == choices[:, None]
    merged_weights = jnp.where(merges_into, weights[..., None, :], 0).sum(axis=-1)
    return jnp.where(first_indices == choices, expert_ids, NO_EXPERT), merged_weights


def _find_first_occurrences(expert_ids: jax.Array) -> jax.Array:
    return jnp.argmax(expert_ids[..., :, None] == expert_ids[..., None, :], axis=-1)


def _normalize_weights(weights: jax.Array) -> jax.Array:
    """Divides `weights [..., K]` by their sum. All zeros stay zero; a negative weight gives NaN."""
    is_negative = (weights < 0).any(axis=-1, keepdims=True)
    if isinstance(is_negative, jax.core.Tracer):
        record_error_condition(is_negative.any())
    elif is_negative.any():
        raise ValueError(
            "normalize=True divides each token's top_k scores by their sum, but some are negative. "
            "Pass probabilities, such as jax.nn.softmax(scores), or normalize=False."
        )
    upcast = weights.astype(jnp.promote_types(weights.dtype, jnp.float32))
    # Scaling keeps the sum, and its square in the gradient, within the float range. The scale is
    # capped because XLA may multiply by its reciprocal, which must not be subnormal.
    limits = jnp.finfo(upcast.dtype)
    maximum = jax.lax.stop_gradient(upcast.max(axis=-1, keepdims=True))
    is_zero = maximum == 0
    scaled = upcast / jnp.where(is_zero, 1, jnp.minimum(maximum, limits.eps / limits.tiny))
    normalized = scaled / jnp.where(is_zero, 1, scaled.sum(axis=-1, keepdims=True))
    return jnp.where(is_negative, jnp.nan, normalized).astype(weights.dtype)


def _build_routing(
    expert_ids: jax.Array,
    weights: jax.Array,
    token_scores: jax.Array,
    num_experts: int,
    limit: int | None,
    priority: Priority,
    alignment: int,
) -> Routing:
    validation.check_size("alignment", alignment)
    capacity = int(expert_ids.shape[-2] if limit is None else limit)
    capacity += -capacity % int(alignment)
    num_rows = int(num_experts) * capacity
    validation.check_row_count(f"A capacity of {capacity} for {num_experts} experts", num_rows)
    slots, counts = assign_slots(expert_ids, num_experts, priority, token_scores)
    kept = (slots >= 0) & (slots < capacity)
    row_map = RowMap.from_pair_rows(jnp.where(kept, expert_ids * capacity + slots, -1), num_rows)
    return Routing(expert_ids, weights, slots, kept, counts, row_map, capacity)


def _build_dropless_routing(
    expert_ids: jax.Array,
    weights: jax.Array,
    token_scores: jax.Array,
    num_experts: int,
    priority: Priority,
    alignment: int,
) -> Routing:
    """Routes with C = T, which drops nothing because a token's duplicate ids share one slot."""
    distinct_ids, merged_weights = merge_duplicate_assignments(expert_ids, weights)
    routing = _build_routing(
        distinct_ids, merged_weights, token_scores, num_experts, None, priority, alignment
    )
    return dataclasses.replace(
        routing,
        expert_ids=expert_ids,
        slots=jnp.take_along_axis(routing.slots, _find_first_occurrences(expert_ids), axis=-1),
        kept=expert_ids != NO_EXPERT,
        counts=count_per_expert(expert_ids, num_experts),
    )
