"""Launches kernels, and pads their operands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import compat

type Ref = Any  # Pallas has no single type for references and their sliced views.

WARP_SIZE = 32
WARPGROUP_SIZE = 128  # CUDA threads in one Pallas thread
H100_SM_COUNT = 132


def get_sm_count() -> int:
    """The number of SMs. It affects performance, and the summation order of split-K."""
    return getattr(jax.devices()[0], "core_count", H100_SM_COUNT)


def make_kernel(name: str, body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel` with explicit layouts and barriers, under a `name` that profiles show."""
    compat.cache_ptxas_version()
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=True,
        approx_math=True,
        reduction_scratch_bytes=128,
    )
    return plgpu.kernel(body, compiler_params=params, kernel_name=name, **options)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(array: jax.Array, *trailing_shape: int) -> jax.Array:
    """Zero-pads the last axes to `trailing_shape`. It does not copy if they already match."""
    shape = (*array.shape[: -len(trailing_shape)], *trailing_shape)
    if shape == array.shape:
        return array
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
