"""The kernels against the oracle, on seeded shapes. `JMOE_RANDOM_SHAPES` sets how many."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests import oracle
from tests.pallas_kernels.inputs import TOLERANCE, sample_normal

ROUTINGS = 20  # for each shape, since a new shape takes a compile and a new routing does not


def sample_expert_ids(rng, tokens, top_k, experts):
    """From uniform to one expert taking all, with any fraction of the assignments unrouted."""
    popularity = rng.dirichlet(np.full(experts, 10 ** rng.uniform(-2, 2)))
    ids = rng.choice(experts, (tokens, top_k), p=popularity)
    ids[1:][rng.random(ids[1:].shape) < rng.choice([0, 0, 0.1, 0.9])] = -1
    return ids.astype(np.int32)


@pytest.mark.parametrize("seed", range(int(os.environ.get("JMOE_RANDOM_SHAPES", 2))))
def test_the_fused_mlp(seed):
    rng = np.random.default_rng(seed)
    max_sizes = 3000, 16, 100, 1500, 1500, 1500
    sizes = np.exp(rng.uniform(np.log([8, 1, 1, 40, 40, 40]), np.log(max_sizes)))
    tokens, top_k, experts, d_model, d_hidden, d_out = sizes.astype(int).tolist()
    dtype, fp8 = [jnp.bfloat16, jnp.float16][seed % 2], seed % 3 == 1
    activation = [jax.nn.silu, jax.nn.gelu, jnp.tanh][rng.integers(3)]
    shapes = {"up": (d_model, d_hidden), "down": (d_hidden, d_out)}
    shapes |= {"gate": shapes["up"]} if rng.random() < 0.7 else {}
    shapes |= {f"{name}_bias": shape[1:] for name, shape in shapes.items() if rng.random() < 0.3}
    params = {
        name: sample_normal(i, (experts, *shape), dtype, shape[0] ** -0.5)
        for i, (name, shape) in enumerate(shapes.items())
    }
    x, dy = sample_normal(7, (tokens, d_model), dtype), sample_normal(8, (tokens, d_out), dtype)
    floats = dy, x, sample_normal(9, (tokens, top_k), jnp.float32), params

    def run_kernels(x, ids, weights, params, activation):
        options = {"activation": activation, "fp8": fp8, "implementation": "pallas"}
        return jmoe.expert_mlp(x, ids, weights, **params, **options)

    def run_both_passes(mlp, ids, dy, *inputs):
        y, pullback = jax.vjp(lambda x, w, p: mlp(x, ids, w, p, activation), *inputs)
        return y, pullback(dy)

    run, doubles = (
        jax.jit(run_both_passes, static_argnums=0),
        jax.tree.map(oracle.to_float64, floats),
    )
    for _ in range(ROUTINGS):
        ids = sample_expert_ids(rng, tokens, top_k, experts)
        with jax.enable_x64():
            expected = jax.device_get(run(oracle.expert_mlp, ids, *doubles))
        # Over a single token, FP8's error of about 0.07 is itself noisy.
        tolerance = 0.12 if fp8 else TOLERANCE[dtype] * 1.5
        oracle.assert_close(run(run_kernels, ids, *floats), expected, tolerance)
