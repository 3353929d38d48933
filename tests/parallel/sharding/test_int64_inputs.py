"""On a mesh, NumPy int64 arguments are validated before `jax.jit` narrows them to 32 bits."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests.modules.layers import make_tokens
from tests.parallel.layers import D, E, make_layer
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices

X = make_tokens(shape=(2, 4, D))
LARGE = np.arange(8, dtype=np.int64).reshape(2, 4) << 32  # Each wraps around to 0.

CALLS = {
    "segment_ids": lambda layer: layer(X, segment_ids=LARGE),
    "positions": lambda layer: layer(X, positions=LARGE),
    "token_args": lambda layer: layer(X, token_args={"time": LARGE}),
    "decode_step": lambda layer: layer.decode_step(X, layer.init_cache((2,), 4), positions=LARGE),
    "experts": lambda layer: layer.experts(
        X, np.zeros((2, 4, 1), int), X[..., :1], positions=LARGE
    ),
}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", CALLS)
def test_values_outside_int32_are_rejected(name, axis_type):
    layer = nnx.eval_shape(lambda: make_layer("attention"))
    with (
        jax.set_mesh(make_test_mesh(axis_type, expert=2)),
        pytest.raises(ValueError, match="outside"),
    ):
        jax.eval_shape(CALLS[name], layer)


def test_expert_ids_and_masks_do_not_wrap_around():
    router = jmoe.Router(D, E, top_k=1, gate=lambda x: x[..., :E])
    with jax.set_mesh(make_test_mesh(expert=2)):
        np.testing.assert_array_equal(router(X, mask=LARGE).mask, LARGE > 0)
        choices = router(X, expert_ids=LARGE[..., None])
    np.testing.assert_array_equal(choices.expert_ids[..., 0], np.where(LARGE > 0, -1, 0))
