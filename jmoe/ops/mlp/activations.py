"""Activation functions of the expert MLPs."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jmoe.core import validation

Activation = Callable[..., jax.Array]


class GatedActivation(abc.ABC):
    """An activation that sees both halves of a gated MLP, and replaces `activation(gate) * up`."""

    @abc.abstractmethod
    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """Maps two `[R, H]` arrays to one. If it is elementwise, it runs in the fused kernels."""


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU(GatedActivation):
    """GPT-OSS's activation: `gate * sigmoid(alpha * gate) * (up + 1)`, on clamped inputs.

    Attributes:
        limit: `gate` is clamped to at most this, and `up` to within this of zero.
        alpha: the sigmoid's slope.

    Example:
        >>> jmoe.ClampedSwiGLU(limit=20.0)(jnp.array([50.0]), jnp.array([-50.0])).tolist()
        [-380.0]
    """

    limit: float = 7.0
    alpha: float = 1.702

    def __post_init__(self) -> None:
        validation.check_positive(limit=self.limit, alpha=self.alpha)

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        # `jnp.clip` would halve the gradient at the limit itself, which 16-bit values often hit.
        gate = jnp.where(gate > self.limit, self.limit, gate)
        up = jnp.where(up > self.limit, self.limit, jnp.where(up < -self.limit, -self.limit, up))
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


def check_activation(activation: Activation, gated: bool) -> None:
    """Raises unless `activation` is callable and, if it needs a gate, `gated` is True."""
    validation.check_callable("activation", activation, "jax.nn.gelu")
    if isinstance(activation, GatedActivation) and not gated:
        raise ValueError(
            f"{type(activation).__name__} needs a gate. Use jmoe.GatedMLPExperts, or pass gate= to "
            "jmoe.expert_mlp."
        )


def apply_activation(activation: Activation, *ups: jax.Array) -> jax.Array:
    """Maps a plain MLP's `up`, or a gated one's `gate, up`, to its hidden units."""
    is_gated = isinstance(activation, GatedActivation)
    hidden = activation(*ups) if is_gated else activation(ups[0])
    validation.check_shape("activation's result", hidden, ups[0].shape, "like its argument")
    return hidden if is_gated or len(ups) == 1 else hidden * ups[1]
