"""A multicast TMA load from weights whose rows are not a whole number of swizzled SMEM rows.

Pallas tiles the GMEM array as it tiles SMEM, so it rejects such a width. An untiled tensor map
gives the same SMEM layout, and loads zeros past the end of each row.
"""

from typing import Any

from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import compat, ptx
from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.instructions.cluster import CLUSTER_SIZE, CTA_AXIS
from pallas_kernels.sm90.instructions.memory import SWIZZLE_BYTES, get_swizzle_transforms


def start_multicast_load(
    weights: Ref, start: tuple[Array, Array, Array], smem: Ref, barriers: Ref, index: Array
) -> None:
    """Starts loading the tile of `weights [E, N, K]` at `start` into `smem`, in both CTAs.

    Each CTA loads half of the rows. `barriers[index]` then also waits for the whole tile.
    """
    (group, row, column), rank = start, lax.axis_index(CTA_AXIS)
    row_count, column_count = smem.shape
    box, byte_count = (1, row_count // CLUSTER_SIZE, column_count), row_count * SWIZZLE_BYTES
    smem_type = plgpu.RefType(get_swizzle_transforms(smem.dtype))

    @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, smem_type, *[ptx.SCALAR] * 5))
    def load(context: Any, weights: ir.Value, smem: ir.Value, vector: Any, *scalars: Any) -> None:
        view = mgpu.TransposeTransform((0, 1, 2))  # The identity.
        utils.inline_ptx(
            f"{{ .reg .b16 ctas; mov.b16 ctas, {2**CLUSTER_SIZE - 1};"
            f"@$0 mbarrier.expect_tx.shared.b64 [$6], {byte_count};"
            "@$0 cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [$2], [$1, {$3, $4, $5}], [$6], ctas; }",
            utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
            compat.get_tensor_map(context, weights, view, box, SWIZZLE_BYTES),
            ptx.get_vector_address(smem, vector),
            *(scalar.registers.item() for scalar in scalars),
        )

    first_vector = rank * (byte_count // CLUSTER_SIZE // 16)
    coordinates = column, row + rank * box[1], group  # Innermost first.
    load(weights, smem, first_vector, *coordinates, compat.get_barrier_address(barriers, index))
