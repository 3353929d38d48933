"""The layer sizes that are timed, and random inputs of those sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Shape(NamedTuple):
    tokens: int
    d_model: int
    d_hidden: int
    experts: int
    top_k: int


TRAINING_SHAPES = {
    "fine": Shape(24576, 1536, 256, 128, 8),
    "qwen3": Shape(16384, 2048, 768, 128, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "gptoss": Shape(12288, 2880, 2880, 32, 4),
    "granite": Shape(32768, 1024, 512, 32, 8),
    "qwen3next": Shape(16384, 2048, 512, 512, 10),
    "shortbatch": Shape(2048, 2048, 768, 128, 8),
}
SHAPES = TRAINING_SHAPES | {
    "small": Shape(4096, 320, 1280, 8, 2),
    "decode": Shape(64, 2048, 768, 128, 8),
    "gptoss120b": Shape(8192, 2880, 2880, 128, 4),
}


class Weights(NamedTuple):
    router: jax.Array  # [D, E]
    gate: jax.Array  # [E, D, H]
    up: jax.Array  # [E, D, H]
    down: jax.Array  # [E, H, D]


def parse_shape(text):
    """A name from `SHAPES`, or five sizes such as `4096x320x1280x8x2`."""
    return SHAPES[text] if text in SHAPES else Shape(*map(int, text.split("x")))


def sample_normal(seed, *shape, scale=1.0):
    """Normal bfloat16 values. Zeros or constants would draw less power, and so run faster."""
    return _sample_normal(seed, scale, shape)


@jax.jit(static_argnums=2)
def _sample_normal(seed, scale, shape):
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape) * scale).astype(jnp.bfloat16)


def sample_weights(shape):
    _, d_model, d_hidden, experts, _ = shape
    up, down = (experts, d_model, d_hidden), (experts, d_hidden, d_model)
    sizes = [(d_model, experts), up, up, down]
    return Weights(*(sample_normal(10 + i, *s, scale=s[-2] ** -0.5) for i, s in enumerate(sizes)))
