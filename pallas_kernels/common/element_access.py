"""Loads and stores in which each thread has its own address, which Pallas cannot express."""

from typing import Any

import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.common import compat, ptx
from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref

_FETCH_AND_INCREMENT = """{
    .reg .pred valid, first; .reg .b32 peers, ahead, size, next;
    match.any.sync.b32 peers, $2, -1; popc.b32 size, peers;
    mov.b32 ahead, %lanemask_lt; and.b32 ahead, ahead, peers; popc.b32 ahead, ahead;
    setp.ge.s32 valid, $2, 0; setp.eq.and.u32 first, ahead, 0, valid;
    mov.b32 next, 0; @valid ld.shared.b32 next, [$1];
    add.s32 size, next, size; add.s32 next, next, ahead;
    bar.warp.sync -1; @first st.shared.b32 [$1], size; bar.warp.sync -1;
    selp.b32 $0, next, -1, valid;
}"""


def fetch_and_increment(counters: Ref, indices: Array, layout: Any) -> Array:
    """Warp-aggregated `counters[index]++` in SMEM, in the order of `indices`. -1 returns -1.

    It is not atomic: no two warps may use the same counter.
    """
    result_type = plgpu.ShapeDtypeStruct(indices.shape, indices.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result_type)
    def increment(_: Any, counters: ir.Value, indices: Any) -> Any:
        registers = np.empty_like(indices.registers)
        for i, register in np.ndenumerate(indices.registers):
            index = _extract_scalar(register)
            old_count = utils.inline_ptx(
                _FETCH_AND_INCREMENT,
                ptx.get_word_address(counters, index),
                index,
                result_types=index.type,
                has_side_effects=True,
                convergent=True,
            )
            registers[i] = vector.broadcast(register.type, old_count)
        return compat.make_fragmented_array(registers, indices.layout, is_signed=True)

    return increment(counters, indices)


def gather_elements(matrix: Ref, rows: Array, columns: Array, layout: Any) -> Array:
    """`matrix[rows, columns]`. All indices must be in bounds."""
    result_type = plgpu.ShapeDtypeStruct(rows.shape, matrix.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, layout, layout), return_type=result_type)
    def load(_: Any, source: ir.Value, rows: Any, columns: Any) -> Any:
        element = ir.MemRefType(source.type).element_type
        registers = np.empty_like(rows.registers)
        for i in np.ndindex(registers.shape):
            row, column = (_extract_scalar(indices.registers[i]) for indices in (rows, columns))
            address = _get_element_address(source, row, column, element)
            registers[i] = llvm.load(ir.VectorType.get((1,), element), address)
        is_signed = matrix.dtype.kind == "i" if isinstance(element, ir.IntegerType) else None
        return compat.make_fragmented_array(registers, rows.layout, is_signed)

    return load(matrix, rows, columns)


def load_row_or_zero(matrix: Ref, row: Array, start: Array | int, size: int, layout: Any) -> Array:
    """`matrix[row, start : start + size]` of GMEM floats, or zeros if `row` is -1.

    `layout` gives each thread one vector. The load is predicated: if all SMs loaded row 0 instead,
    they would contend for its L2 lines.
    """
    vector_bits = size // WARPGROUP_SIZE * matrix.dtype.itemsize * 8
    word_bits = min(vector_bits, 32)
    word_count = vector_bits // word_bits
    words = [f"${i}" for i in range(word_count)]
    instructions = (
        f"{{ .reg .pred valid; setp.ge.s32 valid, ${word_count + 1}, 0;"
        + "".join(f"mov.b{word_bits} {word}, 0;" for word in words)
        + f"@valid ld.global{f'.v{word_count}' if word_count > 1 else ''}.b{word_bits} "
        + f"{{{', '.join(words)}}}, [${word_count}]; }}"
    )
    result_type = plgpu.ShapeDtypeStruct((size,), matrix.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, ptx.SCALAR), return_type=result_type)
    def load(_: Any, source: ir.Value, row: Any) -> Any:
        word_type = ir.IntegerType.get_signless(word_bits)
        offset = (ptx.get_thread_in_warpgroup() * word_count).registers.item()
        address = utils.getelementptr(utils.memref_ptr(source), [offset], word_type)
        # As a pure instruction, it could be moved down to its first use.
        results = utils.inline_ptx(
            instructions,
            *(address, row.registers.item()),
            result_types=[word_type] * word_count,
            has_side_effects=True,
        )
        packed = vector.from_elements(ir.VectorType.get((word_count,), word_type), list(results))
        element = ir.MemRefType(source.type).element_type
        values = vector.bitcast(ir.VectorType.get((size // WARPGROUP_SIZE,), element), packed)
        return ptx.make_fragment([values], result_type)

    return load(matrix.at[row, pl.ds(start, size)], row)


def scatter_elements(target: Ref, indices: Array, values: Array, layout: Any) -> None:
    """`target[indices] = values`, in GMEM. The index -1 is skipped."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, target: ir.Value, indices: Any, values: Any) -> None:
        for registers in zip(indices.registers.flat, values.registers.flat, strict=True):
            index, value = map(_extract_scalar, registers)
            utils.inline_ptx(
                "{ .reg .pred valid; setp.ge.s32 valid, $1, 0; @valid st.global.b32 [$0], $2; }",
                *(ptx.get_word_address(target, index), index, value),
            )

    store(target, indices, plgpu.layout_cast(values, layout))


def store_in_bounds(matrix: Ref, rows: Array, columns: Array, values: Array, layout: Any) -> None:
    """`matrix[rows, columns] = values` in GMEM. It skips indices past the end.

    Each vector of `layout` must be consecutive columns, and its length divide the matrix's width.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout, layout))
    def store(_: Any, target: ir.Value, *arrays: Any) -> None:
        element, (row_count, width) = ir.MemRefType(target.type).element_type, matrix.shape
        for row, column, value in zip(*(array.registers.flat for array in arrays), strict=True):
            row, column = _extract_scalar(row), _extract_scalar(column)
            bits = utils.bitwidth(value.type)
            utils.inline_ptx(
                f"{{ .reg .pred valid; setp.lt.u32 valid, $1, {row_count};"
                f"setp.lt.and.u32 valid, $2, {width}, valid; @valid st.global.b{bits} [$0], $3; }}",
                _get_element_address(target, row, column, element),
                *(row, column, utils.bitcast(value, ir.IntegerType.get_signless(bits))),
            )

    store(matrix, rows, columns, values)


def add_to_counters(counters: Ref, indices: Array, layout: Any) -> None:
    """Atomic `counters[index]++` in SMEM, for each of `indices`. The index -1 is skipped."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def increment(_: Any, counters: ir.Value, indices: Any) -> None:
        for index in map(_extract_scalar, indices.registers.flat):
            utils.inline_ptx(
                "{ .reg .pred valid; setp.ge.s32 valid, $1, 0;@valid red.shared.add.u32 [$0], 1; }",
                *(ptx.get_word_address(counters, index), index),
            )

    increment(counters, indices)


def _get_element_address(
    matrix: ir.Value, row: ir.Value, column: ir.Value, element: ir.Type
) -> ir.Value:
    i64, width = ir.IntegerType.get_signless(64), ir.MemRefType(matrix.type).shape[1]
    row_start = arith.muli(arith.extui(i64, row), utils.c(width, i64))
    index = arith.addi(row_start, arith.extui(i64, column))
    return utils.getelementptr(utils.memref_ptr(matrix), [index], element)


def _extract_scalar(register: ir.Value) -> ir.Value:
    return vector.extract(register, [], [0])
