import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.dispatch import dispatch_combine
from tests import oracle
from tests.pallas_kernels.inputs import TOLERANCE, sample_normal

CASES = pytest.mark.parametrize(
    ("tokens", "top_k", "row_count", "width", "dtype"),
    [
        (5, 2, 12, 320, jnp.bfloat16),
        (4, 3, 9, 1000, jnp.float16),
        (3, 2, 6, 2880, jnp.float32),
        (3, 1, 70, 131, jnp.bfloat16),
        (3, 20, 11, 7, jnp.float32),
        (3, 40, 45, 128, jnp.bfloat16),
        (5, 6, 9, 1100, jnp.float32),  # sparse, with a pair of segments and a last one
    ],
)


def make_random_map(tokens, top_k, row_count):
    """Some assignments have no row, including all of token 1's, and some rows are empty."""
    rng = np.random.default_rng(0)
    pairs = rng.permutation([pair for pair in range(tokens * top_k) if pair // top_k != 1])
    pairs = pairs[: row_count - 2]
    rows = rng.permutation(row_count)[: len(pairs)]
    pair_rows, row_pairs = np.full(tokens * top_k, -1, np.int32), np.full(row_count, -1, np.int32)
    pair_rows[pairs], row_pairs[rows] = rows, pairs
    return pair_rows.reshape(tokens, top_k), row_pairs


def make_poisoned_operands(tokens, top_k, row_count, width, dtype):
    """Tokens, rows and weights with NaN wherever nothing should read, and their map."""
    pair_rows, row_pairs = make_random_map(tokens, top_k, row_count)
    x = sample_normal(1, (tokens, width), dtype, nan_where=np.arange(tokens)[:, None] == 1)
    rows = sample_normal(2, (row_count, width), dtype, nan_where=row_pairs[:, None] < 0)
    weights = sample_normal(3, pair_rows.shape, jnp.float32, nan_where=pair_rows < 0)
    return x, rows, weights, pair_rows, row_pairs


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int8, jnp.bfloat16, jnp.int32])
def test_dispatch_is_bit_exact(run, dtype):
    pair_rows, row_pairs = make_random_map(5, 2, 12)
    raw = np.random.default_rng(1).integers(0, 256, (5, 2400), np.uint8)
    rows = run(dispatch_combine.dispatch, raw.view(dtype), pair_rows, row_pairs)
    expected = np.where(row_pairs[:, None] < 0, 0, raw[row_pairs // 2])
    np.testing.assert_array_equal(np.asarray(rows).view(np.uint8), expected)


@CASES
def test_weighted_dispatch(run, tokens, top_k, row_count, width, dtype):
    x, _, weights, pair_rows, row_pairs = make_poisoned_operands(
        tokens, top_k, row_count, width, dtype
    )
    rows = run(dispatch_combine.dispatch, x, pair_rows, row_pairs, weights)
    oracle.assert_close(rows, oracle.dispatch(x, pair_rows, row_count, weights), TOLERANCE[dtype])


@CASES
@pytest.mark.parametrize("weighted", [False, True])
def test_combine(run, tokens, top_k, row_count, width, dtype, weighted):
    _, rows, weights, pair_rows, _ = make_poisoned_operands(tokens, top_k, row_count, width, dtype)
    weights = weights if weighted else None
    y = run(dispatch_combine.combine, rows, pair_rows, weights)
    oracle.assert_close(y, oracle.combine(rows, pair_rows, weights), TOLERANCE[dtype])


@CASES
def test_combine_gradients(run, tokens, top_k, row_count, width, dtype):
    dy, rows, weights, pair_rows, row_pairs = make_poisoned_operands(
        tokens, top_k, row_count, width, dtype
    )
    d_rows, d_weights = run(
        dispatch_combine.combine_gradients, dy, rows, pair_rows, row_pairs, weights
    )
    oracle.assert_close(
        d_rows, oracle.dispatch(dy, pair_rows, row_count, weights), TOLERANCE[dtype]
    )
    oracle.assert_close(d_weights, oracle.compute_assignment_dots(dy, rows, pair_rows), 1e-5)
