import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests import oracle
from tests.ops.helpers import (
    TOLERANCES,
    assert_same_bits,
    compute_value_and_gradients,
    measure_temporary_bytes,
    sample_normal,
    skip_unless_matmul_runs,
)

pytestmark = pytest.mark.usefixtures("optimized_compilation")


def check_matmul(sizes, num_rows, inner, outer, dtype, implementation):
    """Compares the product and its gradients with the oracle. Padding rows hold NaN."""
    skip_unless_matmul_runs(implementation, dtype)
    rng, sizes = np.random.default_rng(0), np.array(sizes)
    rows, d_out = (sample_normal(rng, num_rows, width, dtype=dtype) for width in (inner, outer))
    kernels = sample_normal(rng, len(sizes), inner, outer, dtype=dtype)
    used_rows = sizes.sum()
    rows[used_rows:] = d_out[used_rows:] = kernels[sizes == 0] = np.nan

    matmul = functools.partial(
        jmoe.grouped_matmul, group_sizes=sizes, implementation=implementation
    )
    out, (d_rows, d_kernels) = compute_value_and_gradients(matmul, d_out, rows, kernels)
    formula = functools.partial(oracle.grouped_matmul, group_sizes=sizes)
    expected_d_rows, expected_d_kernels = oracle.compute_gradients(formula, d_out, rows, kernels)
    assert out.dtype == d_rows.dtype == d_kernels.dtype == dtype
    oracle.assert_close(
        (out, d_rows, list(d_kernels)),
        (oracle.evaluate(formula, rows, kernels), expected_d_rows, list(expected_d_kernels)),
        TOLERANCES[dtype],
    )
    assert not (out[used_rows:].any() or d_rows[used_rows:].any() or d_kernels[sizes == 0].any())


@pytest.mark.parametrize(
    ("sizes", "num_rows"),
    [
        ([8, 0, 8, 0], 16),
        ([0, 0, 16], 16),
        ([0, 0, 0], 16),
        ([3, 5], 16),
        ([1, 255, 257, 7], 520),
        ([1025, 1300], 2400),
        ([1], 1),
        ([0, 0], 0),
    ],
)
def test_empty_and_unaligned_groups(sizes, num_rows, implementation):
    check_matmul(sizes, num_rows, 24, 40, "bfloat16", implementation)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_match_the_oracle(seed, implementation):
    rng = np.random.default_rng(seed)
    sizes = rng.multinomial(rng.integers(1, 600), rng.dirichlet(np.full(rng.integers(1, 9), 0.4)))
    inner, outer = rng.choice([1, 7, 64, 100, 320], 2, replace=False)
    num_rows = sizes.sum() + seed % 2 * rng.integers(50)
    check_matmul(sizes, num_rows, inner, outer, list(TOLERANCES)[seed % 3], implementation)


@pytest.mark.parametrize(
    ("sizes", "clipped"),
    [
        (np.array([3, -2, 4, 0]), [3, 0, 4, 0]),
        (np.array([6, 6, 6, 6]), [6, 4, 0, 0]),
        (np.array([1, 2**31 - 1, 2**31 - 1, 5]), [1, 9, 0, 0]),
        (np.array([1, 2**32 - 1, 0, 0], np.uint32), [1, 9, 0, 0]),
        (np.array([2, 127, 127, -128], np.int8), [2, 8, 0, 0]),
    ],
)
def test_sizes_that_do_not_fit_are_clipped(sizes, clipped, implementation):
    rng = np.random.default_rng(0)
    operands = (
        sample_normal(rng, 10, 8, dtype="bfloat16"),
        sample_normal(rng, 4, 8, 16, dtype="bfloat16"),
    )
    matmul = functools.partial(jmoe.grouped_matmul, *operands, implementation=implementation)
    assert_same_bits(matmul(sizes), matmul(np.array(clipped)))


def test_kernel_gradients_accumulate_in_float32(implementation):
    rows = np.ones((2048, 8), jnp.bfloat16)
    rows[0] = 2**14  # Adding one tile of ones to this in bfloat16 would not change it.
    sizes = np.array([2048] + [0] * 63)
    _, (_, d_kernels) = compute_value_and_gradients(
        lambda *operands: jmoe.grouped_matmul(*operands, sizes, implementation=implementation),
        np.ones_like(rows),
        rows,
        np.ones((64, 8, 8), jnp.bfloat16),
    )
    assert (d_kernels[0] == 2**14 + 2048).all()


def test_mixed_dtypes_promote():
    out = jmoe.grouped_matmul(np.ones((2, 3), jnp.bfloat16), np.ones((1, 3, 1), np.float32), [2])
    assert_same_bits(out, np.full((2, 1), 3, np.float32))


def test_memory_does_not_grow_with_the_number_of_groups():
    def loss(rows, kernels, sizes):
        return jnp.sum(jmoe.grouped_matmul(rows, kernels, sizes, implementation="xla") ** 2)

    rows, kernels = np.ones((4096, 32), np.float32), np.ones((128, 32, 32), np.float32)
    assert (
        measure_temporary_bytes(jax.grad(loss, (0, 1)), rows, kernels, np.full(128, 32))
        < 6 * rows.nbytes
    )


def test_the_default_precision_at_the_call_is_used():
    def matmul(rows, kernels, precision):
        with jax.default_matmul_precision(precision):
            return jmoe.grouped_matmul(rows, kernels, [2], implementation="xla")

    for precision in ("highest", "default"):
        lowered = jax.jit(matmul, static_argnums=2).lower(
            np.ones((2, 3)), np.ones((1, 3, 4)), precision
        )
        assert ("HIGHEST" in lowered.as_text()) == (precision == "highest")
