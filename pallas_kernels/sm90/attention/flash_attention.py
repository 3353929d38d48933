"""FlashAttention on consecutive segments of rows: the forward, dQ and dK/dV kernels.

Queries are `[R, N, W]`, and keys and values `[R, M, W]`, where M divides N. W is a multiple of 8,
up to 256. The backward pass recomputes the probabilities in each of its two kernels, so that no
gradient is summed across CTAs.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.attention_operands import QKV, AttentionConfig, Segments
from pallas_kernels.sm90.attention.consumer import PER_ROW, Chunks, Consumer, StreamedTile
from pallas_kernels.sm90.attention.mainloop import run_attention
from pallas_kernels.sm90.attention.rotary import Rotation
from pallas_kernels.sm90.attention.spec import AttentionSpec, Operands, Tiling
from pallas_kernels.sm90.instructions.fragment_layouts import (
    MMA_M,
    WGMMA,
    broadcast_per_row,
    load_per_column,
)
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS

LOG2_E = math.log2(math.e)  # The kernels compute in base 2, since the GPU has `ex2`.
MAX_FUSED_DKV_WIDTH = 128  # Wider heads' dK and dV do not fit in the registers together.
_WIDE = Tiling(1, 64, resident_stages=1)
# By the number of chunks in a head. Three consumers hide more latency, but have fewer registers.
FORWARD_TILINGS = {1: Tiling(3, 128), 2: Tiling(2, 128), 3: _WIDE, 4: _WIDE}
DQ_TILINGS = {1: Tiling(3, 64), 2: Tiling(2, 64), 3: _WIDE, 4: _WIDE}
DKV_TILINGS = {1: Tiling(3, 64), 2: Tiling(2, 64), 3: _WIDE, 4: _WIDE}


@functools.partial(jax.jit, static_argnames="config")
def run_forward(qkv: QKV[Array], segments: Segments, config: AttentionConfig) -> tuple[Array, Any]:
    """Returns the output `[R, N, W]`, and the log-sum-exp of the logits, float32 `[R, N]`."""
    scale, dtype = config.scale * LOG2_E, qkv.query.dtype

    def compute_tile(consumer: Consumer, _: None, outputs: Sequence[Ref]) -> None:
        [queries] = consumer.resident

        def update_softmax(streamed: StreamedTile, carry: Any) -> Any:
            (chunks, maximum, total), (keys, values) = carry, streamed.matrices
            [logits] = _add_scores(_zeros(1, spec.tiling.tile_n), [queries], [keys])
            logits = streamed.mask(logits)
            new_maximum = jnp.maximum(maximum, logits.max(axis=1) * scale)
            p = jnp.exp2(logits * scale - broadcast_per_row(new_maximum, logits.shape[1]))
            correction = jnp.exp2(maximum - new_maximum)
            total = total * correction + p.sum(axis=1)
            chunks = _accumulate(_scale_rows(chunks, correction), [p.astype(dtype)], [values])
            return chunks, new_maximum, total

        # The initial maximum is finite, since a row may see nothing in its first iteration.
        maximum, total = (plgpu.layout_cast(jnp.full(MMA_M, x), PER_ROW) for x in (-3e38, 0.0))
        initial = _zeros(len(queries)), maximum, total
        chunks, maximum, total = consumer.reduce(update_softmax, initial)
        is_empty = total == 0
        total = jnp.where(is_empty, 1.0, total)
        lse = jnp.where(is_empty, 0.0, maximum / LOG2_E + jnp.log(total))
        consumer.store_per_row(outputs[1], lse)
        consumer.store(outputs[:1], [_scale_rows(chunks, 1 / total)])

    operands = Operands((qkv.query,), (qkv.key, qkv.value))
    spec = AttentionSpec("attention_forward", FORWARD_TILINGS[operands.chunk_count], config.window)
    row_count, head_count, _ = qkv.query.shape
    shapes = [_get_shape(qkv.query), jax.ShapeDtypeStruct((head_count, row_count), jnp.float32)]
    output, lse = run_attention(spec, segments, operands, compute_tile, None, shapes)
    return output, lse.T


@functools.partial(jax.jit, static_argnames="config")
def run_backward(
    d_output: Array,
    qkv: QKV[Array],
    segments: Segments,
    output: Array,
    lse: Array,
    config: AttentionConfig,
    rotation: Rotation | None = None,
) -> QKV[Array]:
    """The gradients of `qkv`. With a `rotation`, those of the queries and keys before it."""
    delta = (output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(axis=2)
    statistics = -lse.T / config.scale, -delta.T
    arguments = d_output, qkv, segments, statistics, config, rotation and rotation.invert()
    if qkv.key.shape[2] <= MAX_FUSED_DKV_WIDTH:
        return QKV(_compute_dq(*arguments), *_compute_dkv(*arguments, "kv"))
    return QKV(
        _compute_dq(*arguments), *_compute_dkv(*arguments, "k"), *_compute_dkv(*arguments, "v")
    )


def _compute_dq(
    d_output: Array,
    qkv: QKV[Array],
    segments: Segments,
    statistics: tuple[Array, Array],
    config: AttentionConfig,
    rotation: Rotation | None,
) -> Array:
    def compute_tile(consumer: Consumer, inputs: Any, output: Ref) -> None:
        statistics, rotation = inputs
        per_row = [consumer.load_per_row(x, consumer.tile.head) for x in statistics]

        def add_gradient(streamed: StreamedTile, chunks: list[Array]) -> list[Array]:
            offsets = [broadcast_per_row(x, spec.tiling.tile_n) for x in per_row]
            _, d_logits = _recompute_softmax(consumer, streamed, offsets, config)
            return _accumulate(chunks, [d_logits], streamed.matrices[:1])

        chunks = consumer.reduce(add_gradient, _zeros(operands.chunk_count))
        consumer.store([output], [_finish_gradient(consumer, chunks, config, rotation)])

    operands = Operands((qkv.query, d_output), (qkv.key, qkv.value))
    spec = AttentionSpec("attention_dq", DQ_TILINGS[operands.chunk_count], config.window)
    inputs = statistics, rotation
    return run_attention(spec, segments, operands, compute_tile, inputs, _get_shape(qkv.query))


def _compute_dkv(
    d_output: Array,
    qkv: QKV[Array],
    segments: Segments,
    statistics: tuple[Array, Array],
    config: AttentionConfig,
    rotation: Rotation | None,
    results: Literal["kv", "k", "v"],
) -> list[Array]:
    """Logits are transposed here: a row is a key, and a column a query."""
    selected = ["kv".index(result) for result in results]

    def compute_tile(consumer: Consumer, rotation: Rotation | None, outputs: list[Ref]) -> None:
        def add_gradients(streamed: StreamedTile, chunks: list[Array]) -> list[Array]:
            offsets = [load_per_column(x, 0, spec.tiling.tile_n) for x in streamed.vectors]
            p, d_logits = _recompute_softmax(consumer, streamed, offsets, config)
            lhs = [(d_logits, p)[i] for i in selected]
            return _accumulate(chunks, lhs, [streamed.matrices[i] for i in selected])

        count = operands.chunk_count
        chunks = consumer.reduce(add_gradients, _zeros(len(selected) * count))
        gradients = [chunks[start : start + count] for start in range(0, len(chunks), count)]
        if "k" in results:
            gradients[0] = _finish_gradient(consumer, gradients[0], config, rotation)
        consumer.store(outputs, gradients)

    operands = Operands((qkv.key, qkv.value), (qkv.query, d_output), statistics)
    tiling, group_size = DKV_TILINGS[operands.chunk_count], qkv.query.shape[1] // qkv.key.shape[1]
    spec = AttentionSpec(f"attention_d{results}", tiling, config.window.transpose(), group_size)
    shapes = [_get_shape(qkv.key)] * len(selected)
    return run_attention(spec, segments, operands, compute_tile, rotation, shapes)


def _recompute_softmax(
    consumer: Consumer, streamed: StreamedTile, offsets: list[Array], config: AttentionConfig
) -> tuple[Array, Array]:
    """Returns the probabilities P and the gradient of the scaled logits, P * (dP - delta).

    The accumulators start at `offsets`, so subtracting those takes no extra registers.
    """
    logits, d_p = _add_scores(offsets, consumer.resident, streamed.matrices)
    p = jnp.exp2(streamed.mask(logits) * (config.scale * LOG2_E))
    dtype = streamed.matrices[0][0].dtype
    return p.astype(dtype), (p * d_p).astype(dtype)


def _finish_gradient(
    consumer: Consumer, chunks: list[Array], config: AttentionConfig, rotation: Rotation | None
) -> list[Array]:
    """Applies the logits' scale, and any `rotation`, to dQ or dK."""
    head = jnp.concatenate(chunks, axis=1) * config.scale
    if rotation is not None:
        head = rotation.apply(head, consumer.load_per_row(rotation.positions, 0))
    return [head[:, i : i + SWIZZLE_ELEMENTS] for i in range(0, head.shape[1], SWIZZLE_ELEMENTS)]


