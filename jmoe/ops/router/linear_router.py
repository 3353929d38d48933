"""A linear gate, top-k and the weights as one operation, so that a back end can fuse them."""

import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe.core.backend import Backends, Implementation
from jmoe.core.primitive import operation
from jmoe.core.remat import keep_for_backward
from jmoe.ops.router.logits import compute_logits
from jmoe.ops.router.scores import compute_scores_in_xla
from jmoe.ops.router.tangents import attach_tangent
from jmoe.routing.top_k import select_top_k
from pallas_kernels.interface.router_operands import (
    RouterConfig,
    RouterParameters,
    get_score_normalization,
)


def route_tokens(
    x: jax.Array,
    parameters: RouterParameters,
    config: RouterConfig,
    gradient_dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the logits, expert ids and weights of `x [..., D]`, as the separate steps would."""
    leaves, tree = jax.tree.flatten(jax.lax.stop_gradient((x, parameters)))
    logits, *choices = _route(*leaves, tree=tree, config=config, implementation=implementation)
    expert_ids, weights = map(keep_for_backward, choices)  # Recomputed weights may be for others.
    gate = functools.partial(compute_logits, gradient_dtype=gradient_dtype, implementation="xla")
    logits = attach_tangent(gate, logits, x, parameters.weight, parameters.bias)
    weigh = functools.partial(_compute_weights, config=config)
    return logits, expert_ids, attach_tangent(weigh, weights, logits, expert_ids)


def _compute_weights(logits: jax.Array, expert_ids: jax.Array, config: RouterConfig) -> jax.Array:
    weights = compute_scores_in_xla(logits, expert_ids, config.score, config.normalization)
    return weights * config.scale


def _route_in_xla(x: jax.Array, parameters: RouterParameters, config: RouterConfig) -> list[Any]:
    keys = logits = compute_logits(x, parameters.weight, parameters.bias, x.dtype, "xla")
    if parameters.balancing_bias is not None:
        normalization = get_score_normalization(config.score)
        keys = compute_scores_in_xla(logits, None, config.score, normalization)
        keys += parameters.balancing_bias
    expert_ids = select_top_k(keys, config.top_k, "xla")
    return [logits, expert_ids, _compute_weights(logits, expert_ids, config)]


_BACKENDS = Backends(
    types.SimpleNamespace(route_tokens=_route_in_xla),
    "pallas_kernels.sm90.router.fused_router",
    (jnp.bfloat16, jnp.float16),
)


@operation(_BACKENDS, multiple_results=True)
def _route(backend: Any, *leaves: jax.Array, tree: Any, config: RouterConfig) -> list[jax.Array]:
    return backend.route_tokens(*tree.unflatten(leaves), config)


_route.define_token_vmap(token_operand_count=1)
