"""The grouped matmul of floating-point rows by quantized weights, as a JAX primitive.

Hopper dequantizes in registers. XLA does so one expert at a time, and only those that have rows.
It is linear in the rows, and its transpose reads the same stored weights, so no pass saves a copy.
"""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jmoe.core.backend import Backends, Implementation
from jmoe.core.primitive import merge_batch, move_batch_to_front, operation
from jmoe.ops.common.arrays import from_bits, to_bits
from jmoe.ops.matmul import xla
from jmoe.ops.matmul.primitives import make_pack_functions
from pallas_kernels.interface.mixed_tiling import supports_weight
from pallas_kernels.interface.mlp_operands import WeightOnlyKernels
from pallas_kernels.interface.quantization import Quantized


def _multiply_in_xla(
    rows: Array, weights: Quantized, group_sizes: Array, *, transpose_weights: bool
) -> Array:
    def load_kernel(expert: Array) -> Array:
        # Without the barrier, XLA hoists the casts out of its loop, and so copies every expert.
        stacks, expert = jax.lax.optimization_barrier((weights, expert))
        weight = jax.tree.map(lambda stack: from_bits(to_bits(stack)[expert], stack.dtype), stacks)
        return weight.dequantize(rows.dtype)

    width = weights.shape[1 if transpose_weights else 2]
    return xla.multiply_group_by_group(
        rows, load_kernel, group_sizes, width, transpose_weights=transpose_weights
    )


_BACKENDS = Backends(
    types.SimpleNamespace(multiply_quantized=_multiply_in_xla),
    "pallas_kernels.sm90.mixed_input.grouped_matmul",
    (jnp.bfloat16,),
)


def has_kernels(kernels: WeightOnlyKernels, dtype: DTypeLike) -> bool:
    """Whether the Pallas kernels take these weights, and rows of `dtype`."""
    return supports_weight(kernels.stored) and dtype in _BACKENDS.pallas_dtypes


@jax.named_scope("grouped_matmul")
def multiply_weight_only(
    rows: Array, kernels: WeightOnlyKernels, group_sizes: Array, implementation: Implementation
) -> Array:
    """Maps `rows [R, K]`, sorted by expert, to `[R, N]` in their own dtype."""
    if not has_kernels(kernels, rows.dtype):
        if implementation == "pallas":
            raise ValueError(
                'implementation="pallas" takes weight-only formats in bfloat16, with a multiple of '
                "32 inputs (16 in FP8) in blocks of a multiple of 16; got "
                f"{rows.dtype}, {kernels.shape[1]} inputs and blocks of "
                f'{kernels.stored.block_shape[-1]}. Pass implementation=None or "xla".'
            )
        implementation = "xla"
    leaves, tree = jax.tree.flatten(jax.lax.stop_gradient(kernels.stored))
    out = weight_only_matmul(
        rows,
        group_sizes,
        *leaves,
        tree=tree,
        transposed=True,
        precision=jax.default_matmul_precision.value,
        implementation=implementation,
    )
    return jnp.pad(out, ((0, 0), (0, kernels.shape[2] - out.shape[1])))


@operation(_BACKENDS)
def weight_only_matmul(
    backend: Any,
    rows: Array,
    group_sizes: Array,
    *leaves: Array,
    tree: Any,
    transposed: bool,
    precision: str | None,
) -> Array:
    """`[R, N]` times weights `[E, N, K]`, or if `transposed`, `[R, K]` times their transposes."""
    weights = tree.unflatten(leaves)
    with jax.default_matmul_precision(precision):
        return backend.multiply_quantized(rows, weights, group_sizes, transpose_weights=transposed)


def _compute_rows_cotangent(
    d_out: Array, _: Any, *operands: Array, transposed: bool, **options: Any
) -> Array:
    return weight_only_matmul(d_out, *operands, transposed=not transposed, **options)


_MAX_WEIGHT_ARRAYS = len(dataclasses.fields(Quantized))
weight_only_matmul.define_transposes(_compute_rows_cotangent, None, *[None] * _MAX_WEIGHT_ARRAYS)


@weight_only_matmul.define_vmap
def _weight_only_matmul_vmap(
    operands: Sequence[Array], axes: Sequence[int | None], **options: Any
) -> Array:
    shares_weights = all(axis is None for axis in axes[2:])
    if shares_weights:  # An expert's rows from all the examples form one group.
        rows, sizes = move_batch_to_front(operands[:2], axes[:2])
        others = [sizes.sum(axis=0, dtype=sizes.dtype), *operands[2:]]
    else:
        rows, sizes, *leaves = move_batch_to_front(operands, axes)
        others = [merge_batch(array) for array in (sizes, *leaves)]
    pack, unpack = make_pack_functions(
        sizes, rows.shape[1], options["implementation"], shares_weights
    )
    return unpack(weight_only_matmul(pack(rows), *others, **options))
