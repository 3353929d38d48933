import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests import oracle

PRIORITIES = ["position", "choice", "score"]
LIMITS = [{}, {"capacity_factor": 0.7}, {"capacity": 3, "alignment": 4}]
SLOT_OPTIONS = [{"priority": p, **limit} for p, limit in itertools.product(PRIORITIES, LIMITS)]


def get_fields(routing):
    names = ["expert_ids", "weights", "slots", "kept", "counts", "token_ids", "choice_ids"]
    return {name: getattr(routing, name) for name in names} | {
        "pair_rows": routing.row_map.pair_rows
    }


def assert_sequences_match(actual, expected_sequences):
    for b, expected in enumerate(expected_sequences):
        for name, value in jax.device_get(actual).items():
            np.testing.assert_allclose(value[b], getattr(expected, name), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(("seed", "slot_options"), list(enumerate(SLOT_OPTIONS)), ids=str)
def test_top_k_routing_matches_the_oracle_for_each_sequence(seed, slot_options):
    rng = np.random.default_rng(seed)
    tokens, experts, k = rng.integers(9, 40), rng.integers(3, 9), 1 + seed // 2 % 3
    scores = rng.integers(1, 9, (5, tokens, experts)).astype(np.float32)  # Many ties.
    mask = rng.random((5, tokens)) < np.linspace(0, 1, 5)[:, None]
    scores[~mask] = np.nan
    options = {"normalize": seed != 4, **slot_options}
    actual = jax.jit(lambda s, m: get_fields(jmoe.top_k_routing(s, k, mask=m, **options)))(
        scores, mask
    )
    expected = [
        oracle.top_k_routing(s, k, mask=m, **options) for s, m in zip(scores, mask, strict=True)
    ]
    assert_sequences_match(actual, expected)


@pytest.mark.parametrize(("seed", "slot_options"), list(enumerate(SLOT_OPTIONS)), ids=str)
def test_route_matches_the_oracle_with_duplicate_and_invalid_ids(seed, slot_options):
    rng = np.random.default_rng(seed)
    tokens, experts, k = rng.integers(9, 40), rng.integers(1, 7), rng.integers(2, 5)
    ids = rng.integers(-2, experts + 2, (5, tokens, k))
    mask = rng.random((5, tokens)) < 0.8
    weights = rng.random(ids.shape, np.float32)
    weights[(ids < 0) | (ids >= experts) | ~mask[..., None]] = np.nan

    def route(ids, weights, mask):
        return jmoe.route(ids, weights, experts, mask=mask, **slot_options)

    batched = jax.vmap(route) if seed % 2 else route
    actual = jax.jit(lambda *args: get_fields(batched(*args)))(ids, weights, mask)
    expected = [
        oracle.route(i, w, experts, mask=m, **slot_options)
        for i, w, m in zip(ids, weights, mask, strict=True)
    ]
    assert_sequences_match(actual, expected)


def jit_route(ids, num_experts, **slot_options):
    weights = np.ones(np.shape(ids), np.float32)
    return jax.jit(lambda ids: jmoe.route(ids, weights, num_experts, **slot_options))(np.array(ids))


def test_overflow_does_not_use_the_next_experts_slots():
    routing = jit_route([[0]] * 8, 2, capacity_factor=0.5)
    assert routing.token_ids.tolist() == [[0, 1], [-1, -1]]
    assert routing.sequence_ids(1).tolist() == [[0, 1], [-1, -1]]
    assert routing.sequence_ids(4).tolist() == [[0, 0], [-1, -1]]
    assert routing.dropped == 6
    with pytest.raises(ValueError, match="seq_len=3 does not divide"):
        routing.sequence_ids(3)


def test_sequence_ids_number_the_sequences_of_a_batched_routing():
    routing = jit_route([[[0], [1], [0], [-1]]] * 2, 2, capacity=2)
    assert routing.sequence_ids(4).tolist() == [[[0, 0], [0, -1]], [[1, 1], [1, -1]]]
    assert routing.sequence_ids(2).tolist() == [[[0, 1], [0, -1]], [[2, 3], [2, -1]]]


def test_no_expert_has_no_slot_count_or_gradient():
    def sum_weights(weights):
        routing = jmoe.route(np.array([[0, -1], [3, 0]]), weights, 3)
        return routing.weights.sum(), routing

    gradient, routing = jax.jit(jax.grad(sum_weights, has_aux=True))(jnp.ones((2, 2)))
    assert routing.counts.tolist() == [2, 0, 0]
    assert routing.kept.tolist() == gradient.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_narrow_and_unsigned_ids(dtype):
    routing = jit_route(np.array([[0], [127]], dtype), 300, capacity=1)
    assert routing.row_map.pair_rows.tolist() == [[0], [127]]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_numpy_integers_do_not_wrap_around(dtype):
    ids, ones = np.array([[2**32], [1], [2**32 + 1]], dtype), np.ones((3, 1), np.float32)
    kernels = np.ones((2, 1, 1), np.float32)

    @jax.jit
    def compute_results():
        return (
            jmoe.route(ids, ones, 2).counts,
            jmoe.Permutation.from_indices(ids, 2).group_sizes,
            jmoe.Permutation.from_mask(ids, None).group_sizes,
            jmoe.expert_mlp(ones, ids, ones, up=kernels, down=kernels, activation=abs)[:, 0],
            jmoe.grouped_matmul(ones, kernels, ids[:2, 0])[:, 0],
        )

    assert [r.tolist() for r in compute_results()] == [[0, 1], [0, 1], [3], [0, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [(None, [[1, 0.75], [0.75, 0.5625]]), (2, [[2, 0.75], [0.75, 0.3125]])],
)
def test_a_duplicate_id_gets_both_weights_in_encode_and_decode(capacity, expected):
    @jax.jit
    def run_round_trips():
        routing = jmoe.route([[1, 1]], [[0.25, 0.5]], 2, capacity=capacity)
        buffers = [jmoe.encode(jnp.ones(1), routing, weighted=w) for w in (False, True)]
        return [[jmoe.decode(b, routing, weighted=w)[0] for w in (False, True)] for b in buffers]

    assert jax.device_get(run_round_trips()) == expected


def test_duplicate_ids_are_merged_without_a_capacity():
    routing = jit_route([[1, 1, 1]] * 4, 2)
    assert (routing.capacity, routing.dropped) == (4, 0)
    assert routing.weights.tolist() == [[3, 0, 0]] * 4
    assert routing.token_ids[1].tolist() == [0, 1, 2, 3]


def test_later_tokens_cannot_take_an_earlier_tokens_slot():
    ids = [[[0, 1], [2, 3], [2, 3], [3, 0]], [[0, 1], [2, 3], [1, 0], [1, 0]]]
    assert jit_route(ids, 4, capacity=2).kept[:, 0].all()
    assert not jit_route(ids, 4, capacity=2, priority="choice").kept[:, 0].all()


def test_zeros_of_either_sign_tie():
    routing = jax.jit(lambda s: jmoe.top_k_routing(s, 1))(np.array([[-0.0, 0.0]]))
    assert routing.expert_ids.tolist() == [[0]]


def test_small_float16_scores_normalize_to_one():
    scores = np.array([[2**-13, 2**-13, 0]], np.float16)
    assert jax.jit(lambda s: jmoe.top_k_routing(s, 2).weights)(scores).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_normalized_weights_do_not_depend_on_the_magnitude_of_the_scores(dtype):
    magnitudes = 2.0 ** np.array([[-120], [-70], [-30], [0], [70], [126]])
    scores = np.vstack([magnitudes * [3, 1, 0], np.zeros(3)]).astype(jnp.dtype(dtype))

    def first_weights(scores):
        weights = jmoe.top_k_routing(scores, 2).weights
        return weights[:, 0].sum(), weights

    gradient, weights = jax.jit(jax.grad(first_weights, has_aux=True))(scores)
    np.testing.assert_allclose(oracle.to_float64(weights), [[0.75, 0.25]] * 6 + [[0, 0]], rtol=1e-6)
    expected = np.array([1, -3, 0]) / 16 / magnitudes[:-1]  # At 2**126 it is subnormal.
    np.testing.assert_allclose(oracle.to_float64(gradient)[:5], expected, rtol=1e-5)
    assert np.isfinite(oracle.to_float64(gradient)).all()


def test_negative_scores_are_not_normalized():
    scores = np.float32([[-1, -2, -3], [3, -1, -2], [3, 1, -2]])

    def get_weights(scores, **options):
        return jmoe.top_k_routing(scores, 2, **options).weights

    for function in get_weights, jax.grad(lambda scores: get_weights(scores).sum()):
        with pytest.raises(ValueError, match=r"some are negative.*normalize=False"):
            function(scores)
    expected = [[np.nan] * 2, [np.nan] * 2, [0.75, 0.25]]
    np.testing.assert_allclose(jax.jit(get_weights)(scores), expected, rtol=1e-6)
    masked = jax.jit(get_weights)(scores, mask=np.array([False, False, True]))
    np.testing.assert_allclose(masked, np.nan_to_num(expected), rtol=1e-6)


@pytest.mark.parametrize("priority", PRIORITIES)
@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (0, 3, 4)])
def test_zero_tokens(shape, priority):
    @jax.jit
    def route_both_ways(scores):
        routing = jmoe.top_k_routing(scores, 2, capacity_factor=1.0, priority=priority)
        return routing, jmoe.route(routing.expert_ids, routing.weights, 4, priority=priority)

    for routing in route_both_ways(np.zeros(shape)):
        assert routing.slots.shape == (*shape[:-1], 2)
        assert routing.token_ids.shape == (*shape[:-2], 4, routing.capacity)
        assert not routing.counts.any()
        assert (routing.token_ids == -1).all()


