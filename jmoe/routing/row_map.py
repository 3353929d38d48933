"""The map between assignments and buffer rows that every data movement applies."""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowMap:
    """A one-to-one map between token-expert assignments (pairs) and buffer rows.

    Assignment `t * K + k` is token t's k-th choice.

    Attributes:
        pair_rows: int32 `[..., T, K]`, the row of each assignment, or -1 if it has none.
        row_pairs: int32 `[..., R]`, the assignment in each row, or -1 if the row is empty.
    """

    pair_rows: jax.Array
    row_pairs: jax.Array

    @classmethod
    def from_pair_rows(cls, pair_rows: jax.Array, num_rows: int) -> "RowMap":
        """Builds the map from `pair_rows [..., T, K]`, computing its inverse `[..., num_rows]`."""
        return cls(pair_rows, invert_indices(flatten_assignments(pair_rows), num_rows))

    def per_pair(self) -> "RowMap":
        """The same map for data with an entry for each assignment: T * K tokens of one choice."""
        return RowMap(flatten_assignments(self.pair_rows)[..., None], self.row_pairs)


def flatten_assignments(values: jax.Array) -> jax.Array:
    """Reshapes `[..., T, K]` to `[..., T * K]`, also when an axis is empty."""
    return jax.lax.collapse(values, values.ndim - 2)


def scatter_values(values: jax.Array, targets: jax.Array, size: int) -> jax.Array:
    """Writes `values [..., N]` into zeros `[..., size]` at distinct `targets`, skipping -1."""

    def scatter_row(values: jax.Array, targets: jax.Array) -> jax.Array:
        empty = jnp.zeros(size, values.dtype).at[targets]
        return empty.set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return jnp.vectorize(scatter_row, signature="(n),(n)->(r)")(values, targets)


def invert_indices(targets: jax.Array, size: int) -> jax.Array:
    """Returns int32 `[..., size]`: the index of each value in `targets [..., N]`, or -1."""
    return scatter_values(jnp.arange(1, targets.shape[-1] + 1, dtype=jnp.int32), targets, size) - 1
