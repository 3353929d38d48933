"""The producer converts a format's scales to bfloat16 factors in SMEM.

So consumers see one kind of scale, whatever its dtype and block shape, and never wait for GMEM. No
scale is rounded: one with more bits becomes two factors, and the mantissa of a scale for a whole
expert is applied to the accumulators.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access
from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.mixed_tiling import get_factor_names, has_uniform_fragments
from pallas_kernels.interface.quantization import E8M0, Quantized
from pallas_kernels.sm90.instructions import stores
from pallas_kernels.sm90.instructions.dequantize import FRAGMENT_K, INT4_BIAS

# For `[blocks, rows]`: a warp reads four adjacent blocks of eight rows.
_LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((4, 32), (8,), (1,))), (-3,), (-2, -4), -1)
_ROW_PADDING = 8  # It spreads the blocks over the SMEM banks.
_MANTISSA_MASK = (1 << 23) - 1  # of a float32

type StoreFactors = Callable[[Sequence[Ref]], None]


@dataclasses.dataclass(frozen=True)
class Factors:
    """How a weight's scales and zero points appear in SMEM; see `PackedTile.factors`."""

    names: tuple[str, ...]
    scale_dtype: Any
    block_size: int  # Values of a row that share a factor. The format's block is a multiple of it.

    @classmethod
    def for_weight(cls, weight: Quantized) -> "Factors":
        block_size = 32 if weight.packing and weight.block_shape[1] % 32 == 0 else 16
        block_size = FRAGMENT_K if has_uniform_fragments(weight) else block_size
        return cls(get_factor_names(weight), weight.scales.dtype, block_size)

    @property
    def is_uniform(self) -> bool:
        return self.block_size == FRAGMENT_K

    @property
    def is_dense(self) -> bool:
        """Whether there is more than one factor for each 32 values."""
        return 32 * len(self.names) > self.block_size

    def get_smem_shape(self, row_count: int, width: int) -> tuple[int, int]:
        return width // self.block_size, 1 if self.is_uniform else row_count + _ROW_PADDING

    def start_loading(
        self, weight: Quantized, group: Array, origin: tuple[Array, Array], shape: tuple[int, int]
    ) -> StoreFactors:
        """Loads for the box of `shape` at `origin`. The result waits, converts and stores."""
        if self.is_uniform:
            starts = [origin[1] + offset for offset in range(0, shape[1], self.block_size)]
            scales = [weight.scales[group, *_locate_block(weight, origin[0], c)] for c in starts]

            def store_scalars(targets: Sequence[Ref]) -> None:
                for block, scale in enumerate(scales):
                    factors = self._compute_factors(self._decode_scales(scale))
                    for name, target in zip(self.names, targets, strict=True):
                        target[block, 0] = factors[name]

            return store_scalars

        shape = shape[1] // self.block_size, shape[0]
        blocks, rows = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=_LAYOUT) for i in (0, 1))
        rows, columns = origin[0] + rows, origin[1] + blocks * self.block_size
        indices = _locate_block(weight, rows, columns)
        stored_scales, zero_points = (
            None if a is None else element_access.gather_elements(a.at[group], *indices, _LAYOUT)
            for a in (weight.scales, weight.zero_points)
        )
        power = split_global_scale(weight, group)[0] if has_global_scale(weight) else None

        def store_arrays(targets: Sequence[Ref]) -> None:
            scales, biases = self._decode_scales(stored_scales), {}
            scales = scales if power is None else scales * power
            if zero_points is not None:  # The zeros that TMA pads with do not dequantize to zero.
                scales = jnp.where(
                    (rows < weight.shape[1]) & (columns < weight.shape[2]), scales, 0
                )
                biases["biases"] = (zero_points.astype(jnp.int32) + INT4_BIAS).astype(jnp.bfloat16)
            factors = self._compute_factors(scales) | biases
            for name, target in zip(self.names, targets, strict=True):
                stores.store_strided(factors[name], target.at[:, : shape[1]], _LAYOUT)

        return store_arrays

    def _compute_factors(self, scales: Array) -> dict[str, Array]:
        rounded = scales.astype(jnp.bfloat16)
        remainders = (scales - rounded.astype(jnp.float32)).astype(jnp.bfloat16)
        return {"scales": rounded, "remainders": remainders}

    def _decode_scales(self, scales: Any) -> Array:
        """To float32. An 8-bit dtype comes as bytes, since Pallas cannot load a single FP8."""
        if self.scale_dtype.itemsize > 1:
            return scales.astype(jnp.float32)
        bits = scales.astype(jnp.int32)
        if self.scale_dtype == E8M0:  # 0 is the subnormal 2**-127, and 255 is NaN.
            return _as_float((bits << 23) | jnp.where((bits + 1) & 0xFE == 0, 1 << 22, 0))
        values = _as_float(((bits & 0x80) << 24) | ((bits & 0x7F) << 20)) * 2.0**120
        return jnp.where(bits & 0x7F == 0x7F, jnp.nan, values)


def has_global_scale(weight: Any) -> bool:
    is_quantized = isinstance(weight, Quantized)
    return is_quantized and not (weight.global_scales is None and weight.global_divisors is None)


def split_global_scale(weight: Any, group: Array) -> tuple[Array, Array]:
    """The scale of the whole of `weight[group]`, as a power of two and a mantissa in [1, 2)."""
    is_divisor = weight.global_scales is None
    scale = 1 / weight.global_divisors[group] if is_divisor else weight.global_scales[group]
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    return _as_float(bits & ~_MANTISSA_MASK), _as_float(bits & _MANTISSA_MASK | 127 << 23)


def _locate_block(weight: Quantized, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The indices of the values' scales, or of the nearest that exist."""

    def divide(indices: Array, size: int, block: int) -> Array:  # Unsigned is fewer instructions.
        clamped = jnp.minimum(indices, size - 1).astype(jnp.uint32)
        return lax.div(clamped, jnp.uint32(block)).astype(jnp.int32)

    row_blocks, column_blocks = map(divide, (rows, columns), weight.shape[1:], weight.block_shape)
    return row_blocks, column_blocks


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
