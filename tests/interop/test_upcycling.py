import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from jmoe.interop import upcycle
from tests import oracle
from tests.ops.helpers import sample_normal

rng = np.random.default_rng(0)
X = sample_normal(rng, 2, 9, 6)
UP, GATE = ({"kernel": sample_normal(rng, 6, 10), "bias": sample_normal(rng, 10)} for _ in range(2))
DOWN = {"kernel": sample_normal(rng, 10, 5)}


def make_layer(**options):
    defaults = dict(up=UP, down=DOWN, activation=jnp.tanh, num_experts=4, rngs=nnx.Rngs(0))
    return upcycle(**defaults | options)


@pytest.mark.parametrize(
    "options", [{}, {"gate": GATE, "score": "sigmoid"}, {"top_k": 1, "normalize": "always"}]
)
def test_output_is_unchanged(options):
    up, gate = (X @ dense["kernel"] + dense["bias"] for dense in (UP, GATE))
    hidden = np.tanh(gate) * up if "gate" in options else np.tanh(up)
    y = jax.jit(lambda moe: moe(X)[0])(make_layer(**options))
    oracle.assert_close(y, hidden @ DOWN["kernel"])


def test_takes_partitioned_linen_parameters():
    moe = make_layer(down={"kernel": nn.LogicallyPartitioned(DOWN["kernel"], ("mlp", "embed"))})
    assert (moe.experts.down.kernel[...] == DOWN["kernel"]).all()


def test_keeps_the_dtypes_of_linear_layers():
    up = nnx.Linear(6, 10, dtype=jnp.float16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    moe = make_layer(up=up)
    assert (moe.experts.up.kernel[...] == up.kernel[...]).all()
    assert moe.experts.up.kernel.dtype == jnp.bfloat16
    assert jax.eval_shape(moe, X)[0].dtype == jnp.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 1}, "only the balance loss trains the router"),
        ({"scale": 2.0}, "would change the MLP's output"),
        ({"normalize": False}, "would change the MLP's output"),
        ({"down": UP}, r"down.kernel has shape \(6, 10\)"),
        ({"activation": None}, "activation"),
        ({"up": X}, "up must be an nnx.Linear"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_layer(**options)
