"""Top-k selection of experts, and the gather of their scores."""

import math
import types
from typing import Any

import jax
import jax.numpy as jnp

from jmoe.core.backend import Backends, Implementation
from jmoe.core.primitive import operation
from jmoe.core.remat import keep_for_backward

MAX_KERNEL_EXPERTS = 2048  # The kernels hold a token's scores in one warp's registers.


def select_top_k(scores: jax.Array, top_k: int, implementation: Implementation) -> jax.Array:
    """Returns int32 `[..., K]`, top-k indices of `scores [..., E]`. The lower index wins ties."""
    scores = jax.lax.stop_gradient(scores)
    return keep_for_backward(_select(scores, top_k=top_k, implementation=implementation))


def _select_in_xla(scores: jax.Array, top_k: int) -> jax.Array:
    scores = jnp.where(scores == 0, 0, scores)  # `lax.top_k` would rank 0.0 above -0.0.
    return jax.lax.top_k(scores, top_k)[1]


_BACKENDS = Backends(
    types.SimpleNamespace(select_top_k=_select_in_xla),
    "pallas_kernels.routing.top_k",
    (jnp.float32, jnp.bfloat16, jnp.float16),
    pallas_max_width=MAX_KERNEL_EXPERTS,
)


@operation(_BACKENDS)
def _select(backend: Any, scores: jax.Array, *, top_k: int) -> jax.Array:
    *token_shape, num_experts = scores.shape
    flat = scores.reshape(math.prod(token_shape), num_experts)
    return backend.select_top_k(flat, top_k).reshape(*token_shape, top_k)


_select.define_token_vmap(token_operand_count=1)


@jax.custom_jvp
def gather_scores(scores: jax.Array, expert_ids: jax.Array) -> jax.Array:
    """Gathers `scores [..., E]` at `expert_ids [..., K]`, which must lie in `[0, E)`."""
    return jnp.take_along_axis(scores, expert_ids, axis=-1, mode="promise_in_bounds")


@gather_scores.defjvp
def _gather_scores_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # A gather would transpose to a scatter. A select transposes to a select, which XLA fuses.
    scores, expert_ids = primals

    def select(tangent: jax.Array, ids: jax.Array = expert_ids) -> jax.Array:
        is_chosen = jax.nn.one_hot(ids, scores.shape[-1], dtype=bool)
        return jnp.where(is_chosen, tangent[..., None, :], 0).sum(axis=-1)

    def select_per_choice(tangent: jax.Array) -> jax.Array:  # A CPU would materialize [T, K, E].
        choices = jnp.split(expert_ids, expert_ids.shape[-1], axis=-1)
        return jnp.concatenate([select(tangent, ids) for ids in choices], axis=-1)

    tangent = jax.lax.platform_dependent(tangents[0], cpu=select_per_choice, default=select)
    return gather_scores(scores, expert_ids), tangent
