"""Low-rank adapters in the fused MLP's primitives, which a CPU lowers to the reference MLP."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.interface.mlp_operands import GradientRequest
from tests import oracle
from tests.ops.mlp.adapters import make_adapters, run_adapted_mlp, run_merged_mlp, zero_b_factors
from tests.ops.mlp.test_fused_mlp import DTYPE, TOLERANCE, make_inputs
from tests.ops.mlp.test_fused_mlp import always_fuse as always_fuse
from tests.ops.transforms import TRANSFORMS, make_gradient

IDS, X, WEIGHTS, PARAMS = make_inputs()
ADAPTERS = make_adapters(PARAMS, dict(up=3, down=2))


def run_fused(ids, x, weights, adapters, params=PARAMS, **options):
    y = run_adapted_mlp(ids, x.astype(DTYPE), weights, params, adapters, **options)
    return y.astype(jnp.float32)


def run_reference(ids, x, weights, adapters):
    return run_merged_mlp(ids, x, weights, PARAMS, adapters)


def map_over_adapters(f):
    def run(ids, x, weights, adapters):
        batch = jax.tree.map(lambda array: jnp.stack([array, -0.5 * array]), adapters)
        return jax.vmap(f, (None, None, None, 0))(ids, x, weights, batch)

    return run


@pytest.mark.parametrize(
    "transform",
    [TRANSFORMS["jvp"], TRANSFORMS["grad of checkpoint in scan"], map_over_adapters],
    ids=["jvp", "grad of checkpoint in scan", "vmap"],
)
def test_transformations(transform):
    inputs = X, WEIGHTS, ADAPTERS
    expected = oracle.evaluate(functools.partial(transform(run_reference), IDS), *inputs)
    oracle.assert_close(jax.jit(transform(run_fused))(IDS, *inputs), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], GradientRequest(weights=False, biases=False, adapters=False)),
        (["down_lora_b"], GradientRequest(weights=False, biases=False, adapters=True)),
        (["up_bias", "up_lora_a"], GradientRequest(weights=False, biases=True, adapters=True)),
        (["gate"], GradientRequest(weights=True, biases=False, adapters=False)),
    ],
)
def test_only_the_kinds_of_gradients_with_tangents_are_requested(names, expected):
    named = PARAMS | ADAPTERS
    gradient = make_gradient(lambda *inputs: run_fused(*inputs, params=named))
    trained = {name: named[name] for name in names}
    assert str(expected) in str(jax.make_jaxpr(gradient)(IDS, X, WEIGHTS, trained))


def test_zero_b_gives_the_bits_of_the_base_with_constant_routing(monkeypatch):
    """XLA then fuses across the unfused MLP's operations, and chooses where to use FMAs."""
    monkeypatch.undo()  # of `always_fuse`
    run = jax.jit(functools.partial(run_fused, IDS, X, WEIGHTS, implementation="xla"))
    np.testing.assert_array_equal(run(zero_b_factors(ADAPTERS)), run({}))
