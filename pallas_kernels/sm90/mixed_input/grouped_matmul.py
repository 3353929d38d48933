"""The grouped matmul by quantized weights, for groups of any size."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.launch import pad_to, round_up
from pallas_kernels.dispatch.dispatch_combine import combine
from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.interface.mixed_tiling import ROW_ALIGNMENT, choose_tile_m
from pallas_kernels.interface.mlp_operands import AssignmentMap
from pallas_kernels.interface.quantization import Quantized
from pallas_kernels.sm90.grouped_gemm.grouped_matmul import align_groups
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, interleave_columns
from pallas_kernels.sm90.mixed_input.epilogue import store_blocks
from pallas_kernels.sm90.mixed_input.grouped_gemm import run_mixed_gemm
from pallas_kernels.sm90.mixed_input.spec import Term
from pallas_kernels.sm90.mixed_input.weight_tiles import describe_weight


@functools.partial(jax.jit, static_argnames="transpose_weights")
def multiply_quantized(
    rows: Array, weights: Quantized, group_sizes: Array, *, transpose_weights: bool
) -> Array:
    """`rows [R, N]` times `weights [E, N, K]`, or with `transpose_weights`, `rows [R, K]`."""
    tile_m = choose_tile_m(
        len(rows) / len(group_sizes), ROW_ALIGNMENT, weights, not transpose_weights
    )
    groups, row_indices = align_groups(group_sizes, len(rows), ROW_ALIGNMENT, tile_m)
    assignments = AssignmentMap(
        groups, _find_aligned_rows(groups, group_sizes, len(rows)), row_indices
    )
    rows = pad_to(rows, round_up(rows.shape[1], MMA_M))
    if transpose_weights:
        rows = interleave_columns(rows, describe_weight(weights, False).values_per_half)
    width = weights.shape[1 if transpose_weights else 2]
    output = run_mixed_gemm(
        "mixed_grouped_matmul",
        assignments,
        tile_m,
        [Term(rows, (weights,))],
        None,
        store_blocks,
        jax.ShapeDtypeStruct((len(row_indices), round_up(width, MMA_M)), rows.dtype),
        gathers_tokens=True,
        transposed=not transpose_weights,
    )
    return combine(output, assignments.pair_rows)[:, :width]


def _find_aligned_rows(groups: GroupOffsets, sizes: Array, row_count: int) -> Array:
    """`[R, 1]`: each row's index among the aligned rows, or -1 if it is in no group."""
    rows, ends = jnp.arange(row_count)[:, None], jnp.cumsum(sizes)
    paddings = jnp.diff(groups.row_offsets) - sizes
    aligned = rows + jnp.where(rows >= ends, paddings, 0).sum(1, keepdims=True)
    return jnp.where(rows < ends[-1], aligned, -1)
