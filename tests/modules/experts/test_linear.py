import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests.modules.layers import (
    B,
    D,
    E,
    H,
    T,
    assert_matches_formula,
    compile_with_gradients,
    make_choices,
    make_normal_initializer,
    make_router,
    make_tokens,
)


def make_linear(d_in, d_out):
    initializers = {
        "kernel_init": make_normal_initializer(0),
        "bias_init": make_normal_initializer(1),
    }
    return jmoe.ExpertLinear(d_in, d_out, E, use_bias=True, **initializers, rngs=nnx.Rngs(0))


def test_per_choice_outputs_and_inputs_on_one_routing():
    (ids, weights), x = make_choices(skew=0.5), make_tokens()
    layers = nnx.Dict(up=make_linear(D, H), down=make_linear(H, D))
    kept = np.asarray(jax.jit(lambda: jmoe.route(ids, weights, E, capacity=6).kept)())[..., None]
    assert not kept.all()

    @compile_with_gradients
    def run(layers, x, weights):
        routing = jmoe.route(ids, weights, E, capacity=6)
        hidden = layers["up"](x, routing, per_choice=True)
        return hidden, layers["down"](jnp.cos(hidden), routing)

    def formula(parameters, x, weights):
        def project(name, x):
            kernel, bias = parameters[name]["kernel"][ids], parameters[name]["bias"][ids]
            return kept * (jnp.sum(x[..., None] * kernel, axis=-2) + bias)

        hidden = project("up", x[:, :, None])
        return hidden, jnp.sum(weights[..., None] * project("down", jnp.cos(hidden)), axis=2)

    dy = make_tokens(shape=(B, T, 2, H)), make_tokens(seed=1)
    assert_matches_formula(formula, run(dy, layers, x, weights), dy, layers, x, weights)


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda x: (x[..., 1:], make_router()(x)), r"\(3, 13, 16\), .* or \(3, 13, 2, 16\)"),
        (lambda x: (x, make_router(4)(x)), "same num_experts"),
        (lambda x: (x, make_router()(x).expert_ids), "choices must be a jmoe.Choices"),
        (lambda x: (x, jmoe.ExpertChoiceRouter(D, E, rngs=nnx.Rngs(0))(x)), "not expert choice"),
    ],
)
def test_bad_input(make_arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda x: make_linear(D, H)(*make_arguments(x)), make_tokens())
