"""The oldest JAX's interpreter takes no WGMMA operand from registers, so these are `extended`."""

import functools

import numpy as np
import pytest
from flax import nnx

import jmoe
from tests.modules.experts.dense_attention import dense_attention
from tests.modules.layers import (
    assert_matches_formula,
    compile_with_gradients,
    make_choices,
    make_tokens,
)
from tests.ops.attention.dense import check_against_oracle, make_attention_vjp, sample_operands

pytestmark = pytest.mark.extended


@pytest.mark.parametrize(
    ("heads", "dtype", "options"),
    [
        ((2, 1, 64), "bfloat16", {"causal": True}),
        ((1, 1, 76), "float16", {"causal": False, "sliding_window": 70}),
        ((1, 1, 136), "bfloat16", {"causal": False}),
    ],
)
def test_segment_attention(run, heads, dtype, options):
    attend = functools.partial(run, make_attention_vjp(implementation="pallas", **options))
    sizes = [3, 0, 5, 193] if heads[2] <= 128 else [3, 0, 5, 66]
    operands = sample_operands(sum(sizes) + 9, *heads, dtype)
    check_against_oracle(attend, operands, sizes, poisoned_segment=2, **options)


def test_fused_projections_with_biases_and_rotary_embeddings(run):
    options = {"head_dim": 64, "num_kv_heads": 1, "rope_base": 100, "use_bias": True}
    options |= {"bias_init": nnx.initializers.normal(0.5), "param_dtype": "float16"}
    experts = nnx.jit(lambda: jmoe.AttentionExperts(64, 2, 2, **options, rngs=nnx.Rngs(0)))()
    x, dy = (make_tokens("float16", seed, (1, 40, 64)) for seed in range(2))
    ids, weights = make_choices(0, (1, 40), top_k=1, num_experts=2)
    ids[0, 2], x[0, 2] = -1, np.nan
    labels = {"segment_ids": np.arange(40)[None] % 2, "positions": 50 * np.arange(40)}

    @compile_with_gradients
    def apply(experts, x, weights):
        return experts(x, ids, weights, **labels, implementation="pallas")

    formula = dense_attention(experts, ids, *labels.values())
    results = run(apply, dy, experts, x, weights)
    assert_matches_formula(formula, results, dy, experts, x, weights, tolerance=3e-3)
