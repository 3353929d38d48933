"""The grouped matmul as JAX primitives, with their rules for gradients and `vmap`.

The transposes of `matmul` are itself, with the kernels transposed, and `matmul_wgrad`, whose
own transposes are `matmul` again. `kernels` is cast to the dtype of the other float operands.
`group_sizes` is int32 and sums to at most R. `precision` is JAX's default matmul precision at the
call site. With `packed_row_count`, all rows are in the `PaddedLayout` that it defines, and
`implementation` must be `"xla"`.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.core import validation
from jmoe.core.backend import Backends, Implementation
from jmoe.core.primitive import merge_batch, move_batch_to_front, operation
from jmoe.ops.common.chunks import make_chunk_map
from jmoe.ops.dispatch.primitives import combine, dispatch
from jmoe.ops.matmul import padded, xla, xla_gpu
from jmoe.ops.matmul.padded_layout import PaddedLayout
from jmoe.routing.row_map import RowMap

MATMULS = Backends(
    xla,
    "pallas_kernels.sm90.grouped_gemm.grouped_matmul",
    (jnp.bfloat16, jnp.float16),
    xla_gpu=xla_gpu,
)


@operation(MATMULS)
def matmul(
    backend: ModuleType,
    rows: Array,
    kernels: Array,
    group_sizes: Array,
    *,
    transposed: bool,
    precision: str | None,
    packed_row_count: int | None = None,
) -> Array:
    """`[R, D]` times `[E, D, N]`, or times `[E, N, D]` if `transposed`, gives `[R, N]`."""
    if MATMULS.is_pallas(backend):
        kernels = kernels.astype(rows.dtype)
    with jax.default_matmul_precision(precision):
        if packed_row_count and kernels.size:
            layout = PaddedLayout(group_sizes, packed_row_count)
            return padded.grouped_matmul(rows, kernels, layout, transpose_weights=transposed)
        return backend.grouped_matmul(rows, kernels, group_sizes, transpose_weights=transposed)


@operation(MATMULS)
def matmul_wgrad(
    backend: ModuleType,
    rows: Array,
    cotangents: Array,
    group_sizes: Array,
    *,
    precision: str | None,
    packed_row_count: int | None = None,
) -> Array:
    """`rows.T @ cotangents` within each group: `[R, D]` and `[R, N]` give `[E, D, N]`."""
    with jax.default_matmul_precision(precision):
        if packed_row_count and rows.size and cotangents.size:
            layout = PaddedLayout(group_sizes, packed_row_count)
            return padded.grouped_matmul_wgrad(rows, cotangents, layout)
        return backend.grouped_matmul_wgrad(rows, cotangents, group_sizes)


def _compute_rows_cotangent(
    d_out: Array, _: Any, kernels: Array, sizes: Array, *, transposed: bool, **options: Any
) -> Array:
    return matmul(d_out, kernels, sizes, transposed=not transposed, **options)


def _compute_kernels_cotangent(
    d_out: Array, rows: Array, kernels: Any, sizes: Array, *, transposed: bool, **options: Any
) -> Array:
    lhs, rhs = (d_out, rows) if transposed else (rows, d_out)
    return matmul_wgrad(lhs, rhs, sizes, **options).astype(kernels.aval.dtype)


matmul.define_transposes(_compute_rows_cotangent, _compute_kernels_cotangent, None)
matmul_wgrad.define_transposes(
    lambda d_out, _, rhs, sizes, **options: matmul(rhs, d_out, sizes, transposed=True, **options),
    lambda d_out, lhs, _, sizes, **options: matmul(lhs, d_out, sizes, transposed=False, **options),
    None,
)


@matmul.define_vmap
def _matmul_vmap(operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Array:
    if options.get("packed_row_count"):
        return jax.vmap(functools.partial(_multiply_packed, **options), tuple(axes))(*operands)
    if axes[1] is None:
        # With shared kernels, an expert's rows from all the examples form one group.
        rows, sizes = move_batch_to_front(operands[::2], axes[::2])
        kernels, flat_sizes = operands[1], sizes.sum(axis=0, dtype=sizes.dtype)
    else:
        rows, kernels, sizes = move_batch_to_front(operands, axes)
        kernels, flat_sizes = merge_batch(kernels), merge_batch(sizes)
    pack, unpack = make_pack_functions(
        sizes, rows.shape[1], options["implementation"], axes[1] is None
    )
    return unpack(matmul(pack(rows), kernels, flat_sizes, **options))


@matmul_wgrad.define_vmap
def _matmul_wgrad_vmap(
    operands: Sequence[Array], axes: Sequence[int | None], **options: Any
) -> Array:
    if options.get("packed_row_count"):
        return jax.vmap(functools.partial(_compute_packed_wgrad, **options), tuple(axes))(*operands)
    rows, cotangents, sizes = move_batch_to_front(operands, axes)
    pack, _ = make_pack_functions(sizes, rows.shape[1], options["implementation"], by_expert=False)
    out = matmul_wgrad(pack(rows), pack(cotangents), merge_batch(sizes), **options)
    return out.reshape(*sizes.shape, *out.shape[1:])


# A batch of padded buffers is not a padded buffer, so `vmap` packs each example's rows.


def _multiply_packed(
    rows: Array, kernels: Array, sizes: Array, *, packed_row_count: int, **options: Any
) -> Array:
    row_map = PaddedLayout(sizes, packed_row_count).make_row_map()
    out = matmul(_pack_rows(rows, row_map), kernels, sizes, **options)
    return dispatch(out, row_map.pair_rows, row_map.row_pairs, implementation="xla")


def _compute_packed_wgrad(
    rows: Array, cotangents: Array, sizes: Array, *, packed_row_count: int, **options: Any
) -> Array:
    row_map = PaddedLayout(sizes, packed_row_count).make_row_map()
    return matmul_wgrad(
        _pack_rows(rows, row_map), _pack_rows(cotangents, row_map), sizes, **options
    )


def _pack_rows(rows: Array, row_map: RowMap) -> Array:
    return combine(rows, row_map.pair_rows, row_map.row_pairs, implementation="xla")


def make_pack_functions(
    sizes: Array, num_rows: int, implementation: Implementation, by_expert: bool
) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """Returns the permutations from a batch of buffers `[B, R, D]` to one flat buffer, and back.

    The flat buffer has the groups `sizes [B, E]` example by example, or expert by expert, and then
    all the padding rows.
    """
    batch = len(sizes)
    validation.check_row_count("The batch of rows", batch * num_rows)
    padding_sizes = num_rows - sizes.sum(axis=1, keepdims=True, dtype=sizes.dtype)
    chunk_sizes = jnp.concatenate([sizes, padding_sizes], axis=1)
    chunks = jnp.arange(chunk_sizes.size).reshape(chunk_sizes.shape)
    groups = chunks[:, :-1].T if by_expert else chunks[:, :-1]
    order = jnp.concatenate([groups.ravel(), chunks[:, -1]])
    row_map = make_chunk_map(chunk_sizes.ravel(), order, batch * num_rows)
    destinations, sources = row_map.pair_rows[:, 0], row_map.row_pairs

    def pack(x: Array) -> Array:
        return dispatch(
            merge_batch(x), destinations[:, None], sources, implementation=implementation
        )

    def unpack(x: Array) -> Array:
        x = dispatch(x, sources[:, None], destinations, implementation=implementation)
        return x.reshape(batch, num_rows, x.shape[1])

    return pack, unpack
