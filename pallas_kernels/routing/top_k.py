"""Exact top-k: each token's scores stay in registers while its experts are selected one by one.

The fast path packs each expert's index into the lowest bits of its score. It is exact unless two
of the top scores are equal in all the other bits, and then a slower exact path runs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access
from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref, make_kernel, round_up
from pallas_kernels.routing.warp_rows import ROW_PER_WARP, broadcast_like, make_indices

MASKED_KEY = jnp.iinfo(jnp.int32).min  # less than the key of every score
MAX_KEY = jnp.iinfo(jnp.int32).max
_LAYOUTS = {
    8: plgpu.Layout.TILED(plgpu.Tiling(((16, 8), (4, 8), (1,))), (-5,), (-3, -2), -1),
    32: ROW_PER_WARP,
}


@functools.partial(jax.jit, static_argnames="top_k")
def select_top_k(scores: Array, top_k: int) -> Array:
    """Returns int32 `[T, K]`, the largest of `scores [T, E]` first. Ties go to the lower index."""
    token_count, num_experts = scores.shape
    lanes = 8 if num_experts <= 512 else 32  # threads per token
    tile_m, layout = WARPGROUP_SIZE // lanes, _LAYOUTS[lanes]
    width, padded_k = round_up(num_experts, lanes), round_up(top_k, lanes)

    def get_columns(count: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (tile_m, count), 1, layout=layout)

    def get_tokens(count: int) -> Array:
        rows = plgpu.broadcasted_iota(jnp.int32, (tile_m, count), 0, layout=layout)
        return rows + lax.axis_index("tile") * tile_m

    def broadcast(per_token: Array, count: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_token, (tile_m, count), [0]), layout)

    def set_choice(selected: Array, choice: Array | int, experts: Array) -> Array:
        return jnp.where(get_columns(padded_k) == choice, broadcast(experts, padded_k), selected)

    def select_exact(choice: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        keys, selected = state
        is_max = keys == broadcast(keys.max(1), width)
        argmax = jnp.where(is_max, get_columns(width), width).min(1)
        remaining = jnp.where(get_columns(width) != broadcast(argmax, width), keys, MASKED_KEY)
        return remaining, set_choice(selected, choice, argmax)

    def select_packed(keys: Array) -> tuple[Array, Array]:
        """The fast path. It also returns whether any token needs the exact path."""
        index_mask = pl.next_power_of_2(width) - 1
        packed = (~keys & ~index_mask) | get_columns(width)  # The highest score is the minimum.

        def select_next(choice: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            current, tie_count, selected = state
            shift = MAX_KEY - current  # The keys selected so far wrap around, beyond all others.
            following = (packed + broadcast(shift, width)).min(1) - shift
            is_tie = (following | index_mask) == (current | index_mask)
            tie_count += is_tie.astype(jnp.int32)
            return following, tie_count, set_choice(selected, choice, current & index_mask)

        first = packed.min(1)
        state = first, first * 0, get_columns(padded_k)
        _, tie_count, selected = lax.fori_loop(0, top_k, select_next, state)
        return selected, tie_count.max() > 0

    def store(output: Ref, selected: Array) -> None:
        in_bounds = (get_tokens(padded_k) < token_count) & (get_columns(padded_k) < top_k)
        indices = jnp.where(in_bounds, get_tokens(padded_k) * top_k + get_columns(padded_k), -1)
        element_access.scatter_elements(output, indices, selected, layout)

    def body(scores: Ref, output: Ref) -> None:
        rows = jnp.minimum(get_tokens(width), token_count - 1)
        columns = jnp.minimum(get_columns(width), num_experts - 1)
        values = element_access.gather_elements(scores, rows, columns, layout)
        keys = jnp.where(get_columns(width) < num_experts, _to_ordered_keys(values), MASKED_KEY)
        selected, needs_exact_path = select_packed(keys)
        store(output, selected)

        @pl.when(needs_exact_path)
        def _() -> None:
            store(output, lax.fori_loop(0, top_k, select_exact, (keys, get_columns(padded_k)))[1])

    output = jax.ShapeDtypeStruct((token_count * top_k,), jnp.int32)
    grid = (pl.cdiv(token_count, tile_m),)
    kernel = make_kernel("top_k", body, out_type=output, grid=grid, grid_names=("tile",))
    return kernel(scores).reshape(token_count, top_k)


def select_in_warps(scores: Array, num_experts: int, top_k: int) -> Array:
    """`select_top_k` of padded `scores` in `ROW_PER_WARP`, tuned for latency. Zeros pad the ids."""
    columns, choices = (make_indices((len(scores), n), axis=1) for n in (num_experts, top_k))

    def select_next(choice: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        keys, selected = state
        is_max = keys == broadcast_like(keys.max(1), keys)
        argmax = -jnp.where(is_max, -columns, MASKED_KEY).max(1)  # Only `max` is one instruction.
        return (
            jnp.where(columns != broadcast_like(argmax, keys), keys, MASKED_KEY),
            jnp.where(choices == choice, broadcast_like(argmax, choices), selected),
        )

    keys = jnp.where(columns < num_experts, _to_ordered_keys(scores), MASKED_KEY)
    return lax.fori_loop(0, top_k, select_next, (keys, choices * 0))[1]


def _to_ordered_keys(scores: Any) -> Array:
    """Integers in the order of `scores`, with 0.0 equal to -0.0, and NaN where XLA sorts it."""
    bits = lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32)
    return jnp.where(bits < 0, MASKED_KEY - bits, bits)
