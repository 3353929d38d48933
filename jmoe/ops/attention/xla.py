"""FlashAttention on segments in plain XLA, with memory linear in the number of rows.

Rows are split into tiles regardless of segments. Each tile loops over only its visible rows.
A GPU synchronizes with the host at each iteration of such a loop, so there many tiles run at once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.core.primitive import cast_to_varying
from jmoe.ops.common.arrays import get_accumulator_dtype, multiply_in_accumulator_dtype
from pallas_kernels.interface.attention_operands import QKV, AttentionConfig, Segments, Window

TILE_ROWS = 128
MAX_LOGITS = 2**26  # in one iteration on an accelerator


@dataclasses.dataclass(frozen=True)
class PortableAttention:
    """The XLA back end. With `static_loops`, JAX can also transpose it, at a higher cost."""

    static_loops: bool = False

    def run_forward(
        self, inputs: QKV[Array], indices: Segments, config: AttentionConfig
    ) -> tuple[Array, Array]:
        """Returns the output `[R, N, W]`, and the log-sum-exp of the logits, `[R, N]`."""
        qkv = _group_heads(inputs)
        dtype = get_accumulator_dtype(qkv.query.dtype)
        query_bias, key_bias = flag_non_finite(qkv.query), flag_non_finite(qkv.key, qkv.value)
        query, key, value = map(zero_non_finite, qkv)

        def update(carry: Any, resident: Any, streamed: Any, visible: Array) -> Any:
            (output, maximum, total), (key, value, bias) = carry, streamed
            logits = _multiply("qhgw,khw->qhgk", resident[0], key) * config.scale + bias.T[:, None]
            logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
            new_maximum = lax.stop_gradient(jnp.maximum(maximum, logits.max(axis=-1)))
            p, correction = jnp.exp(logits - new_maximum[..., None]), jnp.exp(maximum - new_maximum)
            weighted = _multiply("qhgk,khw->qhgw", p.astype(value.dtype), value)
            output = output * correction[..., None] + weighted
            return output, new_maximum, total * correction + p.sum(axis=-1)

        def finish(carry: Any, resident: Any) -> tuple[Array, Array]:
            output, maximum, total = carry
            is_empty = total == 0
            total = jnp.where(is_empty, 1, total + resident[1])
            lse = jnp.where(is_empty, 0, maximum + jnp.log(total))
            return (output / total[..., None]).astype(query.dtype), lse

        zeros = jnp.zeros(query.shape[1:], dtype)
        initial = zeros, zeros[..., 0] + jnp.finfo(dtype).min, zeros[..., 0]
        operands = (query, query_bias), (key, value, key_bias)
        output, lse = self._reduce_tiles(indices, config.window, *operands, initial, update, finish)
        return output.reshape(inputs.query.shape), lse.reshape(inputs.query.shape[:2])

    def run_backward(
        self,
        d_output: Array,
        inputs: QKV[Array],
        indices: Segments,
        output: Array,
        lse: Array,
        config: AttentionConfig,
    ) -> QKV[Array]:
        """The gradients of `inputs`: one pass for the queries, and one for the keys and values."""
        query, key, value = map(zero_non_finite, _group_heads(inputs))
        delta = (output.astype(lse.dtype) * d_output.astype(lse.dtype)).sum(axis=-1)
        lse, delta = (x.reshape(query.shape[:-1]) for x in (lse, delta))
        d_output = d_output.reshape(query.shape)
        queries = query, zero_non_finite(d_output), lse + flag_non_finite(d_output), delta

        def recompute(queries: Any, keys: Any, visible: Array) -> tuple[Array, Array]:
            query, d_output, lse, delta = queries
            logits = _multiply("qhgw,khw->qhgk", query, keys[0]) * config.scale - lse[..., None]
            p = jnp.exp(jnp.where(visible[:, None, None], logits, -jnp.inf))
            d_p = _multiply("qhgw,khw->qhgk", d_output, keys[1]) - delta[..., None]
            d_logits = p * jnp.where(visible[:, None, None], d_p, 0) * config.scale
            return p.astype(query.dtype), d_logits.astype(query.dtype)

        def add_dq(dq: Array, queries: Any, keys: Any, visible: Array) -> Array:
            return dq + _multiply("qhgk,khw->qhgw", recompute(queries, keys, visible)[1], keys[0])

        def add_dkv(dkv: Any, keys: Any, queries: Any, visible: Array) -> tuple[Array, Array]:
            p, d_logits = recompute(queries, keys, visible.T)
            dk = dkv[0] + _multiply("qhgk,qhgw->khw", d_logits, queries[0])
            return dk, dkv[1] + _multiply("qhgk,qhgw->khw", p, queries[1])

        def finish(carry: Any, _: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(query.dtype), carry)

        dq, dk = (jnp.zeros(x.shape[1:], lse.dtype) for x in (query, key))
        keys, window = (key, value), config.window
        dq = self._reduce_tiles(indices, window, queries, keys, dq, add_dq, finish)
        dkv = self._reduce_tiles(
            indices, window.transpose(), keys, queries, (dk, dk), add_dkv, finish
        )
        return QKV(dq.reshape(inputs.query.shape), *dkv)

    def _reduce_tiles(
        self,
        segments: Segments,
        window: Window,
        resident: Any,
        streamed: Any,
        initial: Any,
        update: Callable[[Any, Any, Any, Array], Any],
        finish: Callable[[Any, Any], Any],
    ) -> Any:
        """Returns `finish(carry, resident_tile)` for each tile, as arrays `[R, ...]`.

        Each row's carry starts as `initial`. For each tile of the streamed rows in `window`, it
        becomes `update(carry, resident_tile, streamed_tile, visible [resident, streamed])`.
        """
        row_count = len(resident[0])
        tile_rows, batch_size = _choose_tiling(resident[0], streamed[0])
        padding = -row_count % (batch_size * tile_rows)

        def split_tiles(x: Array) -> Array:
            padded = jnp.pad(x, [(0, padding), *[(0, 0)] * (x.ndim - 1)])
            return padded.reshape(-1, batch_size, tile_rows, *x.shape[1:])

        def reduce_batch(batch: Any) -> Any:
            tiles, starts, ends = batch
            origins = jnp.where(starts < ends, starts, row_count).min(axis=1)
            count = -(-(ends.max(axis=1) - origins).max() // tile_rows)

            def visit(i: Array, carry: Any) -> Any:
                rows = origins[:, None] + i * tile_rows + jnp.arange(tile_rows, dtype=jnp.int32)
                visible = (starts[..., None] <= rows[:, None]) & (rows[:, None] < ends[..., None])
                loaded = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), streamed)
                return jax.vmap(update)(carry, tiles, loaded, visible)

            @jax.checkpoint
            def visit_if_needed(i: Array, carry: Any) -> Any:
                return lax.cond(i < count, visit, lambda _, carry: carry, i, carry)

            carry = jax.tree.map(lambda x: lax.broadcast(x, starts.shape), initial)
            carry = jax.tree.map(lambda x: cast_to_varying([x, tiles[0]])[0], carry)
            if self.static_loops:
                return finish(lax.fori_loop(0, max_count, visit_if_needed, carry), tiles)
            return finish(lax.fori_loop(0, count, visit, carry), tiles)

        max_count = -(-row_count // tile_rows)
        ranges = _compute_visible_ranges(segments, window, row_count)
        batches = jax.tree.map(split_tiles, (resident, *ranges))
        results = lax.map(jax.checkpoint(reduce_batch), batches)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 3)[:row_count], results)


def zero_non_finite(x: Array) -> Array:
    """A masked key has weight 0, but 0 times NaN or infinity would still reach the query."""
    return jnp.where(jnp.isfinite(x), x, 0)


def flag_non_finite(*heads: Array) -> Array:
    """For arrays `[..., W]`: NaN where `zero_non_finite` changes any of them, and otherwise 0."""
    is_finite = jnp.stack([jnp.isfinite(x).all(axis=-1) for x in heads]).all(axis=0)
    return jnp.where(is_finite, 0, jnp.nan).astype(get_accumulator_dtype(heads[0].dtype))


def _group_heads(qkv: QKV[Array]) -> QKV[Array]:
    """Reshapes the queries to `[R, M, N / M, W]`."""
    (row_count, head_count, width), kv_head_count = qkv.query.shape, qkv.key.shape[1]
    shape = row_count, kv_head_count, head_count // kv_head_count, width
    return qkv._replace(query=qkv.query.reshape(shape))


def _compute_visible_ranges(
    segments: Segments, window: Window, row_count: int
) -> tuple[Array, Array]:
    """The first row that each row sees, and the end. Both are 0 for padding."""
    rows = jnp.arange(row_count, dtype=jnp.int32)
    segment_ends = jnp.cumsum(segments.sizes, dtype=jnp.int32)
    segment = jnp.searchsorted(segment_ends, rows, side="right", method="scan_unrolled")
    ends = segment_ends[segment]
    starts = ends - segments.sizes[segment]
    if window.left is not None:
        starts = jnp.maximum(starts, rows - window.left)
    if window.right is not None:
        ends = jnp.minimum(ends, rows + window.right + 1)
    is_padding = segments.is_padding[segment]
    return jnp.where(is_padding, 0, starts), jnp.where(is_padding, 0, ends)


def _choose_tiling(resident: Array, streamed: Array) -> tuple[int, int]:
    """Returns the rows in a tile, and the tiles that run at once."""
    tile_rows = min(TILE_ROWS, len(resident))
    if jax.default_backend() == "cpu":
        return tile_rows, 1
    head_count = max(x[0].size // x.shape[-1] for x in (resident, streamed))
    tile_count = -(-len(resident) // tile_rows)
    batch_count = -(-tile_count * head_count * tile_rows**2 // MAX_LOGITS)
    return tile_rows, -(-tile_count // batch_count)


def _multiply(subscripts: str, a: Array, b: Array) -> Array:
    return multiply_in_accumulator_dtype(functools.partial(jnp.einsum, subscripts), a, b)
