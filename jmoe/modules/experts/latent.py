"""The projections of a latent MoE, whose routed experts are narrower than the model."""

import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.modules.common.partitioning import make_output_initializers


class Latent(Protocol):
    """What `MoE(latent=)` accepts."""

    @property
    def down(self) -> Callable[[jax.Array], jax.Array]:
        """Maps x to the routed experts' input."""

    @property
    def up(self) -> Callable[[jax.Array], jax.Array]:
        """Maps the routed experts' weighted sum to the layer's output width."""


class LatentProjection(nnx.Module):
    """Two `nnx.Linear`s around the routed experts, for `MoE(..., latent=)`.

    `down.kernel [D, L]` comes before the experts, and `up.kernel [L, D]` after their weighted sum.
    Only rows of width L move between devices. The router and any shared experts see x.

    Args:
        d_model: D.
        d_latent: L, the experts' `d_model`.
        use_bias: whether both add a bias, which starts at zero.
        dtype: the dtype of the computation, as in `nnx.Linear`.
        param_dtype: the dtype of the parameters.
        kernel_init: initializes each kernel.
        rngs: the source of their random values.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> router, experts = jmoe.Router(16, 4, rngs=rngs), jmoe.MLPExperts(8, 32, 4, rngs=rngs)
        >>> layer = jmoe.MoE(router, experts, latent=jmoe.LatentProjection(16, 8, rngs=rngs))
        >>> jax.eval_shape(layer, jnp.ones((5, 16)))[0].shape
        (5, 16)
    """

    def __init__(
        self,
        d_model: int,
        d_latent: int,
        *,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        rngs: nnx.Rngs,
    ):
        validation.check_sizes(d_model=d_model, d_latent=d_latent)
        validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
        make_linear = functools.partial(
            nnx.Linear, use_bias=use_bias, dtype=dtype, param_dtype=param_dtype, rngs=rngs
        )
        self.d_model = d_model
        self.d_latent = d_latent
        self.down = make_linear(d_model, d_latent, kernel_init=kernel_init)
        initializers = make_output_initializers(kernel_init, nnx.initializers.zeros)
        self.up = make_linear(d_latent, d_model, **initializers)
