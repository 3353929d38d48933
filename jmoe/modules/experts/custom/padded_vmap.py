"""Pads each expert's rows to whole blocks of one static size, so that `vmap` can run them."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.core.backend import Implementation
from jmoe.modules.experts.custom.gradient_masking import (
    find_last_active,
    mask_gradient,
    replace_inactive,
)
from jmoe.ops.common.arrays import get_accumulator_dtype
from jmoe.ops.dispatch.api import dispatch_to_rows
from jmoe.routing.permutation import Permutation
from jmoe.routing.row_map import RowMap
from jmoe.routing.slots import route

PyTree = Any


@dataclasses.dataclass(frozen=True)
class PaddedBlocks:
    """A row buffer that is divided into blocks, each of which belongs to one expert.

    Attributes:
        row_map: the row of each assignment.
        block_size: the number of rows in a block.
        block_experts: int32, each block's expert, ascending. None if block e is expert e's.
    """

    row_map: RowMap
    block_size: int
    block_experts: Array | None

    @classmethod
    def from_expert_ids(cls, expert_ids: Array, num_experts: int, capacity: int | None) -> Self:
        """Fits `expert_ids [T, K]`, however skewed, into at most twice T * K rows.

        If E blocks of `capacity` rows fit that bound, each expert gets one. Otherwise the block
        size is the mean row count of an expert, and each expert gets as many blocks as it needs.
        """
        if capacity is not None and cls.is_one_per_expert(expert_ids.size, num_experts, capacity):
            routing = route(expert_ids, jnp.ones(expert_ids.shape), num_experts, capacity=capacity)
            return cls(routing.row_map, capacity, None)
        block_size, num_rows = _compute_block_sizes(expert_ids.size, num_experts)
        order = Permutation.from_indices(expert_ids, num_experts, num_rows, alignment=block_size)
        block_experts = expert_ids.ravel()[_find_first_assignments(order.row_map, block_size)]
        return cls(order.row_map, block_size, jnp.maximum(block_experts, 0))

    @staticmethod
    def is_one_per_expert(assignment_count: int, num_experts: int, capacity: int | None) -> bool:
        """Whether `from_expert_ids` gives each expert one block, so that no weights are copied."""
        _, num_rows = _compute_block_sizes(assignment_count, num_experts)
        return capacity is not None and num_experts * capacity <= num_rows

    def dispatch(self, x: PyTree, implementation: Implementation) -> PyTree:
        """Maps tokens `[T, *rest]` to `[blocks, block_size, *rest]`.

        A padding row repeats its block's first token, with no gradient. On zeros or on another
        expert's token, an expert such as `x / norm(x)` could compute NaN weight gradients.
        """
        padding = _find_first_assignments(self.row_map, self.block_size).repeat(self.block_size)
        assignments = jnp.where(self.row_map.row_pairs >= 0, self.row_map.row_pairs, padding)
        sources = assignments // self.row_map.pair_rows.shape[-1]

        def dispatch_leaf(leaf: Array) -> Array:
            if jnp.issubdtype(leaf.dtype, jnp.floating):
                rows = _gather_float_rows(leaf, sources, self.row_map, implementation)
            else:
                rows = leaf[sources]
            return rows.reshape(len(rows) // self.block_size, self.block_size, *leaf.shape[1:])

        return jax.tree.map(dispatch_leaf, x)

    def gather_weights(self, per_expert: PyTree, has_shared_gradient: bool = False) -> PyTree:
        """Maps `[E, *rest]` to `[blocks, *rest]`. An empty block's gradient is zero, not NaN.

        With `has_shared_gradient`, it also uses the weights of the block whose token it repeats.
        """
        is_used = self.row_map.row_pairs[:: self.block_size] >= 0
        if (ids := self.block_experts) is None:
            return (replace_inactive if has_shared_gradient else mask_gradient)(is_used, per_expert)

        def gather_leaf(leaf: Array) -> Array:
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            return _broadcast_weights(leaf, ids) if is_float else leaf[ids]

        return mask_gradient(is_used, jax.tree.map(gather_leaf, per_expert))


def _compute_block_sizes(assignment_count: int, num_experts: int) -> tuple[int, int]:
    """Returns the mean row count of an expert, and the buffer size for any routing with it."""
    block_size = -(-assignment_count // num_experts)
    max_padding = min(num_experts, assignment_count) * (block_size - 1)
    return block_size, (assignment_count + max_padding) // block_size * block_size


def _find_first_assignments(row_map: RowMap, block_size: int) -> Array:
    """Each block's first assignment. An empty block repeats that of the last non-empty block."""
    first_entries = row_map.row_pairs[::block_size]
    last = find_last_active(first_entries >= 0)
    return jnp.where(first_entries >= 0, first_entries, jnp.maximum(first_entries[last], 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _gather_float_rows(
    x: Array, sources: Array, row_map: RowMap, implementation: Implementation
) -> Array:
    rows = x.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(row_map.row_pairs.max() >= 0, rows, 1)  # Unrouted tokens may hold NaN.


@_gather_float_rows.defjvp
def _gather_float_rows_jvp(
    implementation: Implementation, primals: tuple[Array, Array, RowMap], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    tangent = dispatch_to_rows(tangents[0], primals[2], implementation)
    return _gather_float_rows(*primals, implementation), tangent


@jax.custom_jvp
def _broadcast_weights(per_expert: Array, block_experts: Array) -> Array:
    return jnp.asarray(per_expert)[block_experts]


@_broadcast_weights.defjvp
def _broadcast_weights_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # A gather transposes to a scatter-add, which is deterministic only on a CPU.
    copies = jax.lax.platform_dependent(
        tangents[0], primals[1], cpu=_broadcast_by_gather, default=_broadcast_by_scan
    )
    return _broadcast_weights(*primals), copies


def _broadcast_by_gather(tangent: Array, block_experts: Array) -> Array:
    return tangent.astype(get_accumulator_dtype(tangent.dtype))[block_experts].astype(tangent.dtype)


def _broadcast_by_scan(tangent: Array, block_experts: Array) -> Array:
    """Carries each expert's tangent along its blocks. The transpose is a segmented sum."""
    is_first = jnp.diff(block_experts, prepend=-1) > 0
    sources = jnp.where(is_first, block_experts, len(tangent) + jnp.arange(len(block_experts)))
    first_entries = tangent.at[sources].get(mode="fill", fill_value=0, unique_indices=True)
    carry_dtype = get_accumulator_dtype(tangent.dtype)

    def select_carry(carry: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        carry = jnp.where(block[0], block[1].astype(carry_dtype), carry)
        return carry, carry.astype(tangent.dtype)

    initial = jnp.zeros_like(first_entries[0], carry_dtype)
    return jax.lax.scan(select_carry, initial, (is_first, first_entries))[1]
