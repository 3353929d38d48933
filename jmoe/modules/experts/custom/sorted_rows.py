"""Rows sorted by expert, and the operations that apply per-expert weights to them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.core import validation
from jmoe.modules.common.masking import replace_masked
from jmoe.modules.experts.base import RunOptions
from jmoe.modules.experts.custom.gradient_masking import is_differentiable
from jmoe.ops.dispatch.api import dispatch_to_rows
from jmoe.ops.matmul.api import multiply_groups
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.routing.permutation import Permutation


class SortedRows:
    """One row for each token-expert assignment, sorted by expert, followed by padding rows.

    An expert may compute NaN on a padding row, as `x / norm(x)` does. These methods exclude padding
    rows from every gradient reduction.

    Attributes:
        row_map: the row of each assignment.
        x: `[R, *token]`, each row's token.
        has_tokens: bool `[E]`, whether each expert has a row.
    """

    def __init__(self, tokens: RoutedTokens, num_experts: int, num_rows: int, options: RunOptions):
        permutation = Permutation.from_indices(tokens.expert_ids, num_experts, num_rows)
        self._tokens, self._options, self._group_sizes = tokens, options, permutation.group_sizes
        self.row_map, self.has_tokens = permutation.row_map, permutation.group_sizes > 0
        self._is_valid = self.row_map.row_pairs >= 0
        self.x = self._dispatch()

    def tensordot(
        self, rows: Array, kernels: Array, row_axes: list[int], kernel_axes: list[int]
    ) -> Array:
        """Contracts `rows [R, ...]` with each one's `kernels [E, ...]`, in the kernels' dtype."""
        if rows is self.x and len(rows) >= 2 * len(self._tokens.x):
            # XLA merges equal dispatches. Their gradients are then summed over T rows, not T * K.
            rows = self._dispatch()
        contracted_ndim = len(row_axes)
        rows = jnp.moveaxis(rows, row_axes, range(-contracted_ndim, 0)).astype(kernels.dtype)
        kernels = jnp.moveaxis(kernels, kernel_axes, range(1, 1 + contracted_ndim))
        row_shape = rows.shape[: rows.ndim - contracted_ndim]
        output_shape = kernels.shape[1 + contracted_ndim :]
        validation.check_row_count("An expert's matmul", math.prod(row_shape))
        flat = rows.reshape(math.prod(row_shape), math.prod(rows.shape[len(row_shape) :]))
        product = multiply_groups(
            flat,
            kernels.reshape(len(kernels), flat.shape[1], math.prod(output_shape)),
            self._group_sizes * math.prod(row_shape[1:]),
            self._options.implementation,
        )
        return product.reshape(*row_shape, *output_shape)

    def gather_per_expert(self, per_expert: Array) -> Array:
        """Gathers each row's expert's entry: `[E, *rest]` to `[R, *rest]`."""
        expert_ids = self._tokens.expert_ids.ravel()[self.row_map.row_pairs]
        if not is_differentiable(per_expert):
            return per_expert[expert_ids]
        return self._fill_padding(_gather_entries(per_expert, expert_ids), 0)

    def map_valid_rows(self, function: Callable[..., Sequence[Array]], rows: list[Array]) -> Any:
        """Calls `function(*rows)` with padding rows replaced by a valid row, with no gradient."""

        def get_fill_row(x: Array) -> Array:
            first = lax.stop_gradient(x[0])
            return jnp.where(self._is_valid[0], first, 1) if is_differentiable(x) else first

        results = function(*(self._fill_padding(x, get_fill_row(x)) for x in rows))
        return [self._fill_padding(y, 0) if is_differentiable(y) else y for y in results]

    def _dispatch(self) -> Array:
        weights = self._tokens.weights if self._options.weight_inputs else None
        return dispatch_to_rows(self._tokens.x, self.row_map, self._options.implementation, weights)

    def _fill_padding(self, rows: Array, fill_value: Array | int) -> Array:
        return replace_masked(rows, self._is_valid, fill_value)


@jax.custom_jvp
def _gather_entries(per_expert: Array, expert_ids: Array) -> Array:
    return jnp.asarray(per_expert)[expert_ids]


@_gather_entries.defjvp
def _gather_entries_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # A gather of the tangent would transpose to a scatter, so this uses a one-hot matmul.
    one_hot = jax.nn.one_hot(primals[1], len(primals[0]), dtype=tangents[0].dtype)
    return _gather_entries(*primals), jnp.tensordot(one_hot, tangents[0], 1, precision="highest")
