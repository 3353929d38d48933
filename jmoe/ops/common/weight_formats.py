"""The weight-only formats, and round-to-nearest quantization into each.

A weight is `[..., N, K]`, outputs by inputs. Values are packed along the contraction K, as in
published checkpoints, so loading copies bytes and a GEMM reads each row contiguously.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jmoe.core import validation
from pallas_kernels.interface.quantization import (
    E2M1,
    E4M3,
    E8M0,
    Packing,
    Quantized,
    compute_scale,
)

BlockShape = tuple[int | None, int | None]

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
# For each format: the dtype of its values, its default block shape, and its scale dtypes, with the
# default first.
_FORMATS: dict[str, tuple[DTypeLike, tuple[int, int], tuple[DTypeLike, ...]]] = {
    "block_fp8": (E4M3, (128, 128), (jnp.float32, E8M0, jnp.bfloat16, jnp.float16)),
    "mxfp4": (E2M1, (1, 32), (E8M0, jnp.float32)),
    "int4": (jnp.int4, (1, 32), _FLOATS),
    "nvfp4": (E2M1, (1, 16), (E4M3,)),
}
FORMAT_NAMES = tuple(_FORMATS)
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class WeightFormat:
    """A weight-only format of `FrozenExperts`, with its options.

    Args:
        name: `"block_fp8"`, `"mxfp4"`, `"int4"` or `"nvfp4"`.
        block_shape: how many outputs and inputs share a scale. By default `(128, 128)` for block
            FP8, `(1, 16)` for NVFP4, and otherwise `(1, 32)`. None stands for a whole axis, and a
            last block may be smaller.
        scale_dtype: by default float32 for block FP8, e8m0 for MXFP4, bfloat16 for int4, and e4m3
            for NVFP4.
        symmetric: False gives each block of int4 a zero point.
        global_divisor: True stores the reciprocal of NVFP4's scale for each expert, as
            compressed-tensors does.

    Example:
        >>> jmoe.WeightFormat("int4", block_shape=(1, 128), symmetric=False).scale_dtype.name
        'bfloat16'
    """

    name: str
    block_shape: BlockShape
    scale_dtype: jnp.dtype
    symmetric: bool
    global_divisor: bool

    def __init__(
        self,
        name: str,
        *,
        block_shape: BlockShape | None = None,
        scale_dtype: DTypeLike | None = None,
        symmetric: bool = True,
        global_divisor: bool = False,
    ):
        validation.check_option("name", name, FORMAT_NAMES)
        _, default_shape, scale_dtypes = _FORMATS[name]
        block_shape = default_shape if block_shape is None else block_shape
        if not isinstance(block_shape, tuple | list) or len(block_shape) != 2:
            raise TypeError(
                f"block_shape must be (outputs, inputs), such as (1, 128); got {block_shape!r}."
            )
        for axis, size in enumerate(block_shape):
            validation.check_size(f"block_shape[{axis}]", 1 if size is None else size)
        scale_dtype = jnp.dtype(scale_dtypes[0] if scale_dtype is None else scale_dtype)
        dtype_names = [jnp.dtype(dtype).name for dtype in scale_dtypes]
        validation.check_option(f"{name}'s scale_dtype", scale_dtype.name, dtype_names)
        validation.check_option(f"{name}'s symmetric", symmetric, {True, name != "int4"})
        validation.check_option(
            f"{name}'s global_divisor", global_divisor, {False, name == "nvfp4"}
        )
        values = name, tuple(block_shape), scale_dtype, symmetric, global_divisor
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        """The call that makes this format, so that an error message can suggest it."""
        options = f"block_shape={self.block_shape}, scale_dtype={self.scale_dtype.name!r}"
        options += "" if self.symmetric else ", symmetric=False"
        options += ", global_divisor=True" if self.global_divisor else ""
        return f"jmoe.WeightFormat({self.name!r}, {options})"

    @property
    def value_dtype(self) -> DTypeLike:
        return _FORMATS[self.name][0]

    def get_block_size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The size of a full block of a weight `[..., N, K]`, which is at most `(N, K)`."""
        sizes = zip(self.block_shape, shape[-2:], strict=True)
        return tuple(min(block or size, size) for block, size in sizes)

    def make_weight(self, shape: tuple[int, ...], **arrays: Any) -> Quantized:
        """Wraps the stored arrays of a weight whose values have the shape `[..., N, K]`."""
        packing = None if self.value_dtype == E4M3 else Packing(self.value_dtype, shape[-1])
        return Quantized(**arrays, block_size=self.get_block_size(shape), packing=packing)


