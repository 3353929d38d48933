"""How a cluster divides an output tile: four M slices of `MMA_M` rows, one for each consumer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.sm90.instructions.cluster import CLUSTER_SIZE, CTA_AXIS
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.instructions.memory import SWIZZLE_ELEMENTS

CONSUMER_COUNT = 2  # consumer warpgroups in a CTA
M_SLICES = CLUSTER_SIZE * CONSUMER_COUNT
MAX_TILE_N = 256


class WorkTile(NamedTuple):
    """An output tile. The mainloop reads the first two fields; loads and epilogues use the rest."""

    valid_m_slices: Array  # It may exceed `M_SLICES`.
    k_iterations: Array
    group: Array
    row: Array
    column: Array

    def get_first_row(self, m_slice: Array) -> Array:
        """An out-of-bounds `m_slice` gets the rows of slice 0, which are safe to load."""
        return self.row + jnp.where(m_slice < self.valid_m_slices, m_slice * MMA_M, 0)


def get_m_slice(consumer: Array | int) -> Array:
    """The M slice of this CTA's `consumer`. CTAs alternate, so both work on a tile of two."""
    return consumer * CLUSTER_SIZE + lax.axis_index(CTA_AXIS)


def choose_tile_n(n: int, b_count: int = 1, multiple: int = SWIZZLE_ELEMENTS) -> int:
    """The fastest `tile_n` for `n` columns, with a tile's overhead modeled as 64 more columns."""
    candidates = range(MAX_TILE_N // b_count, 0, -multiple)
    return min(candidates, key=lambda tile_n: pl.cdiv(n, tile_n) * (tile_n + 64))
