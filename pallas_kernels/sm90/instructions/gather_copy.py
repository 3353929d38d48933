"""Gathers and scatters rows by index, between a GMEM matrix and 64 swizzled rows of SMEM.

Hopper's TMA cannot gather, so this uses `cp.async`, in PTX. Eight threads copy one 128-byte SMEM
row, and each thread handles four consecutive rows. Row index -1 loads zeros and is never stored.
"""

import itertools
from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.common import compat, ptx
from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref
from pallas_kernels.sm90.instructions.memory import SWIZZLE_BYTES, get_swizzle_transforms

SMEM_ROWS = 64
# Eight threads hold the indices of every 16th row.
STRIDED_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((16,), (4,), (1,))), (-3,), (-2, plgpu.Replicated(8)), -1
)


def load_row_indices(indices: Ref, start: Array | int, count: int = SMEM_ROWS) -> Array:
    """Loads `indices[start : start + count]` into the threads that will copy those rows."""
    return plgpu.load(indices.at[pl.ds(start, count)], layout=_get_layout(count), optimized=False)


def start_gather(matrix: Ref, rows: Array, column: Array, smem: Ref) -> None:
    """Starts `smem[i] = matrix[rows[i], column:]`, for 128 bytes. See `arrive_after_gathers`.

    With 128 `rows`, each gets 64 bytes, and rows 4 to 7 of every eight fill the right halves.
    """
    smem_type = plgpu.RefType(get_swizzle_transforms(smem.dtype))

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, _get_layout(len(rows)), smem_type))
    def gather(_: Any, gmem: ir.Value, rows: Any, smem: ir.Value) -> None:
        copy = "cp.async.cg.shared.global.L2::256B [$0], [in_matrix], 16, none;"
        _emit_for_each_vector(copy, gmem, rows, smem)

    gather(matrix.at[:, pl.ds(column, smem.size // len(rows))], rows, smem)


def start_strided_gather(matrix: Ref, rows: Array, column: Array, smem: Ref) -> None:
    """Starts `smem[j, i] = matrix[rows[i], column + 64 * j:]`, with zeros past the last column.

    It takes any multiple of 16 `rows`, in the layout `STRIDED_ROWS`, and a 16-bit `matrix`.
    """
    smem_type = plgpu.RefType(get_swizzle_transforms(smem.dtype))
    (part_count, row_count, part_width), width = smem.shape, matrix.shape[1]

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, STRIDED_ROWS, ptx.SCALAR, smem_type))
    def gather(_: Any, gmem: ir.Value, rows: Any, column: Any, smem: ir.Value) -> None:
        thread = ptx.get_thread_in_warpgroup()
        source = ptx.get_vector_address(gmem, (column >> 3) + (thread & 7))
        target = ptx.get_vector_address(smem, thread ^ ((thread >> 3) & 7))
        for (i, register), j in itertools.product(
            enumerate(rows.registers.flat), range(part_count)
        ):
            row = ptx.wrap_scalar(vector.extract(register, [], [0]))
            is_zero = row < 0
            if width % (part_count * part_width):
                is_zero |= column >= width - j * part_width
            utils.inline_ptx(
                f"{{ .reg .b64 start; mad.wide.s32 start, $2, {2 * width}, $1;"
                f"cp.async.cg.shared.global [$0 + {(j * row_count + 16 * i) * SWIZZLE_BYTES}],"
                f" [start + {j * SWIZZLE_BYTES}], 16, $3; }}",
                *(target, source, row.registers.item(), is_zero.registers.item()),
            )

    gather(matrix, rows, column, smem)


def scatter_rows(smem: Ref, matrix: Ref, rows: Array, column: Array) -> None:
    """Stores `matrix[rows[i], column:] = smem[i]`, for 128 bytes."""
    smem_type = plgpu.RefType(get_swizzle_transforms(smem.dtype))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _get_layout(SMEM_ROWS), smem_type))
    def scatter(_: Any, gmem: ir.Value, rows: Any, smem: ir.Value) -> None:
        load = ".reg .b32 a, b, c, d; ld.shared.v4.b32 {a, b, c, d}, [$0];"
        store = "@!none st.global.v4.b32 [in_matrix], {a, b, c, d};"
        _emit_for_each_vector(load + store, gmem, rows, smem)

    scatter(matrix.at[:, pl.ds(column, smem.shape[1])], rows, smem)


def arrive_after_gathers(barriers: Ref, index: Array) -> None:
    """Makes one arrival at `barriers[index]` when the gathers started so far have completed."""

    @plgpu.inline_mgpu(arg_types=(ptx.SCALAR,))
    def arrive(_: Any, barrier: Any) -> None:
        utils.inline_ptx(
            "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier.registers.item()
        )

    arrive(compat.get_barrier_address(barriers, index))


def fence_gathers() -> None:
    """Orders completed gathers before this thread's WGMMAs, which read in the async proxy."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        utils.inline_ptx("fence.proxy.async.shared::cta;")

    fence()


def _get_layout(row_count: int) -> Any:
    tiling = plgpu.Tiling(((row_count,), (row_count // 4,), (4,)))
    lane_axes = -2, plgpu.Replicated(_count_threads_per_row(row_count))
    return plgpu.Layout.TILED(tiling, (-3,), lane_axes, -1)


def _count_threads_per_row(row_count: int) -> int:
    return 4 * WARPGROUP_SIZE // row_count


def _emit_for_each_vector(instructions: str, gmem: ir.Value, rows: Any, smem: ir.Value) -> None:
    """Emits PTX for this thread's four 16-byte vectors, at `$0` in SMEM and `in_matrix` in GMEM."""

    def get_stride(ref: ir.Value) -> int:  # in vectors
        memref = ir.MemRefType(ref.type)
        return memref.get_strides_and_offset()[0][0] * utils.bytewidth(memref.element_type) // 16

    if ir.MemRefType(gmem.type).shape[0] * get_stride(gmem) >= 2**32:
        raise ValueError("A gathered matrix must be smaller than 64 GiB. Split the batch.")
    thread = ptx.get_thread_in_warpgroup()
    column, first_row = thread & 7, (thread >> 3) * 4
    for i in range(4):
        gmem_row = ptx.wrap_scalar(vector.extract(rows.registers.item(), [], [i]))
        row = first_row + i
        swizzled = (row >> 3) * get_stride(smem) + (row & 7) * 8 + (column ^ (row & 7))
        gmem_offset = gmem_row * get_stride(gmem)
        # 32-bit arithmetic, since a widening multiply takes 30 cycles while the tensor cores run.
        utils.inline_ptx(
            "{ .reg .pred none; .reg .b32 low, high, step, carry; .reg .b64 in_matrix;"
            f"setp.eq.s32 none, $2, {-get_stride(gmem)}; mov.b64 {{low, high}}, $1;"
            "shl.b32 step, $2, 4; or.b32 step, step, $3; shr.u32 carry, $2, 28;"
            "add.cc.u32 low, low, step; addc.u32 high, high, carry; mov.b64 in_matrix, {low, high};"
            f"{instructions} }}",
            ptx.get_vector_address(smem, swizzled),
            utils.memref_ptr(gmem),
            gmem_offset.registers.item(),
            ((thread & (_count_threads_per_row(rows.shape[0]) - 1)) * 16).registers.item(),
        )
