import jax
import numpy as np
import pytest

import jmoe
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices


def test_pad_batch_keeps_the_tokens_and_marks_them():
    batch = {"ids": np.arange(1, 34).reshape(3, 11), "x": np.ones((3, 11, 2), np.float32)}
    real = batch["ids"] % 5 > 0
    with jax.set_mesh(make_test_mesh(data=2, expert=2, sequence=2)):
        padded, mask = jmoe.pad_batch(batch, real)
    assert padded["x"].shape == (4, 12, 2)
    assert mask.sharding.spec == jax.P(("data", "expert"), "sequence")
    np.testing.assert_array_equal(padded["ids"], np.pad(batch["ids"], (0, 1)))
    np.testing.assert_array_equal(mask, np.pad(real, (0, 1)))


def test_pad_batch_makes_few_shapes_with_little_padding():
    with jax.set_mesh(make_test_mesh(data=2)):
        sizes = {n: len(jmoe.pad_batch(np.ones(n), multiple_of=[None])[1]) for n in range(257)}
        assert jmoe.pad_batch(np.ones((0, 0)), multiple_of=(3, 16))[1].shape == (6, 16)
    assert len(set(sizes.values())) == 24
    assert all(n <= size <= 1.25 * n + 2 for n, size in sizes.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(3)], r"multiple_of=\(None,\)"),
        ([[np.ones((3, 4)), np.ones((2, 4))]], "equal sizes on axis 0"),
        ([[np.ones((3, 4)), np.ones((3, 5))]], r"first 2 axes.*multiple_of=\(None,\)"),
        ([[1, 2, 3]], "np.asarray"),
        ([np.ones((3, 4)), np.ones((3, 4))], "mask must be boolean"),
        ([np.ones((3, 4))], "needs a mesh"),
    ],
)
def test_pad_batch_refuses_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jmoe.pad_batch(*arguments)


def test_pad_batch_names_the_cause_for_ragged_arrays():
    with pytest.raises(ValueError, match="equal sizes on axis 0") as error:
        jmoe.pad_batch([np.ones(3), np.ones(5)], multiple_of=(None,))
    assert "multiple_of" not in str(error.value)
