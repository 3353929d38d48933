"""Which operations a layer uses on Hopper. Here each of them lowers to its XLA back end."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.core import backend
from jmoe.modules.experts.dense import apply_linear
from tests import oracle

D, E = 16, 6
X = np.random.default_rng(0).normal(size=(2, 5, D)).astype(jnp.bfloat16)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(backend, "has_hopper", lambda: True)


def list_operations(function, *arguments):
    return set(re.findall(r"jmoe__(\w+)", str(jax.make_jaxpr(function)(*arguments))))


def make_module(build):
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda leaf: jax.device_put(rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype)),
        nnx.eval_shape(lambda: build(nnx.Rngs(0))),
    )


class DoubledRouter(jmoe.Router):
    def compute_weights(self, logits, expert_ids):
        return 2 * super().compute_weights(logits, expert_ids)


SEPARATE = {"gate", "select", "routing_weights"}


@pytest.mark.parametrize(
    ("router_class", "options", "arguments", "expected"),
    [
        (jmoe.Router, {"balancing_bias": True}, {}, {"route"}),
        (jmoe.Router, {}, {"implementation": "xla"}, {"select"}),
        (jmoe.Router, {}, {"expert_ids": np.zeros((2, 5, 1), int)}, SEPARATE - {"select"}),
        (jmoe.Router, {"groups": jmoe.ExpertGroups(2, 1)}, {}, SEPARATE | {"log_score_sum"}),
        (jmoe.Router, {"score": jax.nn.relu}, {}, SEPARATE),
        (DoubledRouter, {}, {}, SEPARATE),
    ],
)
def test_only_an_unmodified_router_is_fused(router_class, options, arguments, expected):
    router = make_module(lambda rngs: router_class(D, E, **options, rngs=rngs))
    assert list_operations(lambda x: router(x, **arguments), X) == expected


def test_a_mesh_keeps_the_gate_in_xla():
    router = make_module(lambda rngs: jmoe.Router(D, E, rngs=rngs))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("data",))):
        assert list_operations(router, X) == {"select"}


def compute_derivatives(apply, module):
    """The output, a gradient through `vmap` and `checkpoint`, and a tangent."""

    def compute_loss(module, x):
        outputs = jax.vmap(jax.checkpoint(lambda x: apply(module, x)))(x)
        return sum(jnp.sin(jnp.float32(output)).sum() for output in outputs)

    def run(module, x):
        gradients = jax.grad(compute_loss, (0, 1))(module, x)
        return jax.tree.leaves((jax.jvp(lambda x: apply(module, x), (x,), (x,)), gradients))

    return jax.jit(run)(module, X)


@pytest.mark.parametrize(
    "router_class", [jmoe.Router, pytest.param(DoubledRouter, marks=pytest.mark.extended)]
)
def test_router_derivatives(router_class):
    def build(rngs):
        gate = jmoe.LinearGate(D, E, use_bias=True, dtype=jnp.float32, rngs=rngs)
        return router_class(D, E, 3, gate=gate, score="sigmoid", scale=2.5, balancing_bias=True)

    def apply(router, x, implementation=None):
        choices = router(x, mask=x[..., 0] < 1, implementation=implementation)
        return choices.weights, choices.logits

    expected = compute_derivatives(lambda *a: apply(*a, "xla"), make_module(build))
    oracle.assert_close(compute_derivatives(apply, make_module(build)), expected, 1e-2)


def test_shared_experts_and_latent_projections():
    def build(rngs):
        options = {"use_bias": True, "dtype": jnp.bfloat16, "rngs": rngs}
        shared = jmoe.SharedExperts(D, 8, output_gate=True, **options)
        return nnx.List([shared, jmoe.LatentProjection(D, 12, **options)])

    def apply(modules, x):
        return modules[0](x), apply_linear(modules[1].down, x)

    modules = make_module(build)

    def run(modules):
        outputs, pullback = jax.vjp(apply, modules, X)
        return jax.tree.leaves((outputs, pullback(outputs)))

    with backend.layer_implementation(None):
        assert list_operations(apply, modules, X) == {"gate", "routing_weights", "call"}
        actual = jax.jit(run)(modules)
    assert list_operations(apply, modules, X) == set()
    oracle.assert_close(actual, jax.jit(run)(modules), 3e-2)
