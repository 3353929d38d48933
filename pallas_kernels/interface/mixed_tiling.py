"""Which weights the mixed-input GEMM takes, and how many rows its tiles have.

The sort needs that number before a back end is chosen. It changes no bit of a result.
"""

import math
import statistics
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.interface.group_offsets import GROUP_ALIGNMENT
from pallas_kernels.interface.mlp_operands import MLPParameters
from pallas_kernels.interface.quantization import Quantized

ROW_ALIGNMENT = 16  # Tiles and groups have a multiple of this many rows.
MAX_TILE_M = 144  # Two accumulators of this many columns fill a consumer's registers.
MAX_SHORT_TILE_M = 48  # Up to here, the weights take longer to load than to multiply.
MAX_DENSE_GROUP_SIZE = 64  # With more rows for each expert, 16-bit weights gain nothing here.
_SAMPLE_COUNT = 32


class Tiling(NamedTuple):
    """How the assignments are sorted: groups are padded to `alignment`, and split into tiles."""

    alignment: int
    tile_m: int


def choose_mlp_tiling(
    parameters: MLPParameters, assignment_count: int, save: bool
) -> Tiling | None:
    """Returns None unless the mixed-input GEMM runs the MLP. `save` is for a backward pass."""
    mean_size = assignment_count / parameters.down.shape[0]
    if parameters.is_weight_only:
        alignment = GROUP_ALIGNMENT if parameters.adapters else ROW_ALIGNMENT
        return Tiling(alignment, choose_tile_m(mean_size, alignment, parameters.down.stored, save))
    if save or parameters.adapters or mean_size > MAX_DENSE_GROUP_SIZE:
        return None
    return Tiling(ROW_ALIGNMENT, choose_tile_m(mean_size, ROW_ALIGNMENT))


def supports_weight(weight: Quantized) -> bool:
    """Whether each row is whole 16-byte vectors, and each 16 values of it share a scale."""
    values_per_vector = 32 if weight.packing else 16
    return weight.shape[-1] % values_per_vector == 0 and weight.block_shape[-1] % 16 == 0


def get_factor_names(weight: Quantized) -> tuple[str, ...]:
    """The bfloat16 arrays that the kernel makes of the scales and zero points."""
    remainders = ["remainders"] if jnp.finfo(weight.scales.dtype).nmant > 7 else []
    return "scales", *remainders, *([] if weight.zero_points is None else ["biases"])


def has_uniform_fragments(weight: Quantized) -> bool:
    """Whether each 64 x 64 FP8 values share a scale, as in released checkpoints."""
    return not weight.packing and all(size % 64 == 0 for size in weight.block_shape)


def choose_tile_m(
    mean_size: float, alignment: int, weight: Quantized | None = None, with_dgrad: bool = False
) -> int:
    """The tile height with the least expected time, for Poisson-like group sizes."""
    normal = statistics.NormalDist(mean_size, math.sqrt(mean_size))
    sizes = [max(normal.inv_cdf((i + 0.5) / _SAMPLE_COUNT), 1) for i in range(_SAMPLE_COUNT)]
    sizes = [math.ceil(size / alignment) * alignment for size in sizes]

    def estimate_time(tile_m: int) -> float:
        tile_count = sum(math.ceil(size / tile_m) for size in sizes)
        return tile_count * math.hypot(tile_m, MAX_SHORT_TILE_M + ROW_ALIGNMENT)

    max_tile_m = MAX_TILE_M - ROW_ALIGNMENT * with_dgrad  # dgrad takes more registers,
    if weight and not has_uniform_fragments(weight):  # and so do further factors.
        max_tile_m -= ROW_ALIGNMENT * (len(get_factor_names(weight)) - 1)
    return min(range(ROW_ALIGNMENT, max_tile_m + 1, ROW_ALIGNMENT), key=estimate_time)
