"""The public grouped matmul."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.backend import Implementation, has_gpu
from jmoe.core.eager import compile_eager_calls
from jmoe.ops.common.chunks import clip_sizes
from jmoe.ops.matmul import primitives
from jmoe.ops.matmul.padded_layout import PaddedLayout
from jmoe.ops.matmul.primitives import MATMULS
from jmoe.routing.permutation import Permutation

# The int32 sizes `[E]` of consecutive groups, which sum to at most R, or a padded layout.
type Groups = jax.Array | PaddedLayout

_MIN_PADDED_GROUP_SIZE = 32  # For a smaller mean, padding would multiply the activations' memory.


@compile_eager_calls
def grouped_matmul(
    rows: ArrayLike,
    kernels: ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Multiplies each consecutive group of rows by its own matrix, accumulating in float32.

    Args:
        rows: `[R, D]`. Rows past the last group give zero, and may hold any value.
        kernels: `[E, D, N]`, a matrix for each group.
        group_sizes: integers `[E]`, the rows in each group. A negative size counts as 0, and
            groups stop at row R.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[R, N]`, in the dtype that `rows` and `kernels` promote to.

    Example:
        >>> kernels = jnp.array([[[2.0]], [[3.0]]])
        >>> jmoe.grouped_matmul(jnp.ones((4, 1)), kernels, jnp.array([1, 2])).tolist()
        [[2.0], [3.0], [3.0], [0.0]]
    """
    rows, kernels = validation.as_floats("rows", rows), validation.as_floats("kernels", kernels)
    group_sizes = validation.as_integers("group_sizes", group_sizes)
    validation.check_rank("rows", rows, "R", "D")
    validation.check_rank("kernels", kernels, "E", "D", "N")
    num_groups, _, width = kernels.shape
    validation.check_shape("kernels", kernels, (num_groups, rows.shape[1], width), "to match rows")
    validation.check_shape("group_sizes", group_sizes, (num_groups,), "one size for each kernel")
    validation.check_row_count("rows", len(rows))
    rows = rows.astype(jnp.result_type(rows, kernels))
    return multiply_groups(rows, kernels, clip_sizes(group_sizes, len(rows)), implementation)


@jax.named_scope("grouped_matmul")
def multiply_groups(
    rows: jax.Array, kernels: jax.Array, groups: Groups, implementation: Implementation
) -> jax.Array:
    """`grouped_matmul` in the dtype of `rows`."""
    options: dict[str, Any] = {"implementation": implementation}
    if isinstance(groups, PaddedLayout):
        options = {"implementation": "xla", "packed_row_count": groups.packed_row_count}
        groups = groups.group_sizes
    return primitives.matmul(
        rows,
        # A CPU casts only the kernels that it reads. A GPU casts them once for both passes.
        kernels if jax.default_backend() == "cpu" else kernels.astype(rows.dtype),
        groups,
        transposed=False,
        precision=jax.default_matmul_precision.value,
        **options,
    )


def choose_layout(
    order: Permutation, dtype: DTypeLike, implementation: Implementation
) -> tuple[Permutation, Groups]:
    """Returns the fastest row order for a chain of `multiply_groups`, and its groups.

    It is `order`, or a `PaddedLayout` where each matmul would otherwise gather its rows into one.
    The caller must then pass each result that another matmul reads to `zero_padding_rows`.
    """
    is_portable = implementation != "pallas" and not MATMULS.expect_pallas(implementation, dtype)
    has_long_groups = order.num_rows >= _MIN_PADDED_GROUP_SIZE * len(order.group_sizes) > 0
    if not (is_portable and has_long_groups and has_gpu()):
        return order, order.group_sizes
    layout = PaddedLayout(order.group_sizes, order.num_rows)
    return dataclasses.replace(order, row_map=layout.make_row_map(order.row_map.pair_rows)), layout


def zero_padding_rows(rows: jax.Array, order: Permutation, groups: Groups) -> jax.Array:
    """Zeros the rows that a `PaddedLayout` requires to be zero, and their cotangents."""
    if not isinstance(groups, PaddedLayout):
        return rows
    return jnp.where(order.row_map.row_pairs[:, None] >= 0, rows, 0)


def apply_grouped_linear(
    rows: jax.Array,
    kernels: jax.Array,
    biases: jax.Array | None,
    group_sizes: jax.Array,
    implementation: Implementation,
) -> jax.Array:
    """`multiply_groups`, plus each group's row of `biases [E, N]`."""
    out = multiply_groups(rows, kernels, group_sizes, implementation)
    return add_group_biases(out, biases, group_sizes, implementation)


def add_group_biases(
    out: jax.Array, biases: jax.Array | None, groups: Groups, implementation: Implementation
) -> jax.Array:
    """Adds to each group of `out [R, N]` its row of `biases [E, N]`, if any."""
    if biases is None:
        return out
    # A bias is the kernel of a constant input. Indexing it would make its gradient a scatter.
    ones = jnp.ones((len(out), 1), out.dtype)
    return out + multiply_groups(ones, biases[:, None], groups, implementation)
