"""Divides a device's assignments into rounds, so that no buffer overflows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.dispatcher.buffer_sizes import BufferCapacity
from jmoe.parallel.sharding.mesh import MeshAxes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DispatchCursor:
    """For each destination, an offset into this device's tokens. Leading axes are batch axes.

    Attributes:
        destinations: int32 `[..., N, K]`, each assignment's destination, or -1.
        offsets: int32 `[..., P]`, the index of each destination's first unprocessed token.
        axes: the mesh axes whose devices must run the same number of rounds.
    """

    destinations: jax.Array
    offsets: jax.Array
    axes: MeshAxes = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, destinations: jax.Array, destination_count: int, axes: MeshAxes
    ) -> "DispatchCursor":
        """A cursor at the start of `destinations [N, K]`."""
        return cls(destinations, jnp.zeros(destination_count, jnp.int32), axes)

    def advance(self, capacity: BufferCapacity) -> tuple[jax.Array, "DispatchCursor"]:
        """Returns the mask `[..., N, K]` of the next round's assignments, and the next cursor."""
        one_hot = self.destinations[..., None] == jnp.arange(self.offsets.shape[-1])
        is_pending = jnp.arange(self.destinations.shape[-2])[:, None] >= self.offsets[..., None, :]
        counts = jnp.where(is_pending, one_hot.sum(axis=-2, dtype=jnp.int32), 0)
        fits = (counts > 0).cumsum(-2) <= capacity.token_count
        fits &= counts.cumsum(-2) <= capacity.assignment_count
        mask = (one_hot & (is_pending & fits)[..., None, :]).any(axis=-1)
        return mask, dataclasses.replace(self, offsets=fits.sum(axis=-2, dtype=jnp.int32))

    def is_unfinished(self) -> jax.Array:
        """Whether any device has unprocessed assignments."""
        return lax.pmin(self.offsets.min(), self.axes) < self.destinations.shape[-2]
