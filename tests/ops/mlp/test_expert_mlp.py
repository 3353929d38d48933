import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.ops.mlp.biases import sum_biases
from tests import oracle
from tests.ops.helpers import (
    TOLERANCES,
    assert_same_bits,
    compute_value_and_gradients,
    list_primitives,
    measure_temporary_bytes,
    sample_normal,
    skip_unless_matmul_runs,
)

T, K, E, D, H, OUT = 37, 3, 5, 24, 40, 16
SHAPES = {
    "up": (E, D, H),
    "down": (E, H, OUT),
    "gate": (E, D, H),
    "up_bias": (E, H),
    "gate_bias": (E, H),
    "down_bias": (E, OUT),
}


def make_inputs(names, dtype):
    """Expert 2 is empty. Token 0 has no expert, and holds NaN, as do all unused weights."""
    rng = np.random.default_rng(0)
    ids = rng.choice([-1, 0, 1, 3, 4, E], (T, K))
    ids[0] = -1
    x, weights = sample_normal(rng, T, D, dtype=dtype), sample_normal(rng, T, K)
    x[0] = weights[(ids < 0) | (ids == E)] = np.nan
    params = {
        name: (sample_normal(rng, *SHAPES[name]) / 5).astype(jnp.dtype(dtype)) for name in names
    }
    return ids, (x, weights, params), sample_normal(rng, T, OUT, dtype=dtype)


@pytest.mark.parametrize(
    ("names", "dtype", "options"),
    [
        (("up", "down", "gate"), "bfloat16", {}),
        (tuple(SHAPES), "float32", {}),
        (tuple(SHAPES), "float16", {"weight_inputs": True}),
        (("up", "down"), "float32", {"activation": jax.nn.relu, "weight_inputs": True}),
        (("up", "down", "up_bias", "down_bias"), "bfloat16", {"activation": jax.nn.gelu}),
    ],
)
@pytest.mark.usefixtures("optimized_compilation")
def test_matches_the_oracle(names, dtype, options, implementation):
    skip_unless_matmul_runs(implementation, dtype)
    ids, args, dy = make_inputs(names, dtype)

    def mlp(x, weights, params):
        return jmoe.expert_mlp(x, ids, weights, **params, **options, implementation=implementation)

    def reference(x, weights, params):
        return oracle.expert_mlp(x, ids, weights, params, **options)

    y, gradients = compute_value_and_gradients(mlp, dy, *args)
    expected = oracle.evaluate(reference, *args), oracle.compute_gradients(reference, dy, *args)
    assert y.dtype == dtype
    oracle.assert_close((y, gradients), expected, TOLERANCES[dtype])
    dx, _, d_params = gradients
    assert not any(zero.any() for zero in (y[0], dx[0], *(d[2] for d in d_params.values())))


@pytest.mark.usefixtures("optimized_compilation")
def test_a_nan_bias_reaches_only_the_tokens_that_chose_its_expert():
    ids, (x, weights, params), dy = make_inputs(("up", "down", "down_bias"), "float32")
    params["down_bias"][3] = np.nan
    y, (_, d_weights, _) = compute_value_and_gradients(
        lambda x, weights, params: jmoe.expert_mlp(x, ids, weights, **params),
        dy,
        x,
        weights,
        params,
    )
    np.testing.assert_array_equal(np.isnan(y).any(axis=1), (ids == 3).any(axis=1))
    np.testing.assert_array_equal(np.isnan(d_weights), ids == 3)


def test_output_biases_need_no_array_of_every_assignment_and_expert():
    tokens, choices, experts = 512, 8, 256
    args = np.ones((experts, 4), np.float32), np.zeros((tokens, choices), np.int32)
    step = jax.grad(lambda *args: jnp.sum(sum_biases(*args) ** 2), argnums=(0, 2))
    weights = np.ones((tokens, choices), np.float32)
    assert measure_temporary_bytes(step, *args, weights) < 2 * tokens * experts * weights.itemsize


def test_leading_axes_and_zero_tokens(implementation):
    ids, (x, weights, params), _ = make_inputs(("up", "down"), "bfloat16")
    mlp = jax.jit(lambda *args: jmoe.expert_mlp(*args, **params, implementation=implementation))
    flat = [array[:36] for array in (x, ids, weights)]
    assert_same_bits(mlp(*(a.reshape(4, 9, -1) for a in flat)), mlp(*flat).reshape(4, 9, OUT))
    assert mlp(*(a[:0] for a in flat)).shape == (0, OUT)


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_the_backward_pass_has_no_scatter_add(weight_inputs):
    ids, args, dy = make_inputs(tuple(SHAPES), "float32")

    def mlp(x, weights, params):
        return jmoe.expert_mlp(x, ids, weights, **params, weight_inputs=weight_inputs)

    def backward(pullback):
        return pullback(dy)

    pullback = jax.jit(lambda *args: jax.vjp(mlp, *args)[1])(*args)
    assert list_primitives(backward, pullback).count("jmoe_matmul_wgrad") == len(SHAPES) - 1
    traced = jax.jit(backward).trace(pullback)
    assert "stablehlo.scatter" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    on_gpu = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r'stablehlo.scatter".*unique_indices = (\w+)', on_gpu)) == {"true"}


def test_no_array_exceeds_the_hidden_values_at_mixtral_sizes():
    tokens, choices, experts, width, hidden = 98304, 2, 8, 4096, 14336

    def loss(ids, x, weights, params):
        return jnp.sum(jmoe.expert_mlp(x, ids, weights, **params, implementation="xla") ** 2)

    def make_shape(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    up, down = make_shape(experts, width, hidden), make_shape(experts, hidden, width)
    lowered = jax.jit(jax.grad(loss, (1, 2, 3))).lower(
        jax.ShapeDtypeStruct((tokens, choices), jnp.int32),
        make_shape(tokens, width),
        make_shape(tokens, choices),
        {"up": up, "gate": up, "down": down},
    )
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", lowered.as_text())
    largest = max(math.prod(map(int, shape.split("x"))) for shape in shapes)
    assert largest == tokens * choices * hidden
