"""Attention at sizes and skews that the interpreter is too slow for."""

import jax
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


@pytest.mark.parametrize(
    ("heads", "dtype", "options"),
    [
        ((5, 5, 64), "bfloat16", {"causal": False}),
        ((6, 2, 64), "float16", {"causal": True, "sliding_window": 200}),
        ((4, 1, 128), "bfloat16", {"causal": True}),
        ((3, 3, 128), "float16", {"causal": False, "sliding_window": 33}),
        ((4, 2, 20), "bfloat16", {"causal": True}),
        ((2, 2, 192), "bfloat16", {"causal": False}),
        ((2, 1, 256), "float16", {"causal": True}),
    ],
)
@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_random_segments(heads, dtype, options, implementation):
    attend = jax.jit(make_attention_vjp(implementation=implementation, **options))
    rng, operands = np.random.default_rng(0), sample_operands(2001, *heads, dtype)
    for concentration in (0.001, 0.02, 10):
        sizes = rng.multinomial(rng.integers(1500, 2002), rng.dirichlet([concentration] * 200))
        check_against_oracle(attend, operands, sizes, np.argsort(sizes)[-2], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 64, "causal": False},
        {"head_dim": 64, "rope_base": 10_000, "use_bias": True, "sliding_window": 100},
        {"head_dim": 128, "rope_base": 10_000, "use_bias": True, "num_kv_heads": 1},
        {"head_dim": 80, "rope_base": 10_000},
    ],
)
def test_attention_experts(options):
    options |= {"bias_init": nnx.initializers.normal(0.5), "param_dtype": "bfloat16"}
    experts = nnx.jit(lambda: jmoe.AttentionExperts(320, 3, 4, **options, rngs=nnx.Rngs(0)))()
    x, dy = (make_tokens("bfloat16", seed, (2, 700, 320)) for seed in range(2))
    documents = np.arange(700) // np.array([[150], [700]]) % 3
    labels = {"segment_ids": documents, "positions": 100 * np.arange(700)}
    apply = compile_with_gradients(lambda e, x, weights, ids: e(x, ids, weights, **labels))
    for skew in (0, 100):
        ids, weights = make_choices(skew, (2, 700), num_experts=4)
        ids[0, 2], x[0, 2] = -1, np.nan
        formula = dense_attention(experts, ids, *labels.values())
        results = apply(dy, experts, x, weights, ids=ids)
        assert_matches_formula(formula, results, dy, experts, x, weights, tolerance=2e-2)


def test_gradients_have_the_same_bits_in_every_run():
    attend = jax.jit(make_attention_vjp(causal=True))
    sizes = np.random.default_rng(0).multinomial(32768, [1 / 40] * 40)
    operands = jax.device_put(sample_operands(32768, 8, 2, 128, "bfloat16"))
    first = attend(*operands, sizes)
    for _ in range(50):
        assert all(map(jax.numpy.array_equal, attend(*operands, sizes), first))


def test_offsets_past_2_to_the_31():
    row_count, sizes = 2**21 + 300, np.array([2**7] * 2**14 + [100, 200], np.int32)
    operands = sample_operands(300, 8, 8, 128, "bfloat16")

    @jax.jit
    def attend_last_rows(*operands):
        padded = (jax.numpy.pad(x, ((row_count - 300, 0), (0, 0), (0, 0))) for x in operands[:4])
        return [x[-300:] for x in make_attention_vjp(causal=True)(*padded, sizes)]

    check_against_oracle(attend_last_rows, operands, sizes[-2:], causal=True)


def test_bfloat16_experts_run_on_the_cpu_device_of_a_gpu_host():
    with jax.default_device(jax.devices("cpu")[0]):
        experts = jmoe.AttentionExperts(64, 1, 2, param_dtype="bfloat16", rngs=nnx.Rngs(0))
        x, dy = (make_tokens("bfloat16", seed, (1, 20, 64)) for seed in range(2))
        ids, weights = make_choices(0, (1, 20), top_k=1, num_experts=2)
        apply = compile_with_gradients(lambda e, x, weights: e(x, ids, weights))
        formula = dense_attention(experts, ids, np.zeros((1, 20)), np.arange(20))
        results = apply(dy, experts, x, weights)
        assert_matches_formula(formula, results, dy, experts, x, weights, tolerance=2e-2)
