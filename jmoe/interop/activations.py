"""The activations of Hugging Face models. They compare by value, so that layers can be compared."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jmoe.interop.config import ModelConfig
from jmoe.ops.mlp.activations import Activation, GatedActivation


def squared_relu(x: jax.Array) -> jax.Array:
    """`max(x, 0) ** 2`."""
    return jnp.square(jax.nn.relu(x))


ACTIVATIONS: dict[str, Activation] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": squared_relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def get_activation(
    config: ModelConfig, name: str = "hidden_act", default: str = "silu"
) -> Activation:
    """Returns the activation that a config field names."""
    return ACTIVATIONS[config.get_choice(name, options=ACTIVATIONS, default=default)]


@dataclasses.dataclass(frozen=True)
class ClampedGLU(GatedActivation):
    """`activation(gate) * up`, with `gate` at most `limit` and `up` within `limit` of zero.

    With `clamp_output`, `activation(gate)` is clamped instead of `gate`.
    """

    activation: Activation
    limit: float
    clamp_output: bool = False

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        up = -self._clamp_above(-self._clamp_above(up))
        if self.clamp_output:
            return self._clamp_above(self.activation(gate)) * up
        return self.activation(self._clamp_above(gate)) * up

    def _clamp_above(self, x: jax.Array) -> jax.Array:
        return jnp.where(x > self.limit, self.limit, x)  # `minimum` halves the gradient at a tie.


@dataclasses.dataclass(frozen=True)
class SoftCappedSwiGLU(GatedActivation):
    """`soft_cap(gate) * sigmoid(gate) * soft_cap(up)`."""

    gate_limit: float
    up_limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return soft_cap(gate, self.gate_limit) * jax.nn.sigmoid(gate) * soft_cap(up, self.up_limit)


def soft_cap(x: jax.Array, limit: float) -> jax.Array:
    """Maps x smoothly into `(-limit, limit)`."""
    return jnp.tanh(x / limit) * limit
