"""Stores from registers that Pallas cannot express."""

from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.instructions.fragment_layouts import WGMMA


def store_transposed(values: Array, smem: Ref, column: int, warp_stride: int) -> None:
    """`smem[n, column + w * warp_stride + m] = values[16 * w + m, n]`, for a 16-bit accumulator."""
    pitch = smem.shape[1] // 8  # in 16-byte vectors

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()))
    def store(_: Any, values: Any, smem: ir.Value) -> None:
        thread, i32 = ptx.get_thread_in_warpgroup(), ir.IntegerType.get_signless(32)
        row = (thread & 7) + ((thread >> 1) & 8)
        vector = row * pitch + (thread >> 5) * (warp_stride // 8) + ((thread >> 3) & 1)
        for i, registers in enumerate(np.reshape(values.registers, (-1, 4))):
            utils.inline_ptx(
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};",
                ptx.get_vector_address(smem, vector + (16 * i * pitch + column // 8)),
                *(utils.bitcast(register, i32) for register in registers),
                convergent=True,
            )

    store(values, smem)


def store_strided(values: Array, target: Ref, layout: Any) -> None:
    """`target[...] = values`, where Pallas refuses partial sectors or possible bank conflicts."""

    @plgpu.inline_mgpu(arg_types=(layout, plgpu.RefType()))
    def store(_: Any, values: Any, target: ir.Value) -> None:
        values.store_untiled(target, optimized=False)

    store(values, target)
