"""The fused expert MLP with e4m3 operands in all six GEMMs.

Scales are powers of two, so rescaling is exact until a value underflows. A scale may not vary along
K: a matrix has one for each row, and its transpose one for each expert. In wgrad, the gathered
tokens keep their bytes, and their row scales are folded into the B operand.

Forward saves its FP8 operands as well as the pre-activations. The routing weight is applied to the
hidden values before they are quantized, so that both passes can use them unchanged.

Widths are multiples of 64. The kernels that quantize write rows that are zero-padded to a K tile.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.launch import pad_to, round_up
from pallas_kernels.dispatch.dispatch_combine import combine
from pallas_kernels.interface.activation_tracing import TracedActivation
from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.interface.mlp_operands import (
    AssignmentMap,
    GradientRequest,
    MLPParameters,
    Residuals,
    gather_or_zero,
)
from pallas_kernels.interface.quantization import E4M3, FP8_ALIGNMENT, Quantized
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm.fprop_dgrad import GemmOperands, sum_grouped_gemms
from pallas_kernels.sm90.grouped_gemm.fused_combine import FusedCombine
from pallas_kernels.sm90.grouped_gemm.wgrad import compute_bias_gradients, compute_wgrad
from pallas_kernels.sm90.mlp import pre_activations
from pallas_kernels.sm90.mlp.activation_epilogues import (
    run_activation_backward,
    run_up_projection,
)
from pallas_kernels.sm90.mlp.quantize import quantize_rows, transpose_and_rescale
from pallas_kernels.sm90.mlp.quantize_epilogue import requantize_per_row
from pallas_kernels.sm90.mlp.quantize_weights import quantize_weights as quantize_weights


def get_residual_shapes(x: Array, parameters: MLPParameters, row_count: int) -> Residuals:
    """The shapes of the residuals that `run_forward` saves."""

    def describe(shape: tuple[int, ...]) -> Quantized:
        struct: Any = jax.ShapeDtypeStruct
        padded_shape = *shape[:-1], round_up(shape[-1], FP8_ALIGNMENT)
        return Quantized(struct(padded_shape, E4M3), struct(shape[:-1], jnp.float32))

    hidden_shape = row_count, _get_hidden_width(parameters)
    saved = pre_activations.get_shapes(len(parameters.ups), hidden_shape, x.dtype)
    return saved, describe(x.shape), describe(hidden_shape)


@functools.partial(jax.jit, static_argnames=("activation", "save"))
def run_forward(
    x: Array,
    routing_weights: Array,
    parameters: MLPParameters,
    assignments: AssignmentMap,
    activation: TracedActivation,
    save: bool,
) -> tuple[Array, Residuals]:
    """Returns `y [T, O]` and, if `save`, the residuals. Quantized weights need `save=False`."""
    if parameters.fp8_weights:
        *ups, down = parameters.fp8_weights.k_major
    else:  # `Quantized` weights are stored K-major, so these transposes cancel.
        weights = [*parameters.ups, parameters.down]
        *ups, down = (Quantized(weight.data.mT, weight.scales) for weight in weights)
    [tokens] = quantize_rows([x])
    width = _get_hidden_width(parameters)
    up = _make_operands(*_gather_tokens(tokens, assignments), ups, x.dtype, width)
    biases = jax.tree.map(lambda bias: pad_to(bias, width), parameters.biases)
    groups, row_weights = assignments.groups, assignments.gather_to_rows(routing_weights)
    ([packed], block_scales), saved = run_up_projection(
        up, biases, groups, activation, save, row_weights
    )
    scales = block_scales.max(0)
    [hidden] = requantize_per_row(packed, block_scales, scales, groups.end_row)
    gemm = _make_operands(hidden, scales, [down], x.dtype, parameters.down.shape[2])
    y = combine(sum_grouped_gemms("expert_down", groups, [gemm]), assignments.pair_rows)
    return y, (saved, tokens, Quantized(hidden, scales)) if save else ()


@functools.partial(jax.jit, static_argnames=("activation", "request"))
def run_backward(
    dy: Array,
    residuals: Residuals,
    x: Array,
    routing_weights: Array,
    parameters: MLPParameters,
    assignments: AssignmentMap,
    activation: TracedActivation,
    request: GradientRequest,
) -> tuple[Array, Array, MLPParameters]:
    """Returns the gradients of `x`, `routing_weights` and `request.select(parameters)`."""
    assert parameters.fp8_weights is not None
    (saved, tokens, hidden), groups = residuals, assignments.groups
    *ups, down = parameters.fp8_weights.row_major
    dy_rows, dy_scales = _gather_tokens(quantize_rows([dy])[0], assignments)
    x_rows, x_scales = _gather_tokens(tokens, assignments)
    # dy's scales are folded into the routing weights, which saves a multiply for each element.
    width = _get_hidden_width(parameters)
    down = Quantized(down.data, pad_to(down.scales, width))
    d_hidden = _make_operands(dy_rows, None, [down], x.dtype, width)
    row_weights = assignments.gather_to_rows(routing_weights) * dy_scales
    (packed, block_scales), d_row_weights = run_activation_backward(
        d_hidden, saved, row_weights, groups, activation, with_hidden=False
    )
    scales = block_scales.max(0)
    factors, up_scales = _factor_scales(scales * x_scales, groups)
    pairs = [requantize_per_row(p, block_scales, scales, groups.end_row, factors) for p in packed]
    d_zs, k_major_d_zs = zip(*pairs, strict=True)
    dgrads = [_make_operands(d, scales, [up], x.dtype) for d, up in zip(d_zs, ups, strict=True)]
    dx_rows = sum_grouped_gemms("expert_input_gradient", groups, dgrads)
    d_weights = assignments.gather_from_rows(d_row_weights * dy_scales)
    if not (request.weights or request.biases):
        return combine(dx_rows, assignments.pair_rows), d_weights, request.select(parameters)

    factors, down_scales = _factor_scales(hidden.scales * dy_scales, groups)
    k_tiles = hidden.data.reshape(-1, FP8_ALIGNMENT, width)
    k_major_hidden = transpose_and_rescale(k_tiles, factors, groups.end_row)
    wgrad = functools.partial(compute_wgrad, output_dtype=x.dtype)
    operands = groups, dy_rows, [k_major_hidden], parameters.down.shape[1:]
    [d_down] = wgrad("expert_down_gradient", *operands, scales=down_scales, transpose_output=True)
    dx_combine = FusedCombine(dx_rows, assignments.pair_rows)
    operands = groups, x_rows, list(k_major_d_zs), parameters.ups[0].shape[1:]
    *d_ups, dx = wgrad("expert_up_gradient", *operands, scales=up_scales, fused_combine=dx_combine)
    cropped = (d_z[:, : parameters.ups[0].shape[2]] for d_z in d_zs)
    dequantized = [Quantized(d_z, scales).dequantize(jnp.float32) for d_z in cropped]
    d_biases = compute_bias_gradients(dequantized, parameters.biases, groups)
    return dx, d_weights, request.select(MLPParameters(tuple(d_ups), d_biases, d_down))


def _get_hidden_width(parameters: MLPParameters) -> int:
    return round_up(parameters.ups[0].shape[2], FP8_ALIGNMENT)


def _make_operands(
    a: Any, a_scales: Array | None, bs: Sequence[Quantized], dtype: Any, width: int | None = None
) -> GemmOperands:
    """`bs` are K-major, and have the same scales."""
    data = tuple(b.data for b in bs)
    return GemmOperands(a, data, dtype, True, a_scales, bs[0].scales, width=width)


def _gather_tokens(tokens: Quantized, assignments: AssignmentMap) -> tuple[Gathered, Array]:
    rows = assignments.row_tokens
    return Gathered(tokens.data, rows), gather_or_zero(tokens.scales, rows)


def _factor_scales(row_scales: Array, groups: GroupOffsets) -> tuple[Array, Array]:
    """Each row's scale divided by the largest in its group, and each group's largest."""
    k_tiles = row_scales.reshape(-1, FP8_ALIGNMENT)
    mask, tiny = groups.get_group_mask(k_tiles.size, FP8_ALIGNMENT), jnp.finfo(jnp.float32).tiny
    group_scales = jnp.where(mask, k_tiles.max(1)[None, :], 0).max(1, initial=tiny)
    factors = k_tiles / jnp.where(mask, group_scales[:, None], 0).max(0)[:, None]
    return factors.ravel(), group_scales
