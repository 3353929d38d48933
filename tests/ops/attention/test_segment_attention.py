import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.ops.attention import xla
from tests import oracle
from tests.ops.attention.dense import check_against_oracle, make_attention_vjp, sample_operands
from tests.ops.transforms import TRANSFORMS, compose_vmap_and_grad

ALL_SIZES = [[0, 1, 127, 9, 150], [300, 0, 0, 0, 0], [0, 0, 0, 0, 0], [129, 3, 2, 130, 36]]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"causal": True}),
        ("float32", {"causal": False, "sliding_window": 5}),
        ("bfloat16", {"causal": False}),
        ("float16", {"causal": True, "sliding_window": 140}),
    ],
)
def test_equals_dense_attention_and_isolates_nan(dtype, options):
    attend, operands = jax.jit(make_attention_vjp(**options)), sample_operands(300, 4, 2, 12, dtype)
    for sizes in ALL_SIZES:
        check_against_oracle(attend, operands, sizes, poisoned_segment=3, **options)


def test_an_accelerators_batches_of_tiles_give_the_same_results(monkeypatch):
    monkeypatch.setattr(xla, "_choose_tiling", lambda *_: (32, 4))
    attend = jax.jit(make_attention_vjp(causal=True, implementation="xla"))
    for sizes in ALL_SIZES:
        operands = sample_operands(301, 2, 1, 4, "float32")
        check_against_oracle(attend, operands, sizes, poisoned_segment=1, causal=True)


def test_one_non_finite_operand_reaches_its_own_segment_only():
    attend, sizes = jax.jit(make_attention_vjp(causal=False)), np.array([3, 4, 2])
    for index, affected in enumerate([(0, 1, 2, 3), (0, 1, 2, 3), (0, 1, 2), (1, 2, 3)]):
        operands = sample_operands(9, 1, 1, 2, "float32")
        operands[index][4, 0, 1] = np.inf
        results = np.array(attend(*operands, sizes))
        assert np.isfinite(results[:, :3]).all() and np.isfinite(results[:, 7:]).all()
        assert not np.isfinite(results[list(affected), 4]).any()


def attend_densely(sizes, q, k, v):
    segments = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(q)), side="right")
    is_real = segments < len(sizes)
    output = jax.nn.dot_product_attention(
        q, k, v, mask=segments[:, None] == segments, is_causal=True
    )
    return output * is_real[:, None, None]


def attend_in_segments(sizes, q, k, v):
    return jmoe.segment_attention(q, k, v, sizes, causal=True)


@pytest.mark.parametrize(
    "name", ["jvp", "jvp of grad", "grad of grad", "grad of checkpoint in scan", "vmap"]
)
def test_transformations(name):
    sizes, (q, k, v, _) = np.array([2, 0, 4]), sample_operands(7, 2, 1, 3, "float32")
    transform = TRANSFORMS.get(name) or functools.partial(
        compose_vmap_and_grad, axes=(0, 0, None, None)
    )
    if name == "vmap":
        sizes, q = np.array([sizes, [1, 1, 2]]), np.array([q, -q])
    actual, expected = (
        jax.jit(transform(f))(sizes, q, k, v) for f in (attend_in_segments, attend_densely)
    )
    oracle.assert_close(actual, expected, 1e-4)


def test_sizes_are_clipped_and_rows_may_be_empty():
    q, k, v, _ = sample_operands(6, 1, 1, 2, "float32")
    attend = jax.jit(attend_in_segments)
    expected = attend(np.array([0, 2, 4]), q, k, v)
    np.testing.assert_array_equal(attend(np.array([-3, 2, 2**31 - 1]), q, k, v), expected)
    assert attend(np.array([1]), q[:0], k[:0], v[:0]).shape == (0, 1, 2)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(5, 4), (5, 4), (5, 4)], {}, "q must have"),
        ([(5, 4, 2), (6, 4, 2), (6, 4, 2)], {}, "to match q"),
        ([(5, 4, 2), (5, 4, 2), (5, 2, 2)], {}, "like k"),
        ([(5, 4, 2), (5, 3, 2), (5, 3, 2)], {}, "3 heads must divide q's 4"),
        ([(5, 4, 2)] * 3, {"sliding_window": 0}, "sliding_window"),
    ],
)
def test_bad_input(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        jmoe.segment_attention(*map(np.ones, shapes), np.array([5]), causal=True, **options)
