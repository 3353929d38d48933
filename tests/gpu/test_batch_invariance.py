"""A token's results have the same bits alone, in any batch, and in a training step."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe

D, H, E, K = 1024, 256, 64, 6
TOKEN_COUNTS = 1, 3, 8, 64, 300, 4096
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

ROUTERS = {
    "softmax": {},
    "float32 gate, unnormalized": {"param_dtype": F32, "normalize": False},
    "balancing bias": {"score": "sqrt_softplus", "balancing_bias": True, "scale": 1.5},
    "groups and bias": {
        "score": "sigmoid",
        "groups": jmoe.ExpertGroups(8, 2),
        "balancing_bias": True,
        "scale": 2.5,
    },
    "groups": {"groups": jmoe.ExpertGroups(8, 2)},
}


def make_router(rngs, param_dtype=BF16, router_class=jmoe.Router, num_experts=E, **options):
    gate = jmoe.LinearGate(D, num_experts, use_bias=True, param_dtype=param_dtype, rngs=rngs)
    return router_class(D, num_experts, K, gate=gate, **options)


def randomize(module):
    """Returns `module`'s graph and random state, so that no bias is zero. It compiles nothing."""
    (graph, state), rng = nnx.split(module), np.random.default_rng(0)

    def sample(leaf):
        scale = leaf.shape[-2] ** -0.5 if leaf.ndim > 1 else 0.1
        return (rng.standard_normal(leaf.shape, np.float32) * scale).astype(leaf.dtype)

    return graph, jax.device_put(jax.tree.map(sample, state))


def assert_batch_invariant(apply, graph, state, dtype=BF16):
    """`apply(module, x)` returns `(output, others)`, with a row for each token in every array."""
    x = np.random.default_rng(1).standard_normal((TOKEN_COUNTS[-1], D), np.float32).astype(dtype)

    def run_inference(state, x):
        return apply(nnx.merge(graph, state), x)

    def run_training(state, x):
        parameters, rest = nnx.split_state(state, nnx.Param, ...)
        output, pullback, others = jax.vjp(
            lambda p, x: apply(nnx.merge(graph, p, rest), x), parameters, x, has_aux=True
        )
        return (output, others), jax.tree.leaves(pullback)  # So that the residuals are computed.

    cases = [(run_inference, count) for count in TOKEN_COUNTS]
    cases += [(run_training, 64), (run_training, len(x))]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(jax.jit(f).lower(state, x[:count]).compile) for f, count in cases]
    expected = jax.device_get(futures[len(TOKEN_COUNTS) - 1].result()(state, x))
    assert np.isfinite(np.float32(expected[0])).all() and np.any(expected[0])
    for (function, count), future in zip(cases, futures, strict=True):
        for end in range(len(x), max(len(x) - 256, count - 1), -count):
            results = future.result()(state, x[end - count : end])
            results = results[0] if function is run_training else results
            for actual, rows in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
                message = f"{function.__name__} with T={count}"
                np.testing.assert_array_equal(actual, rows[end - count : end], message)


def apply_router(router, x):
    choices = router(x)
    replayed = router(x, expert_ids=choices.expert_ids).weights
    return choices.weights, (choices.logits, choices.expert_ids, replayed == choices.weights)


def apply_layer(layer, x):
    return layer(x)[0], ()


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        *(pytest.param(options, BF16, id=name) for name, options in ROUTERS.items()),
        pytest.param({"param_dtype": F32, "num_experts": 60}, F16, id="float16"),
        pytest.param({"router_class": jmoe.TopPRouter, "top_p": 0.3}, BF16, id="top-p"),
    ],
)
def test_router(options, dtype):
    graph, state = randomize(nnx.eval_shape(lambda: make_router(nnx.Rngs(0), **options)))
    assert_batch_invariant(apply_router, graph, state, dtype)
    x = np.random.default_rng(2).standard_normal((64, D), np.float32).astype(dtype)
    assert jax.jit(apply_router)(nnx.merge(graph, state), x)[1][2].all(), "a replay differs"


@pytest.mark.parametrize(
    ("weight_format", "has_biases", "rank"),
    [
        (None, False, 0),
        (None, True, 8),
        ("fp8", False, 0),
        ("block_fp8", False, 0),
        ("mxfp4", True, 0),
        ("nvfp4", False, 8),
    ],
)
def test_layer(weight_format, has_biases, rank):
    def build_layer():
        rngs, activation = nnx.Rngs(0), jmoe.ClampedSwiGLU() if has_biases else None
        options = {"use_bias": has_biases, "activation": activation, "param_dtype": BF16}
        return jmoe.MoE(make_router(rngs), jmoe.GatedMLPExperts(D, H, E, **options, rngs=rngs))

    layer = nnx.merge(*randomize(nnx.eval_shape(build_layer)))
    if weight_format:
        layer.experts = jmoe.FrozenExperts(layer.experts, format=weight_format)
    if rank:
        layer.experts = jmoe.LoRAExperts(layer.experts, rank, rngs=nnx.Rngs(0))
        nnx.update(layer, nnx.filter_state(randomize(layer)[1], nnx.LoRAParam))
    assert_batch_invariant(apply_layer, *nnx.split(layer))


def test_layer_with_shared_latent_and_identity_experts():
    def build_layer():
        options = {"use_bias": True, "param_dtype": BF16, "rngs": nnx.Rngs(0)}
        return jmoe.MoE(
            make_router(options["rngs"], num_experts=E + 8),
            jmoe.MLPExperts(D // 2, H, E, **options),
            shared=jmoe.SharedExperts(D, 2 * H, output_gate=True, **options),
            latent=jmoe.LatentProjection(D, D // 2, **options),
            extra_experts=jmoe.IdentityExperts(8),
        )

    assert_batch_invariant(apply_layer, *randomize(nnx.eval_shape(build_layer)))