@pytest.mark.parametrize("k", [1, 3])
def test_derivatives_of_the_weights(k):
    rng = np.random.default_rng(k)
    scores, cotangent = rng.random((7, 5), np.float32), rng.random((7, k), np.float32)
    mask = np.arange(7) != 2
    ids = oracle.select_top_k(scores, k)

    def compute_dense_weights(scores):
        chosen = jnp.take_along_axis(scores, ids, 1)
        return mask[:, None] * chosen / (chosen.sum(1, keepdims=True) if k > 1 else 1)

    def get_weights(scores):
        return jmoe.top_k_routing(scores, k, mask=mask).weights

    def compute_derivatives(function, scores):
        gradient = jax.grad(lambda s: jnp.sum(function(s) ** 2 * cotangent))
        return jax.jacfwd(function)(scores), gradient(scores), jax.jacfwd(gradient)(scores)

    padded = np.where(mask[:, None], scores, np.nan)
    actual = jax.jit(functools.partial(compute_derivatives, get_weights))(padded)
    oracle.assert_close(
        actual,
        oracle.evaluate(functools.partial(compute_derivatives, compute_dense_weights), scores),
    )
    backward = jax.jit(lambda s: jax.vjp(get_weights, s)[1]).eval_shape(scores)
    assert "scatter" not in str(jax.make_jaxpr(lambda f, c: f(c))(backward, cotangent))