def _add_scores(totals: list[Array], lhs: Sequence[Chunks], rhs: Sequence[Chunks]) -> list[Array]:
    """Adds `a @ b.T` to each of `totals`, for heads `a` and `b` in SMEM."""
    products = [
        [(a_chunk, b_chunk.transpose((1, 0))) for a_chunk, b_chunk in zip(a, b, strict=True)]
        for a, b in zip(lhs, rhs, strict=True)
    ]
    return _run_wgmmas(totals, products)


def _accumulate(totals: list[Array], lhs: Sequence[Array], rhs: Sequence[Chunks]) -> list[Array]:
    """Adds the chunks of `a @ b` to `totals`, for each `a` in registers and head `b` in SMEM."""
    return _run_wgmmas(totals, [[(a, c)] for a, b in zip(lhs, rhs, strict=True) for c in b])


def _run_wgmmas(totals: list[Array], products: list[list[tuple[Any, Ref]]]) -> list[Array]:
    """Issues all the WGMMAs of each total, and then waits once."""

    def issue(accumulators: list[Ref]) -> None:
        for accumulator, terms in zip(accumulators, products, strict=True):
            for a, b in terms:
                plgpu.wgmma(accumulator, a, b)

    return list(pl.run_state(issue)([plgpu.ACC.init(total) for total in totals]))


def _scale_rows(chunks: list[Array], factors: Array) -> list[Array]:
    return [chunk * broadcast_per_row(factors, SWIZZLE_ELEMENTS) for chunk in chunks]


def _zeros(count: int, width: int = SWIZZLE_ELEMENTS) -> list[Array]:
    return [plgpu.layout_cast(jnp.zeros((MMA_M, width)), WGMMA)] * count


def _get_shape(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
