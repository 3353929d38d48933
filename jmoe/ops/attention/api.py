"""The public attention on segments of rows."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.core.backend import Implementation
from jmoe.core.eager import compile_eager_calls
from jmoe.ops.attention.primitives import BACKENDS, attention
from jmoe.ops.common.chunks import clip_sizes
from pallas_kernels.interface.attention_operands import (
    HEAD_DIM_ALIGNMENT,
    QKV,
    AttentionConfig,
    Segments,
    Window,
)


@compile_eager_calls
def segment_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    segment_sizes: ArrayLike,
    *,
    causal: bool,
    sliding_window: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Variable-length self-attention: each row attends to the rows of its own segment.

    Logits are scaled by 1 / sqrt(W). Nothing crosses a segment's boundary, not even NaN, and the
    gradients are deterministic.

    Args:
        q: `[R, N, W]`, with N heads of width W. Rows past the last segment give zero, and may hold
            anything.
        k: `[R, M, W]`. M divides N, and fewer heads give grouped-query attention.
        v: `[R, M, W]`.
        segment_sizes: integers `[S]`, the rows in each consecutive segment. A negative size counts
            as 0, and segments stop at row R.
        causal: whether a row attends only to itself and to earlier rows.
        sliding_window: if given, a row attends only to rows that are fewer than this many away.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[R, N, W]`, in the dtype that `q`, `k` and `v` promote to.

    Example:
        >>> v = jnp.array([1.0, 3.0, 5.0, 7.0]).reshape(4, 1, 1)
        >>> jmoe.segment_attention(0 * v, v, v, jnp.array([2, 1]), causal=True).ravel().tolist()
        [1.0, 2.0, 5.0, 0.0]
    """
    qkv = QKV(*map(validation.as_floats, "qkv", (q, k, v)))
    sizes = validation.as_integers("segment_sizes", segment_sizes)
    _check_shapes(qkv, sizes)
    (row_count, _, head_dim), dtype = qkv.query.shape, jnp.result_type(*qkv)
    config = AttentionConfig(make_window(causal, sliding_window), head_dim)
    sizes = clip_sizes(sizes, row_count)
    sizes = jnp.append(sizes, row_count - sizes.sum(dtype=jnp.int32))
    segments = Segments(sizes, jnp.arange(len(sizes)) == len(sizes) - 1)
    return attend_in_segments(
        QKV(*(x.astype(dtype) for x in qkv)), segments, config, implementation
    )


@jax.named_scope("segment_attention")
def attend_in_segments(
    qkv: QKV[jax.Array], segments: Segments, config: AttentionConfig, implementation: Implementation
) -> jax.Array:
    """`segment_attention` for validated arguments of one dtype."""
    if qkv.query.size == 0:
        return qkv.query
    padding = -config.head_dim % HEAD_DIM_ALIGNMENT
    if padding and BACKENDS.expect_pallas(implementation, qkv.query.dtype):
        qkv = QKV(*(jnp.pad(x, ((0, 0), (0, 0), (0, padding))) for x in qkv))
    output = attention(qkv, segments, config=config, implementation=implementation)
    return output[..., : config.head_dim]


def make_window(causal: bool, sliding_window: int | None) -> Window:
    """Validates the two options."""
    validation.check_option("causal", causal, (True, False))
    if sliding_window is None:
        return Window(None, 0 if causal else None)
    validation.check_size("sliding_window", sliding_window)
    distance = min(int(sliding_window) - 1, 2**30)  # Adding a row index must not overflow.
    return Window(distance, 0 if causal else distance)


def _check_shapes(qkv: QKV[jax.Array], segment_sizes: jax.Array) -> None:
    validation.check_rank("q", qkv.query, "R", "N", "W")
    validation.check_rank("k", qkv.key, "R", "M", "W")
    validation.check_rank("segment_sizes", segment_sizes, "S")
    (row_count, head_count, head_dim), kv_head_count = qkv.query.shape, qkv.key.shape[1]
    validation.check_shape("k", qkv.key, (row_count, kv_head_count, head_dim), "to match q")
    validation.check_shape("v", qkv.value, qkv.key.shape, "like k")
    validation.check_row_count("q", row_count)
    if not kv_head_count or head_count % kv_head_count:
        raise ValueError(f"k's {kv_head_count} heads must divide q's {head_count} heads.")