def wrap_in_scan(function):
    return lambda x: jax.tree.map(lambda leaf: leaf[0], jax.lax.map(function, x[None]))


@pytest.mark.parametrize(
    "inner", [lambda f: f, jax.jit, wrap_in_scan], ids=["plain", "jit", "scan"]
)
def test_backward_under_checkpoint_uses_the_forward_choices(inner):
    # Recomputation breaks both near-ties the other way, as different rounding could.
    perturbations = itertools.cycle([[[2e-6, 0], [1e-6, 0]], [[0, 1e-6], [0, 2e-6]]])

    def sum_kept_weights(scores):
        shape = jax.ShapeDtypeStruct((2, 2), np.float32)
        perturbation = jax.pure_callback(
            lambda _: np.array(next(perturbations), np.float32),
            shape,
            jax.lax.stop_gradient(scores),
        )
        routing = jmoe.top_k_routing(scores + perturbation, 1, capacity=1, priority="score")
        return jnp.sum(routing.kept * routing.weights**2), routing

    step = jax.jit(jax.grad(jax.checkpoint(inner(sum_kept_weights)), has_aux=True))
    gradient, routing = step(np.full((2, 2), 0.5, np.float32))
    assert routing.dropped == 1
    np.testing.assert_allclose(gradient, routing.kept * (routing.expert_ids == np.arange(2)), 1e-5)


SCORES, IDS, WEIGHTS = np.ones((6, 4)), np.zeros((6, 2), int), np.ones((6, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_k": 5}, "top_k=5 is above the number of experts, 4"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_k": 2.0}, "top_k must be a Python int"),
        ({"scores": SCORES.astype(int)}, "scores must be floating point"),
        ({"scores": SCORES[0]}, r"scores must have shape \[..., T, E\]"),
        ({"mask": np.ones(5, bool)}, r"mask must have shape \(6,\)"),
        ({"mask": np.ones(6)}, "mask must be boolean or integer"),
        ({"capacity_factor": 0}, "pass capacity_factor=math.inf"),
        ({"capacity_factor": -1.0}, "For Tutel's -f, pass f"),
        ({"capacity_factor": np.nan}, "capacity_factor must be above 0"),
        ({"capacity_factor": "1"}, "capacity_factor must be a Python number"),
        ({"capacity_factor": 1.0, "capacity": 2}, "not both"),
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"capacity": 2**29}, r"fewer than 2\*\*31"),
        ({"alignment": 0}, "alignment must be at least 1"),
        ({"priority": "best"}, "priority must be one of 'position', 'choice', 'score'"),
    ],
)
def test_top_k_routing_rejects(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: jmoe.top_k_routing(**{"scores": SCORES, "top_k": 2} | arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((WEIGHTS, WEIGHTS, 4), "expert_ids must hold integers"),
        ((IDS, IDS, 4), "weights must be floating point"),
        ((IDS, SCORES, 4), r"weights must have shape \(6, 2\), like expert_ids"),
        ((IDS, WEIGHTS, 0), "num_experts must be at least 1"),
        ((IDS[:, :0], WEIGHTS[:, :0], 4), "last axis of expert_ids must be at least 1"),
    ],
)
def test_route_rejects(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jmoe.route(*arguments)


def test_too_many_assignments():
    scores = jax.ShapeDtypeStruct((2**30, 4), np.float32)
    with pytest.raises(ValueError, match="scores needs 2147483648 rows"):
        jax.eval_shape(lambda s: jmoe.top_k_routing(s, 2, capacity=1), scores)
