"""Loads an M-major FP8 A operand into registers, since WGMMA reads only K-major FP8 from SMEM.

`ldmatrix` transposes byte pairs, and `prmt` separates them. A thread gets two adjacent rows where
WGMMA expects them eight apart, so the result's rows are permuted: see `restore_row_order`.
"""

from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.instructions.memory import get_swizzle_transforms

# Threads 2 and 3 of each quad get their two halves swapped, which avoids bank conflicts.
_LOAD = """{ .reg .pred swapped; .reg .b32 t, even, odd, a, b, c, d;
ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {a, b, c, d}, [$4];
mov.u32 t, %tid.x; and.b32 t, t, 2; setp.ne.u32 swapped, t, 0;
selp.b32 even, 0x2064, 0x6420, swapped; selp.b32 odd, 0x3175, 0x7531, swapped;
prmt.b32 $0, a, b, even; prmt.b32 $1, a, b, odd; prmt.b32 $2, c, d, even; prmt.b32 $3, c, d, odd;
}"""
_SHUFFLE = """{ .reg .pred low, odd; .reg .b32 t, a, b;
mov.u32 t, %laneid; setp.lt.u32 low, t, 16; and.b32 t, t, 4; setp.ne.u32 odd, t, 0;
selp.b32 a, $2, $3, low; selp.b32 b, $3, $2, low; xor.b32 t, $4, 16;
shfl.sync.idx.b32 a, a, $4, 31, -1; shfl.sync.idx.b32 b, b, t, 31, -1;
selp.b32 $0, b, a, odd; selp.b32 $1, a, b, odd;
}"""


def load_transposed(smem: Ref) -> Array:
    """The transpose of the 128 rows of 64 bytes that `gather_copy.start_gather` put in `smem`."""
    result_type = plgpu.ShapeDtypeStruct(smem.shape, smem.dtype, plgpu.Layout.WGMMA_8BIT)
    smem_type = plgpu.RefType(get_swizzle_transforms(smem.dtype))

    @plgpu.inline_mgpu(arg_types=(smem_type,), return_type=result_type)
    def load(_: Any, smem: ir.Value) -> Any:
        thread = ptx.get_thread_in_warpgroup()
        swapped = ((thread >> 3) ^ (thread >> 2)) & 1
        k = (thread & 16) + (thread & 6) * 2 + swapped * 2 + (thread & 1)
        row, column = (k >> 3) * 4 + (k & 3), (k & 4) + (thread >> 5)
        first_vector, words = row * 8 + (column ^ (row & 7)), []
        for quarter in range(4):
            address = ptx.get_vector_address(smem, first_vector + quarter * 128)
            words += ptx.emit_words(_LOAD, address, result_count=4)
        vector_type = ir.VectorType.get((4,), ir.MemRefType(smem.type).element_type)
        return ptx.make_fragment([utils.bitcast(word, vector_type) for word in words], result_type)

    return load(smem)


def restore_row_order(values: Array) -> Array:
    """Undoes the row permutation of `load_transposed`, in a GEMM's 16-bit result."""
    result_type = plgpu.ShapeDtypeStruct(values.shape, values.dtype, plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result_type)
    def shuffle(_: Any, values: mgpu.FragmentedArray) -> Any:
        thread, i32 = ptx.get_thread_in_warpgroup(), ir.IntegerType.get_signless(32)
        source_lane = (thread & 4) * 4 + ((thread & 24) >> 1) + (thread & 3)
        registers = []
        for pair in np.reshape(values.registers, (-1, 2)):
            words = [utils.bitcast(register, i32) for register in pair]
            words = ptx.emit_words(_SHUFFLE, *words, source_lane.registers.item(), result_count=2)
            registers += [utils.bitcast(word, pair[0].type) for word in words]
        return ptx.make_fragment(registers, result_type)

    return shuffle(values)
