"""The branches of the portable grouped matmul for a TPU, and for few rows on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.ops.matmul import ragged_dot
from jmoe.ops.matmul.api import multiply_groups
from tests import oracle
from tests.ops.helpers import (
    TOLERANCES,
    assert_same_bits,
    compute_value_and_gradients,
    sample_normal,
)

pytestmark = [
    pytest.mark.usefixtures("optimized_compilation"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="These check the CPU's programs."),
]


@pytest.mark.parametrize(("platform", "expected_count"), [("tpu", 3), ("cuda", 0), ("cpu", 0)])
def test_only_a_tpu_uses_ragged_dot(platform, expected_count):
    def loss(rows, kernels, sizes):
        return jnp.sum(jmoe.grouped_matmul(rows, kernels, sizes) ** 2)

    operands = np.ones((64, 8), jnp.bfloat16), np.ones((4, 8, 16), jnp.bfloat16), np.full(4, 9)
    traced = jax.jit(jax.grad(loss, (0, 1))).trace(*operands)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count('chlo.ragged_dot"') == expected_count
    assert ("stablehlo.while" in text) == (platform != "tpu")


@pytest.mark.parametrize(
    ("sizes", "dtype"), [([5, 0, 9, 0], "float32"), ([0, 0, 0, 0], "float32"), ([0, 20], "float16")]
)
def test_the_tpu_branch_matches_the_oracle(sizes, dtype):
    rng, sizes = np.random.default_rng(0), np.array(sizes, np.int32)
    rows, d_out = (sample_normal(rng, 20, width, dtype=dtype) for width in (6, 10))
    kernels = sample_normal(rng, len(sizes), 6, 10, dtype=dtype)
    rows[sizes.sum() :] = d_out[sizes.sum() :] = np.nan

    @jax.jit
    def compute_products(rows, kernels, d_out, sizes):
        return (
            ragged_dot.grouped_matmul(rows, kernels, sizes, transpose_weights=False),
            ragged_dot.grouped_matmul(d_out, kernels, sizes, transpose_weights=True),
            ragged_dot.grouped_matmul_wgrad(rows, d_out, sizes),
        )

    out, d_rows, d_kernels = jax.device_get(compute_products(rows, kernels, d_out, sizes))
    formula = functools.partial(oracle.grouped_matmul, group_sizes=sizes)
    gradients = oracle.compute_gradients(formula, d_out, rows, kernels)
    expected = oracle.evaluate(formula, rows, kernels), *gradients
    oracle.assert_close((out, d_rows, d_kernels), expected, TOLERANCES[dtype])
    assert out.dtype == d_rows.dtype == d_kernels.dtype == dtype
    assert not (out[sizes.sum() :].any() or d_kernels[sizes == 0].any())


@pytest.mark.parametrize(("inner", "dtype"), [(24, "bfloat16"), (8, "float32"), (16, "float16")])
def test_few_rows_match_the_oracle(inner, dtype):
    rng, sizes = np.random.default_rng(0), np.array([0, 3, 0, 1, 2, 0])
    rows = sample_normal(rng, 8, inner, dtype=dtype)
    kernels = sample_normal(rng, len(sizes), inner, 10, dtype=dtype)
    rows[sizes.sum() :] = kernels[sizes == 0] = np.nan
    out = np.asarray(jax.jit(jmoe.grouped_matmul)(rows, kernels, sizes))
    formula = functools.partial(oracle.grouped_matmul, group_sizes=sizes)
    oracle.assert_close(out, oracle.evaluate(formula, rows, kernels), TOLERANCES[dtype])
    assert out.dtype == dtype and not out[sizes.sum() :].any()


@pytest.mark.parametrize("row_count", [4, 20])
def test_casting_each_kernel_equals_casting_the_stack(row_count):
    rng, sizes = np.random.default_rng(0), np.array([1, 0, row_count - 2], np.int32)
    rows, d_out = sample_normal(rng, 2, row_count, 8, dtype="bfloat16")
    kernels = sample_normal(rng, 3, 8, 8)
    multiply = functools.partial(multiply_groups, groups=sizes, implementation=None)
    y, (d_rows, d_kernels) = compute_value_and_gradients(multiply, d_out, rows, kernels)
    expected = compute_value_and_gradients(multiply, d_out, rows, kernels.astype(jnp.bfloat16))
    assert_same_bits(y, expected[0])
    assert_same_bits(d_rows, expected[1][0])
    assert_same_bits(d_kernels, expected[1][1].astype(np.float32))


@pytest.mark.parametrize(
    ("token_count", "param_dtype", "dtype", "max_kernel_count"),
    [
        (1, jnp.bfloat16, jnp.bfloat16, 1),
        (1, jnp.float32, jnp.bfloat16, 1),
        (1, jnp.bfloat16, jnp.float32, 1),
        (80, jnp.bfloat16, jnp.bfloat16, 4),
    ],
)
def test_few_tokens_copy_no_stack_of_kernels(token_count, param_dtype, dtype, max_kernel_count):
    options = {"dtype": dtype, "param_dtype": param_dtype}
    experts = nnx.eval_shape(lambda: jmoe.MLPExperts(512, 512, 32, **options, rngs=nnx.Rngs(0)))
    x, expert_ids = np.ones((token_count, 512), dtype), np.zeros((token_count, 2), np.int32)
    lowered = jax.jit(jmoe.MLPExperts.__call__).lower(experts, x, expert_ids, x[:, :2])
    kernel_bytes = 512 * 512 * 4
    assert lowered.compile().memory_analysis().temp_size_in_bytes < max_kernel_count * kernel_bytes
