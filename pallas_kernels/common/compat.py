"""Every private JAX name that this package uses.

Each is looked up when it is needed, so a rename in JAX breaks only the kernels that depend on it.
"""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm


@functools.cache
def cache_ptxas_version() -> None:
    """JAX would run ptxas to query its version at every branch of every kernel that it lowers."""
    with contextlib.suppress(ImportError, AttributeError):  # It affects only the lowering time.
        from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext as mosaic

        mosaic._get_ptxas_isa_version = functools.cache(mosaic._get_ptxas_isa_version)


def make_fragmented_array(registers: np.ndarray, layout: Any, is_signed: bool | None) -> Any:
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def get_tensor_map(
    context: Any, gmem: ir.Value, view: Any, box: tuple[int, ...], swizzle: int
) -> Any:
    """The TMA descriptor of `view.apply(gmem)`, which the host builds at each launch."""
    return context._get_tma_desc(gmem, (view,), None, box, swizzle, None)


def get_barrier_address(barriers: Any, index: jax.Array) -> jax.Array:
    """The SMEM address of `barriers[index]`, since `inline_mgpu` takes no barriers."""
    return _define_barrier_address().bind(barriers, index)


@functools.cache
def _define_barrier_address() -> Primitive:
    from jax._src.pallas.mosaic_gpu import lowering

    primitive = Primitive("barrier_address")
    primitive.def_abstract_eval(lambda *_: jax.core.ShapedArray((), jnp.int32))

    @lowering.register_lowering_rule(primitive, plgpu.LoweringSemantics.Lane)
    def _(_: Any, barriers: Any, index: Any) -> mgpu.FragmentedArray:
        local = getattr(barriers, "barrier", barriers)  # A cluster barrier wraps a local one.
        pointer = local[lowering._ensure_ir_value(index, jnp.int32)].get_ptr()
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), pointer)
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return primitive
