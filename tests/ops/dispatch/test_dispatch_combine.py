import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests import oracle
from tests.ops.helpers import (
    TOLERANCES,
    assert_same_bits,
    compute_value_and_gradients,
    measure_temporary_bytes,
    sample_normal,
)

pytestmark = pytest.mark.usefixtures("optimized_compilation")


def check_dispatch_and_combine(
    rng, dispatch_to_rows, combine_to_tokens, pair_rows, row_axes, rest, dtype
):
    """Compares dispatch and combine, and their gradients, with the oracle.

    Every unused value is NaN: tokens and weights with no row, and empty rows.
    """
    num_rows = int(np.prod(row_axes))
    x = sample_normal(rng, len(pair_rows), *rest, dtype=dtype)
    rows = sample_normal(rng, num_rows, *rest, dtype=dtype)
    weights = sample_normal(rng, *pair_rows.shape)
    x[(pair_rows < 0).all(1)] = weights[pair_rows < 0] = np.nan
    rows[~np.isin(np.arange(num_rows), pair_rows)] = np.nan

    @jax.jit
    def run(x, rows, weights):
        buffer = rows.reshape(*row_axes, *rest)
        results = []
        for pair_weights in (weights, None):
            permuted, to_rows_pullback = jax.vjp(dispatch_to_rows, x, pair_weights)
            summed, to_tokens_pullback = jax.vjp(combine_to_tokens, buffer, pair_weights)
            (dx, dw_in), (d_rows, dw_out) = to_rows_pullback(buffer), to_tokens_pullback(x)
            flat = [array.reshape(rows.shape) for array in (permuted, d_rows)]
            results.append((*flat, summed, dx, dw_in, dw_out))
        return results

    for pair_weights, actual in zip((weights, None), run(x, rows, weights), strict=True):
        permuted = oracle.dispatch(x, pair_rows, num_rows, pair_weights)
        summed = oracle.combine(rows, pair_rows, pair_weights)
        dots = None if pair_weights is None else oracle.compute_assignment_dots(x, rows, pair_rows)
        assert all(array.dtype == dtype for array in actual[:4])
        oracle.assert_close(
            actual, (permuted, permuted, summed, summed, dots, dots), TOLERANCES[dtype]
        )


def check_permutation(rng, order, pair_rows, rest, dtype, implementation):
    check_dispatch_and_combine(
        rng,
        lambda x, w: jmoe.permute(x, order, w, implementation=implementation),
        lambda rows, w: jmoe.unpermute(rows, order, w, implementation=implementation),
        pair_rows,
        (order.num_rows,),
        rest,
        dtype,
    )


def make_permutation(ids, *sizes, **options):
    return jax.jit(lambda ids: jmoe.Permutation.from_indices(ids, *sizes, **options))(ids)


def sample_sizes(seed):
    rng = np.random.default_rng(seed)
    rest = [(320,), (), (3, 5), (1000,)][seed % 4]
    return rng, int(rng.integers(5, 60)), int(rng.integers(3, 12)), rest, list(TOLERANCES)[seed % 3]


@pytest.mark.parametrize("seed", range(4))
def test_encode_and_decode_match_the_oracle(seed, implementation):
    rng, tokens, experts, rest, dtype = sample_sizes(seed)
    ids = rng.integers(-1, experts + 1, (tokens, 1 + seed))
    slot_options = dict(mask=rng.random(tokens) < 0.8, capacity=int(rng.integers(1, tokens)))

    def wrap_with_routing(function):
        def run(data, weights):
            pair_weights = np.ones(ids.shape, np.float32) if weights is None else weights
            routing = jmoe.route(ids, pair_weights, experts, **slot_options)
            return function(
                data, routing, weighted=weights is not None, implementation=implementation
            )

        return run

    pair_rows = oracle.route(ids, np.ones(ids.shape), experts, **slot_options).pair_rows
    slots = experts, slot_options["capacity"]
    check_dispatch_and_combine(
        rng,
        wrap_with_routing(jmoe.encode),
        wrap_with_routing(jmoe.decode),
        pair_rows,
        slots,
        rest,
        dtype,
    )


