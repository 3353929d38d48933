"""The functions that map logits to scores.

They work in log space, so that scores that would underflow normalize with finite gradients.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp

from jmoe.core import validation
from jmoe.core.backend import Backends
from jmoe.core.primitive import operation
from jmoe.ops.router.tangents import attach_tangent
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.top_k import MAX_KERNEL_EXPERTS, gather_scores
from pallas_kernels.interface.router_operands import (
    Normalization,
    ScoreName,
)

Score = ScoreName | Callable[[jax.Array], jax.Array]


def check_score(score: Score) -> None:
    """Requires the name of a built-in score, or a function."""
    if not callable(score):
        validation.check_option("score", score, get_args(ScoreName))


def compute_unnormalized_log_scores(score: Score, logits: jax.Array) -> jax.Array:
    """The log of each logit's score, up to a constant for each token, which a softmax removes.

    A user's function needs all E logits. The log of its zeros is the lowest finite number.
    """
    if callable(score):
        scores = score(logits)
        validation.check_shape("score's result", scores, logits.shape, "like the logits")
        is_zero = scores == 0
        logs = jnp.log(jnp.where(is_zero, 1, scores).astype(logits.dtype))
        return jnp.where(is_zero, jnp.finfo(logits.dtype).min, logs)
    if score == "softmax":
        return logits
    if score == "sigmoid":
        return jax.nn.log_sigmoid(logits)
    is_small = logits < -40  # Below this, softplus equals exp in floating point.
    return jnp.where(is_small, logits, jnp.log(jax.nn.softplus(jnp.where(is_small, 0, logits)))) / 2


def compute_log_scores(score: Score, logits: jax.Array) -> jax.Array:
    """The log of the scores of `logits [..., E]`."""
    if score == "softmax":
        return logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return compute_unnormalized_log_scores(score, logits)


def compute_scores(
    score: Score, logits: jax.Array, expert_ids: jax.Array | None, normalization: Normalization
) -> jax.Array:
    """Returns the scores of `logits [..., E]` at `expert_ids [..., K]`, or if None, all E.

    They sum to 1 over the experts of `normalization`. An id of -1 takes no part in that sum.
    """
    if callable(score):  # A softmax of the logs normalizes the scores.
        score, logits = "softmax", compute_unnormalized_log_scores(score, logits)
    reference = functools.partial(compute_scores_in_xla, score=score, normalization=normalization)
    implementation = _BACKENDS.resolve_implementation(logits)
    if implementation == "xla":
        return reference(logits, expert_ids)
    operands = jax.tree.leaves((jax.lax.stop_gradient(logits), expert_ids))
    options: Any = dict(score=score, normalization=normalization, implementation=implementation)
    return attach_tangent(reference, _routing_weights(*operands, **options), logits, expert_ids)


def compute_scores_in_xla(
    logits: jax.Array, expert_ids: jax.Array | None, score: ScoreName, normalization: Normalization
) -> jax.Array:
    """`compute_scores` for a built-in score, with the sums in the order that XLA chooses."""
    chosen = logits if expert_ids is None else _gather_or_lowest(logits, expert_ids)
    log_scores = compute_unnormalized_log_scores(score, chosen)
    if normalization is None:
        return jnp.exp(log_scores)
    if normalization == "chosen":
        return jax.nn.softmax(log_scores)
    summed = compute_unnormalized_log_scores(score, logits)
    maximum = jax.lax.stop_gradient(summed.max(-1, keepdims=True))
    maximum = jnp.minimum(maximum, jnp.finfo(logits.dtype).max)
    return jnp.exp(log_scores - maximum) / jnp.exp(summed - maximum).sum(-1, keepdims=True)


def compute_chosen_weights(
    score: Score, logits: jax.Array, expert_ids: jax.Array, normalization: Normalization
) -> jax.Array:
    """Returns `[..., K]`, the scores of `expert_ids`. An id of -1 takes no part in their sum."""
    if not callable(score):
        return compute_scores(score, logits, expert_ids, normalization)
    logs = compute_unnormalized_log_scores(score, logits)
    weights = compute_scores("softmax", logs, expert_ids, normalization)
    return jnp.where(_gather_or_lowest(logs, expert_ids) == jnp.finfo(logs.dtype).min, 0, weights)


def compute_log_score_sum(score: Score, sort_keys: jax.Array) -> jax.Array:
    """The log of the summed scores of `sort_keys [..., N]`, up to a constant for each token.

    The keys are logits, or for a user's function, the logs of its scores. It has no gradient.
    """
    return _log_score_sum(
        jax.lax.stop_gradient(sort_keys),
        score="softmax" if callable(score) else score,
        implementation=_BACKENDS.resolve_implementation(sort_keys),
    )


def compute_prefix_sums(values: jax.Array) -> jax.Array:
    """The cumulative sum over the last axis, in an order that no other axis affects."""
    return jax.lax.associative_scan(jnp.add, values, axis=values.ndim - 1)


def _gather_or_lowest(values: jax.Array, expert_ids: jax.Array) -> jax.Array:
    chosen = gather_scores(values, jnp.maximum(expert_ids, 0))
    return jnp.where(expert_ids == NO_EXPERT, jnp.finfo(values.dtype).min, chosen)


def _compute_log_score_sum_in_xla(logits: jax.Array, score: ScoreName) -> jax.Array:
    return jax.nn.logsumexp(compute_unnormalized_log_scores(score, logits), axis=-1)


_BACKENDS = Backends(
    types.SimpleNamespace(
        compute_weights=compute_scores_in_xla, compute_log_score_sum=_compute_log_score_sum_in_xla
    ),
    "pallas_kernels.routing.scores",
    (jnp.float32,),
    pallas_max_width=MAX_KERNEL_EXPERTS,
)


@operation(_BACKENDS)
def _routing_weights(
    backend: Any, logits: jax.Array, expert_ids: jax.Array | None = None, **options: Any
) -> jax.Array:
    return backend.compute_weights(logits, expert_ids, **options)


@operation(_BACKENDS)
def _log_score_sum(backend: Any, logits: jax.Array, score: ScoreName) -> jax.Array:
    return backend.compute_log_score_sum(logits, score)


_routing_weights.define_token_vmap(token_operand_count=2)
_log_score_sum.define_token_vmap(token_operand_count=1)
