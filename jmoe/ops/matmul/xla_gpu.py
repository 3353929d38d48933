"""The portable grouped matmul for a GPU: it gathers packed rows into a `PaddedLayout` and back.

A GPU synchronizes with the host at each iteration of a loop with a dynamic trip count, so the loops
of `xla` run only if there are fewer rows than groups. Most kernels are then unused.
"""

import jax

from jmoe.ops.common.arrays import take_rows
from jmoe.ops.matmul import padded, xla
from jmoe.ops.matmul.padded_layout import PaddedLayout


def grouped_matmul(
    rows: jax.Array, kernels: jax.Array, group_sizes: jax.Array, *, transpose_weights: bool
) -> jax.Array:
    """As `xla.grouped_matmul`, for operands that are not empty."""
    if len(rows) < len(group_sizes):
        return xla.grouped_matmul(rows, kernels, group_sizes, transpose_weights=transpose_weights)
    layout = PaddedLayout(group_sizes, len(rows))
    row_map = layout.make_row_map()
    rows = take_rows(rows, row_map.row_pairs)
    out = padded.grouped_matmul(rows, kernels, layout, transpose_weights=transpose_weights)
    return take_rows(out, row_map.pair_rows[:, 0])


def grouped_matmul_wgrad(
    rows: jax.Array, cotangents: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """As `xla.grouped_matmul_wgrad`, for operands that are not empty."""
    if len(rows) < len(group_sizes):
        return xla.grouped_matmul_wgrad(rows, cotangents, group_sizes)
    layout = PaddedLayout(group_sizes, len(rows))
    sources = layout.make_row_map().row_pairs
    return padded.grouped_matmul_wgrad(
        take_rows(rows, sources), take_rows(cotangents, sources), layout
    )
