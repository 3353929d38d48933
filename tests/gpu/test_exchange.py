"""The all-to-all and all-gather token dispatchers, on the kernels and a mesh of one GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests.oracle import assert_close

B, T, D, H, E, K = 2, 1000, 256, 128, 16, 4


@nnx.jit(static_argnames="strategy")
def compute_gradients_and_output(layer, x, mask, strategy=None):
    def loss(layer, x):
        y, stats = layer(x, mask=mask, strategy=strategy)
        return jnp.sum(y.astype(jnp.float32) ** 2) + stats.balance_loss, y

    return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)


@pytest.mark.parametrize("method", ["exchange_tokens", "gather_tokens"])
def test_dispatch_with_overflow_rounds_equals_the_unsharded_layer(method):
    rngs = nnx.Rngs(0)
    experts = jmoe.GatedMLPExperts(D, H, E, dtype=jnp.bfloat16, rngs=rngs)
    layer = jmoe.MoE(jmoe.Router(D, E, K, rngs=rngs), experts, implementation="pallas")
    mask = np.arange(T) < np.array([[T], [T - 77]])
    x = jnp.where(mask[..., None], jax.random.normal(rngs(), (B, T, D), jnp.bfloat16), jnp.nan)
    expected = jax.device_get(compute_gradients_and_output(layer, x, mask))
    strategy = jmoe.Strategy(method, slack=0.4)  # It forces overflow rounds.
    with jax.set_mesh(jmoe.make_mesh(E, devices=jax.devices()[:1])):
        jmoe.shard_experts(layer)
        program = str(jax.make_jaxpr(lambda x: layer(x, strategy=strategy))(x))
        assert "overflow_rounds" in program
        assert ("all_to_all" in program) == (method == "exchange_tokens")
        assert_close(compute_gradients_and_output(layer, x, mask, strategy), expected, 2e-2)
