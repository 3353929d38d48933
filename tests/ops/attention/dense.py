"""A NumPy float64 oracle for `segment_attention`, and the checks that every back end shares."""

import jax
import numpy as np

import jmoe
from tests import oracle

TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def sample_operands(row_count, head_count, kv_head_count, head_dim, dtype, seed=0):
    """q, k, v and the output's cotangent."""
    rng, head_counts = np.random.default_rng(seed), (head_count, kv_head_count)
    shapes = [(row_count, head_counts[i], head_dim) for i in (0, 1, 1, 0)]
    return [rng.normal(size=shape).astype(jax.numpy.dtype(dtype)) for shape in shapes]


def make_attention_vjp(**options):
    """Returns `f(q, k, v, d_output, sizes) -> [output, dq, dk, dv]`."""

    def attend(q, k, v, d_output, sizes):
        output, pullback = jax.vjp(
            lambda *qkv: jmoe.segment_attention(*qkv, sizes, **options), q, k, v
        )
        return [output, *pullback(d_output)]

    return attend


def compute_expected(q, k, v, d_output, sizes, *, causal, sliding_window=None):
    """The same results, one segment and one head at a time."""
    q, k, v, d_output = map(oracle.to_float64, (q, k, v, d_output))
    output, dq, dk, dv = map(np.zeros_like, (q, q, k, v))
    scale, ends = q.shape[2] ** -0.5, np.cumsum(sizes)
    for start, end in zip(ends - sizes, ends, strict=True):
        distances = np.arange(start, end)[:, None] - np.arange(start, end)
        visible = (abs(distances) < (sliding_window or np.inf)) & ((distances >= 0) | (not causal))
        for head in range(q.shape[1]):
            i, j = np.s_[start:end, head], np.s_[start:end, head * k.shape[1] // q.shape[1]]
            p = np.exp(q[i] @ k[j].T * scale) * visible
            p /= p.sum(axis=1, keepdims=True)
            output[i], d_p = p @ v[j], d_output[i] @ v[j].T
            d_logits = p * (d_p - (p * d_p).sum(axis=1, keepdims=True)) * scale
            dq[i] = d_logits @ k[j]
            dk[j] += d_logits.T @ q[i]
            dv[j] += p.T @ d_output[i]
    return [output, dq, dk, dv]


def check_against_oracle(attend, operands, sizes, poisoned_segment=None, **options):
    """Padding holds NaN, as does all of `poisoned_segment`, and neither may reach another row."""
    sizes = np.asarray(sizes, np.int32)
    segments = np.searchsorted(np.cumsum(sizes), np.arange(len(operands[0])), side="right")
    is_padding, is_poisoned = segments == len(sizes), segments == poisoned_segment
    expected = compute_expected(*operands, sizes, **options)
    operands = [x.copy() for x in operands]
    for x in operands:
        x[is_padding | is_poisoned] = np.nan
    for actual, values in zip(
        map(oracle.to_float64, attend(*operands, sizes)), expected, strict=True
    ):
        assert np.isnan(actual[is_poisoned]).all() and not actual[is_padding].any()
        tolerance = TOLERANCES[operands[0].dtype.name]
        oracle.assert_close(actual[~is_poisoned], values[~is_poisoned], tolerance)
