"""Asynchronous copies of a run-time range of rows, which may start at any row.

Rows at or past `end_row` are loaded as zeros and are not stored, so nothing crosses from one
segment to the next. Pallas's TMA copies need aligned rows and clip only at the end of the array,
so these use a tensor map of their own; see `_RaggedView`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import compat, ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.instructions.memory import SWIZZLE_BYTES, get_swizzle_transforms

_EXTENT = 2**30
_TENSOR = f"[$1, {{$3, $4, $5, $6, {_EXTENT}}}]"  # Coordinates are innermost first.


class RowRange(NamedTuple):
    """The rows from `first_row` up to `end_row`, of one head."""

    first_row: Array
    end_row: Array
    head: Array


@dataclasses.dataclass(frozen=True)
class _RaggedView(mgpu.MemRefTransform):
    """Views `x [R, heads, width]` so that `view[_EXTENT, end, _EXTENT - n]` is `x[end - n]`.

    The third axis then ends at row `end`, where TMA's bounds check clips a box. The first axis
    subtracts `_EXTENT` rows by wrapping around 2**64 bytes, because a tensor map faults if its
    base address is outside the allocation.
    """

    def apply(self, ref: ir.Value) -> ir.Value:
        ref_type = ir.MemRefType(ref.type)
        (row_count, *row_shape), (strides, _) = ref_type.shape, ref_type.get_strides_and_offset()
        wraparound = 2**64 // (_EXTENT * utils.bytewidth(ref_type.element_type)) - strides[0]
        layout = ir.StridedLayoutAttr.get(0, [wraparound, strides[0], *strides])
        shape = [_EXTENT + 1, row_count + 1, _EXTENT, *row_shape]
        view_type = ir.MemRefType.get(shape, ref_type.element_type, layout)
        return utils.ptr_as_memref(utils.memref_ptr(ref), view_type)


def start_load(
    x: Ref, rows: RowRange, column: Array, smem: Ref, barriers: Ref, index: Array
) -> None:
    """Starts a TMA load of `x [R, heads, width]`, which `barriers[index]` then also waits for."""
    instructions = (
        f"@$0 mbarrier.expect_tx.shared.b64 [$7], {smem.size * smem.dtype.itemsize};"
        "@$0 cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f" [$2], {_TENSOR}, [$7];"
    )
    barrier = compat.get_barrier_address(barriers, index)
    _issue_tma(instructions, x, ptx.READ_ONLY, rows, column, smem, barrier)


def start_store(x: Ref, rows: RowRange, column: int, smem: Ref) -> None:
    """Starts a TMA store to `x [R, heads, width]`. The caller commits the group."""
    instructions = f"@$0 cp.async.bulk.tensor.5d.global.shared::cta.bulk_group {_TENSOR}, [$2];"
    _issue_tma(instructions, x, plgpu.RefType(), rows, column, smem)


def start_vector_load(x: Ref, rows: RowRange, smem: Ref) -> None:
    """Starts a `cp.async` of up to 128 of the float32 `x [heads, R]`, which TMA cannot align.

    `gather_copy.arrive_after_gathers` signals its completion.
    """

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, plgpu.RefType(), ptx.SCALAR, ptx.SCALAR))
    def load(_: Any, source: ir.Value, target: ir.Value, first_row: Any, end_row: Any) -> None:
        thread = ptx.get_thread_in_warpgroup()
        row = first_row + thread
        utils.inline_ptx(
            "cp.async.ca.shared.global [$0], [$1], 4, $2;",
            ptx.get_word_address(target, thread.registers.item()),
            ptx.get_word_address(source, row.registers.item()),
            (row >= end_row).registers.item(),  # Then it reads nothing, and writes zero.
            predicate=(thread < smem.shape[0]).registers.item(),
        )

    load(x.at[rows.head], smem, rows.first_row, rows.end_row)


def _issue_tma(
    instructions: str, x: Ref, x_type: Any, rows: RowRange, column: Any, smem: Ref, *rest: Array
) -> None:
    """Operands: the elected thread, the tensor map, `smem`, four coordinates, then `rest`."""
    row_count = jnp.clip(rows.end_row - rows.first_row, 0, smem.shape[0])
    end_row = jnp.minimum(rows.first_row + row_count, rows.end_row)
    scalars = jnp.int32(column), rows.head, _EXTENT - row_count, end_row, *rest
    smem_type = plgpu.RefType(get_swizzle_transforms(smem.dtype))
    box = 1, 1, smem.shape[0], 1, smem.shape[1]

    @plgpu.inline_mgpu(arg_types=(x_type, smem_type, *[ptx.SCALAR] * len(scalars)))
    def issue(context: Any, x: ir.Value, smem: ir.Value, *scalars: Any) -> None:
        utils.inline_ptx(
            instructions,
            utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
            compat.get_tensor_map(context, x, _RaggedView(), box, SWIZZLE_BYTES),
            utils.memref_ptr(smem),
            *(scalar.registers.item() for scalar in scalars),
        )

    issue(x, smem, *scalars)
