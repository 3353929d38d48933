"""Tokens with their routing decisions: the input of the experts and of the token dispatcher."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.core.backend import Implementation, relax_implementation
from jmoe.ops import permute
from jmoe.parallel.sharding.manual_axes import offset_token_indices
from jmoe.routing.permutation import Permutation
from jmoe.routing.ranking import NO_EXPERT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoutedTokens:
    """Tokens, their token-expert assignments and their metadata. Each array starts with `[..., T]`.

    Attributes:
        x: `[..., T, *token]`. A token with no expert may hold NaN.
        expert_ids: int32 `[..., T, K]`, in `[0, E)`, or -1 for no expert.
        weights: `[..., T, K]`.
        token_indices: int32 `[..., T]`, each token's global index, which seeds its RNG key.
        positions: integers `[..., T]`.
        segment_ids: integers `[..., T]`, or None if each sequence is one document.
        args: the call's `token_args`.
        sequence_args: the call's. These arrays alone are `[..., *rest]`, with no T.
    """

    x: jax.Array
    expert_ids: jax.Array
    weights: jax.Array
    token_indices: jax.Array
    positions: jax.Array
    segment_ids: jax.Array | None
    args: dict[str, Any]
    sequence_args: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def create(
        cls,
        x: jax.Array,
        expert_ids: jax.Array,
        weights: jax.Array,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        token_args: Mapping[str, Any] | None = None,
        sequence_args: Mapping[str, Any] | None = None,
    ) -> "RoutedTokens":
        """Checks a call's optional arguments, and fills in their defaults."""
        shape = expert_ids.shape[:-1]
        indices = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        indices = offset_token_indices(indices, x)
        if positions is None:
            positions = jnp.arange(shape[-1], dtype=jnp.int32)
        positions = validation.as_token_labels("positions", positions, shape)
        if segment_ids is not None:
            segment_ids = validation.as_token_labels("segment_ids", segment_ids, shape)
        args = _as_array_arguments("token_args", token_args, "token", shape)
        sequence_args = _as_array_arguments("sequence_args", sequence_args, "batch", shape[:-1])
        return cls(x, expert_ids, weights, indices, positions, segment_ids, args, sequence_args)

    @classmethod
    def create_without_metadata(
        cls, x: jax.Array, expert_ids: jax.Array, weights: jax.Array
    ) -> "RoutedTokens":
        """For experts that read only these three arrays."""
        return cls(x, expert_ids, weights, None, None, None, {})  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[int, ...]:
        """The token axes, `[..., T]`."""
        return self.expert_ids.shape[:-1]

    @property
    def documents(self) -> jax.Array:
        """`segment_ids`, or zeros if there are none."""
        return jnp.zeros_like(self.token_indices) if self.segment_ids is None else self.segment_ids

    def replace(self, **fields: Any) -> "RoutedTokens":
        """Returns a copy with other values of `fields`."""
        return dataclasses.replace(self, **fields)

    def reshape(self, *shape: int) -> "RoutedTokens":
        """Reshapes the token axes of every array to `shape`."""
        rank = len(self.shape)
        return self.map_arrays(
            lambda leaf: leaf.reshape(*shape, *leaf.shape[rank:]),
            lambda leaf: leaf.reshape((*shape[:-1], *leaf.shape[rank - 1 :])),
        )

    def map_arrays(
        self, per_token: Callable[[jax.Array], Any], per_sequence: Callable[[jax.Array], Any]
    ) -> "RoutedTokens":
        """Applies `per_sequence` to the arrays of `sequence_args`, and `per_token` to the rest."""
        tokens = jax.tree.map(per_token, self.replace(sequence_args={}))
        return tokens.replace(sequence_args=jax.tree.map(per_sequence, self.sequence_args))

    def mask_assignments(self, mask: jax.Array) -> "RoutedTokens":
        """Keeps the assignments for which bool `mask [..., T, K]` is True."""
        return self.replace(expert_ids=jnp.where(mask, self.expert_ids, NO_EXPERT))

    def compact(
        self, max_assignment_count: int, implementation: Implementation
    ) -> tuple["RoutedTokens", Permutation]:
        """Converts N flat tokens to one token with K = 1 for each valid assignment.

        Experts allocate N * K rows, but most assignments of a received token are on other devices.
        `unpermute(outputs, permutation)` converts the experts' outputs back.
        """
        order = Permutation.from_indices(jnp.minimum(self.expert_ids, 0), 1, max_assignment_count)
        indices = order.row_map.row_pairs
        expert_ids = jnp.where(indices >= 0, self.expert_ids.ravel()[indices], NO_EXPERT)
        return self._permute(order, expert_ids, implementation), order

    def compact_expert_choice(
        self, capacity: int, implementation: Implementation
    ) -> tuple["RoutedTokens", Permutation]:
        """`compact` for expert choice, where K = E: a sequence becomes its E * C selected tokens.

        Each expert's tokens stay in sequence order, which experts that mix tokens require.
        """
        num_experts = self.expert_ids.shape[-1]
        order = Permutation.from_mask(self.expert_ids != NO_EXPERT, num_experts * capacity)
        indices = order.row_map.row_pairs
        expert_ids = jnp.where(indices < 0, NO_EXPERT, indices % num_experts)
        return self._permute(order, expert_ids, implementation), order

    def _permute(
        self, order: Permutation, expert_ids: jax.Array, implementation: Implementation
    ) -> "RoutedTokens":
        metadata = self.token_indices, self.positions, self.segment_ids, self.args
        token_indices, positions, segment_ids, args = permute(
            metadata, order, implementation=relax_implementation(implementation)
        )
        return RoutedTokens(
            permute(self.x, order, implementation=implementation),
            expert_ids[..., None],
            order.row_weights(self.weights)[..., None],
            token_indices,
            positions,
            segment_ids,
            args,
            sequence_args=self.sequence_args,
        )


def _as_array_arguments(
    parameter: str, arguments: Mapping[str, Any] | None, axes_name: str, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Converts each leaf to an array, which must start with `shape`."""

    def convert_leaf(path: Any, leaf: ArrayLike) -> jax.Array:
        name = f"{parameter}{jax.tree_util.keystr(path)}"
        array = validation.as_exact_array(name, leaf)
        if array.shape[: len(shape)] != shape:
            raise ValueError(
                f"{name} must start with x's {axes_name} axes {shape}, got {array.shape}. "
                "Pass what all tokens share in expert_args."
            )
        return array

    return jax.tree.map_with_path(convert_leaf, validation.as_arguments(parameter, arguments))
