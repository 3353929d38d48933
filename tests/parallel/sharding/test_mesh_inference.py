"""Layers whose arguments are sharded, with no `jax.set_mesh`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests.modules.layers import make_tokens
from tests.oracle import assert_close
from tests.parallel.layers import FULL_ALL_GATHER, INIT, D, E, H, build_layer, make_layer
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices

TOKEN_SPEC = jax.P(("data", "expert"))
X = make_tokens(shape=(8, 4, D))
EXPERT_IDS = np.arange(8 * 4 * 2).reshape(8, 4, 2) % E


def make_linear():
    return jmoe.ExpertLinear(D, H, E, rngs=nnx.Rngs(0))


def make_routing(x):
    return jmoe.Router(D, E, gate=lambda x: x[..., :E])(x, implementation="xla")


def compute_gradients(layer, x):
    def compute_loss(layer, x):
        y, stats = layer(x, strategy=FULL_ALL_GATHER)
        return jnp.sum(y**2) + stats.balance_loss

    return nnx.grad(compute_loss, argnums=(0, 1))(layer, x)


def decode(layer, x):
    return layer.decode_step(x, layer.init_cache((8,), 4))[0]


# For each entry point: a function that builds the module, and one that calls it.
ENTRY_POINTS = {
    "layer": (functools.partial(make_layer, "mlp"), compute_gradients),
    "expert choice": (functools.partial(make_layer, "expert choice"), lambda m, x: m(x)),
    "experts": (lambda: make_layer("mlp").experts, lambda m, x: m(x, EXPERT_IDS, x[..., :2])),
    "router": (lambda: make_layer("mlp").router, lambda m, x: m(x).unbiased().expert_ids),
    "linear": (make_linear, lambda m, x: m(x, make_routing(x))),
    "decode": (functools.partial(make_layer, "attention"), decode),
}


def get_collectives(lowered):
    """The collective operations of a program, with their attributes and types."""
    lines = lowered.as_text().splitlines()
    names = "all_to_all", "all_gather", "reduce_scatter", "manual_computation"
    return sorted(re.sub(r"%[\w#]+", "", line) for line in lines if any(n in line for n in names))


@pytest.mark.parametrize(
    ("name", "axis_type"),
    [*((name, AxisType.Auto) for name in ENTRY_POINTS), ("layer", AxisType.Explicit)],
)
def test_sharded_arguments_give_the_program_of_set_mesh(name, axis_type):
    make_module, call = ENTRY_POINTS[name]
    mesh = make_test_mesh(axis_type, data=2, expert=4)
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, TOKEN_SPEC))
    module = nnx.eval_shape(make_module)
    with jax.set_mesh(mesh):
        jmoe.shard_experts(module)
        expected = get_collectives(jax.jit(call).lower(module, x))
    assert get_collectives(jax.jit(call).lower(module, x)) == expected != []


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_alone_give_the_one_device_gradients(axis_type):
    layer = build_layer("mlp")
    expected = jax.jit(compute_gradients)(layer, X)
    with jax.set_mesh(make_test_mesh(axis_type, data=2, expert=4)):
        jmoe.shard_experts(layer)
    actual = jax.jit(compute_gradients)(layer, X)
    assert_close(actual, expected, 2e-5)
    assert actual[0]["experts"]["up"]["kernel"].addressable_data(0).shape == (2, D // 2, H)


def test_an_eager_call_uses_the_mesh_of_x():
    experts = jmoe.MLPExperts(D, H, E, **INIT, rngs=nnx.Rngs(0))
    expected = jax.jit(lambda x: experts(x, EXPERT_IDS, X[..., :2]))(X)
    x = jax.device_put(X, jax.NamedSharding(make_test_mesh(data=2, expert=4), TOKEN_SPEC))
    assert_close(experts(x, EXPERT_IDS, X[..., :2], strategy=FULL_ALL_GATHER), expected)


@pytest.mark.parametrize("kind", ["mlp", "custom", "sequence", "attention", "expert choice"])
def test_a_multi_device_program_with_no_mesh_is_refused_unless_xla_is_requested(kind):
    sharding = jax.NamedSharding(make_test_mesh(data=2, expert=4), TOKEN_SPEC)

    def lower(implementation):
        def call(x):
            layer = make_layer(kind)
            layer.implementation = implementation
            if kind != "custom":
                return layer(x)[0]
            expert_args = {"scale": 1.0, "name": "tanh"}
            return layer(x, expert_args=expert_args, token_args={"time": x[..., 0]})[0]

        return jax.jit(call, in_shardings=sharding).lower(X)

    with pytest.raises(ValueError, match=r'8 devices.*jax\.set_mesh.*implementation="xla"'):
        lower(None)
    assert "mhlo.num_partitions = 8" in lower("xla").as_text()


def test_expert_linear_with_no_mesh_is_refused_in_a_multi_device_program():
    sharding = jax.NamedSharding(make_test_mesh(data=2, expert=4), TOKEN_SPEC)
    call = jax.jit(lambda x: make_linear()(x, make_routing(x)), in_shardings=sharding)
    with pytest.raises(ValueError, match="would partition a jmoe layer"):
        call.lower(X)


def test_functions_are_partitioned_by_xla_over_auto_axes():
    def apply_functions(x, kernels):
        expert_ids, weights = EXPERT_IDS.reshape(-1, 2), x[:, :2]
        order = jmoe.Permutation.from_indices(expert_ids, E)
        routing = jmoe.route(expert_ids, weights, E, capacity=4)
        rows = jmoe.grouped_matmul(jmoe.permute(x, order), kernels, order.group_sizes)
        return (
            jmoe.unpermute(rows, order),
            jmoe.decode(jmoe.encode(x, routing), routing),
            jmoe.expert_mlp(x, expert_ids, weights, up=kernels, down=kernels.mT),
        )

    x, kernels = X.reshape(-1, D), make_tokens(seed=1, shape=(E, D, H))
    expected = jax.jit(apply_functions)(x, kernels)
    sharded = jax.device_put(x, jax.NamedSharding(make_test_mesh(data=2, expert=4), TOKEN_SPEC))
    assert_close(jax.jit(apply_functions)(sharded, kernels), expected)
