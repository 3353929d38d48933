"""How a consumer's weights get from GMEM to its MMAs. TMA copies them as they are stored."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.quantization import Quantized
from pallas_kernels.sm90.gemm.pipeline import Stage
from pallas_kernels.sm90.instructions import dequantize, memory
from pallas_kernels.sm90.instructions.dequantize import FRAGMENT_K, PackedTile
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.mixed_input.scales import Factors, StoreFactors

type LoadFragment = Callable[[], Any]  # It returns an A operand, in registers or in SMEM.
type BufferType = tuple[tuple[int, ...], Any, tuple[Any, ...]]  # shape, dtype and transforms


class Window(NamedTuple):
    """The first output feature and contraction index of a box in `weight[group]`."""

    weight: Any
    group: Array
    feature: Array
    k: Any


@dataclasses.dataclass(frozen=True)
class DenseTiles:
    """16-bit weights `[E, K, N]`, which WGMMA reads from SMEM. The API is `PackedTiles`'s."""

    dtype: Any
    box_count = 2
    values_per_half = 4  # Here it only selects the epilogue's layout.
    transposed = interleaves_inputs = shares_words = False

    def prepare_weight(self, weight: Array) -> Array:
        return weight

    def describe_buffers(self, tile_k: int) -> list[BufferType]:
        return [((2, tile_k, MMA_M), self.dtype, memory.get_swizzle_transforms(self.dtype))]

    def load_factors(self, window: Window, tile_k: int) -> StoreFactors:
        return lambda targets: None

    def load_box(self, stage: Stage, window: Window, target: Ref) -> None:
        box = pl.ds(window.k, target.shape[0]), pl.ds(window.feature, MMA_M)
        stage.load_tma(window.weight.at[window.group, *box], target)

    def load_fragments(self, buffers: Sequence[Ref], k: int) -> Iterable[LoadFragment]:
        matrices = [buffers[0].at[i, k : k + FRAGMENT_K] for i in range(2)]
        return [functools.partial(matrix.transpose, (1, 0)) for matrix in matrices]


@dataclasses.dataclass(frozen=True)
class PackedTiles:
    """Quantized weights `[E, N, K]`, or if `transposed`, `[E, K, N]`.

    Dequantization interleaves their last axis, so either the inputs or the outputs are interleaved.
    """

    dtype: Any
    factors: Factors
    transposed: bool

    @property
    def box_count(self) -> int:
        """The TMA loads for each consumer and stage."""
        return 1 if self.transposed else 2

    @property
    def values_per_half(self) -> int:
        return dequantize.count_values_per_half(self.dtype)

    @property
    def interleaves_inputs(self) -> bool:
        return not self.transposed

    @property
    def shares_words(self) -> bool:
        return PackedTile(None, {}, self.dtype, self.transposed).shares_words

    def prepare_weight(self, weight: Quantized) -> Quantized:
        """Views FP8 as bytes."""
        scales = weight.scales.view(jnp.uint8) if weight.scales.itemsize == 1 else weight.scales
        return dataclasses.replace(weight, data=weight.data.view(jnp.uint8), scales=scales)

    def describe_buffers(self, tile_k: int) -> list[BufferType]:
        """The SMEM buffers of one consumer in one stage: the codes, and then the factors."""
        row_count, width = self._get_box_shape(tile_k)
        row_bytes = 2 * width // self.values_per_half
        swizzle = plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]
        codes = (self.box_count, row_count, row_bytes), jnp.uint8, (swizzle,)
        factors = (self.box_count, *self.factors.get_smem_shape(row_count, width)), jnp.bfloat16, ()
        return [codes, *[factors] * len(self.factors.names)]

    def load_factors(self, window: Window, tile_k: int) -> StoreFactors:
        box = self._get_origin(window), self._get_box_shape(tile_k)
        return self.factors.start_loading(window.weight, window.group, *box)

    def load_box(self, stage: Stage, window: Window, target: Ref) -> None:
        (row, column), (row_count, row_bytes) = self._get_origin(window), target.shape
        box = pl.ds(row, row_count), pl.ds(lax.div(column, self.values_per_half // 2), row_bytes)
        stage.load_tma(window.weight.data.at[window.group, *box], target)

    def load_fragments(self, buffers: Sequence[Ref], k: int) -> Iterable[LoadFragment]:
        factors = dict(zip(self.factors.names, buffers[1:], strict=True))
        tile = PackedTile(buffers[0], factors, self.dtype, self.transposed)
        return dequantize.load_fragments(tile, k)

    def _get_box_shape(self, tile_k: int) -> tuple[int, int]:
        return (tile_k, 2 * MMA_M) if self.transposed else (MMA_M, tile_k)

    def _get_origin(self, window: Window) -> tuple[Array, Array]:
        return (window.k, window.feature) if self.transposed else (window.feature, window.k)


type WeightTiles = DenseTiles | PackedTiles


def describe_weight(weight: Any, transposed: bool) -> WeightTiles:
    if not isinstance(weight, Quantized):
        return DenseTiles(weight.dtype)
    dtype = weight.packing.dtype if weight.packing else weight.data.dtype
    return PackedTiles(dtype, Factors.for_weight(weight), transposed)
