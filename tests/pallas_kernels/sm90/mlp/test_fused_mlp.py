"""The fused kernels, through `jmoe.expert_mlp`, which sorts the assignments and pads the widths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.inputs import TOLERANCE, mark_extended, sample_normal


def make_inputs(sizes, names, dtype):
    """Expert 1 is empty. Token 0 has no expert and holds NaN, as do all unused weights."""
    tokens, top_k, experts, d_model, d_hidden, d_out = sizes
    ids = np.random.default_rng(0).choice([-1, 0, 0, 0, *range(2, experts)], (tokens, top_k))
    ids[0] = -1
    is_first = np.arange(tokens)[:, None] == 0
    x, dy = (sample_normal(n, (tokens, n), dtype, nan_where=is_first) for n in (d_model, d_out))
    weights = sample_normal(1, ids.shape, jnp.float32, nan_where=ids < 0)
    kernels = {"gate": (d_model, d_hidden), "up": (d_model, d_hidden), "down": (d_hidden, d_out)}
    shapes = kernels | {f"{name}_bias": shape[1:] for name, shape in kernels.items()}
    params = {
        name: sample_normal(seed, (experts, *shapes[name]), dtype, shapes[name][0] ** -0.5)
        for seed, name in enumerate(names)
    }
    return ids, dy, (x, weights, params)


def run_mlp(ids, x, weights, params, implementation="pallas", **options):
    return jmoe.expert_mlp(x, ids, weights, **params, **options, implementation=implementation)


GATED, PLAIN = ("gate", "up", "down"), ("up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")


@pytest.mark.parametrize(
    ("sizes", "names", "activation", "dtype"),
    [
        ((70, 8, 3, 128, 256, 64), GATED, jax.nn.silu, jnp.bfloat16),
        mark_extended((9, 2, 4, 320, 300, 72), GATED + BIASES, jax.nn.gelu, jnp.float16),
        mark_extended((9, 1, 3, 40, 64, 256), (*PLAIN, "up_bias"), jax.nn.relu, jnp.bfloat16),
    ],
)
def test_both_passes_match_the_oracle(run, sizes, names, activation, dtype):
    ids, dy, inputs = make_inputs(sizes, names, dtype)

    def run_both_passes(dy, *inputs):
        y, pullback = jax.vjp(functools.partial(run_mlp, ids, activation=activation), *inputs)
        return y, pullback(dy)

    def reference(x, weights, params):
        return oracle.expert_mlp(x, ids, weights, params, activation)

    assert "call_and_save" in str(jax.make_jaxpr(run_both_passes)(dy, *inputs))
    y, gradients = run(run_both_passes, dy, *inputs)
    expected = (
        oracle.evaluate(reference, *inputs),
        oracle.compute_gradients(reference, dy.at[0].set(0), *inputs),
    )
    oracle.assert_close((y, gradients), expected, TOLERANCE[dtype])
    dx, _, d_params = gradients
    assert not any(zero.any() for zero in (y[0], dx[0], *(d[1] for d in d_params.values())))


def test_fp8_rounds_as_its_emulation_does(run):
    """Both are about 0.06 from the exact result. On a GPU, values near ties round differently."""
    ids, dy, inputs = make_inputs((20, 3, 3, 168, 192, 40), GATED + BIASES, jnp.float16)

    def run_both_passes(implementation, dy, *inputs):
        fp8_mlp = functools.partial(run_mlp, ids, implementation=implementation, fp8=True)
        y, pullback = jax.vjp(fp8_mlp, *inputs)
        return y, pullback(dy)

    expected = jax.jit(run_both_passes, static_argnums=0)("xla", dy, *inputs)
    actual = run(functools.partial(run_both_passes, "pallas"), dy, *inputs)
    oracle.assert_close(actual, expected, 0.02 if ON_HOPPER else 1e-3)


@pytest.mark.extended
def test_frozen_experts(run):
    ids, _, (x, weights, _) = make_inputs((9, 2, 3, 192, 192, 192), (), jnp.bfloat16)
    experts = jmoe.FrozenExperts(jmoe.GatedMLPExperts(192, 40, 3, rngs=nnx.Rngs(0)))
    y = run(lambda experts: experts(x, ids, weights, implementation="pallas"), experts)
    oracle.assert_close(y, experts(x, ids, weights, implementation="xla"), 0.02)


def test_weight_gradients_are_requested_only_if_differentiated():
    ids, _, inputs = make_inputs((6, 2, 3, 64, 64, 64), GATED, jnp.bfloat16)
    for argument, with_wgrad in [(0, False), (2, True)]:
        gradient = jax.grad(lambda *inputs: run_mlp(ids, *inputs).sum(), argument)
        assert f"GradientRequest(weights={with_wgrad}," in str(jax.make_jaxpr(gradient)(*inputs))


@pytest.mark.parametrize("frozen", [False, True])
def test_fp8_pads_no_weight_at_a_multiple_of_64(frozen):
    ids, _, (x, weights, _) = make_inputs((9, 2, 3, 192, 192, 192), (), jnp.bfloat16)

    def run_experts():
        experts = jmoe.GatedMLPExperts(192, 320, 3, fp8=True, rngs=nnx.Rngs(0))
        experts = jmoe.FrozenExperts(experts) if frozen else experts
        return experts(x, ids, weights, implementation="pallas")

    program = str(jax.make_jaxpr(run_experts)())
    assert "jmoe__call" in program and " pad[" not in program
