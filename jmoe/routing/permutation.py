"""Sorts assignments by expert into consecutive rows, as a grouped matmul needs them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.core.eager import compile_eager_calls
from jmoe.routing.ranking import rank_assignments, sanitize_expert_ids
from jmoe.routing.row_map import RowMap, flatten_assignments, scatter_values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Permutation:
    """An order of assignments in a buffer of R rows: by expert, and by token within an expert.

    Attributes:
        row_map: the row of each assignment, and the assignment in each row. From a mask, K = E.
        group_sizes: int32 `[..., E]`, each expert's rows, alignment padding included. They sum
            to at most R.
        dropped: int32 `[...]`, the count of assignments past row R: those of the last experts.
    """

    row_map: RowMap
    group_sizes: jax.Array
    dropped: jax.Array

    @classmethod
    @compile_eager_calls
    def from_mask(
        cls, routing_map: ArrayLike, num_rows: int | None, *, alignment: int = 1
    ) -> "Permutation":
        """Sorts the assignments that `routing_map` selects. A token may have any number of them.

        Args:
            routing_map: booleans or integers `[..., T, E]`, non-zero where a token is routed to
                an expert. Leading axes are independent.
            num_rows: R, the exact row count, padding included. None is the worst case, in
                which every token is routed to every expert.
            alignment: each expert's rows are padded to a multiple of this.

        Example:
            >>> order = jmoe.Permutation.from_mask(jnp.array([[0, 1], [1, 1]]), num_rows=3)
            >>> order.group_sizes.tolist(), order.row_map.pair_rows.tolist()
            ([1, 2], [[-1, 1], [0, 2]])
        """
        routed = validation.as_booleans("routing_map", routing_map)
        validation.check_axes("routing_map", routed, "T", "E")
        num_tokens, num_experts = routed.shape[-2:]
        num_rows = _resolve_row_count(
            "routing_map", num_tokens * num_experts, num_experts, num_rows, alignment
        )
        ranks = jnp.where(routed, jnp.cumsum(routed, axis=-2, dtype=jnp.int32) - 1, -1)
        starts, sizes = _compute_group_layout(
            routed.sum(axis=-2, dtype=jnp.int32), num_rows, alignment
        )
        return cls._from_ranks(ranks, starts[..., None, :], sizes, num_rows)

    @classmethod
    @compile_eager_calls
    def from_indices(
        cls,
        expert_ids: ArrayLike,
        num_experts: int,
        num_rows: int | None = None,
        *,
        alignment: int = 1,
    ) -> "Permutation":
        """Sorts K assignments per token. Each duplicate of an expert id gets its own row.

        Args:
            expert_ids: integers `[..., T, K]`. An id outside `[0, E)` gets no row. Leading axes
                are independent.
            num_experts: E.
            num_rows: R, the exact row count, padding included. None is the worst case.
            alignment: each expert's rows are padded to a multiple of this.

        Example:
            >>> order = jmoe.Permutation.from_indices(jnp.array([[2], [0], [2]]), 3, alignment=2)
            >>> order.group_sizes.tolist(), order.row_map.row_pairs.tolist()
            ([2, 0, 2], [1, -1, 0, 2, -1, -1])
        """
        expert_ids = validation.as_integers("expert_ids", expert_ids)
        validation.check_axes("expert_ids", expert_ids, "T", "K")
        num_tokens, top_k = expert_ids.shape[-2:]
        num_rows = _resolve_row_count(
            "expert_ids", num_tokens * top_k, num_experts, num_rows, alignment
        )
        ids = flatten_assignments(sanitize_expert_ids(expert_ids, num_experts))
        ranks, counts = rank_assignments(ids, num_experts)
        starts, sizes = _compute_group_layout(counts, num_rows, alignment)
        group_starts = jnp.take_along_axis(starts, ids, axis=-1).reshape(expert_ids.shape)
        return cls._from_ranks(ranks.reshape(expert_ids.shape), group_starts, sizes, num_rows)

    @classmethod
    def _from_ranks(
        cls, ranks: jax.Array, starts: jax.Array, group_sizes: jax.Array, num_rows: int
    ) -> "Permutation":
        routed, rows = ranks >= 0, starts + ranks
        row_map = RowMap.from_pair_rows(jnp.where(routed & (rows < num_rows), rows, -1), num_rows)
        dropped = jnp.sum(routed & (rows >= num_rows), axis=(-2, -1), dtype=jnp.int32)
        return cls(row_map, group_sizes, dropped)

    @property
    def num_rows(self) -> int:
        """R, the number of rows in the buffer."""
        return self.row_map.row_pairs.shape[-1]

    @compile_eager_calls
    def row_weights(self, weights: ArrayLike) -> jax.Array:
        """Gathers per-assignment `weights` into row order.

        Args:
            weights: `[..., T, E]` or `[..., T, K]`, shaped like the map or the ids.

        Returns:
            `[..., R]`, with 0 in the empty rows.
        """
        weights = validation.as_floats("weights", weights)
        validation.check_shape(
            "weights", weights, self.row_map.pair_rows.shape, "like the routing map or the ids"
        )
        return _gather_rows(flatten_assignments(weights), self.row_map)


def _resolve_row_count(
    name: str, assignment_count: int, num_experts: int, num_rows: int | None, alignment: int
) -> int:
    """Checks the sizes, and returns `num_rows` or else the worst case."""
    validation.check_sizes(num_experts=num_experts, alignment=alignment)
    max_rows = assignment_count + int(num_experts) * (int(alignment) - 1)
    validation.check_row_count(name, max_rows)
    if num_rows is None:
        return max_rows - max_rows % alignment
    validation.check_size("num_rows", num_rows, minimum=0)
    validation.check_row_count("num_rows", num_rows)
    return num_rows


def _compute_group_layout(
    counts: jax.Array, num_rows: int, alignment: int
) -> tuple[jax.Array, jax.Array]:
    """Returns each group's first row, and how many of its padded rows fit in the buffer."""
    padded = counts + -counts % alignment
    starts = jnp.cumsum(padded, axis=-1) - padded
    return starts, jnp.clip(num_rows - starts, 0, padded)


@jax.custom_jvp
def _gather_rows(values: jax.Array, row_map: RowMap) -> jax.Array:
    zero = jnp.zeros((*values.shape[:-1], 1), values.dtype)  # Empty rows have index -1.
    return jnp.take_along_axis(jnp.append(values, zero, axis=-1), row_map.row_pairs, axis=-1)


@_gather_rows.defjvp
def _gather_rows_jvp(
    primals: tuple[jax.Array, RowMap], tangents: tuple[jax.Array, RowMap]
) -> tuple[jax.Array, jax.Array]:
    # The tangent is the same permutation written as a scatter, so that its transpose is a gather.
    values, row_map = primals
    tangent = scatter_values(
        tangents[0], flatten_assignments(row_map.pair_rows), row_map.row_pairs.shape[-1]
    )
    return _gather_rows(values, row_map), tangent
