"""A router's auxiliary losses. Each maps `Choices` to a float32 scalar, 0 for an empty batch.

They cover real tokens only, and count assignments before any drop.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jmoe.core.eager import compile_eager_calls
from jmoe.modules.common.choices import Choices
from jmoe.parallel.sharding.auto_axes import with_auto_axes
from jmoe.parallel.sharding.manual_axes import all_reduce_sum, check_full_sequences
from jmoe.parallel.sharding.tokens import count_assignments, map_tokens
from jmoe.routing.top_k import gather_scores

Loss = Callable[[Choices], jax.Array]


@compile_eager_calls
def all_choices(choices: Choices) -> jax.Array:
    """E * sum over experts of (mean probability * fraction of assignments): 1 if balanced."""
    return _compute_balance_loss(choices, choices.expert_ids)


@compile_eager_calls
def first_choice(choices: Choices) -> jax.Array:
    """GShard's loss, and Tutel's default: `all_choices` with each token's first choice only."""
    return _compute_balance_loss(choices, choices.expert_ids[..., :1])


@compile_eager_calls
def per_sequence(choices: Choices) -> jax.Array:
    """`all_choices` within each sequence, averaged over the sequences that have real tokens.

    With `segment_ids`, each packed document counts as a sequence.
    """
    check_full_sequences()
    if choices.segment_ids is not None:
        return _compute_document_loss(choices, choices.probabilities)
    counts = count_assignments(choices.expert_ids, choices.num_experts, axis=-2)
    token_losses = _compute_token_losses(choices, counts)
    losses = token_losses.sum(axis=-1, where=choices.mask) / _as_divisor(choices.mask.sum(axis=-1))
    return _compute_masked_mean(choices, losses, choices.mask.any(axis=-1))


@compile_eager_calls
def load_importance(choices: Choices) -> jax.Array:
    """The mean of two squared coefficients of variation over the experts: 0 if balanced.

    An expert's importance is its summed softmax probability. Its load is its summed probability,
    under new noise, of exceeding the token's last choice, so it needs `RouterNoise(std=...)`.
    """
    if not choices.noise_std:
        raise ValueError(
            "load_importance needs noise on the logits. Build the router with "
            "noise=jmoe.RouterNoise(std=1 / num_experts, rngs=rngs)."
        )
    last_choice = jnp.maximum(choices.expert_ids[..., -1:], 0)
    margins = choices.logits - gather_scores(choices.noisy_logits, last_choice)
    selection_probabilities = jax.scipy.special.ndtr(margins / choices.noise_std)
    importance = _compute_squared_cv(choices, jax.nn.softmax(choices.logits))
    return (importance + _compute_squared_cv(choices, selection_probabilities)) / 2


@compile_eager_calls
def z_loss(choices: Choices) -> jax.Array:
    """The mean squared logsumexp of the gate's logits, which keeps them small."""
    squares = jax.nn.logsumexp(choices.logits, axis=-1) ** 2
    return _compute_masked_mean(choices, squares, choices.mask)


def _compute_balance_loss(choices: Choices, expert_ids: jax.Array) -> jax.Array:
    counts = all_reduce_sum(
        count_assignments(expert_ids, choices.num_experts, axis=0), choices.logits
    )
    return _compute_masked_mean(choices, _compute_token_losses(choices, counts), choices.mask)


@with_auto_axes
def _compute_document_loss(choices: Choices, probabilities: jax.Array) -> jax.Array:
    count_row = functools.partial(_count_per_document, num_experts=choices.num_experts)
    count_rows = jnp.vectorize(count_row, signature="(t),(t,k),(t)->(t,e),(t),(t)")
    counts, lengths, is_document = map_tokens(
        lambda tokens: count_rows(*tokens),
        (choices.segment_ids, choices.expert_ids, choices.mask),
        choices.mask.shape,
        full_sequences=True,
    )
    fractions = counts.astype(jnp.float32) / _as_divisor(counts.sum(axis=-1, keepdims=True))
    token_losses = choices.num_experts * jnp.sum(probabilities * fractions, axis=-1)
    total = all_reduce_sum(
        (token_losses / _as_divisor(lengths)).sum(where=choices.mask), choices.logits
    )
    return total / _as_divisor(all_reduce_sum(is_document.sum(), choices.logits))


def _count_per_document(
    segment_ids: jax.Array, expert_ids: jax.Array, mask: jax.Array, num_experts: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Counts within the documents of one row of T tokens, whose ids may have any value and order.

    Returns:
        For each token, its document's assignments per expert `[T, E]` and real tokens `[T]`; and
        flags `[T]`, of which one is True for each document that has real tokens.
    """
    num_tokens = len(mask)
    documents = jnp.unique_inverse(segment_ids, size=num_tokens).inverse_indices
    counts = jnp.zeros((num_tokens, num_experts), jnp.int32)
    counts = counts.at[documents[:, None], expert_ids].add(1, wrap_negative_indices=False)
    lengths = jnp.zeros(num_tokens, jnp.int32).at[documents].add(mask.astype(jnp.int32))
    return counts[documents], lengths[documents], lengths > 0


def _compute_token_losses(choices: Choices, counts: jax.Array) -> jax.Array:
    """`[..., T]`: E * sum of (probability * fraction of assignments), given `counts [..., E]`."""
    fractions = counts.astype(jnp.float32) / _as_divisor(counts.sum(axis=-1))[..., None]
    return choices.num_experts * jnp.sum(choices.probabilities * fractions[..., None, :], axis=-1)


def _compute_squared_cv(choices: Choices, per_token: jax.Array) -> jax.Array:
    """The squared coefficient of variation of the experts' sums of `per_token [..., T, E]`."""
    mask = choices.mask
    sums = per_token.sum(axis=tuple(range(mask.ndim)), where=mask[..., None])
    totals = all_reduce_sum(sums, choices.logits)
    return totals.var(ddof=min(1, len(totals) - 1)) / (totals.mean() ** 2 + 1e-10)


def _compute_masked_mean(choices: Choices, values: jax.Array, mask: jax.Array) -> jax.Array:
    total, count = (
        all_reduce_sum(part, choices.logits) for part in (values.sum(where=mask), mask.sum())
    )
    return total / _as_divisor(count)


def _as_divisor(count: jax.Array) -> jax.Array:
    """Returns `count` in float32, clamped to at least 1 so that an empty batch gives 0."""
    return jnp.maximum(count, 1).astype(jnp.float32)
