"""Ranks and counts assignments within each expert, for both capacity slots and sorted rows."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing.row_map import flatten_assignments, invert_indices

NO_EXPERT = -1
CHUNK_SIZE = 128  # Assignments per chunk of the pairwise comparison.


def sanitize_expert_ids(expert_ids: jax.Array, num_experts: int) -> jax.Array:
    """Returns int32 ids, with `NO_EXPERT` for each one outside `[0, num_experts)`."""
    # Compare in the ids' own type: a 64-bit id must not wrap into range, nor E out of 8 bits.
    last = min(num_experts - 1, jnp.iinfo(expert_ids.dtype).max)
    in_range = (expert_ids >= 0) & (expert_ids <= last)
    return jnp.where(in_range, expert_ids.astype(jnp.int32), NO_EXPERT)


def rank_assignments(expert_ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
    """Computes each assignment's index among the assignments of its expert.

    Args:
        expert_ids: int32 `[..., N]`, in priority order, each in `[0, E)` or `NO_EXPERT`.
        num_experts: E.

    Returns:
        int32 `[..., N]`, how many earlier assignments have the same expert (-1 for `NO_EXPERT`),
        and int32 `[..., E]`, how many assignments each expert has.
    """
    chex.assert_type(expert_ids, jnp.int32)
    return _select_by_platform(_rank_by_sorting, _rank_by_comparing, expert_ids, num_experts)


def count_per_expert(expert_ids: jax.Array, num_experts: int) -> jax.Array:
    """Returns int32 `[..., E]`, the occurrences of each expert in `expert_ids [..., T, K]`."""
    assignments = flatten_assignments(expert_ids)
    return _select_by_platform(_count_by_scatter_add, _count_by_comparing, assignments, num_experts)


def _select_by_platform[Result](
    on_cpu: Callable[[jax.Array, int], Result],
    default: Callable[[jax.Array, int], Result],
    expert_ids: jax.Array,
    num_experts: int,
) -> Result:
    """A GPU fuses pairwise comparison, which is faster than a sort. A CPU would materialize it."""
    return lax.platform_dependent(
        cpu=lambda: on_cpu(expert_ids, num_experts),
        default=lambda: default(expert_ids, num_experts),
    )


def _count_by_scatter_add(expert_ids: jax.Array, num_experts: int) -> jax.Array:
    def count(ids: jax.Array) -> jax.Array:  # `bincount` would read -1 as expert 0.
        return jnp.zeros(num_experts, jnp.int32).at[ids].add(1, wrap_negative_indices=False)

    return jnp.vectorize(count, signature="(n)->(e)")(expert_ids)


def _count_by_comparing(expert_ids: jax.Array, num_experts: int) -> jax.Array:
    return jax.nn.one_hot(expert_ids, num_experts, dtype=bool).sum(axis=-2, dtype=jnp.int32)


def _rank_by_sorting(expert_ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
    assignment_count = expert_ids.shape[-1]
    counts = _count_by_scatter_add(expert_ids, num_experts)
    starts = assignment_count - lax.cumsum(counts, counts.ndim - 1, reverse=True)  # -1 sorts first.
    sorted_indices = invert_indices(jnp.argsort(expert_ids, stable=True), assignment_count)
    ranks = sorted_indices - jnp.take_along_axis(starts, expert_ids, axis=-1)
    return jnp.where(expert_ids == NO_EXPERT, -1, ranks), counts


def _rank_by_comparing(expert_ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
    """A rank is the expert's count in earlier chunks, plus its prefix count within the chunk."""
    *batch, assignment_count = expert_ids.shape
    chunk_size = max(1, min(CHUNK_SIZE, assignment_count))
    padding = [*[(0, 0)] * len(batch), (0, -assignment_count % chunk_size)]
    padded = jnp.pad(expert_ids, padding, constant_values=NO_EXPERT)
    chunks = padded.reshape(*batch, padded.shape[-1] // chunk_size, chunk_size)
    counts = _count_by_comparing(chunks, num_experts)
    # The totals are its last row. XLA fuses a separate sum with the gather, 30 times slower.
    prefix_counts = jnp.cumulative_sum(counts, axis=-2, dtype=jnp.int32, include_initial=True)
    chunk_offsets = jnp.take_along_axis(prefix_counts[..., :-1, :], chunks, axis=-1)
    is_earlier = jnp.tril(chunks[..., :, None] == chunks[..., None, :], k=-1)
    ranks = flatten_assignments(chunk_offsets + is_earlier.sum(axis=-1, dtype=jnp.int32))[
        ..., :assignment_count
    ]
    return jnp.where(expert_ids == NO_EXPERT, -1, ranks), prefix_counts[..., -1, :]
