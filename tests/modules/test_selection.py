import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests.modules.test_extensions import D, E, H, X, call_layer, get_initializers, make_experts
from tests.parallel.meshes import make_test_mesh, needs_8_devices


def make_layer(router_type=jmoe.Router, experts=None, **options):
    initializers = {} if "gate" in options else get_initializers()
    return jmoe.MoE(router_type(D, E, **initializers | options), experts or make_experts())


def make_biased_layer():
    gate = jmoe.LinearGate(D, E + 1, use_bias=True, **get_initializers())
    router = jmoe.Router(D, E + 1, gate=gate, balancing_bias=True)
    gate.bias[...] = router.balancing_bias[...] = np.float32([0.2, 0, -0.2, 0.1, 0])
    return jmoe.MoE(router, make_experts(), extra_experts=jmoe.IdentityExperts(1))


def make_custom_layer():
    init = get_initializers()["kernel_init"]
    experts = jmoe.Experts(
        lambda r: nnx.Linear(D, D, kernel_init=init, rngs=r), E, rngs=nnx.Rngs(0)
    )
    return make_layer(experts=experts, gate=lambda x: x[..., :E], groups=jmoe.ExpertGroups(2, 1))


@pytest.mark.parametrize(
    "make",
    [make_biased_layer, make_custom_layer, lambda: make_layer(jmoe.HashRouter, vocab_size=6)],
)
def test_reordering_keeps_the_output(make):
    layer, ids = make(), [3, 2, 0, 1]
    token_ids = {"token_ids": np.arange(12).reshape(2, 6) % 6}
    options = {"router_args": token_ids} if isinstance(layer.router, jmoe.HashRouter) else {}
    y, stats, _ = jax.device_get(call_layer(jmoe.select_experts(layer, ids), X, **options))
    expected, expected_stats, _ = jax.device_get(call_layer(layer, X, **options))
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_array_equal(stats.counts[:E], expected_stats.counts[ids])


def test_pruning_equals_never_choosing_the_others():
    layer = make_biased_layer()
    pruned = jmoe.select_experts(layer, [3, 0])
    layer.router.gate.bias[...] += np.float32([0, -1e9, -1e9, 0, 0])
    layer.router.balancing_bias[...] += np.float32([0, -9, -9, 0, 0])
    np.testing.assert_allclose(call_layer(pruned, X)[0], call_layer(layer, X)[0], atol=1e-5)


def test_the_result_has_the_structure_of_a_new_layer():
    def build(num_experts):
        rngs = nnx.Rngs(0)
        gate = jmoe.CosineGate(D, num_experts, rngs=rngs)
        experts = jmoe.GatedMLPExperts(D, H, num_experts, use_bias=True, rngs=rngs)
        return jmoe.MoE(jmoe.Router(D, num_experts, gate=gate), experts)

    actual = jax.eval_shape(lambda: jmoe.select_experts(build(E), [0, 2, 1]))
    assert jax.tree.flatten(actual) == jax.tree.flatten(jax.eval_shape(lambda: build(3)))


@pytest.mark.parametrize("weight_format", ["fp8", "nvfp4"])
def test_scales_follow_frozen_experts(weight_format):
    random, layer = np.random.default_rng(0), make_layer()
    frozen = jax.eval_shape(lambda: jmoe.FrozenExperts(make_experts(), format=weight_format))
    layer.experts = jax.tree.map(lambda a: random.uniform(1, 99, a.shape).astype(a.dtype), frozen)
    selected = jmoe.select_experts(layer, [3, 0]).experts
    for actual, original in zip(*map(jax.tree.leaves, (selected, layer.experts)), strict=True):
        assert np.asarray(actual).tobytes() == np.asarray(original)[[3, 0]].tobytes()


@needs_8_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_selected_experts_are_sharded(axis_type):
    layer = make_layer()
    expected = np.asarray(layer.experts.up.kernel[...])[[3, 0]]
    with jax.set_mesh(make_test_mesh(axis_type, expert=2)):
        jmoe.shard_experts(layer)
    kernel = jmoe.select_experts(layer, [3, 0]).experts.up.kernel[...]
    assert kernel.sharding.spec[0] == "expert"
    np.testing.assert_array_equal(kernel, expected)


class UndeclaredRouter(jmoe.Router):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.temperatures = nnx.Param(jnp.ones(E))


@pytest.mark.parametrize(
    ("options", "ids", "message"),
    [
        ({}, [0, E], r"in \[0, 4\)"),
        ({}, [True, False], "list of integers"),
        ({}, [1], "top_k=2"),
        ({"groups": jmoe.ExpertGroups(2, 1)}, [0, 2, 1, 3], "must be contiguous"),
        ({"router_type": jmoe.HashRouter, "vocab_size": 4}, [0, 1, 2], r"omits \[3\]"),
        ({"router_type": UndeclaredRouter}, [0, 1], "temperatures"),
    ],
)
def test_bad_selection(options, ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: jmoe.select_experts(make_layer(**options), ids))
