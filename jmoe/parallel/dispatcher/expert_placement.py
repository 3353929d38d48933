"""Decides which experts to replicate on which devices, and which replica gets each assignment.

P devices each own L experts, and have R slots for replicas of others. Device d's L + R experts have
the physical ids from d * (L + R) on. Replicas stay within a group of G consecutive devices.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.core.primitive import cast_to_varying
from jmoe.routing.ranking import NO_EXPERT, count_per_expert

SINKHORN_ITERATIONS = 10
GOLDEN_RATIO_HASH = 0x9E3779B9  # 2**32 over the golden ratio: its multiples are evenly spread.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertPlacement:
    """The replicas of one call. Entry `[d, l, g]` is for device d's expert l on its group's g-th.

    Attributes:
        loads: int32 `[P, L, G]`, the number of the expert's assignments that go there.
        slots: int32 `[P, L, G]`, the slot of the expert's replica there, or -1.
        slot_count: R.
    """

    loads: jax.Array
    slots: jax.Array
    slot_count: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(cls, counts: jax.Array, group_size: int, slot_count: int) -> "ExpertPlacement":
        """Balances `counts [P, L]`, each expert's assignments from all devices.

        Every device must reach the same placement, so the arithmetic is in integers.
        """
        counts = counts.reshape(-1, group_size, counts.shape[1])
        kept, moved = jax.vmap(lambda counts: _balance_group(counts, slot_count))(counts)
        has_replica = lax.collapse(moved, 1, 3) > 0
        slots = jnp.where(has_replica, has_replica.cumsum(1, dtype=jnp.int32) - 1, -1)
        is_owner = jnp.eye(group_size, dtype=bool)[:, None]
        loads = lax.collapse(jnp.where(is_owner, kept[..., None], moved), 0, 2)
        return cls(loads, slots.reshape(loads.shape), slot_count)

    def assign_replicas(self, expert_ids: jax.Array) -> jax.Array:
        """Converts one device's `expert_ids [N, K]` to physical ids. -1 stays."""
        device_count, owned_count, _ = self.loads.shape
        fractions = self._compute_fractions(
            count_per_expert(expert_ids, device_count * owned_count)
        )
        thresholds = lax.collapse(fractions, 0, 2).cumsum(-1)[:, :-1]
        hashes = jnp.arange(len(expert_ids), dtype=jnp.uint32) * jnp.uint32(GOLDEN_RATIO_HASH)
        quantiles = hashes.astype(jnp.float32)[:, None, None] / 2.0**32
        members = (quantiles >= thresholds[expert_ids]).sum(-1, dtype=jnp.int32)
        physical_ids = lax.collapse(self._get_physical_ids(), 0, 2)[expert_ids, members]
        return jnp.where(expert_ids == NO_EXPERT, NO_EXPERT, physical_ids)

    def _compute_fractions(self, local_counts: jax.Array) -> jax.Array:
        """`[P, L, G]`: how this device divides each expert's assignments.

        Send buffers overflow by what one device sends, and its tokens may differ from the average.
        So `loads` are rescaled until this device's own assignments are balanced.
        """
        _, owned_count, group_size = self.loads.shape
        loads = self.loads.reshape(-1, group_size * owned_count, group_size).astype(jnp.float32)
        counts = local_counts.reshape(*loads.shape[:2], 1).astype(jnp.float32)

        def normalize(loads: jax.Array) -> jax.Array:
            totals = loads.sum(-1, keepdims=True)
            return loads / jnp.where(totals > 0, totals, 1)

        def rescale(_: int, fractions: jax.Array) -> jax.Array:
            return normalize(fractions / (1 + (counts * fractions).sum(1, keepdims=True)))

        loads, counts = cast_to_varying((loads, counts))
        fractions = lax.fori_loop(0, SINKHORN_ITERATIONS, rescale, normalize(loads))
        return fractions.reshape(self.loads.shape)

    def _get_physical_ids(self) -> jax.Array:
        """`[P, L, G]`. Where there is no replica it is the owner's id, so every entry is valid."""
        _, owned_count, group_size = self.loads.shape
        owner, index, member = jnp.indices(self.loads.shape, jnp.int32, sparse=True)
        stride, device = owned_count + self.slot_count, owner - owner % group_size + member
        replica_ids = device * stride + owned_count + self.slots
        return jnp.where(self.slots >= 0, replica_ids, owner * stride + index)


def _balance_group(counts: jax.Array, slot_count: int) -> tuple[jax.Array, jax.Array]:
    """Splits `counts [G, L]` into what each owner keeps, `[G, L]`, and moves, `[G, L, G]`.

    Each step moves the largest expert of the most loaded device to the least loaded device that has
    a free slot, until that one reaches the mean. So no device gets an expert twice, or its own.
    """
    group_size, owned_count = counts.shape
    mean_load = -(-counts.sum(dtype=jnp.int32) // group_size)
    devices, indices = jnp.arange(group_size), jnp.arange(owned_count)

    def fill_slot(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        kept, moved = state
        loads = kept.sum(1, dtype=jnp.int32) + moved.sum((0, 1), dtype=jnp.int32)
        deficits = jnp.where((moved > 0).sum((0, 1)) < slot_count, mean_load - loads, 0)
        candidates = jnp.where(loads.max() > mean_load, kept[loads.argmax()], 0)
        amount = jnp.clip(deficits.max(), 0, candidates.max())
        removed = amount * jnp.outer(devices == loads.argmax(), indices == candidates.argmax())
        return kept - removed, moved + removed[..., None] * (devices == deficits.argmax())

    state = cast_to_varying((counts, jnp.zeros((*counts.shape, group_size), jnp.int32)))
    return lax.fori_loop(0, group_size * slot_count, fill_slot, state)
