import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.interface.router_operands import RouterConfig, RouterParameters
from pallas_kernels.sm90.router import fused_router, gate_gemm
from tests import oracle
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.inputs import mark_extended
from tests.pallas_kernels.routing.test_scores import compute_expected_scores

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
LARGE = [
    (1, 2048, 128, BF16, BF16),
    (300, 2880, 32, BF16, F32),
    (800, 7168, 256, F16, F32),
    (4099, 1003, 161, F16, F16),
    (24576, 1536, 128, BF16, F32),
]


def make_operands(tokens, d_model, experts, dtype, weight_dtype):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(d_model, experts)) / d_model**0.5
    return rng.normal(size=(tokens, d_model)).astype(dtype), weight.astype(weight_dtype)


@pytest.mark.parametrize(
    "case", [(9, 75, 5, F16, F32), mark_extended((30, 600, 70, BF16, BF16)), *LARGE * ON_HOPPER]
)
def test_logits_have_float32_precision_and_one_summation_order(run, monkeypatch, case):
    x, weight = make_operands(*case)
    logits = run(gate_gemm.compute_logits, x, weight)
    expected = np.float64(x) @ np.float64(weight)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-5)

    if ON_HOPPER:
        rounded = run(functools.partial(gate_gemm.compute_logits, dtype=x.dtype), x, weight)
        np.testing.assert_array_equal(rounded, np.asarray(logits).astype(x.dtype))

    monkeypatch.setattr(gate_gemm, "RESIDENT_CLUSTERS", 0)
    sequential = run(lambda *operands: gate_gemm.compute_logits.__wrapped__(*operands), x, weight)
    np.testing.assert_array_equal(sequential, logits)
    if ON_HOPPER:
        monkeypatch.undo()
        np.testing.assert_array_equal(run(gate_gemm.compute_logits, x[-1:], weight), logits[-1:])


@pytest.mark.parametrize(
    ("case", "config", "has_biases"),
    [
        ((9, 64, 6, BF16, BF16), RouterConfig(3, "sigmoid", "chosen", 2.5), True),
        *[
            ((64, 2048, 128, BF16, BF16), RouterConfig(8, "softmax", "chosen", 1), False),
            ((700, 1024, 60, F16, F32), RouterConfig(40, "softmax", "all", 1), True),
            ((33, 7168, 256, BF16, BF16), RouterConfig(6, "sqrt_softplus", None, 1.5), True),
        ]
        * ON_HOPPER,
    ],
)
def test_fused_router_equals_the_separate_kernels(run, case, config, has_biases):
    x, weight = make_operands(*case)
    x[0] = 0  # Without biases, all logits of this token are equal.
    biases = np.random.default_rng(1).normal(0, 0.1, (2, case[2])).astype(np.float32)
    parameters = RouterParameters(weight, *(biases if has_biases else (None, None)))
    results = run(functools.partial(fused_router.route_tokens, config=config), x, parameters)
    logits, ids, weights = results

    expected = np.float64(x) @ np.float64(weight) + has_biases * biases[0]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-5)
    all_ids = np.broadcast_to(np.arange(case[2]), logits.shape)
    normalization = "all" if config.score == "softmax" else None
    keys = compute_expected_scores(logits, all_ids, config.score, normalization) + biases[1]
    expected_ids = oracle.select_top_k(keys if has_biases else logits, config.top_k)
    assert (ids != expected_ids).mean() < 1e-3  # The keys are rounded to float32.
    scores = compute_expected_scores(logits, ids, config.score, config.normalization)
    np.testing.assert_allclose(weights, scores * config.scale, rtol=3e-6)
    if ON_HOPPER:
        separate = run(
            functools.partial(fused_router._run_separately, config=config), x, parameters
        )
        for actual, expected in zip(results, separate, strict=True):
            np.testing.assert_array_equal(actual, expected)
