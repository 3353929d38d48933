"""Routing weights from logits, with the same instructions for a token in any batch.

XLA would choose the order of each sum, and which products to contract into FMAs, by the shape.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import element_access, launch
from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.router_operands import Normalization, ScoreName
from pallas_kernels.routing.warp_rows import (
    ROW_PER_WARP,
    WARP_COUNT,
    broadcast_like,
    make_indices,
)

type LoadColumns = Callable[[Array], Array]  # From in-bounds column indices to each row's values.

_FLOAT32 = jnp.finfo(jnp.float32)


@functools.partial(jax.jit, static_argnames=("score", "normalization"))
def compute_weights(
    logits: Array, expert_ids: Array | None, score: ScoreName, normalization: Normalization
) -> Array:
    """Returns the scores of `logits [..., E]` at `expert_ids [..., K]`, by default all experts.

    An id of -1 takes no part in a sum.
    """
    num_experts = logits.shape[-1]
    count = num_experts if expert_ids is None else expert_ids.shape[-1]

    def compute_rows(tile_m: int, load_logits: LoadColumns, *load_ids: LoadColumns) -> Array:
        ids = make_indices((tile_m, count), axis=1)
        is_valid = ids < count
        if load_ids:
            ids = load_ids[0](jnp.minimum(ids, count - 1))
        chosen = load_logits(jnp.clip(ids, 0, num_experts - 1))
        chosen = jnp.where(is_valid, jnp.where(ids < 0, _FLOAT32.min, chosen), -jnp.inf)
        every = _load_padded_rows(load_logits, tile_m, num_experts)
        return normalize_scores(chosen, every, score, normalization)

    operands = [logits] if expert_ids is None else [logits, expert_ids]
    return _map_rows("routing_weights", compute_rows, operands, count)


@functools.partial(jax.jit, static_argnames="score")
def compute_log_score_sum(logits: Array, score: ScoreName) -> Array:
    """Returns `[...]`, the log of the sum of the unnormalized scores of `logits [..., N]`."""

    def compute_rows(tile_m: int, load_logits: LoadColumns) -> Array:
        rows = _load_padded_rows(load_logits, tile_m, logits.shape[-1])
        maximum, total = _sum_exponentials(_compute_log_scores(rows, score))
        return broadcast_like(maximum + jnp.log(total), make_indices((tile_m, 1), axis=1))

    return _map_rows("log_score_sum", compute_rows, [logits], 1)[..., 0]


def _load_padded_rows(load_logits: LoadColumns, row_count: int, num_experts: int) -> Array:
    """Loads all logits of each row, followed by minus infinity."""
    columns = make_indices((row_count, num_experts), axis=1)
    logits = load_logits(jnp.minimum(columns, num_experts - 1))
    return jnp.where(columns < num_experts, logits, -jnp.inf)


def normalize_scores(
    chosen: Array, logits: Array, score: ScoreName, normalization: Normalization
) -> Array:
    """The scores of `chosen`, which are some of `logits`. Minus infinity pads both."""
    log_scores = _compute_log_scores(chosen, score)
    if normalization is None:
        return jnp.exp(log_scores)
    summed = log_scores if normalization == "chosen" else _compute_log_scores(logits, score)
    maximum, total = (broadcast_like(value, chosen) for value in _sum_exponentials(summed))
    return jnp.exp(log_scores - maximum) / total


def _sum_exponentials(values: Array) -> tuple[Array, Array]:
    """Returns each row's maximum, and its sum of `exp(values - maximum)`."""
    maximum = jnp.minimum(values.max(1), _FLOAT32.max)
    return maximum, jnp.exp(values - broadcast_like(maximum, values)).sum(1)


def _compute_log_scores(logits: Array, score: ScoreName) -> Array:
    if score == "softmax":
        return logits
    correction = _compute_log1p(jnp.exp(-jnp.abs(logits)))
    if score == "sigmoid":
        return jnp.minimum(logits, 0.0) - correction
    # Below -40, softplus equals exp in floating point.
    return jnp.where(logits < -40, logits, jnp.log(jnp.maximum(logits, 0.0) + correction)) * 0.5


def _compute_log1p(x: Array) -> Array:
    """For x in `[0, 1]`, by the series of `2 atanh(x / (2 + x))`. Mosaic GPU has no `log1p`."""
    ratio = x / (2 + x)
    series: Any = 2 / 15
    for power in range(13, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return ratio * series


def _map_rows(name: str, compute_rows: Any, operands: list[Array], output_width: int) -> Array:
    """Runs `compute_rows(tile_m, *loaders)` on tiles of rows, with a loader for each operand."""
    matrices = [lax.collapse(operand[None], 0, -1) for operand in operands]
    row_count, width = matrices[0].shape
    # With many rows, a warp takes several, so that their loads overlap.
    tile_m = WARP_COUNT * (4 if row_count > 2048 and width <= 512 else 1)

    def get_rows(like: Array) -> Array:
        return make_indices(like.shape, axis=0) + lax.axis_index("tile") * tile_m

    def load_columns(matrix: Ref, columns: Array) -> Array:
        rows = jnp.minimum(get_rows(columns), row_count - 1)
        return element_access.gather_elements(matrix, rows, columns, ROW_PER_WARP)

    def body(*refs: Ref) -> None:
        values = compute_rows(tile_m, *(functools.partial(load_columns, ref) for ref in refs[:-1]))
        columns = make_indices(values.shape, axis=1)
        element_access.store_in_bounds(refs[-1], get_rows(values), columns, values, ROW_PER_WARP)

    output = jax.ShapeDtypeStruct((row_count, output_width), jnp.float32)
    grid = (pl.cdiv(row_count, tile_m),)
    kernel = launch.make_kernel(name, body, out_type=output, grid=grid, grid_names=("tile",))
    return kernel(*matrices).reshape(*operands[0].shape[:-1], output_width)
