"""Replicates the most loaded experts into other devices' replica slots, for one call.

The result is a layer with more experts and a balanced routing, which is dispatched as any other.
The copies are linear in the weights, so their transpose sums the replicas' gradients.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.core.backend import Implementation, relax_implementation
from jmoe.core.remat import keep_for_backward
from jmoe.ops.dispatch.api import dispatch_to_rows
from jmoe.parallel.dispatcher.all_to_all import group_by_host
from jmoe.parallel.dispatcher.expert_placement import ExpertPlacement
from jmoe.parallel.dispatcher.token_dispatcher import TokenDispatcher
from jmoe.routing.ranking import count_per_expert
from jmoe.routing.row_map import RowMap


@jax.named_scope("redundant_experts")
def replicate_experts(
    dispatcher: TokenDispatcher, expert_ids: jax.Array, weights: dict[str, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the physical `expert_ids [N, K]`, and `[L + R, ...]` for each weight `[L, ...]`."""
    axes, slot_count = dispatcher.expert_axes, dispatcher.strategy.redundant_experts
    groups = group_by_host(axes, dispatcher.strategy.devices_per_host)
    group_size = groups.shape[1]
    # Tensor-parallel devices compute each other's tokens, so they need the same placement.
    counts = lax.psum(
        count_per_expert(expert_ids, dispatcher.num_experts), axes + dispatcher.tensor_axes
    )
    placement = ExpertPlacement.create(counts.reshape(groups.size, -1), group_size, slot_count)

    group, member = jnp.divmod(lax.axis_index(axes), group_size)
    slots = placement.slots.reshape(*groups.shape, -1, group_size)[group]
    # Buffers have R rows for each device of the group.
    first_rows = np.arange(group_size, dtype=np.int32) * slot_count
    send_rows = jnp.where(slots[member] >= 0, first_rows + slots[member], -1)
    slot_indices = np.arange(slot_count, dtype=np.int32)
    is_filled = (slots[:, :, member, None] == slot_indices).any(axis=1)
    receive_map = RowMap.from_pair_rows(
        jnp.where(is_filled, slot_indices, -1).reshape(-1, 1), slot_count
    )

    def append_replicas(weight: jax.Array) -> jax.Array:
        sent = _copy_experts(weight, send_rows, group_size * slot_count, dispatcher.implementation)
        sent = sent.reshape(group_size, slot_count, *weight.shape[1:])
        received = lax.all_to_all(sent, axes, 0, 0, axis_index_groups=groups.tolist())
        replicas = dispatch_to_rows(lax.collapse(received, 0, 2), receive_map, "xla")
        return jnp.concatenate([weight, replicas])

    physical_ids = keep_for_backward(placement.assign_replicas(expert_ids))
    return physical_ids, jax.tree.map(append_replicas, weights)


def _copy_experts(
    weight: jax.Array, targets: jax.Array, target_count: int, implementation: Implementation
) -> jax.Array:
    """Copies expert l of `weight [L, ...]` to each index in `targets [L, G]` that is not -1.

    It is a dispatch of the matrices' rows, so the gradient is a combine and not an atomic scatter.
    """
    row_count = math.prod(weight.shape[1:-1])
    rows = targets[:, None] * row_count + jnp.arange(row_count, dtype=jnp.int32)[:, None]
    rows = lax.collapse(jnp.where(targets[:, None] >= 0, rows, -1), 0, 2)
    row_map = RowMap.from_pair_rows(rows, target_count * row_count)
    flat = weight.reshape(len(rows), math.prod(weight.shape[1:][-1:]))
    copies = dispatch_to_rows(flat, row_map, relax_implementation(implementation))
    return copies.reshape(target_count, *weight.shape[1:])
