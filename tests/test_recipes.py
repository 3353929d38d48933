"""Compares the recipes of docs/recipes.md with the code that they replace."""

import contextlib
import os
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe

PAGE = Path(__file__).parent.parent / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def recipes():
    section = PAGE.read_text("utf-8").partition("\n## In an existing model\n")[2]
    namespace = {"jax": jax, "jnp": jnp, "jmoe": jmoe, "nnx": nnx}
    exec("".join(re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)), namespace)
    return namespace


def test_the_replacements_of_ragged_dot_have_its_outputs_and_gradients(recipes):
    random = np.random.default_rng(0)
    shapes = {"gate": (4, 8, 6), "up": (4, 8, 6), "down": (4, 6, 8)}
    kernels = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x, dy, weights = (random.standard_normal((5, width), np.float32) for width in (8, 8, 2))
    expert_ids = random.integers(0, 3, (5, 2))  # The last expert has no tokens.

    def differentiate(name, *inputs):
        y, pullback = jax.vjp(lambda x, *rest: recipes[name](x, expert_ids, *rest), *inputs)
        return y, pullback(dy)

    names = ["apply_experts", "apply_with_grouped_matmul", "apply_with_expert_mlp"]
    results = [jax.jit(differentiate, static_argnums=0)(n, x, weights, kernels) for n in names]
    chex.assert_trees_all_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.skipif(
    not os.environ.get("JMOE_TUNIX"), reason="Install google-tunix, and set JMOE_TUNIX=1."
)
@pytest.mark.parametrize("mesh_context", ["none", "set_mesh", "with_mesh"])
def test_tunix_qwen3_keeps_its_logits_and_gradients(recipes, mesh_context, monkeypatch):
    from tunix.models.qwen3 import model as qwen3

    sizes = dict(vocab_size=32, embed_dim=16, hidden_dim=8, num_heads=2, head_dim=4, num_kv_heads=2)
    config = qwen3.ModelConfig(
        num_layers=1,
        rope_theta=100,
        norm_eps=1e-6,
        num_experts=4,
        num_experts_per_tok=2,
        remat_config=qwen3.RematConfig.DECODER,
        **sizes,
    )
    random = np.random.default_rng(0)
    model = nnx.eval_shape(lambda: qwen3.Qwen3(config, rngs=nnx.Rngs(0)))
    graphdef, state = nnx.split(model)
    state = jax.tree.map(lambda array: 0.4 * random.standard_normal(array.shape, np.float32), state)
    tokens, positions = random.integers(0, 32, (2, 6)), np.tile(np.arange(6), (2, 1))
    mask = np.tile(np.tri(6, dtype=bool), (2, 1, 1))

    def compute_loss(model):
        logits, _ = model(tokens, positions, None, mask)
        return jnp.sin(logits).sum(), logits

    def trace_step(state):
        step = jax.jit(
            lambda state: nnx.grad(compute_loss, has_aux=True)(nnx.merge(graphdef, state))
        )
        return step.trace(state)

    expected = trace_step(state).lower().compile()(state)
    monkeypatch.setattr(qwen3.MoELayer, "__call__", qwen3.MoELayer.__call__)  # Restores it later.
    recipes["patch_tunix"]()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("fsdp", "tp"))
    contexts = {"none": contextlib.nullcontext, "set_mesh": jax.set_mesh, "with_mesh": lambda m: m}
    if mesh_context != "none":
        state = jax.device_put(state, nnx.get_named_sharding(state, mesh))
    with contexts[mesh_context](mesh):
        traced = trace_step(state)
        compiled = traced.lower().compile()
        actual = compiled(state)
    assert "moe_experts" in compiled.as_text()
    assert ("shard_map" in str(traced.jaxpr)) == (mesh_context != "none")
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-4)
