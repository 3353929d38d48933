"""A grouped matmul that rounds its operands as the FP8 kernels do. It runs on any device."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jmoe.core.backend import Implementation
from jmoe.core.primitive import cast_to_varying
from jmoe.ops.common.chunks import get_chunk_indices
from jmoe.ops.matmul import primitives as matmul_primitives
from pallas_kernels.interface.quantization import E4M3, FP8_ALIGNMENT, Quantized, compute_scale


def fp8_linear(
    rows: Array, kernels: Array, sizes: Array, implementation: Implementation, *, is_down: bool
) -> Array:
    """Multiplies groups of `rows [R, D]` by `kernels [E, D, N]`.

    If `is_down`, `rows` have the hidden width. Otherwise the result does.
    """
    return _linear(*cast_to_varying([rows, kernels, sizes]), is_down, implementation)


@jax.custom_vjp
def round_gradients(matrices: list[Array]) -> list[Array]:
    """The identity. Its gradients are rounded to FP8, with one scale for each row of all."""
    return matrices


round_gradients.defvjp(
    lambda matrices: (matrices, None),
    lambda _, parts: (jnp.split(_round_rows(jnp.concatenate(parts, 1))[0], len(parts), 1),),
)


def upcast_exactly(values: Array) -> Array:
    """Casts to float32. XLA would elide a preceding downcast, and so change some FP8 values."""
    return jax.lax.optimization_barrier(values).astype(jnp.float32)


@jax.jit
def quantize_kernels(kernels: Sequence[Array]) -> list[Quantized]:
    """Quantizes `[..., D, N]` kernels as a forward pass does, with shared scales `[...]`."""
    rounded, row_scales = _round_rows(jnp.concatenate(kernels, -1))
    scales = row_scales.max(axis=-1)
    data = _cast_to_fp8(rounded, scales[..., None])
    return [Quantized(part, scales) for part in jnp.split(data, len(kernels), -1)]


def quantize_weights(kernels: Sequence[Array]) -> tuple[list[Quantized], list[Quantized]]:
    """Quantizes `[E, D, N]` kernels with shared scales, to the two layouts of `FP8Weights`."""
    row_padding, column_padding = ((0, -size % FP8_ALIGNMENT) for size in kernels[0].shape[1:])
    rows = _quantize_rows(jnp.concatenate(kernels, -1))
    row_major = [
        Quantized(jnp.pad(part, [(0, 0), (0, 0), column_padding]), rows.scales)
        for part in jnp.split(rows.data, len(kernels), -1)
    ]
    k_major = [
        Quantized(jnp.pad(kernel.data.mT, [(0, 0), column_padding, row_padding]), kernel.scales)
        for kernel in quantize_kernels(kernels)
    ]
    return row_major, k_major


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _linear(
    rows: Array, kernels: Array, sizes: Array, is_down: bool, implementation: Implementation
) -> Array:
    [quantized] = quantize_kernels([kernels])
    rounded = _round_rows(rows)[0], _dequantize(quantized, kernels.dtype)
    return matmul_primitives.matmul(
        *rounded, sizes, transposed=False, precision=None, implementation=implementation
    )


def _linear_fwd(*arguments: Array) -> tuple[Array, tuple[Array, ...]]:
    return _linear(*arguments), arguments[:3]


def _linear_bwd(
    is_down: bool, implementation: Implementation, saved: tuple[Array, ...], d_out: Array
) -> tuple[Array, Array, None]:
    (rows, kernels, sizes), options = saved, {"precision": None, "implementation": implementation}
    d_quantized, quantized = _quantize_rows(d_out), _quantize_rows(rows)
    dgrad_operands = _dequantize(d_quantized, d_out.dtype), _round_rows(kernels)[0]
    if is_down:
        d_out, rows = _round_wgrad_operands(d_quantized, quantized, sizes, rows.dtype)
    else:
        rows, d_out = _round_wgrad_operands(quantized, d_quantized, sizes, rows.dtype)
    d_rows = matmul_primitives.matmul(*dgrad_operands, sizes, transposed=True, **options)
    return d_rows, matmul_primitives.matmul_wgrad(rows, d_out, sizes, **options), None


_linear.defvjp(_linear_fwd, _linear_bwd)


def _round_wgrad_operands(
    tokens: Quantized, hidden: Quantized, sizes: Array, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Folds both row scales into `hidden`, and requantizes it with each group's largest."""
    scales = tokens.scales * hidden.scales
    groups = get_chunk_indices(jnp.arange(len(scales)), jnp.cumsum(sizes))
    group_scales = jax.ops.segment_max(scales, groups, len(sizes) + 1)[groups]
    group_scales = jnp.maximum(group_scales, jnp.finfo(jnp.float32).tiny)
    rescaled = Quantized(
        _dequantize(Quantized(hidden.data, scales / group_scales), E4M3), group_scales
    )
    return upcast_exactly(tokens.data).astype(dtype), _dequantize(rescaled, dtype)


def _round_rows(matrix: Array) -> tuple[Array, Array]:
    quantized = _quantize_rows(matrix)
    return _dequantize(quantized, matrix.dtype), quantized.scales


def _quantize_rows(matrix: Array) -> Quantized:
    values = upcast_exactly(matrix)
    scales = compute_scale(jnp.abs(values).max(axis=-1))
    return Quantized(_cast_to_fp8(values, scales), scales)


def _dequantize(quantized: Quantized, dtype: DTypeLike) -> Array:
    return Quantized(upcast_exactly(quantized.data), quantized.scales).dequantize(dtype)


@jax.custom_jvp
def _cast_to_fp8(matrix: Array, scales: Array) -> Array:
    return (matrix.astype(jnp.float32) / scales[..., None]).astype(E4M3)


@_cast_to_fp8.defjvp
def _reject_derivative(*_: object) -> NoReturn:
    """Only a second derivative reaches this rule. JAX would round it to FP8, with no scale."""
    raise TypeError("FP8 experts have no second derivatives. Use experts with fp8=False.")
