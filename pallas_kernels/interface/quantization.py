"""The quantized array type, its 4-bit packing, and power-of-two scales."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

E4M3 = jnp.float8_e4m3fn
E2M1 = jnp.float4_e2m1fn
E8M0 = jnp.float8_e8m0fnu
FP8_ALIGNMENT = 128  # FP8 operands' group sizes are multiples of this.

_EXPONENT_UNIT = 1 << 23  # The lowest exponent bit of a float32.


class Packing(NamedTuple):
    """Describes bytes that hold two 4-bit values each, the first in the low bits.

    JAX's own 4-bit arrays take a byte for each value in host memory and in checkpoints.
    """

    dtype: DTypeLike  # E2M1, or int4 in two's complement.
    width: int  # The number of values in a row. If it is odd, the last 4 bits are padding.

    def unpack(self, data: Array) -> Array:
        """uint8 `[..., ceil(width / 2)]` to float32 `[..., width]`."""
        codes = jnp.stack([data & 0xF, data >> 4], axis=-1).astype(jnp.int32)
        codes = lax.collapse(codes, -2)[..., : self.width]
        if self.dtype == jnp.int4:
            return ((codes ^ 8) - 8).astype(jnp.float32)
        # Magnitude codes 2 to 7 are 1, 1.5, 2, 3, 4 and 6: a float32's exponent and top bit.
        magnitudes = codes & 7
        bits = (magnitudes + 2 * 126) * (_EXPONENT_UNIT // 2)
        bits = jnp.where(magnitudes < 2, magnitudes * (126 * _EXPONENT_UNIT), bits)
        return lax.bitcast_convert_type(bits | ((codes & 8) << 28), jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Quantized values with their scales. It is a pytree, so `encode` and `permute` move both.

    `quantize` sets the first three attributes. The others are for the weights of `FrozenExperts`.

    Attributes:
        data: `[..., D]` in FP8, or with `packing`, uint8 `[..., ceil(D / 2)]`.
        scales: `[..., ceil(D / block_size)]`. A value is its data times its block's scale. It may
            omit trailing axes of `data`, which then share a scale: `[E]` for data `[E, D, H]`.
        block_size: how many consecutive values share a scale, along the last axis of `scales`; or
            a tuple for its last several axes, such as `(128, 128)`. Static.
        zero_points: integers like `scales`, which are subtracted from the data; or None.
        global_scales: float32 with the leading axes of `scales`, which it multiplies; or None.
        global_divisors: the same, but it divides them.
        packing: the 4-bit dtype of `data`, and D; or None. Static.
    """

    data: Array
    scales: Array
    block_size: int | tuple[int, ...] = dataclasses.field(default=1, metadata={"static": True})
    zero_points: Array | None = None
    global_scales: Array | None = None
    global_divisors: Array | None = None
    packing: Packing | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return (*self.data.shape[:-1], self.packing.width) if self.packing else self.data.shape

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`block_size` as a tuple."""
        return self.block_size if isinstance(self.block_size, tuple) else (self.block_size,)

    def broadcast_scales(self) -> Array:
        """Returns each value's scale in float32, in a shape that broadcasts to `shape`."""
        scales = self.scales.astype(jnp.float32)
        if self.global_scales is not None:
            scales *= _expand_to_rank(self.global_scales, scales.ndim)
        if self.global_divisors is not None:
            # XLA would multiply by the reciprocal of a broadcast divisor, which rounds twice.
            divisors = _expand_to_rank(self.global_divisors, scales.ndim)
            scales /= jnp.where(jnp.isnan(scales), scales, divisors)
        return self._broadcast_blocks(scales)

    def dequantize(self, dtype: DTypeLike = jnp.bfloat16) -> Array:
        """Returns the values, `[..., D]`. Those of int4 have the precision of their scales."""
        values = self.packing.unpack(self.data) if self.packing else self.data.astype(jnp.float32)
        if self.zero_points is not None:
            values -= self._broadcast_blocks(self.zero_points.astype(jnp.float32))
        values *= self.broadcast_scales()
        if self.packing and self.packing.dtype == jnp.int4:
            # compressed-tensors multiplies in the scales' dtype. A subnormal product is exact.
            info = jnp.finfo(self.scales.dtype)
            rounded = lax.reduce_precision(values, info.nexp, info.nmant)
            values = jnp.where(jnp.abs(values) < float(info.tiny), values, rounded)
        return values.astype(dtype)

    def _broadcast_blocks(self, per_block: Array) -> Array:
        for axis, size in enumerate(self.block_shape, per_block.ndim - len(self.block_shape)):
            if size > 1:
                repeated = per_block.repeat(size, axis)
                per_block = lax.slice_in_dim(repeated, 0, self.shape[axis], axis=axis)
        return _expand_to_rank(per_block, self.data.ndim)


def compute_scale(amax: Array, dtype: DTypeLike = E4M3) -> Array:
    """The least power of two that scales float32 `amax` into range, or NaN if there is none."""
    max_exponent = jnp.finfo(dtype).maxexp - 1
    max_mantissa = float(jnp.finfo(dtype).max) / 2**max_exponent
    round_up = int((2 - max_mantissa) * _EXPONENT_UNIT) - 1  # Carries above `max_mantissa`.
    bits = (lax.bitcast_convert_type(amax, jnp.int32) + round_up) & -_EXPONENT_UNIT
    bits -= max_exponent * _EXPONENT_UNIT
    scale = lax.bitcast_convert_type(jnp.maximum(bits, _EXPONENT_UNIT), jnp.float32)
    return jnp.where(amax < jnp.inf, scale, jnp.nan)


def _expand_to_rank(array: Array, rank: int) -> Array:
    return lax.expand_dims(array, range(array.ndim, rank))
