"""The fused kernels with low-rank adapters, at more ranks and sizes than the interpreter runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.gpu.test_at_scale import compute_relative_errors, make_mlp_inputs
from tests.ops.mlp.adapters import make_adapters, run_adapted_mlp, run_both_passes, zero_b_factors
from tests.pallas_kernels.sm90.mlp.test_fused_mlp import BIASES, GATED, PLAIN, make_inputs
from tests.pallas_kernels.sm90.mlp.test_low_rank import assert_matches_oracle, run_kernels

CASES = [
    ((300, 4, 5, 256, 192, 320), GATED + BIASES, dict.fromkeys(GATED, 16), jnp.bfloat16, True),
    ((300, 2, 4, 200, 300, 72), GATED, dict(gate=100, up=256, down=64), jnp.float16, False),
    # With a width of one tile, half of the skinny kernel's consumers are out of bounds.
    ((700, 1, 3, 1100, 64, 2200), (*PLAIN, "up_bias"), dict(up=32, down=20), jnp.bfloat16, False),
    ((5, 2, 9, 64, 128, 64), GATED, dict(up=1), jnp.float16, False),
]


def run_jitted(function, *arguments):
    return jax.device_get(jax.jit(function)(*arguments))


@pytest.mark.parametrize("case", CASES)
def test_both_passes_match_the_oracle(case):
    assert_matches_oracle(run_jitted, *case)


def test_zero_b_gives_the_bits_of_the_base_in_any_batch():
    sizes = 700, 4, 5, 256, 384, 256
    ids, _, (x, weights, params) = make_inputs(sizes, GATED + BIASES, jnp.bfloat16)
    adapters = make_adapters(params, dict.fromkeys(GATED, 16))

    def get_bits(adapters, tokens=slice(None)):
        operands = ids[tokens], x[tokens], weights[tokens], params, adapters
        return run_jitted(run_kernels, *operands).view("uint16")

    np.testing.assert_array_equal(get_bits(zero_b_factors(adapters)), get_bits({}))
    np.testing.assert_array_equal(get_bits(adapters, slice(7, 8)), get_bits(adapters)[7:8])


def test_skewed_groups_are_accurate_and_repeatable_and_run_no_base_wgrad():
    ids, dy, (x, weights, params) = make_mlp_inputs(8192, 2880, 1408, 24, 4, skew=1.0)
    inputs = dy, x, weights, params, make_adapters(params, dict.fromkeys(GATED, 16))
    fused, unfused = (
        jax.jit(functools.partial(run_both_passes, functools.partial(mlp, ids), False))
        for mlp in (run_kernels, functools.partial(run_adapted_mlp, implementation="xla"))
    )
    program = fused.lower(*inputs).as_text()
    assert "lora_up_a_gradient" in program
    assert "expert_up_gradient" not in program and "expert_down_gradient" not in program
    first = fused(*inputs)
    assert compute_relative_errors(first, unfused(*inputs)).max() < 0.015
    assert not any(compute_relative_errors(fused(*inputs), first).any() for _ in range(20))
