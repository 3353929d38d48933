import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.routing.top_k import select_top_k
from tests import oracle


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "dtype"),
    [(32, 128, 8, jnp.float32), (19, 5, 5, jnp.bfloat16), (3, 600, 33, jnp.float16)],
)
def test_ties_and_extremes(run, tokens, experts, top_k, dtype):
    values = [-np.inf, -2.0, -1.0, -0.0, 0.0, 1.0, 1.003, np.inf]
    rng = np.random.default_rng(0)
    scores = jnp.asarray(
        np.minimum(rng.choice(values, (tokens, experts)), rng.choice(values, (tokens, 1))), dtype
    )
    selected = run(functools.partial(select_top_k, top_k=top_k), scores)
    np.testing.assert_array_equal(selected, oracle.select_top_k(scores, top_k))


@pytest.mark.parametrize(("experts", "top_k"), [(100, 8), (8, 8), (1, 1)])
def test_distinct_scores_of_both_signs(run, experts, top_k):
    """A tile has 16 tokens. Two of the tiles hold scores that differ in the last bit."""
    scores = np.random.default_rng(0).normal(-1, 1, (48, experts)).astype(np.float32)
    scores[0, 0], scores[0, -1] = 9, np.nextafter(np.float32(9), 10, dtype=np.float32)
    last, first_unselected = np.argsort(-scores[16])[[top_k - 1, top_k % experts]]
    scores[16, first_unselected] = scores[16, last]
    scores[16, max(last, first_unselected)] = np.nextafter(scores[16, last], np.float32(np.inf))
    selected = run(functools.partial(select_top_k, top_k=top_k), scores)
    np.testing.assert_array_equal(selected, oracle.select_top_k(scores, top_k))


def test_nan_scores_give_distinct_experts(run):
    scores = jnp.array([[jnp.nan] * 5, [-jnp.nan] * 5, [1, jnp.nan, 2, -jnp.nan, 0]])
    selected = run(functools.partial(select_top_k, top_k=5), scores)
    np.testing.assert_array_equal(np.sort(selected), [range(5)] * 3)
