"""The two GEMMs whose epilogues apply the bias and activation, and the activation's VJP.

A consumer issues no WGMMA while it computes, so epilogues work on 16 columns at a time, which takes
about as long as a K iteration.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.activation_tracing import TracedActivation
from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.sm90.gemm.epilogue import SUBTILE_N, Epilogue, OutputFragment
from pallas_kernels.sm90.gemm.epilogue_interleaver import EpilogueInterleaver
from pallas_kernels.sm90.grouped_gemm.fprop_dgrad import (
    GemmOperands,
    run_grouped_gemm,
    store_columns,
)
from pallas_kernels.sm90.instructions.fragment_layouts import (
    ATOM_N,
    MMA_M,
    broadcast_per_row,
    load_per_column,
    load_per_row,
)
from pallas_kernels.sm90.mlp import pre_activations, quantize_epilogue

FRAGMENT_N = 2 * ATOM_N  # columns computed at a time
STAGING_N = 2 * FRAGMENT_N  # This many columns of three results fit in the staging buffers.
COMPUTE_FRACTION = 0.8  # The fraction of an epilogue's time that is not spent on stores.
MAX_CHEAP_OPERATIONS = 12  # In an activation and its VJP. More operations need more registers.

# 16-bit `[R, H]` matrices and None, or the outputs of `quantize_epilogue.quantize_and_store`.
type EpilogueOutputs = tuple[list[Any], Any]


def run_up_projection(
    gemm: GemmOperands,
    biases: Sequence[Array | None],
    groups: GroupOffsets,
    activation: TracedActivation,
    save: bool,
    row_weights: Array | None = None,
    addends: Sequence[GemmOperands] = (),
) -> tuple[EpilogueOutputs, tuple[Array, ...]]:
    """Returns the hidden values times any `row_weights`, and if `save` the pre-activations.

    Those are the sum of `gemm`, `addends` and `biases`.
    """
    eager_columns, tile_n = 0 if _has_iteration_per_fragment(gemm) else SUBTILE_N, gemm.tile_n

    def make_epilogue(inputs: Any, outputs: Any, fragment: OutputFragment) -> Epilogue:
        (biases, row_weights), (hidden, saved) = inputs, outputs
        weights = [] if row_weights is None else [_load_row_weights(row_weights, fragment)]

        def activate(interleaver: EpilogueInterleaver, column: Any, subtiles: list[Array]) -> None:
            results = []
            for offset in range(0, SUBTILE_N, FRAGMENT_N):
                interleaver.advance_to(COMPUTE_FRACTION * offset / SUBTILE_N)
                zs = [
                    _add_bias(z[:, offset : offset + FRAGMENT_N], bias, fragment, column + offset)
                    for z, bias in zip(subtiles, biases, strict=True)
                ]
                result = math.prod(weights, start=activation(*map(_to_float32, zs)))
                results.append(_materialize_value(result, gemm.output_dtype))
                if save:
                    pre_activations.store_columns(zs, saved, fragment, column + offset)
            interleaver.advance_to(COMPUTE_FRACTION)
            _store_outputs([jnp.concatenate(results, 1)], hidden, fragment, column)

        return fragment.visit_subtiles(activate, tile_n, eager_columns, eager_columns / tile_n)

    saved = pre_activations.get_shapes(len(gemm.bs) * save, gemm.output_shape, gemm.output_dtype)
    inputs, shapes = (biases, row_weights), (_get_output_shapes(gemm, 1, SUBTILE_N), saved)
    return run_grouped_gemm("expert_up", groups, [gemm, *addends], make_epilogue, inputs, shapes)


def run_activation_backward(
    gemm: GemmOperands,
    saved: tuple[Array, ...],
    row_weights: Array,
    groups: GroupOffsets,
    activation: TracedActivation,
    with_hidden: bool,
    addends: Sequence[GemmOperands] = (),
) -> tuple[EpilogueOutputs, Array]:
    """Returns the gradients of the `saved` pre-activations, and that of `row_weights`.

    `gemm` plus `addends` is the gradient of the weighted hidden values. If `with_hidden`, those
    values follow the pre-activations' gradients.
    """
    (row_count, width), tile_n = gemm.output_shape, gemm.tile_n
    # Columns that are processed before the next tile starts free registers for the others.
    is_cheap = not gemm.is_fp8 and activation.operation_count <= MAX_CHEAP_OPERATIONS
    eager_subtiles = 1 if is_cheap and _has_iteration_per_fragment(gemm) else 2
    dtype = jnp.float32 if gemm.is_fp8 else gemm.output_dtype  # FP8 is rounded only once.

    def make_epilogue(inputs: Any, outputs: Any, fragment: OutputFragment) -> Epilogue:
        (saved, row_weights), (matrices, dots) = inputs, outputs
        weights = _load_row_weights(row_weights, fragment)

        def apply_vjp(d_hidden: Array, zs: list[Array], dot: Any) -> tuple[list[Array], Array]:
            d_hidden, *zs = map(_to_float32, [d_hidden, *zs])
            hidden, *d_zs = activation.compute_vjp(d_hidden * weights, *zs)
            products = d_hidden * hidden
            dot = _materialize_value(dot + products[:, :ATOM_N] + products[:, ATOM_N:], jnp.float32)
            results = [*d_zs, hidden * weights] if with_hidden else d_zs
            return [_materialize_value(result, dtype) for result in results], dot

        def visit(interleaver: EpilogueInterleaver, column: Any, subtiles: list[Array]) -> None:
            offsets = range(0, SUBTILE_N, FRAGMENT_N)
            loads: Iterator[list[Array]]
            loads = (pre_activations.load_columns(saved, fragment, column + i) for i in offsets)
            if interleaver.is_idle:  # No WGMMAs will hide their latency, so they all start now.
                loads = iter(list(loads))
                if gemm.is_fp8 and column == 0 and tile_n > SUBTILE_N:  # FP8 has few iterations.
                    pre_activations.prefetch_columns(saved, fragment, SUBTILE_N, tile_n - SUBTILE_N)
            dot: Any = 0.0
            for start in range(0, SUBTILE_N, STAGING_N):
                results = []
                for offset in range(start, start + STAGING_N, FRAGMENT_N):
                    zs = next(loads)  # They complete during the following K iterations.
                    interleaver.advance_to(
                        (start + COMPUTE_FRACTION * (offset - start)) / SUBTILE_N
                    )
                    result, dot = apply_vjp(subtiles[0][:, offset : offset + FRAGMENT_N], zs, dot)
                    results.append(result)
                interleaver.advance_to((start + COMPUTE_FRACTION * STAGING_N) / SUBTILE_N)
                values = [jnp.concatenate(columns, 1) for columns in zip(*results, strict=True)]
                _store_outputs(values, matrices, fragment, column + start)
            _store_row_sums(dot, dots, fragment, column)

        return fragment.visit_subtiles(visit, tile_n, min(eager_subtiles * SUBTILE_N, tile_n))

    count = len(saved) + with_hidden
    dots = jax.ShapeDtypeStruct((width // SUBTILE_N, row_count), jnp.float32)
    outputs, partial_dots = run_grouped_gemm(
        "expert_hidden_gradient",
        groups,
        [gemm, *addends],
        make_epilogue,
        (saved, row_weights),
        (_get_output_shapes(gemm, count, STAGING_N), dots),
        staging_shape=(count, MMA_M, STAGING_N),
    )
    # Or XLA would gather each of the partial sums, and add them afterwards.
    return outputs, lax.optimization_barrier(partial_dots.sum(0))


def _get_output_shapes(gemm: GemmOperands, count: int, block_size: int) -> EpilogueOutputs:
    """The shapes of `count` matrices that `_store_outputs` writes, `block_size` columns a call."""
    if gemm.is_fp8:
        return quantize_epilogue.get_output_shapes(count, *gemm.output_shape, block_size)
    return [jax.ShapeDtypeStruct(gemm.output_shape, gemm.output_dtype)] * count, None


def _store_outputs(
    values: list[Array], outputs: Any, fragment: OutputFragment, offset: int
) -> None:
    matrices, block_scales = outputs
    if block_scales is not None:
        quantize_epilogue.quantize_and_store(values, matrices, block_scales, fragment, offset)
        return
    for buffer, matrix in zip(fragment.write_to_smem(*values), matrices, strict=True):
        store_columns(fragment, matrix, buffer, offset)


def _store_row_sums(values: Any, sums: Ref, fragment: OutputFragment, offset: int) -> None:
    subtile_index = lax.div(fragment.tile.column + offset, SUBTILE_N)

    @pl.when(fragment.is_valid & (subtile_index < len(sums)))
    def _() -> None:
        sums[subtile_index, fragment.rows] = values.sum(1)


def _load_row_weights(row_weights: Ref, fragment: OutputFragment) -> Array:
    return broadcast_per_row(load_per_row(row_weights, fragment.rows.start), FRAGMENT_N)


def _has_iteration_per_fragment(gemm: GemmOperands) -> bool:
    """With fewer K iterations, the compiler would merge fragments, and spill registers."""
    return gemm.k_iterations >= gemm.tile_n // FRAGMENT_N


def _to_float32(values: Array) -> Array:
    return values.astype(jnp.float32)


def _materialize_value(values: Array, dtype: Any) -> Array:
    """Computes `values` here. The compiler would defer it, and keep its inputs in registers."""
    return lax.optimization_barrier(values.astype(dtype))


def _add_bias(values: Array, bias: Ref | None, fragment: OutputFragment, offset: int) -> Array:
    if bias is None:
        return values
    column = jnp.minimum(fragment.tile.column + offset, bias.shape[1] - FRAGMENT_N)
    return values + load_per_column(bias.at[fragment.tile.group], column, FRAGMENT_N)
