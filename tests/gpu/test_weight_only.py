"""The kernels on packed weights, at sizes where a race or a 32-bit offset would show."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from tests.gpu.test_at_scale import compute_relative_errors, make_mlp_inputs


def make_experts(d_model, d_hidden, num_experts):
    options = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    experts = jmoe.GatedMLPExperts(d_model, d_hidden, num_experts, **options)
    return jmoe.FrozenExperts(experts, format="mxfp4")


@functools.partial(jax.jit, static_argnames="implementation")
def run_both_passes(experts, ids, dy, x, weights, implementation=None):
    def call(x, weights):
        return experts(x, ids, weights, implementation=implementation)

    y, pullback = jax.vjp(call, x, weights)
    return y, pullback(dy)


@pytest.mark.parametrize("token_count", [64, 4096])
def test_skewed_results_are_right_and_bitwise_deterministic(token_count):
    ids, dy, (x, weights, _) = make_mlp_inputs(token_count, 1056, 544, 32, 8, skew=1.0)
    operands = make_experts(1056, 544, 32), *jax.device_put((ids, dy, x, weights))
    first = run_both_passes(*operands)
    assert (compute_relative_errors(first, run_both_passes(*operands, "xla")) < 0.01).all()
    for _ in range(100):
        assert not compute_relative_errors(run_both_passes(*operands), first).any()


def test_rows_beyond_int32_offsets():
    tokens, top_k, width = 38000, 8, 7168
    _, dy, (x, weights, _) = make_mlp_inputs(tokens, width, 64, top_k, top_k)
    operands = jnp.tile(jnp.arange(top_k), (tokens, 1)), dy, x, weights
    experts, take_last = (
        make_experts(width, 64, top_k),
        functools.partial(jax.tree.map, lambda a: a[-99:]),
    )
    expected = run_both_passes(experts, *take_last(operands), "xla")
    actual = take_last(run_both_passes(experts, *operands))
    assert (compute_relative_errors(actual, expected) < 0.01).all()
