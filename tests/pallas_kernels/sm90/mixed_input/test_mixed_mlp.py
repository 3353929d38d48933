"""The mixed-input kernels, against the oracle on the dequantized weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.ops.common.weight_formats import quantize_weights
from pallas_kernels.interface.mlp_operands import WeightOnlyKernels
from pallas_kernels.interface.quantization import E2M1, E4M3
from pallas_kernels.sm90.instructions import dequantize
from tests import oracle
from tests.conftest import ON_HOPPER
from tests.ops.mlp.adapters import make_adapters, run_adapted_mlp, run_merged_mlp
from tests.pallas_kernels.inputs import TOLERANCE, mark_extended
from tests.pallas_kernels.sm90.mlp.test_fused_mlp import BIASES, GATED, PLAIN, make_inputs

needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="The interpreter would take minutes.")
run_kernels = functools.partial(run_adapted_mlp, implementation="pallas")
FORMATS = {
    "mxfp4": jmoe.WeightFormat("mxfp4"),
    "int4": jmoe.WeightFormat("int4"),
    "nvfp4": jmoe.WeightFormat("nvfp4"),
    "block_fp8": jmoe.WeightFormat("block_fp8"),
    "nvfp4 divisor": jmoe.WeightFormat("nvfp4", global_divisor=True),
    "block_fp8 64": jmoe.WeightFormat("block_fp8", block_shape=(64, 64), scale_dtype="bfloat16"),
    "mxfp4 float32": jmoe.WeightFormat("mxfp4", scale_dtype="float32"),
    "int4 channel": jmoe.WeightFormat("int4", block_shape=(1, None), scale_dtype="float32"),
    "int4 asymmetric": jmoe.WeightFormat(
        "int4", block_shape=(1, 128), scale_dtype="float16", symmetric=False
    ),
    "block_fp8 e8m0": jmoe.WeightFormat(
        "block_fp8", block_shape=(24, 48), scale_dtype="float8_e8m0fnu"
    ),
}


def quantize_kernels(params, weight_format):
    """Returns the quantized parameters and their values. The empty expert 1 is all NaN."""

    def quantize(kernel, factor):
        [stored] = quantize_weights([kernel.mT], weight_format)
        for name in ("global_scales", "global_divisors"):  # Released ones are not powers of two.
            if (value := getattr(stored, name)) is not None:
                stored = dataclasses.replace(stored, **{name: value * factor})
        return stored

    @jax.jit
    def quantize_both(kernel, factor):
        stored = jax.lax.optimization_barrier(quantize(kernel, factor))  # XLA would elide FP8.
        with_nan = quantize(kernel.at[1].set(jnp.nan), factor)
        return WeightOnlyKernels(with_nan), stored.dequantize(jnp.float32).mT

    factors = {"gate": 0.7, "up": 1.3, "down": 1.1}
    pairs = {name: quantize_both(params[name], factors[name]) for name in GATED if name in params}
    return [params | {name: pair[i] for name, pair in pairs.items()} for i in range(2)]


def check_both_passes(run, format_name, sizes, names, ranks, **options):
    ids, dy, (x, weights, params) = make_inputs(sizes, names, jnp.bfloat16)
    adapters = make_adapters(params, ranks)
    quantized, dequantized = quantize_kernels(params, FORMATS[format_name])

    def run_both_passes(mlp, params, dy, *inputs):
        def call(x, weights, adapters):
            return mlp(ids, x, weights, params, adapters, **options)

        y, pullback = jax.vjp(call, *inputs)
        return y, pullback(dy)

    inputs = x, weights, adapters
    y, gradients = run(functools.partial(run_both_passes, run_kernels), quantized, dy, *inputs)
    reference = functools.partial(run_both_passes, run_merged_mlp)
    expected = oracle.evaluate(reference, dequantized, dy.at[0].set(0), *inputs)
    oracle.assert_close((y, gradients), expected, TOLERANCE[jnp.bfloat16] * (1.5 if ranks else 1))
    dx, d_weights, d_adapters = gradients
    zeros = y[0], dx[0], np.asarray(d_weights)[ids < 0], *(d[1] for d in d_adapters.values())
    assert not any(zero.any() for zero in zeros)


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12) and not ON_HOPPER,
    reason="This interpreter takes no WGMMA operand from registers.",
)
@pytest.mark.parametrize(
    ("format_name", "names", "ranks"),
    [("mxfp4", GATED + BIASES, {}), mark_extended("int4 asymmetric", PLAIN, dict(up=8, down=5))],
)
def test_both_passes_match_the_oracle(run, format_name, names, ranks):
    check_both_passes(run, format_name, (5, 2, 3, 96, 32, 64), names, ranks)


@needs_hopper
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    ("sizes", "names", "ranks"),
    [
        ((9, 2, 5, 352, 160, 200), GATED + BIASES, {}),
        ((700, 4, 5, 608, 288, 544), GATED, dict(gate=16, up=16, down=16)),
    ],
)
def test_every_format_matches_the_oracle(run, format_name, sizes, names, ranks):
    check_both_passes(run, format_name, sizes, names, ranks)


@needs_hopper
@pytest.mark.parametrize(
    ("format_name", "sizes", "names", "ranks", "options"),
    [
        ("mxfp4", (1500, 3, 7, 1056, 544, 1056), PLAIN, {}, {}),
        ("mxfp4", (200, 2, 4, 256, 96, 128), GATED, dict(up=100, down=72), {}),
        ("int4", (300, 2, 4, 288, 160, 96), GATED + BIASES, {}, dict(weight_inputs=True)),
        ("block_fp8", (7, 1, 4, 272, 144, 72), GATED, {}, dict(weight_inputs=True)),
    ],
)
def test_other_layers_match_the_oracle(run, format_name, sizes, names, ranks, options):
    check_both_passes(run, format_name, sizes, names, ranks, **options)


@pytest.mark.parametrize(
    ("sizes", "names", "dtype"),
    [
        ((9, 2, 3, 72, 64, 64), GATED + BIASES, jnp.bfloat16),
        pytest.param((40, 2, 4, 520, 328, 200), PLAIN, jnp.float16, marks=needs_hopper),
    ],
)
def test_few_tokens_with_dense_weights_match_the_oracle(run, sizes, names, dtype):
    ids, _, inputs = make_inputs(sizes, names, dtype)
    call = functools.partial(run_kernels, ids, adapters={})
    lowered = jax.jit(call).trace(*inputs).lower(lowering_platforms=("cuda",))
    assert "mixed_up" in lowered.as_text()
    expected = oracle.evaluate(functools.partial(run_merged_mlp, ids, adapters={}), *inputs)
    oracle.assert_close(run(call, *inputs), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [E2M1, jnp.int4, E4M3])
def test_every_code_expands_to_its_value(dtype):
    per_half = dequantize.count_values_per_half(dtype)
    bits, words = 16 // per_half, np.random.default_rng(0).integers(-(2**31), 2**31, 4096, "int32")
    for index in range(per_half):
        codes = (words.view("uint16") >> (bits * index) & (2**bits - 1)).astype("uint8")
        expected = codes.view(dtype).astype("float64")
        values = dequantize.expand_codes(words, index, dtype).view(jnp.bfloat16).astype("float64")
        if dtype == jnp.int4:
            values -= dequantize.INT4_BIAS
        else:
            values *= 2.0 ** dequantize.get_exponent_deficit(dtype)
        np.testing.assert_array_equal(values, expected)
