"""The router for few tokens in one kernel: top-k and the weights run in the gate's epilogue.

Its results have the same bits as those of `compute_logits`, `select_top_k` and `compute_weights`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import element_access
from pallas_kernels.common.launch import Ref, round_up
from pallas_kernels.interface.router_operands import (
    RouterConfig,
    RouterParameters,
    get_score_normalization,
)
from pallas_kernels.routing.scores import compute_weights, normalize_scores
from pallas_kernels.routing.top_k import select_in_warps, select_top_k
from pallas_kernels.routing.warp_rows import ROW_PER_WARP, WARP_COUNT, make_indices
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.router.gate_gemm import (
    MMA_N,
    RESIDENT_CLUSTERS,
    ReducedRows,
    compute_logits,
    run_split_k,
)
from pallas_kernels.sm90.router.weight_terms import split_weight


@functools.partial(jax.jit, static_argnames="config")
def route_tokens(x: Array, parameters: RouterParameters, config: RouterConfig) -> list[Array]:
    """Returns the logits `[..., E]`, expert ids `[..., K]` and weights of 16-bit `x [..., D]`."""
    token_shape, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
    weight = parameters.weight
    max_experts = 256 if weight.dtype == x.dtype else 128  # SMEM must hold a few stages.
    is_fused = len(x) <= RESIDENT_CLUSTERS * MMA_M and weight.shape[1] <= max_experts
    results = (_run_fused if is_fused else _run_separately)(x, parameters, config)
    return [result.reshape(*token_shape, -1) for result in results]


def _run_separately(x: Array, parameters: RouterParameters, config: RouterConfig) -> list[Array]:
    logits, score = compute_logits(x, parameters.weight), config.score
    keys = logits = _apply_affine(logits, None, parameters.bias)
    if parameters.balancing_bias is not None:
        scores = compute_weights(logits, None, score, get_score_normalization(score))
        keys = scores + parameters.balancing_bias
    ids = select_top_k(keys, config.top_k)
    return [logits, ids, compute_weights(logits, ids, score, config.normalization) * config.scale]


def _run_fused(x: Array, parameters: RouterParameters, config: RouterConfig) -> list[Array]:
    num_experts, top_k, score = parameters.weight.shape[1], config.top_k, config.score
    terms, column_scales = split_weight(parameters.weight, x.dtype)

    def make_epilogue(vectors: Any, outputs: list[Ref]) -> Callable[[ReducedRows], None]:
        experts = make_indices((WARP_COUNT, num_experts), axis=1)
        in_bounds = jnp.minimum(experts, num_experts - 1)
        *per_expert, balancing_bias = _load_vectors(vectors, in_bounds)

        def route_rows(rows: ReducedRows) -> None:
            all_logits = _apply_affine(rows.load(in_bounds), *per_expert)
            rows.store(outputs[0], all_logits)
            keys = logits = jnp.where(experts < num_experts, all_logits, -jnp.inf)
            if balancing_bias is not None:
                scores = normalize_scores(logits, logits, score, get_score_normalization(score))
                keys = scores + balancing_bias
            ids = select_in_warps(keys, num_experts, top_k)
            rows.store(outputs[1], ids)
            chosen = _apply_affine(rows.load(ids), *_load_vectors(vectors[:2], ids))
            chosen = jnp.where(make_indices((WARP_COUNT, top_k), axis=1) < top_k, chosen, -jnp.inf)
            weights = normalize_scores(chosen, logits, score, config.normalization)
            rows.store(outputs[2], weights * config.scale)

        return route_rows

    vectors = jax.tree.map(lambda vector: vector[None], (column_scales, *parameters[1:]))
    types = (num_experts, jnp.float32), (top_k, jnp.int32), (top_k, jnp.float32)
    outputs = [jax.ShapeDtypeStruct((len(x), width), dtype) for width, dtype in types]
    tile_n = round_up(num_experts, MMA_N)
    return run_split_k("router", x, terms, tile_n, make_epilogue, vectors, outputs)


def _load_vectors(vectors: Any, columns: Array) -> Any:
    """Gathers each `[1, E]` of `vectors` at `columns`, as float32. None stays None."""

    def load(vector: Ref) -> Array:
        values = element_access.gather_elements(vector, columns * 0, columns, ROW_PER_WARP)
        return values.astype(jnp.float32)

    return jax.tree.map(load, vectors)


def _apply_affine(products: Array, scales: Array | None, bias: Array | None) -> Array:
    products = products if scales is None else products * scales
    return products if bias is None else products + bias
