"""Utilities for inline PTX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import compat
from pallas_kernels.common.launch import WARPGROUP_SIZE

SCALAR = plgpu.Layout.WG_SPLAT(())
# Newer JAX versions must be told that an inline function does not write to a kernel's input.
_HAS_EFFECTS = "write" in {field.name for field in dataclasses.fields(plgpu.RefType)}
READ_ONLY = plgpu.RefType(**({"write": False} if _HAS_EFFECTS else {}))  # type: ignore[arg-type]


def wrap_scalar(value: ir.Value) -> mgpu.FragmentedArray:
    """Wraps an MLIR integer, so that Python's operators apply to it."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def get_thread_in_warpgroup() -> mgpu.FragmentedArray:
    return wrap_scalar(utils.thread_idx()) & (WARPGROUP_SIZE - 1)


def get_vector_address(memory: ir.Value, index: mgpu.FragmentedArray) -> ir.Value:
    """The address of the 16-byte vector at `index`."""
    vector_type = ir.IntegerType.get_signless(128)
    return utils.getelementptr(utils.memref_ptr(memory), [index.registers.item()], vector_type)


def get_word_address(memory: ir.Value, index: ir.Value) -> ir.Value:
    """The address of the 4-byte word at the int32 `index`."""
    return utils.getelementptr(utils.memref_ptr(memory), [index], index.type)


def make_fragment(registers: Sequence[ir.Value], result_type: Any) -> mgpu.FragmentedArray:
    """The array of a `plgpu.ShapeDtypeStruct`, from this thread's `registers`."""
    layout = result_type.layout.to_mgpu()
    shape = layout.registers_shape(result_type.shape)
    array = np.fromiter(registers, object).reshape(shape)
    return compat.make_fragmented_array(array, layout, result_type.dtype == np.int32 or None)


def emit_words(instructions: str, *arguments: ir.Value, result_count: int) -> list[ir.Value]:
    """Emits PTX that has 32-bit results, and that the compiler may not move or merge."""
    types = [ir.IntegerType.get_signless(32)] * result_count
    options: Any = {"has_side_effects": True, "convergent": True}
    return list(utils.inline_ptx(instructions, *arguments, result_types=types, **options))


def sync_warpgroup() -> None:
    """A barrier for the warpgroup's four warps, without the proxy fence of `commit_smem`."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()
