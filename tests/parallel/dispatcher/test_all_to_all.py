import jax
import numpy as np
import pytest

import jmoe
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices

W, E, C = 8, 16, 3


@pytest.mark.parametrize("devices_per_host", [None, 2, 4, 16])
@pytest.mark.parametrize("sizes", [dict(expert=8), dict(host=2, gpu=4)], ids=str)
def test_exchange_sorts_slots_by_expert_and_then_by_source(sizes, devices_per_host):
    options = dict(
        axis_name=None if "expert" in sizes else (*sizes,), devices_per_host=devices_per_host
    )
    numbers = np.arange(W * E * C * 2).reshape(W * E, C, 2)
    buffers = {"numbers": numbers, "flags": numbers[..., 0] % 7 == 0}

    @jax.jit
    @jax.shard_map(in_specs=jax.P((*sizes,)), out_specs=jax.P((*sizes,)))
    def exchange_round_trip(buffer):
        received = jmoe.exchange(buffer, **options)
        return received, jmoe.exchange_back(received, **options)

    with jax.set_mesh(make_test_mesh(**sizes)):
        received, returned = exchange_round_trip(buffers)
    for name, buffer in buffers.items():
        by_expert = buffer.reshape(W, E, C, -1).swapaxes(0, 1)
        np.testing.assert_array_equal(np.reshape(received[name], by_expert.shape), by_expert)
        assert received[name].shape[:2] == (E, W * C)
        np.testing.assert_array_equal(returned[name], buffer)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((6, C), {}, "multiple of the W=8"),
        ((E, C), dict(devices_per_host=3), "must divide the 8 devices"),
        ((E, C), dict(axis_name="ep"), "inside a jax.shard_map over"),
    ],
)
def test_a_bad_exchange_is_refused(shape, options, message):
    call = jax.shard_map(
        lambda x: jmoe.exchange(x, **options), in_specs=jax.P(), out_specs=jax.P("expert")
    )
    with jax.set_mesh(make_test_mesh(expert=8)), pytest.raises(ValueError, match=message):
        jax.eval_shape(call, np.ones(shape))
