"""JAX's upgrade flags for remat and custom derivatives change no result and no kernel."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.ops.mlp.api import trace_activation
from tests import oracle
from tests.modules.layers import D, E, H, make_choices, make_normal_initializer, make_tokens
from tests.parallel.meshes import make_test_mesh, needs_8_devices

FLAGS = "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"


def set_flags(values):
    for name, value in zip(FLAGS, values, strict=True):
        jax.config.update(name, value)


def call_with_flags(function, enabled=True):
    previous = [getattr(jax.config, name) for name in FLAGS]
    set_flags([enabled] * len(FLAGS))
    try:
        return function()
    finally:
        set_flags(previous)


def wrap_in_scan(function):
    return lambda x: jax.tree.map(lambda y: y[0], jax.lax.map(function, x[None]))


def wrap_in_shard_map(function):
    specs = {"in_specs": jax.P(), "out_specs": jax.P()}
    return jax.shard_map(function, mesh=make_test_mesh(data=1), check_vma=False, **specs)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint, wrap_in_scan, wrap_in_shard_map]
)
def test_remat3_uses_the_forward_routing(wrap):
    # A second evaluation breaks both near-ties the other way, as different rounding could.
    offsets = itertools.cycle([[[2e-6, 0], [1e-6, 0]], [[0, 1e-6], [0, 2e-6]]])

    def compute_loss(scores):
        shape = jax.ShapeDtypeStruct((2, 2), np.float32)
        offset = jax.pure_callback(
            lambda _: np.array(next(offsets), np.float32), shape, jax.lax.stop_gradient(scores)
        )
        routing = jmoe.top_k_routing(scores + offset, 1, capacity=1, priority="score")
        return jnp.sum(routing.kept * routing.weights**2)

    def compute_gradient():
        step = jax.jit(jax.value_and_grad(jax.checkpoint(wrap(compute_loss))))
        return step(np.full((2, 2), 0.5, np.float32))[1]

    np.testing.assert_allclose(call_with_flags(compute_gradient), [[1, 0], [0, 0]], 1e-5)


@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.relu,
        jax.nn.relu6,
        jax.nn.softplus,
        jax.nn.silu,
        lambda z: jax.nn.gelu(z, approximate=False),
    ],
)
def test_an_activation_compiles_to_the_same_epilogue(activation):
    def trace():
        traced = trace_activation(lambda z: activation(z), 1, (8, 64))
        z = np.linspace(-7, 7, 15, dtype=np.float32)
        return traced.operation_count, np.array(jax.jit(traced.compute_vjp)(z, z)).tolist()

    assert call_with_flags(trace) == call_with_flags(trace, enabled=False)


class ReluMLP(nnx.Module):
    def __init__(self, wrap, rngs):
        options = {"dtype": jnp.bfloat16, "kernel_init": make_normal_initializer(0), "rngs": rngs}
        self.up, self.down = nnx.Linear(D, H, **options), nnx.Linear(H, D, **options)
        self.wrap = wrap

    def __call__(self, token):
        return self.wrap(lambda x: self.down(jax.nn.relu(self.up(x))))(token)


EXPERTS = {
    "built-in": lambda rngs: jmoe.MLPExperts(D, H, E, dtype=jnp.bfloat16, rngs=rngs),
    "fp8": lambda rngs: jmoe.MLPExperts(D, H, E, dtype=jnp.bfloat16, fp8=True, rngs=rngs),
    "custom MLP": lambda rngs: jmoe.Experts(lambda r: ReluMLP(lambda f: f, r), E, rngs=rngs),
    "custom remat": lambda rngs: jmoe.Experts(lambda r: ReluMLP(jax.checkpoint, r), E, rngs=rngs),
}


def list_jmoe_primitives(jaxpr):
    names = [eqn.primitive.name for eqn in jaxpr.eqns if eqn.primitive.name.startswith("jmoe")]
    for equation in jaxpr.eqns:
        for body in jax.extend.core.jaxprs_in_params(equation.params):
            names += list_jmoe_primitives(body)
    return names


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_use_the_same_kernels(kind):
    experts, (ids, weights) = nnx.eval_shape(lambda: EXPERTS[kind](nnx.Rngs(0))), make_choices(0)
    x = make_tokens("bfloat16")

    def list_kernels():
        def compute_loss(experts, x):
            return experts(x, ids, weights, implementation="pallas").sum()

        traced = jax.jit(jax.value_and_grad(compute_loss)).trace(experts, x)
        return set(list_jmoe_primitives(traced.lojax.jaxpr))

    assert call_with_flags(list_kernels) == call_with_flags(list_kernels, enabled=False) != set()


def test_a_callback_inside_remat3_never_sees_a_padding_row():
    received = []

    def record(token):
        received.append(token.item())
        return token

    class Callback(nnx.Module):
        def __call__(self, token):
            options = {"vmap_method": "sequential"}
            return jax.checkpoint(lambda x: jax.pure_callback(record, x, x, **options))(token)

    experts = jmoe.Experts(lambda _: Callback(), 2, rngs=nnx.Rngs(0))
    x, ids = np.full((2, 1), 3, np.float32), np.array([[1], [-1]])
    call_with_flags(lambda: jax.jit(lambda x: experts(x, ids, x))(x).block_until_ready())
    assert set(received) == {3}


def test_a_branch_inside_remat3_does_not_copy_weights_for_each_row():
    def wrap(mlp):
        return jax.checkpoint(lambda x: jax.lax.cond(x[0] > 0, mlp, lambda x: x, x))

    experts = nnx.eval_shape(lambda: jmoe.Experts(lambda r: ReluMLP(wrap, r), E, rngs=nnx.Rngs(0)))
    (ids, weights), x = make_choices(0), make_tokens("bfloat16")
    step = jax.jit(jax.grad(lambda experts: experts(x, ids, weights).sum()))
    program = call_with_flags(lambda: step.lower(experts).as_text())
    assert not re.search(rf"<\d+x\d\d+x{D}x{H}x", program)  # [blocks, 16 rows, D, H]


@needs_8_devices
def test_a_rematerialized_layer_on_a_mesh_gives_the_same_gradients():
    strategy = jmoe.Strategy("exchange_tokens", slack=1)  # Some tokens need overflow rounds.
    x = make_tokens(shape=(2, 16, D))

    def build_layer():
        rngs, options = nnx.Rngs(0), {"kernel_init": make_normal_initializer(0)}
        experts = jmoe.MLPExperts(D, H, 4, rngs=rngs, **options)
        return jmoe.MoE(jmoe.Router(D, 4, rngs=rngs, **options), experts, strategy=strategy)

    def compute_gradients():
        loss = jax.checkpoint(lambda layer, x: jnp.sum(layer(x)[0] ** 2))
        traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(layer, x)
        assert sum("select" in name for name in list_jmoe_primitives(traced.lojax.jaxpr)) == 1
        return jax.tree.leaves(traced.lower().compile()(layer, x))

    layer = build_layer()
    expected = call_with_flags(compute_gradients, enabled=False)
    with jax.set_mesh(make_test_mesh(expert=2)):
        oracle.assert_close(call_with_flags(compute_gradients), expected)
