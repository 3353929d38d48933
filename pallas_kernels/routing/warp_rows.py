"""Matrices `[rows, width]` in registers, with each row in one warp, which can reduce it alone.

The order of a row's sum depends only on `width`.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import WARP_SIZE, WARPGROUP_SIZE, round_up

WARP_COUNT = WARPGROUP_SIZE // WARP_SIZE
ROW_PER_WARP = plgpu.Layout.TILED(plgpu.Tiling(((WARP_COUNT, WARP_SIZE), (1,))), (-3,), (-2,), -1)


def make_indices(shape: tuple[int, ...], axis: int) -> Array:
    """Each element's index along `axis`. The width is rounded up to whole warps."""
    shape = shape[0], round_up(shape[1], WARP_SIZE)
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=ROW_PER_WARP)


def broadcast_like(per_row: Array, matrix: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, matrix.shape, [0]), ROW_PER_WARP)
