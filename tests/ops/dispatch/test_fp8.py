import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests import oracle
from tests.ops.helpers import assert_same_bits, compute_value_and_gradients, sample_normal

pytestmark = pytest.mark.usefixtures("optimized_compilation")

IDS = np.array([[2, 0], [-1, -1], [1, 2], [0, 0], [2, 1]])


@pytest.mark.parametrize(
    ("dtype", "block_size", "blocks", "tolerance"),
    [(jnp.float8_e4m3fn, None, 1, 0.04), (jnp.float8_e5m2, 32, 4, 0.08)],
)
def test_each_row_keeps_its_precision_at_any_magnitude(dtype, block_size, blocks, tolerance):
    x = sample_normal(np.random.default_rng(0), 4, 100) * np.float32([[1e-20], [1], [1e20], [0]])
    q = jax.jit(functools.partial(jmoe.quantize, dtype=dtype, block_size=block_size))(x)
    assert (q.data.dtype, q.scales.shape) == (dtype, (4, blocks))
    oracle.assert_close(list(np.asarray(q.dequantize(jnp.float32))), list(x), tolerance)


def test_an_outlier_only_coarsens_its_own_block():
    x = sample_normal(np.random.default_rng(0), 64)
    x[0] = 1e8
    values = jax.jit(lambda x: jmoe.quantize(x, block_size=32).dequantize(jnp.float32))(x)
    oracle.assert_close(values[32:], x[32:], 0.04)


@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, jnp.int4, jnp.float8_e4m3fn])
@pytest.mark.parametrize(
    ("scale_shape", "block_size", "repeats"),
    [
        ((2,), 1, (1, 3, 5)),
        ((2, 3), 1, (1, 1, 5)),
        ((2, 3, 2), 4, (1, 1, 4)),
        ((2, 2, 2), (2, 3), (1, 2, 3)),
    ],
)
def test_quantized_holds_4_bit_values_and_block_scales(dtype, scale_shape, block_size, repeats):
    data = np.random.default_rng(0).integers(-4, 5, (2, 3, 5)).astype(np.float32)
    scales = np.exp2(np.arange(np.prod(scale_shape), dtype=np.float32)).reshape(scale_shape)
    quantized = jmoe.Quantized(data.astype(dtype), scales.astype(jnp.float8_e8m0fnu), block_size)
    expanded = np.kron(scales.reshape((*scale_shape, 1, 1)[:3]), np.ones(repeats))[:, :3, :5]
    np.testing.assert_array_equal(
        jax.jit(lambda q: q.dequantize(np.float32))(quantized), data * expanded
    )


def test_move_in_fp8_rounds_values_and_not_gradients(implementation):
    rng = np.random.default_rng(0)
    x, d_rows = (
        sample_normal(rng, 5, 256, dtype="bfloat16"),
        sample_normal(rng, 10, 256, dtype="bfloat16"),
    )
    x[1] = np.nan  # It has no expert.
    d_rows *= 2.0**-30  # FP8 would flush these to zero.

    def move(tree):
        order = jmoe.Permutation.from_indices(IDS, 3)
        return jmoe.permute(tree, order, implementation=implementation)

    rows, (dx,) = compute_value_and_gradients(
        lambda x: jmoe.move_in_fp8(move, x, block_size=128), d_rows, x
    )
    exact_rows, (exact_dx,) = compute_value_and_gradients(move, d_rows, x)
    assert 0.01 < oracle.compute_relative_error(rows, exact_rows) < 0.04
    assert_same_bits(
        rows, jax.jit(lambda x: move(jmoe.quantize(x, block_size=128)).dequantize())(x)
    )
    assert_same_bits(dx, exact_dx)


def test_the_forward_pass_gathers_only_fp8_and_scales():
    order = jax.jit(lambda: jmoe.Permutation.from_indices(IDS, 3))()
    forward = jax.jit(
        lambda x, order: jmoe.move_in_fp8(lambda a: jmoe.permute(a, order, implementation="xla"), x)
    )
    compiled = forward.lower(np.ones((5, 256), jnp.bfloat16), order).compile().as_text()
    gathered = {
        line.split(" = ")[1].split("[")[0] for line in compiled.splitlines() if " gather(" in line
    }
    assert gathered == {"u8", "f32"}
