"""FP8 with a scale for each row or block, and dispatch in FP8."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.eager import compile_eager_calls
from pallas_kernels.interface.quantization import Quantized, compute_scale

FP8_COMPUTE_DTYPE = jnp.bfloat16  # The dtype of FP8 experts between their matmuls.
_FP8_DTYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))


@compile_eager_calls
def quantize(
    x: ArrayLike, dtype: DTypeLike = jnp.float8_e4m3fn, *, block_size: int | None = None
) -> Quantized:
    """Rounds to FP8, scaling each block by the least power of two that keeps it in range.

    No gradient passes through the result, as it would have to be FP8 too. See `move_in_fp8`.

    Args:
        x: floats `[..., D]`.
        dtype: `jnp.float8_e4m3fn` or `jnp.float8_e5m2`.
        block_size: how many consecutive values share a scale, or None for the whole row. The last
            block may be shorter.

    Example:
        >>> q = jmoe.quantize(jnp.array([[896.0, 2.0, 28.0, 7.0]]), block_size=2)
        >>> q.scales.tolist(), q.dequantize().tolist()
        ([[2.0, 0.0625]], [[896.0, 2.0, 28.0, 7.0]])
    """
    x = validation.as_floats("x", x)
    validation.check_axes("x", x, "D")
    validation.check_option("dtype", jnp.dtype(dtype), _FP8_DTYPES)
    block_size = max(x.shape[-1], 1) if block_size is None else block_size
    validation.check_size("block_size", block_size)

    x = lax.stop_gradient(x).astype(jnp.float32)
    scales = compute_scale(_compute_block_amax(x, block_size), dtype)
    data = x / Quantized(x, scales, block_size).broadcast_scales()
    return Quantized(data.astype(dtype), scales, block_size)


def move_in_fp8(
    move: Callable[[jax.Array], jax.Array],
    x: ArrayLike,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    block_size: int | None = None,
) -> jax.Array:
    """Quantizes `x`, applies `move` to the FP8 data and its scales, and dequantizes the result.

    The gradient is that of `move(x)`: it skips the rounding and stays in the dtype of `x`.

    Args:
        move: a function that only copies whole rows of an array, whatever its dtype and width:
            an unweighted `encode` or `permute`, `sort_chunks`, an `all_to_all`, or several.
        x: floats `[..., D]`.
        dtype: as in `quantize`.
        block_size: as in `quantize`.

    Returns:
        `move(x)` with FP8's rounding, in the dtype of `x`.

    Example:
        >>> order = jmoe.Permutation.from_indices(jnp.array([[1], [0]]), num_experts=2)
        >>> x = jnp.array([[448.0, 17.5], [3.5, 7.0]], jnp.bfloat16)
        >>> jmoe.move_in_fp8(lambda a: jmoe.permute(a, order), x).tolist()
        [[3.5, 7.0], [448.0, 18.0]]
    """
    x = validation.as_floats("x", x)
    sent = quantize(x, dtype, block_size=block_size)
    data = move(sent.data.view(jnp.uint8)).view(dtype)  # XLA widens FP8 in some collectives.
    received = Quantized(data, move(sent.scales), sent.block_size)
    # Only the derivative of move(x) is used, so under jit its unquantized primal never runs.
    return _replace_tangent(received.dequantize(x.dtype), move(x))


@jax.custom_jvp
def _replace_tangent(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


@_replace_tangent.defjvp
def _replace_tangent_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _replace_tangent(*primals), tangents[1]


def _compute_block_amax(x: jax.Array, block_size: int) -> jax.Array:
    """The largest magnitude in each block: `[..., D]` to `[..., ceil(D / block_size)]`."""
    *leading, width = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -width % block_size)])
    blocks = padded.reshape(*leading, padded.shape[-1] // block_size, block_size)
    return jnp.abs(blocks).max(axis=-1)
