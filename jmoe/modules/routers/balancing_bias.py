"""Auxiliary-loss-free load balancing: a bias that affects expert selection but not weights."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jmoe.core import validation


class BalancingBias(nnx.Variable[jax.Array]):
    """float32 `[E]`, added to the scores to choose experts. Not a `Param`: optimizers skip it."""


def update_balancing_bias(module: nnx.Module, counts: ArrayLike, rate: ArrayLike = 1e-3) -> None:
    """Raises the bias of experts below the mean load, and lowers that of those above, in place.

    Call it once per optimizer step. A bias that was cast to 16 bits becomes float32 again, since
    a 16-bit sum would round the update away.

    Args:
        module: a router built with `balancing_bias=True`, or a module that holds exactly one.
        counts: integers `[E]`: `stats.counts`, summed over the step's microbatches. For a stack of
            L scanned layers, `[L, E]`. int32 is read as unsigned, so a count may reach 2**32 - 1.
        rate: the step size of the update.

    Example:
        >>> router = jmoe.Router(16, num_experts=4, balancing_bias=True, rngs=nnx.Rngs(0))
        >>> jmoe.update_balancing_bias(router, jnp.array([6, 2, 0, 0]), rate=0.5)
        >>> router.balancing_bias[...].tolist()
        [-0.5, 0.0, 0.5, 0.5]
    """
    biases = [node for _, node in nnx.iter_graph(module) if isinstance(node, BalancingBias)]
    if len(biases) != 1:
        raise ValueError(
            f"module must hold one balancing bias, but has {len(biases)}. Pass one layer at a "
            "time, with its own counts, and build its router with balancing_bias=True."
        )
    [bias] = biases
    array = validation.as_integers("counts", counts)
    validation.check_shape("counts", array, bias.shape, "like the bias")
    # NumPy counts stay on the host, where they keep their 64 bits.
    direction = _compare_with_mean(counts if isinstance(counts, np.ndarray) else array)
    bias.set_value(bias[...] + jnp.asarray(rate, jnp.float32) * direction.astype(jnp.float32))


def _compare_with_mean(counts: jax.Array | np.ndarray) -> jax.Array:
    """Returns the sign of `mean - counts` along the last axis, in exact integer arithmetic."""
    num_experts = counts.shape[-1]
    if counts.dtype.itemsize == 8:
        mean, remainder = divmod(counts.sum(axis=-1, keepdims=True), num_experts)
    else:
        # The total can overflow 32 bits. Its difference from a float estimate cannot, so the
        # wrapping sum of the differences is exact.
        counts = jnp.asarray(counts, jnp.uint32)
        estimate = counts.astype(jnp.float32).mean(axis=-1, keepdims=True).astype(jnp.uint32)
        excess = (counts - estimate).astype(jnp.int32).sum(axis=-1, keepdims=True, dtype=jnp.int32)
        correction, remainder = divmod(excess, num_experts)
        mean = estimate + correction.astype(jnp.uint32)
    return jnp.where(counts > mean, -1, (counts < mean) | (remainder > 0))
