"""Rotary position embeddings on accumulator fragments, for epilogues."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.sm90.instructions.fragment_layouts import broadcast_per_row, load_per_column

_TWO_PI_HIGH = 6.28125  # It has 8 significant bits, so its multiples are exact.
_TWO_PI_LOW = 2 * math.pi - _TWO_PI_HIGH


class Rotation(NamedTuple):
    """Refs inside a kernel."""

    positions: Array  # float32 [1, R]
    frequencies: Array  # float32 [head_dim / 2]

    def invert(self) -> "Rotation":
        return Rotation(self.positions, -self.frequencies)

    def apply(self, values: Array, positions: Array) -> Array:
        """Rotates the halves of each head of `values [MMA_M, n * head_dim]`, in their dtype."""
        half = self.frequencies.shape[0]
        angles = broadcast_per_row(positions, half) * load_per_column(self.frequencies, 0, half)
        # The GPU's approximate sine is accurate only near zero.
        turns = jnp.round(angles * (0.5 / math.pi))
        angles = angles - turns * _TWO_PI_HIGH - turns * _TWO_PI_LOW
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        halves = []
        for start in range(0, values.shape[1], 2 * half):
            a, b = (values[:, i : i + half].astype(jnp.float32) for i in (start, start + half))
            halves += [a * cos - b * sin, a * sin + b * cos]
        return jnp.concatenate([x.astype(values.dtype) for x in halves], axis=1)
