"""Hopper's SMEM capacity, swizzled SMEM layouts, and L2 prefetch."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref

SMEM_BYTES = 224 * 1024  # Of 227 KiB. The rest is for barriers, tile indices and reductions.
SWIZZLE_BYTES = 128
SWIZZLE_ELEMENTS = SWIZZLE_BYTES // 2  # of a 16-bit dtype


def get_tile_k(dtype: DTypeLike) -> int:
    """The elements in one swizzled SMEM row, which is the length of a GEMM's K tile."""
    return SWIZZLE_BYTES // jnp.dtype(dtype).itemsize


def get_swizzle_transforms(dtype: DTypeLike, columns: int | None = None) -> tuple[Any, ...]:
    """The SMEM layout with no bank conflicts, for rows of `columns`, by default 128 bytes."""
    columns = columns or get_tile_k(dtype)
    swizzle = plgpu.SwizzleTransform(columns * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.TilingTransform((8, columns)), swizzle  # type: ignore[abstract]


def prefetch_to_l2(source: Ref) -> None:
    """Starts a bulk prefetch of `source`, which is contiguous in GMEM."""
    byte_count = source.size * source.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY,))
    def prefetch(_: Any, source: ir.Value) -> None:
        utils.inline_ptx(
            f"cp.async.bulk.prefetch.L2.global [$0], {byte_count};",
            utils.memref_ptr(source),
            predicate=utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
        )

    prefetch(source)