@pytest.mark.parametrize(("seed", "choices", "buffer_factor"), [(0, 2, 2), (1, 3, 0.6), (2, 20, 1)])
def test_permutation_from_indices_matches_the_oracle(seed, choices, buffer_factor, implementation):
    rng, tokens, experts, rest, dtype = sample_sizes(seed)
    ids = rng.integers(-1, experts + 1, (tokens, choices))
    num_rows, alignment = int(buffer_factor * ids.size), 1 + seed
    order = make_permutation(ids, experts, num_rows, alignment=alignment)
    pair_rows = oracle.make_permutation(ids, experts, num_rows, alignment).pair_rows
    check_permutation(rng, order, pair_rows, rest, dtype, implementation)


@pytest.mark.parametrize("seed", range(3))
def test_permutation_from_a_skewed_mask_matches_the_oracle(seed, implementation):
    rng, tokens, experts, rest, dtype = sample_sizes(seed)
    routing_map = rng.random((tokens, 4 * experts)) < 0.08
    routing_map[1], routing_map[3] = True, False
    num_rows = int(routing_map.sum()) + [0, 7, -3][seed]
    order = jax.jit(jmoe.Permutation.from_mask, static_argnums=1)(routing_map, num_rows)
    pair_rows = oracle.make_permutation(
        oracle.convert_map_to_ids(routing_map), 4 * experts, num_rows
    ).pair_rows
    check_permutation(rng, order, pair_rows, rest, dtype, implementation)


def test_memory_with_a_mask_is_independent_of_the_expert_count():
    tokens, experts, width = 512, 128, 256

    def round_trip(x, routing_map, weights):
        order = jmoe.Permutation.from_mask(routing_map, 2 * tokens)
        rows = jmoe.permute(x, order, implementation="xla")
        return jnp.sum(jmoe.unpermute(rows, order, weights, implementation="xla") ** 2)

    weights = np.ones((tokens, experts), np.float32)
    args = np.ones((tokens, width), np.float32), weights > 0, weights
    assert measure_temporary_bytes(jax.grad(round_trip, (0, 2)), *args) < 16 * args[0].nbytes


def test_leading_axes_are_independent(implementation):
    rng = np.random.default_rng(0)
    scores, x = rng.random((2, 3, 11, 4), np.float32), sample_normal(rng, 2, 3, 11, 7)

    @jax.jit
    def run(scores, x):
        routing = jmoe.top_k_routing(scores, 2, capacity=5)
        buffer = jmoe.encode(x, routing, implementation=implementation)
        return buffer, jmoe.decode(buffer, routing, implementation=implementation)

    buffer, y = jax.device_get(run(scores, x))
    for index in np.ndindex(2, 3):
        routing = oracle.top_k_routing(scores[index], 2, capacity=5)
        rows = oracle.dispatch(x[index], routing.pair_rows, 20)
        np.testing.assert_array_equal(buffer[index], rows.reshape(4, 5, 7))
        oracle.assert_close(y[index], oracle.combine(rows, routing.pair_rows, routing.weights))


