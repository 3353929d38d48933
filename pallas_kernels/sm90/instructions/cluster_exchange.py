"""An all-to-all of accumulator rows within a cluster, through distributed shared memory."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import compat, ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.instructions.cluster import CTA_AXIS
from pallas_kernels.sm90.instructions.fragment_layouts import ATOM_N, WGMMA

CTA_COUNT = 8  # The accumulator's layout atom has this many rows, so a thread has one destination.


def exchange_rows(blocks: Sequence[Array], row_count: Array, received: Ref, barrier: Ref) -> None:
    """Sends row `r < row_count` of the float32 `hstack(blocks)` to CTA `r % 8`, and waits for all.

    The row from CTA `c` arrives in `received[r // 8 * 8 + c]`. Other rows are not written.
    """
    rank, width = lax.axis_index(CTA_AXIS), received.shape[1]
    owned_row_count = lax.div(row_count + (CTA_COUNT - 1) - rank, CTA_COUNT)
    argument_types = plgpu.RefType(), *[ptx.SCALAR] * 4, *[WGMMA] * len(blocks)

    @plgpu.inline_mgpu(arg_types=argument_types)
    def send(
        _: Any, received: ir.Value, barrier: Any, rank: Any, count: Any, size: Any, *blocks: Any
    ) -> None:
        utils.inline_ptx(
            "mbarrier.expect_tx.shared.b64 [$0], $1;",
            *(barrier.registers.item(), size.registers.item()),
            predicate=utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
        )
        thread, i64 = ptx.get_thread_in_warpgroup(), ir.IntegerType.get_signless(64)
        destination = (thread >> 2) & (CTA_COUNT - 1)
        registers = np.concatenate([block.registers.reshape(-1, 2) for block in blocks])
        for half, pairs in enumerate(registers.T):
            first_row = (thread >> 5) * 16 + half * CTA_COUNT
            index = (first_row + rank) * width + (thread & 3) * 2
            stores = "".join(
                "@$0 st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64"
                f" [to + {4 * ATOM_N * i}], ${4 + i}, [bar];"
                for i in range(len(pairs))
            )
            utils.inline_ptx(
                "{ .reg .b32 to, bar; mapa.shared::cluster.u32 to, $1, $3;"
                f"mapa.shared::cluster.u32 bar, $2, $3; {stores} }}",
                (first_row + destination < count).registers.item(),
                ptx.get_word_address(received, index.registers.item()),
                *(barrier.registers.item(), destination.registers.item()),
                *(utils.bitcast(pair, i64) for pair in pairs),
            )

    byte_count = owned_row_count * (CTA_COUNT * width * 4)
    address = compat.get_barrier_address(barrier, jnp.int32(0))
    send(received, address, rank, row_count, byte_count, *blocks)
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
