import jax
import numpy as np
from flax import nnx

from jmoe.train.config import Config
from jmoe.train.model import Transformer


def test_a_prediction_depends_on_earlier_bytes_only():
    config = Config(d_model=8, d_hidden=12, layers=1, experts=4, capacity_factor=0.5)
    inputs = np.tile(np.arange(10), (2, 1))
    inputs[1, 6] = 99
    logits, _ = jax.jit(lambda inputs: Transformer(config, nnx.Rngs(0))(inputs))(inputs)
    changed = np.abs(np.diff(logits, axis=0)[0]).max(axis=-1) > 1e-6
    assert changed.tolist() == [False] * 6 + [True] * 4
