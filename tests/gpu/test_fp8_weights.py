"""The quantization of weights, at sizes where CTAs wait for each other, and across microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.ops.mlp import fp8_emulation
from pallas_kernels.sm90.mlp.quantize_weights import quantize_weights


@pytest.mark.parametrize(
    ("count", "shape", "is_fused"),
    [
        (2, (40, 1024, 768), True),
        (1, (300, 128, 2048), True),
        (2, (3, 320, 2880), False),
        (2, (3, 192, 64), False),
    ],
)
def test_both_layouts_equal_the_emulation(count, shape, is_fused):
    @jax.jit
    def make_weights(key):
        """Rows differ in scale, so that some values underflow. One expert has an infinity."""
        row_scales = jnp.exp(3 * jax.random.normal(key, (*shape[:2], 1)))
        weights = (jax.random.normal(key, (count, *shape)) * row_scales).astype(jnp.bfloat16)
        return list(weights.at[0, 1, 5, 7].set(jnp.inf))

    @jax.jit
    def count_mismatches(weights):
        pairs = zip(
            *(
                jax.tree.leaves(f(weights))
                for f in (quantize_weights, fp8_emulation.quantize_weights)
            ),
            strict=True,
        )
        # Expert 1's padding is NaN or zero, and its scale is NaN.
        return sum((jnp.delete(a != b, 1, 0)).sum() for a, b in pairs)

    weights, quantize = make_weights(jax.random.key(0)), jax.jit(quantize_weights)
    assert ("fp8_quantize_transpose" in quantize.lower(weights).as_text()) == is_fused
    assert np.isnan(quantize(weights)[1][0].scales[1])
    assert not any(count_mismatches(make_weights(jax.random.key(seed))) for seed in range(10))


def test_quantize_once_changes_no_gradient():
    def build_layer(key):
        rngs = nnx.Rngs(key)
        experts = jmoe.GatedMLPExperts(320, 192, 4, fp8=True, rngs=rngs)
        return jmoe.MoE(jmoe.Router(320, 4, rngs=rngs), experts)

    def compute_loss(stack, x):
        block = jax.checkpoint(lambda x, layer: (x + layer(x)[0], None))
        return jnp.square(jax.lax.scan(block, x, stack)[0]).sum()

    stack = jax.jit(jax.vmap(build_layer))(jax.random.split(jax.random.key(0), 3))
    x = jax.random.normal(jax.random.key(1), (500, 320))
    actual = jax.grad(jmoe.quantize_once(compute_loss, stack, x))(stack, x)
    jax.tree.map(np.testing.assert_array_equal, actual, jax.grad(jax.jit(compute_loss))(stack, x))


def test_frozen_experts_with_half_a_k_tile_equal_the_original():
    ids, weights = jnp.array([[0, 2]]), jnp.ones((1, 2))
    experts = jmoe.GatedMLPExperts(320, 192, 3, fp8=True, rngs=nnx.Rngs(0))
    run, x = jax.jit(lambda experts, x: experts(x, ids, weights)), jnp.cos(jnp.arange(320.0))[None]
    np.testing.assert_array_equal(run(jmoe.FrozenExperts(experts), x), run(experts, x))
