"""Combines the experts' output biases for each token, without a dispatch buffer."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.ops.common.arrays import get_accumulator_dtype, take_rows
from jmoe.routing.ranking import NO_EXPERT


def sum_biases(biases: Array, expert_ids: Array, weights: Array) -> Array:
    """Returns `[T, O]`: the sum of `weights [T, K]` times `biases [E, O]` at `expert_ids [T, K]`.

    A token reads only its own experts' biases, so another's NaN cannot reach it.
    """
    has_expert = expert_ids != NO_EXPERT
    weights = jnp.where(has_expert, weights, 0).astype(get_accumulator_dtype(biases.dtype))
    sums = _weighted_sum(biases, expert_ids, weights)
    # On a GPU, `any` would be a kernel of its own.
    is_routed = functools.reduce(jnp.logical_or, has_expert.T, jnp.zeros(len(sums), bool))
    return jnp.where(is_routed[:, None], sums, 0)  # Masks a NaN cotangent.


def _gather_and_sum(biases: Array, expert_ids: Array, weights: Array) -> Array:
    total = jnp.zeros((len(weights), biases.shape[1]), weights.dtype)
    for ids, weight in zip(expert_ids.T, weights.T, strict=True):
        total += take_rows(biases.astype(weights.dtype), ids) * weight[:, None]
    return total.astype(biases.dtype)


_weighted_sum = jax.custom_jvp(_gather_and_sum)


@_weighted_sum.defjvp
def _weighted_sum_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    # Gathering the biases' tangent would transpose to a scatter, so it is a matmul.
    (biases, expert_ids, weights), (d_biases, _, d_weights) = primals, tangents
    per_expert = jnp.zeros((len(weights), len(biases)), weights.dtype)
    for ids, weight in zip(expert_ids.T, weights.T, strict=True):
        per_expert += jnp.where(ids[:, None] == jnp.arange(len(biases)), weight[:, None], 0)
    from_biases = per_expert.astype(biases.dtype) @ d_biases
    return _weighted_sum(*primals), from_biases + _gather_and_sum(biases, expert_ids, d_weights)
