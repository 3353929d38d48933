"""A sharded training step compiles for 8 H100s, with the kernels inside its `shard_map`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jmoe
from jmoe.core import backend
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.compiler import make_h100_devices, needs_compiler
from tests.parallel.programs import count_collective_bytes, parse_collectives
from tests.parallel.transformer import Transformer, get_shardings, make_abstract_arguments

pytestmark = [needs_compiler, pytest.mark.skipif(ON_HOPPER, reason="The kernels run here instead.")]

TOKENS, D, H, E, K = 32768, 1024, 512, 32, 4  # Tokens on each device.
DATA, EXPERT = 2, 4
EXPECTED_KERNELS = {"top_k", "dispatch", "combine", "expert_up", "expert_down_gradient"}


def get_kernel_names(compiled):
    return set(re.findall(r'mosaic_gpu.*op_name="[^"]*/(\w+)/\w+"', compiled.as_text()))


def make_state():
    rngs = nnx.Rngs(0)
    experts = jmoe.GatedMLPExperts(D, H, E, dtype=jnp.bfloat16, rngs=rngs)
    layer = jmoe.MoE(jmoe.Router(D, E, K, rngs=rngs), experts, implementation="pallas")
    return layer, nnx.Optimizer(layer, optax.sgd(0.1), wrt=nnx.Param)


@pytest.mark.extended
def test_a_training_step_compiles_with_only_the_intended_collectives():
    mesh = jmoe.make_mesh(data=DATA, expert=EXPERT, devices=make_h100_devices(8))
    graph, state = nnx.split(nnx.eval_shape(make_state))

    def loss(layer, x):
        y, stats = layer(x, strategy="exchange_tokens")
        return jnp.mean(y.astype(jnp.float32) ** 2) + 0.01 * stats.balance_loss

    def step(state, x):
        layer, optimizer = nnx.merge(graph, state)
        gradients, dx = nnx.grad(loss, argnums=(0, 1))(layer, x)
        optimizer.update(layer, gradients)
        return nnx.state((layer, optimizer)), dx

    def stored(array):
        spec = ["data" if size == D else None for size in array.shape[1:]]
        return jax.NamedSharding(mesh, jax.P("expert", *spec) if array.ndim == 3 else jax.P())

    shardings = jax.tree.map(stored, state), jax.NamedSharding(mesh, jax.P(("data", "expert")))
    x = jax.ShapeDtypeStruct((8, TOKENS, D), jnp.bfloat16)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(step, in_shardings=shardings, out_shardings=shardings).lower(state, x)
    compiled = lowered.compile()
    assert get_kernel_names(compiled) >= EXPECTED_KERNELS

    moved = count_collective_bytes(compiled)
    assert moved.keys() == {"all-to-all", "all-gather", "reduce-scatter", "all-reduce"}
    own_experts = 3 * E // EXPERT * D * H * 2
    assert moved["all-gather"] == DATA * moved["reduce-scatter"] == own_experts
    assert moved["all-reduce"] < 1.1 * D * E * 4  # The router's gradient, and statistics.
    ids = jax.random.uniform(jax.random.key(0), (TOKENS, E)).argsort()[:, :K]
    visits = sum(len(set(devices)) for devices in (ids // (E // EXPERT)).tolist())
    assert 1 < moved["all-to-all"] / (4 * visits * D * 2) < 1.3  # There and back, in both passes.

    # One device alone holds the gradients of a pair's input and pre-activations, and the latter.
    share = TOKENS * K * (D + 4 * H) * 2 + own_experts
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * share


@pytest.mark.extended
def test_a_linen_transformer_compiles_with_the_kernels_and_no_set_mesh(monkeypatch):
    monkeypatch.setattr(backend, "_get_compute_capabilities", lambda: {"9.0"})
    mesh = jax.sharding.Mesh(np.reshape(make_h100_devices(8), (DATA, EXPERT)), ("fsdp", "ep"))
    rules = (("batch", ("fsdp", "ep")), ("expert", "ep"), ("embed", "fsdp"))
    model = Transformer(D, H, E, dtype=jnp.bfloat16)
    tokens = jax.ShapeDtypeStruct((8, 1024), jnp.int32)
    with nn.logical_axis_rules(rules):
        variables, shardings = get_shardings(model, tokens, mesh, rules)
        step = jax.jit(jax.grad(model.apply), in_shardings=shardings, out_shardings=shardings[0])
        compiled = step.lower(*make_abstract_arguments((variables, tokens), shardings)).compile()
    assert get_kernel_names(compiled) >= EXPECTED_KERNELS
    moved = parse_collectives(compiled)
    assert any(c.kind == "all-to-all" for c in moved)
    # XLA merges the gathers of one layer's local experts and of its attention kernel.
    assert max(c.result_bytes for c in moved) <= (3 * E // EXPERT * D * H + 3 * D * D) * 2
