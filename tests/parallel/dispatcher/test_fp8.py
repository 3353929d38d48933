"""FP8 experts on a mesh, and FP8 dispatch."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.layers import make_tokens
from tests.parallel.layers import INIT
from tests.parallel.meshes import needs_8_devices
from tests.parallel.programs import count_collective_bytes

pytestmark = needs_8_devices

D, H, E = 128, 16, 4
X = make_tokens(shape=(4, 16, D))


@nnx.jit(static_argnames=("fp8", "frozen"))
def build_layer(fp8=True, frozen=False):
    rngs = nnx.Rngs(0)
    experts = jmoe.GatedMLPExperts(D, H, E, use_bias=True, fp8=fp8, **INIT, rngs=rngs)
    router = jmoe.Router(D, E, kernel_init=INIT["kernel_init"], rngs=rngs)
    return jmoe.MoE(router, jmoe.FrozenExperts(experts) if frozen else experts)


@jax.jit(static_argnames="strategy")
def run_forward_and_backward(layer, x, strategy=None):
    y, pullback = jax.vjp(lambda layer, x: layer(x, strategy=strategy)[0], layer, x)
    return y, pullback(jnp.cos(x))


@jax.jit(static_argnames="strategy")
def run_forward(layer, x, strategy=None):
    return layer(x, strategy=strategy)[0]


def test_fp8_dispatch_gives_the_same_result():
    expected = run_forward_and_backward(build_layer(), X)
    with jax.set_mesh(jmoe.make_mesh(data=1, expert=E)):
        strategy = jmoe.Strategy("exchange_tokens", slack=4, fp8=True)
        oracle.assert_close(run_forward_and_backward(build_layer(), X, strategy), expected, 0.01)


@pytest.mark.parametrize("method", ["exchange_tokens", "gather_tokens"])
def test_fp8_dispatch_sends_one_byte_per_value(method):
    with jax.set_mesh(jmoe.make_mesh(data=1, expert=E)):
        strategies = (jmoe.Strategy(method, slack=4, fp8=fp8) for fp8 in (True, False))
        programs = [
            run_forward.lower(build_layer(), X, strategy).compile() for strategy in strategies
        ]
    fp8_bytes, float32_bytes = (
        sum(count_collective_bytes(program).values()) for program in programs
    )
    assert float32_bytes - fp8_bytes >= X.size * 3 - X.size // D * 4  # Less a scale for each token.


def test_frozen_experts_are_sharded_over_every_axis():
    expected = run_forward(build_layer(frozen=True), X)
    with jax.set_mesh(jmoe.make_mesh(data=2, expert=2, tensor=2)):
        layer = build_layer(frozen=True)
        y = run_forward(layer, X, jmoe.Strategy("exchange_tokens", slack=4, fp8=True))
    assert layer.experts.kernels["down"].addressable_shards[0].data.shape == (2, D // 2, H // 2)
    oracle.assert_close(y, expected, 0.01)


def test_other_experts_are_refused():
    with jax.set_mesh(jmoe.make_mesh(E)), pytest.raises(ValueError, match="experts with fp8=True"):
        run_forward(build_layer(fp8=False), X, jmoe.Strategy(fp8=True))