@functools.partial(jax.jit, static_argnums=1)
def quantize_weights(weights: Sequence[Array], weight_format: WeightFormat) -> list[Quantized]:
    """Quantizes weights `[..., N, K]`. In NVFP4 they share one global scale for each `[...]`.

    An infinity or a NaN makes its block NaN.
    """
    weights = [lax.stop_gradient(weight).astype(jnp.float32) for weight in weights]
    global_scales = None
    if weight_format.name == "nvfp4":
        finite = (jnp.where(jnp.isfinite(weight), jnp.abs(weight), 0) for weight in weights)
        amax = functools.reduce(jnp.maximum, (weight.max((-2, -1)) for weight in finite))
        # A power of two, so that its reciprocal is exact. The floor keeps products normal.
        global_scales = jnp.maximum(compute_scale(amax / 6, E4M3), 2.0**-100)
    return [_quantize_weight(weight, weight_format, global_scales) for weight in weights]


def _quantize_weight(
    weight: Array, weight_format: WeightFormat, global_scales: Array | None
) -> Quantized:
    quantized = weight_format.make_weight(
        weight.shape, data=weight, **_compute_scales(weight, weight_format, global_scales)
    )
    scales = quantized.broadcast_scales()
    values = jnp.where(scales > 0, weight / scales, 0)
    if weight_format.value_dtype == E4M3:
        return dataclasses.replace(quantized, data=jnp.clip(values, -448, 448).astype(E4M3))
    if weight_format.value_dtype == E2M1:
        codes = _encode_e2m1(values)
    else:
        values = jnp.round(values)
        if quantized.zero_points is not None:
            values += Quantized(
                weight, quantized.zero_points, quantized.block_size
            ).broadcast_scales()
        codes = (jnp.clip(values, -8, 7).astype(jnp.int32) & 0xF).astype(jnp.uint8)
    codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return dataclasses.replace(quantized, data=codes[..., ::2] | (codes[..., 1::2] << 4))


def _compute_scales(
    weight: Array, weight_format: WeightFormat, global_scales: Array | None
) -> dict[str, Array]:
    """Returns the arrays of a `Quantized` other than `data`."""
    blocks = _split_into_blocks(weight, *weight_format.get_block_size(weight.shape))
    # On a CPU, JAX 0.11's `max` can skip a NaN, which would then be quantized to a finite value.
    amax, arrays = jnp.where(jnp.isnan(blocks), jnp.inf, jnp.abs(blocks)).max((-3, -1)), {}
    if weight_format.name == "mxfp4" or weight_format.scale_dtype == E8M0:
        scales = compute_scale(amax, weight_format.value_dtype)
    elif weight_format.name == "block_fp8":
        scales = amax / 448
    elif global_scales is not None:
        scales = jnp.clip(amax / (6 * global_scales[..., None, None]), 2.0**-9, 448)
        divides = weight_format.global_divisor
        arrays = (
            {"global_divisors": 1 / global_scales} if divides else {"global_scales": global_scales}
        )
    elif weight_format.symmetric:
        scales = amax / 7.5
    else:  # The range includes zero, so that zero is exact and the zero point fits in 4 bits.
        low, high = blocks.min((-3, -1), initial=0), blocks.max((-3, -1), initial=0)
        scales = high / 15 - low / 15
        zero_points = jnp.where(scales > 0, jnp.round(-8 - low / scales), 0)
        arrays = {"zero_points": zero_points.astype(jnp.int8)}
    scales = jnp.where(jnp.isfinite(amax), scales, jnp.nan).astype(weight_format.scale_dtype)
    # Without the barrier, XLA may elide the cast, and divide by other scales than are stored.
    return arrays | {"scales": lax.optimization_barrier(scales)}


def _split_into_blocks(weight: Array, n: int, k: int) -> Array:
    """`[..., N, K]` to `[..., ceil(N / n), n, ceil(K / k), k]`, padded with zeros."""
    *leading, rows, columns = weight.shape
    padded = jnp.pad(weight, [(0, 0)] * len(leading) + [(0, -rows % n), (0, -columns % k)])
    return padded.reshape(*leading, -(-rows // n), n, -(-columns // k), k)


def _encode_e2m1(values: Array) -> Array:
    """Returns the uint8 code of the nearest E2M1 value. A tie goes to the even code."""
    codes, magnitudes = jnp.signbit(values).astype(jnp.uint8) << 3, jnp.abs(values)
    for index, midpoint in enumerate(_E2M1_MIDPOINTS):
        codes += (magnitudes >= midpoint if index % 2 else magnitudes > midpoint).astype(jnp.uint8)
    return codes