@pytest.mark.parametrize("width", [1, 256])
def test_permute_is_bit_exact_for_every_dtype(width, implementation):
    rng = np.random.default_rng(0)
    names = "float32 bfloat16 float16 float8_e4m3fn float8_e5m2 float8_e8m0fnu int8 uint16 int32"
    tree = {"bool": rng.random((9, width)) < 0.5}
    for dtype in map(jnp.dtype, names.split()):
        bits = np.frombuffer(rng.bytes(9 * width * dtype.itemsize), f"u{dtype.itemsize}").copy()
        bits[0] = 1 << (8 * dtype.itemsize - 1)  # -0
        if jnp.issubdtype(dtype, jnp.floating):
            bits[-1] = np.array(np.inf).astype(dtype).view(bits.dtype) | 1  # A signaling NaN.
        tree[dtype.name] = bits.view(dtype).reshape(9, width)
    ids = rng.integers(0, 4, (9, 2))
    order = make_permutation(ids, 4, 24)
    permuted = jax.jit(lambda tree: jmoe.permute(tree, order, implementation=implementation))(tree)

    row_pairs = oracle.make_permutation(ids, 4, 24).row_pairs
    for name, leaf in tree.items():
        expected = leaf[row_pairs // 2]
        expected.view(np.uint8)[row_pairs < 0] = 0
        assert_same_bits(permuted[name], expected)


def test_permute_accepts_prng_keys_complex_and_4_bit_dtypes():
    order = make_permutation(np.array([[1], [0]]), 2)
    keys = jax.random.split(jax.random.key(0))
    others = [np.array([1, 2]).astype(t) for t in (jnp.complex64, jnp.int4, jnp.float4_e2m1fn)]
    permuted_keys, permuted = jax.jit(jmoe.permute)((keys, others), order)
    assert_same_bits(jax.random.key_data(permuted_keys), jax.random.key_data(keys)[::-1])
    for actual, leaf in zip(permuted, others, strict=True):
        np.testing.assert_array_equal(actual, leaf[::-1], strict=True)


@pytest.mark.parametrize("choices", [9, 33])
def test_sums_accumulate_in_float32(choices, implementation):
    order = make_permutation(np.arange(choices)[None], choices)
    rows = np.array([256] + [1] * (choices - 1), jnp.bfloat16)  # 256 + 1 rounds to 256.
    assert jmoe.unpermute(rows, order, implementation=implementation) == 255 + choices


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        order = make_permutation(np.array([[0, 1]]), 2)
        y = jmoe.unpermute(np.array([1.0, 2**-40]), order, np.array([[1 + 2**-50, 1.0]]))
        assert y.item() == 1 + 2**-40 + 2**-50


def test_a_short_buffer_drops_the_last_assignments(implementation):
    order = make_permutation(np.tile([0, 1], (8, 1)), 2, 10)
    rows = jmoe.permute(np.arange(1.0, 9), order, implementation=implementation)
    assert order.dropped == 6
    assert rows.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2]


def test_ids_of_no_expert_get_no_weight_gradient(implementation):
    order = make_permutation(np.array([[0, -1], [3, 0]]), 3)
    y, (_, d_weights) = compute_value_and_gradients(
        lambda rows, w: jmoe.unpermute(rows, order, w, implementation=implementation),
        np.ones(2, np.float32),
        np.array([2, 3, np.nan, np.nan], np.float32),
        np.ones((2, 2), np.float32),
    )
    assert y.tolist() == [2, 3]
    assert d_weights.tolist() == [[2, 0], [0, 3]]


@pytest.mark.parametrize(
    ("leading", "width", "num_rows"), [((0,), 4, 6), ((5,), 0, 6), ((5,), 4, 0), ((0, 5), 4, 6)]
)
def test_empty_arrays(leading, width, num_rows, implementation):
    order = make_permutation(np.zeros((*leading, 2), int), 3, num_rows)

    def round_trip(x, weights):
        rows = jmoe.permute(x, order, implementation=implementation)
        return jmoe.unpermute(rows, order, weights, implementation=implementation)

    x, weights = np.ones((*leading, width), np.float32), np.ones((*leading, 2), np.float32)
    y, gradients = compute_value_and_gradients(round_trip, x, x, weights)
    for actual, expected_like in zip((y, *gradients), (x, x, weights), strict=True):
        assert_same_bits(actual, np.zeros_like(expected_like))


@pytest.mark.parametrize("seed", range(3))
def test_sort_chunks_matches_the_oracle(seed, implementation):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 4, 5 * seed)
    chunk_order, rows = rng.permutation(len(sizes)), sample_normal(rng, sizes.sum() + 2 - seed, 130)
    permuted = oracle.sort_chunks(rows, sizes, chunk_order)
    actual, (gradient,) = compute_value_and_gradients(
        lambda rows: jmoe.sort_chunks(rows, sizes, chunk_order, implementation=implementation),
        permuted,
        rows,
    )
    assert_same_bits(actual, permuted)
    assert_same_bits(gradient, rows)


def test_sort_chunks_loses_no_row_to_bad_values_under_jit():
    sort = jax.jit(jmoe.sort_chunks)
    rows, sizes = np.arange(6), np.array([2, -1, 9])
    assert sort(rows, sizes, np.array([2, 1, 0])).tolist() == [2, 3, 4, 5, 0, 1]
    assert sorted(sort(rows, sizes, np.array([2, 2, 7])).tolist()) == rows.tolist()
