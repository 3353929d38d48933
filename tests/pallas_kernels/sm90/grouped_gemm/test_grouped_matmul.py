import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.sm90.grouped_gemm.grouped_matmul import grouped_matmul, grouped_matmul_wgrad
from tests import oracle
from tests.pallas_kernels.inputs import TOLERANCE, sample_normal

CASES = pytest.mark.parametrize(
    ("sizes", "padding_rows", "k_size", "width", "dtype"),
    [
        ([1, 255, 257, 7], 0, 320, 64, jnp.bfloat16),
        ([0, 3, 0, 5, 0], 8, 72, 300, jnp.float16),
        ([0, 0], 3, 64, 256, jnp.bfloat16),
    ],
)


def make_nan_padded_rows(seed, sizes, padding_rows, width, dtype):
    is_padding = np.arange(sum(sizes) + padding_rows)[:, None] >= sum(sizes)
    return sample_normal(seed, (len(is_padding), width), dtype, nan_where=is_padding)


@CASES
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_matmul(run, sizes, padding_rows, k_size, width, dtype, transposed):
    rows = make_nan_padded_rows(0, sizes, padding_rows, k_size, dtype)
    weights = sample_normal(1, (len(sizes), k_size, width), dtype)
    multiply = functools.partial(grouped_matmul, transpose_weights=transposed)
    out = run(multiply, rows, weights.mT if transposed else weights, np.int32(sizes))
    expected = oracle.evaluate(lambda *a: oracle.grouped_matmul(*a, sizes), rows, weights)
    oracle.assert_close(out, expected, TOLERANCE[dtype])
    assert not out[sum(sizes) :].any()


@CASES
def test_wgrad(run, sizes, padding_rows, k_size, width, dtype):
    rows = make_nan_padded_rows(0, sizes, padding_rows, k_size, dtype)
    cotangents = make_nan_padded_rows(1, sizes, padding_rows, width, dtype)
    gradients = run(grouped_matmul_wgrad, rows, cotangents, np.int32(sizes))
    for gradient, end, size in zip(gradients, np.cumsum(sizes), sizes, strict=True):
        a, b = (oracle.to_float64(m)[end - size : end] for m in (rows, cotangents))
        oracle.assert_close(gradient, a.T @ b, TOLERANCE[dtype])
