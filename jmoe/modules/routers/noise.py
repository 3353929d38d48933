"""Training noise for a router's inputs and logits."""

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.core import validation
from jmoe.parallel.sharding.manual_axes import fold_in_shard_index


class RouterNoise(nnx.Module):
    """Perturbs a router's input and logits, but not the experts' input. `eval()` disables it.

    Args:
        std: the standard deviation of Gaussian logit noise: Tutel's `gate_noise` divided by E.
        jitter: each input feature is multiplied by a uniform sample from `1 ± jitter`.
        rngs: its `dropout` stream is forked, as in `nnx.Dropout`.

    Example:
        >>> noise = jmoe.RouterNoise(std=0.25, rngs=nnx.Rngs(1))
        >>> router = jmoe.Router(16, num_experts=4, noise=noise, rngs=nnx.Rngs(0))
        >>> router.eval()
        >>> router(jnp.zeros((1, 16))).weights.tolist()
        [[0.5, 0.5]]
    """

    def __init__(self, *, std: float = 0.0, jitter: float = 0.0, rngs: nnx.Rngs):
        validation.check_positive(std=std, jitter=jitter, or_zero=True)
        self.std = std
        self.jitter = jitter
        self.deterministic = False
        self.rngs = rngs["dropout"].fork()

    def on_inputs(self, x: jax.Array) -> jax.Array:
        """Returns `x [..., D]` with jitter."""
        if self.deterministic or not self.jitter:
            return x
        bounds = 1 - self.jitter, 1 + self.jitter
        key = fold_in_shard_index(self.rngs(), x)
        return (x * jax.random.uniform(key, x.shape, jnp.float32, *bounds)).astype(x.dtype)

    def on_logits(self, logits: jax.Array) -> jax.Array:
        """Returns `logits [..., E]` with noise."""
        if self.deterministic or not self.std:
            return logits
        key = fold_in_shard_index(self.rngs(), logits)
        return logits + self.std * jax.random.normal(key, logits.shape, logits.dtype)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` enable or disable the noise.

        Args:
            deterministic: whether to disable the noise.
        """
        if deterministic is not None:
            self.deterministic = deterministic
