import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests.modules.layers import D, E, H, get_parameters, make_layer, make_tokens


def get_parameter_shapes(**options):
    return jax.tree.map(jnp.shape, jax.eval_shape(lambda: get_parameters(make_layer(**options))))


def test_the_stored_layout():
    # Checkpoints depend on these names and shapes.
    assert get_parameter_shapes(experts={"use_bias": True, "d_out": 7}) == {
        "router": {"gate": {"kernel": (D, E)}},
        "experts": {
            "gate": {"kernel": (E, D, H), "bias": (E, H)},
            "up": {"kernel": (E, D, H), "bias": (E, H)},
            "down": {"kernel": (E, H, 7), "bias": (E, 7)},
        },
    }
    assert get_parameter_shapes(experts_type=jmoe.MLPExperts)["experts"] == {
        "up": {"kernel": (E, D, H)},
        "down": {"kernel": (E, H, D)},
    }


def test_experts_are_initialized_independently_with_their_own_fan_in():
    initialize_parameters = jax.jit(
        lambda: get_parameters(jmoe.GatedMLPExperts(32, 128, 6, rngs=nnx.Rngs(0)))
    )
    kernels = jax.tree.leaves(jax.device_get(initialize_parameters()))
    for kernel in kernels:
        np.testing.assert_allclose(kernel.std(axis=(1, 2)), kernel.shape[1] ** -0.5, rtol=0.05)
    assert len({value for kernel in kernels for value in kernel[:, 0, 0]}) == 3 * 6


@pytest.mark.parametrize(
    ("x_dtype", "param_dtype", "dtype", "expected"),
    [
        ("bfloat16", "bfloat16", None, "bfloat16"),
        ("bfloat16", "float32", None, "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
    ],
)
def test_the_output_dtype_follows_nnx_linear(x_dtype, param_dtype, dtype, expected):
    options = {"dtype": dtype, "param_dtype": param_dtype}
    y, _ = jax.eval_shape(lambda x: make_layer(experts=options)(x), make_tokens(x_dtype))
    assert y.dtype == expected


def test_default_activations():
    assert make_layer().experts.activation is jax.nn.silu
    assert make_layer(jmoe.MLPExperts).experts.activation is jax.nn.relu
