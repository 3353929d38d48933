import jax
import numpy as np
import pytest

from jmoe import Permutation
from tests import oracle


def assert_sequences_match(order, ids, num_experts, alignment):
    order = jax.device_get(order)
    for b, sequence in enumerate(ids):
        expected = oracle.make_permutation(sequence, num_experts, order.num_rows, alignment)
        np.testing.assert_array_equal(order.row_map.pair_rows[b], expected.pair_rows)
        np.testing.assert_array_equal(order.row_map.row_pairs[b], expected.row_pairs)
        np.testing.assert_array_equal(order.group_sizes[b], expected.group_sizes)
        assert order.dropped[b] == expected.dropped


SIZES = [(None, 1), (None, 8), (0, 1), (21, 1), (21, 4), (300, 3)]


@pytest.mark.parametrize(("num_rows", "alignment"), SIZES)
@pytest.mark.usefixtures("optimized_compilation")
def test_from_indices_matches_the_oracle(num_rows, alignment):
    ids = np.random.default_rng(alignment).integers(-1, 7, (6, 19, 3))
    ids[0], ids[1] = 4, -1
    order = jax.jit(lambda i: Permutation.from_indices(i, 5, num_rows, alignment=alignment))(ids)
    assert_sequences_match(order, ids, 5, alignment)
    assert order.num_rows == num_rows or (num_rows is None and not order.dropped.any())


@pytest.mark.parametrize(("num_rows", "alignment"), SIZES)
@pytest.mark.usefixtures("optimized_compilation")
def test_from_mask_matches_the_oracle(num_rows, alignment):
    density = np.linspace(0, 1, 6)[:, None, None]
    maps = np.random.default_rng(alignment).random((6, 17, 5)) < density
    maps = maps if alignment == 1 else 2 * maps
    order = jax.jit(lambda m: Permutation.from_mask(m, num_rows, alignment=alignment))(maps)
    assert_sequences_match(order, map(oracle.convert_map_to_ids, maps), 5, alignment)
    assert order.num_rows == num_rows or (num_rows is None and not order.dropped.any())


def test_a_short_buffer_counts_dropped_assignments():
    order = jax.jit(lambda m: Permutation.from_mask(m, 10))(np.ones((8, 2), bool))
    assert (order.dropped, order.group_sizes.tolist()) == (6, [8, 2])
    assert order.row_map.pair_rows.max() == 9


def test_row_weights_and_their_derivatives():
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, 4, (9, 2))
    pair_rows = oracle.make_permutation(ids, 4, 14, 2).pair_rows
    weights = np.where(pair_rows >= 0, rng.random((9, 2), np.float32), np.nan)
    cotangent = rng.random(14, np.float32)
    order = jax.jit(lambda i: Permutation.from_indices(i, 4, 14, alignment=2))(ids)

    def compute_gradient(weights):
        return jax.vjp(order.row_weights, weights)[1](cotangent)[0]

    rows, tangent = jax.jit(lambda w: jax.jvp(order.row_weights, (w,), (w,)))(weights)
    np.testing.assert_array_equal(rows, oracle.dispatch(np.ones(9), pair_rows, 14, weights))
    np.testing.assert_array_equal(tangent, rows)
    expected = oracle.compute_assignment_dots(np.ones(9), cotangent, pair_rows)
    np.testing.assert_array_equal(jax.jit(compute_gradient)(weights), expected)
    assert "scatter" not in str(jax.make_jaxpr(compute_gradient)(weights))


@pytest.mark.parametrize("num_rows", [0, 4])
def test_zero_tokens(num_rows):
    @jax.jit
    def build_both_permutations(empty):
        orders = (
            Permutation.from_mask(empty, num_rows),
            Permutation.from_indices(empty, 3, num_rows),
        )
        weights = empty.astype(float)
        return [(order, jax.vjp(order.row_weights, weights)) for order in orders]

    for order, (rows, backward) in build_both_permutations(np.zeros((0, 3), int)):
        assert (order.group_sizes.tolist(), order.dropped) == ([0, 0, 0], 0)
        assert rows.tolist() == [0] * num_rows
        assert backward(rows)[0].shape == (0, 3)


IDS = np.zeros((6, 2), int)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Permutation.from_mask(IDS * 0.5, 4), "routing_map must be boolean or integer"),
        (lambda: Permutation.from_mask(IDS[0], 4), "routing_map must have shape"),
        (lambda: Permutation.from_mask(IDS, -1), "num_rows must be at least 0"),
        (lambda: Permutation.from_mask(IDS, 2**31), "num_rows needs 2147483648 rows"),
        (lambda: Permutation.from_indices(IDS * 0.5, 4), "expert_ids must hold integers"),
        (lambda: Permutation.from_indices(IDS, 0), "num_experts must be at least 1"),
        (lambda: Permutation.from_indices(IDS, 4, alignment=0), "alignment must be at least 1"),
        (lambda: Permutation.from_indices(IDS, 4, alignment=2**30), r"fewer than 2\*\*31"),
        (lambda: Permutation.from_indices(IDS, 4).row_weights(IDS), "weights must be floating"),
        (lambda: Permutation.from_indices(IDS, 4).row_weights(IDS.T * 1.0), r"shape \(6, 2\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)
