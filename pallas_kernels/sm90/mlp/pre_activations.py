"""Saves the pre-activations in the accumulator's fragment layout, so that accesses coalesce.

An `[R, H]` matrix is stored as `[R / MMA_M, H / ATOM_N, MMA_M, ATOM_N]`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref
from pallas_kernels.sm90.gemm.epilogue import OutputFragment
from pallas_kernels.sm90.instructions import memory
from pallas_kernels.sm90.instructions.fragment_layouts import ATOM_N, MMA_M, WGMMA


def get_shapes(count: int, shape: tuple[int, int], dtype: Any) -> tuple[Any, ...]:
    stored_shape = shape[0] // MMA_M, shape[1] // ATOM_N, MMA_M, ATOM_N
    return (jax.ShapeDtypeStruct(stored_shape, dtype),) * count


def store_columns(
    values: list[Array], saved: Sequence[Ref], fragment: OutputFragment, offset: int
) -> None:
    """Stores two atoms of each matrix, which start at column `offset` of the tile."""
    m, n = _get_atom_index(fragment, offset)

    @pl.when(fragment.is_valid & (n < saved[0].shape[1]))
    def _() -> None:
        for value, atoms in zip(values, saved, strict=True):
            atoms[m, n], atoms[m, n + 1] = value[:, :ATOM_N], value[:, ATOM_N:]


def load_columns(saved: Sequence[Ref], fragment: OutputFragment, offset: int) -> list[Array]:
    m, n = _get_atom_index(fragment, offset)
    m = lax.optimization_barrier(m)  # Or its addresses would stay in registers, and spill.
    n = jnp.minimum(n, saved[0].shape[1] - 2)  # Out of bounds, the accumulator is zero.

    def load_atom(atoms: Ref, i: int) -> Array:
        return plgpu.load(atoms.at[m, n + i], layout=WGMMA, optimized=False)

    return [jnp.concatenate([load_atom(atoms, 0), load_atom(atoms, 1)], 1) for atoms in saved]


def prefetch_columns(
    saved: Sequence[Ref], fragment: OutputFragment, offset: int, width: int
) -> None:
    m, n = _get_atom_index(fragment, offset)
    n = jnp.minimum(n, saved[0].shape[1] - width // ATOM_N)
    for atoms in saved:
        memory.prefetch_to_l2(atoms.at[m, pl.ds(n, width // ATOM_N)])


def _get_atom_index(fragment: OutputFragment, offset: int) -> tuple[Array, Array]:
    row, column = fragment.rows.start, fragment.tile.column + offset
    return lax.div(row, MMA_M), lax.div(column, ATOM_N)
