"""The fused projections, which lower to separate operations on a CPU."""

import jax
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.core import backend
from tests.modules.experts.dense_attention import dense_attention
from tests.modules.layers import (
    assert_matches_formula,
    compile_with_gradients,
    make_choices,
    make_normal_initializer,
    make_tokens,
)
from tests.ops.transforms import TRANSFORMS
from tests.parallel.meshes import make_test_mesh, needs_8_devices


@pytest.fixture
def experts(monkeypatch):
    monkeypatch.setattr(backend, "has_hopper", lambda: True)
    initialize = make_normal_initializer(0)
    options = {"rope_base": 10, "param_dtype": "float16", "rngs": nnx.Rngs(0)}
    return jmoe.AttentionExperts(64, 1, 2, kernel_init=lambda *a: initialize(*a) / 4, **options)


def test_the_fallback_equals_dense_attention(experts):
    x, dy = (make_tokens("float16", seed, (2, 6, 64)) for seed in range(2))
    ids, weights = make_choices(0, (2, 6), top_k=1, num_experts=2)
    traced = compile_with_gradients(lambda e, x, w: e(x, ids, w)).trace(dy, experts, x, weights)
    assert "projected_attention_backward" in str(traced.jaxpr)
    results = traced.lower().compile()(dy, experts, x, weights)
    formula = dense_attention(experts, ids, np.zeros((2, 6)), np.arange(6))
    assert_matches_formula(formula, results, dy, experts, x, weights, tolerance=3e-3)


@needs_8_devices
def test_second_derivatives_trace_under_vmap_in_a_shard_map(experts):
    ids, weights = make_choices(0, (2, 6), top_k=1, num_experts=2)
    x = make_tokens("float16", shape=(2, 6, 64))
    apply = jax.vmap(lambda ids, x, weights, e: e(x, ids, weights), (0, 0, 0, None))
    sharded = jax.shard_map(
        lambda *args: TRANSFORMS["grad of grad"](apply)(*args)[0],
        mesh=make_test_mesh(batch=2),
        in_specs=(*[jax.P("batch")] * 3, jax.P()),
        out_specs=jax.P("batch"),
    )
    assert jax.eval_shape(sharded, ids, x, weights, experts).shape == x.shape
