import functools

import numpy as np
import pytest

from pallas_kernels.routing.scores import compute_log_score_sum, compute_weights
from tests.conftest import ON_HOPPER

SCORES = {
    "softmax": np.exp,
    "sigmoid": lambda logits: 1 / (1 + np.exp(-logits)),
    "sqrt_softplus": lambda logits: np.logaddexp(logits, 0) ** 0.5,
}


def compute_expected_scores(logits, ids, score, normalization):
    scores = SCORES[score](np.float64(logits))
    chosen = np.where(ids >= 0, np.take_along_axis(scores, np.asarray(ids), -1), 0)
    summed = chosen if normalization == "chosen" else scores
    return chosen / summed.sum(-1, keepdims=True) if normalization else chosen


def make_logits(experts):
    """Rows of very different magnitudes, in which a bad approximation of `log1p` would show."""
    rng, row_count = np.random.default_rng(0), 3000 if ON_HOPPER else 6
    means = np.resize([-50, -12, -4, 0, 3, 20], (row_count, 1))
    return rng.normal(means, 2, (row_count, experts)).astype(np.float32)


@pytest.mark.parametrize(
    ("score", "normalization", "experts", "top_k"),
    [
        ("softmax", "all", 70, 3),
        ("sigmoid", "chosen", 40, 33),
        ("sqrt_softplus", None, 5, None),
    ],
)
def test_weights(run, score, normalization, experts, top_k):
    logits = make_logits(experts)
    ids = np.broadcast_to(np.arange(experts, dtype=np.int32), logits.shape)
    if top_k:
        ids = np.random.default_rng(1).permuted(ids, axis=1)[:, :top_k]
        ids[::2, 1] = -1
    function = functools.partial(compute_weights, score=score, normalization=normalization)
    weights = run(function, logits, ids if top_k else None)
    expected = compute_expected_scores(logits, ids, score, normalization)
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


def test_log_score_sum(run):
    logits = make_logits(6).reshape(-1, 2, 3)
    logits[0, 0] = np.inf, 0, np.finfo(np.float32).min
    sums = run(functools.partial(compute_log_score_sum, score="softmax"), logits)
    expected = np.logaddexp.reduce(np.float64(logits), axis=-1)
    np.testing.assert_allclose(sums, expected, rtol=1e-6, atol=1e-6)
