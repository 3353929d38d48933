"""The grouped matmul and its gradients, for groups of any size.

The mainloop needs aligned groups. The aligned layout is virtual: loads gather from the actual
rows, and stores scatter to them.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref, pad_to, round_up
from pallas_kernels.interface.group_offsets import (
    GROUP_ALIGNMENT,
    TILE_M,
    WEIGHT_ROW_ALIGNMENT,
    GroupOffsets,
)
from pallas_kernels.sm90.gemm.epilogue import Epilogue, OutputFragment
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm.fprop_dgrad import GemmOperands, run_grouped_gemm
from pallas_kernels.sm90.grouped_gemm.wgrad import compute_wgrad
from pallas_kernels.sm90.instructions import gather_copy
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS


@functools.partial(jax.jit, static_argnames="transpose_weights")
def grouped_matmul(
    rows: Array, weights: Array, group_sizes: Array, *, transpose_weights: bool = False
) -> Array:
    """Multiplies each group of `rows [R, D]` by its matrix of `weights [E, D, N]`.

    With `transpose_weights` they are `[E, N, D]`. Rows beyond the last group give zero.
    """
    width = weights.shape[1 if transpose_weights else 2]
    padding_rows = len(rows) - group_sizes.sum(keepdims=True)
    groups, row_indices = align_groups(jnp.concatenate([group_sizes, padding_rows]), len(rows))

    def make_epilogue(row_indices: Ref, output: Ref, fragment: OutputFragment) -> Epilogue:
        targets = gather_copy.load_row_indices(row_indices, fragment.rows.start)

        def store(buffer: Ref, offset: int) -> None:
            column = fragment.tile.column + offset
            in_bounds = fragment.is_valid & (column < output.shape[1])
            pl.when(in_bounds)(lambda: gather_copy.scatter_rows(buffer, output, targets, column))

        return lambda interleaver: fragment.store_subtiles(interleaver, store)

    b = pad_to(weights, *_align_weight_shape(*weights.shape[1:]))
    gemm = GemmOperands(_gather_padded(rows, row_indices), (b,), rows.dtype, transpose_weights)
    shape = jax.ShapeDtypeStruct((len(rows), gemm.output_shape[1]), rows.dtype)
    output = run_grouped_gemm("grouped_matmul", groups, [gemm], make_epilogue, row_indices, shape)
    return output[:, :width]


@jax.jit
def grouped_matmul_wgrad(rows: Array, cotangents: Array, group_sizes: Array) -> Array:
    """For each group, its `rows [R, D]` transposed times its `cotangents [R, N]`: `[E, D, N]`."""
    groups, row_indices = align_groups(group_sizes, len(rows))
    a, b = (_gather_padded(matrix, row_indices) for matrix in (rows, cotangents))
    shape = _align_weight_shape(rows.shape[1], cotangents.shape[1])
    [gradients] = compute_wgrad("grouped_matmul_wgrad", groups, a, [b], shape)
    return gradients[:, : rows.shape[1], : cotangents.shape[1]]


def align_groups(
    sizes: Array, row_count: int, alignment: int = GROUP_ALIGNMENT, tile_m: int = TILE_M
) -> tuple[GroupOffsets, Array]:
    """The groups padded to `alignment`, and the actual index of each padded row, or -1."""
    padded_count = (row_count // alignment + len(sizes)) * alignment
    groups = GroupOffsets.from_sizes(pl.cdiv(sizes, alignment) * alignment, padded_count, tile_m)
    padded_rows = jnp.arange(padded_count).reshape(-1, alignment)
    group = (padded_rows[:, :1] >= groups.row_offsets[1:-1]).sum(1, keepdims=True)
    row_in_group = padded_rows - groups.row_offsets[group]
    indices = (jnp.cumsum(sizes) - sizes)[group] + row_in_group
    return groups, jnp.where(row_in_group < sizes[group], indices, -1).astype(jnp.int32).ravel()


def _gather_padded(matrix: Array, row_indices: Array) -> Gathered:
    return Gathered(pad_to(matrix, round_up(matrix.shape[1], SWIZZLE_ELEMENTS)), row_indices)


def _align_weight_shape(row_count: int, width: int) -> tuple[int, int]:
    return round_up(row_count, WEIGHT_ROW_ALIGNMENT), round_up(width, SWIZZLE_ELEMENTS)
