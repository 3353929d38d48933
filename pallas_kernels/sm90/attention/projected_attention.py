"""The q, k and v projections of attention experts, fused with the attention that follows them.

The projections gather their tokens, and add biases and rotary embeddings in their epilogues. The
attention kernels undo the rotation in theirs, and one GEMM sums the three input gradients in its
accumulator. So no other pass touches the rows. Group sizes and widths are multiples of 64.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.launch import Ref
from pallas_kernels.interface.attention_operands import (
    QKV,
    AttentionConfig,
    ProjectionInputs,
    RowLayout,
    compute_rope_frequencies,
)
from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.sm90.attention import flash_attention
from pallas_kernels.sm90.attention.rotary import Rotation
from pallas_kernels.sm90.gemm.epilogue import SUBTILE_N, Epilogue, OutputFragment
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm.fprop_dgrad import (
    GemmOperands,
    run_grouped_gemm,
    store_columns,
    sum_grouped_gemms,
)
from pallas_kernels.sm90.grouped_gemm.fused_combine import FusedCombine
from pallas_kernels.sm90.grouped_gemm.wgrad import compute_bias_gradients, compute_wgrad
from pallas_kernels.sm90.instructions.fragment_layouts import load_per_column, load_per_row

type Residuals = tuple[QKV[Array], Array]  # The queries, keys and values, and the log-sum-exp.


@functools.partial(jax.jit, static_argnames="config")
def run_forward(
    inputs: ProjectionInputs, layout: RowLayout, config: AttentionConfig
) -> tuple[Array, Residuals]:
    """Returns the attention's output `[R, heads, head_dim]`."""
    groups, x_rows, rotation = _prepare_operands(inputs, layout, config)
    biases, rotations = inputs.biases or [None] * 3, [rotation, rotation, None]
    project = functools.partial(_project_heads, x_rows, groups, config.head_dim)
    qkv = QKV(*map(project, inputs.weights, biases, rotations))
    output, lse = flash_attention.run_forward(qkv, layout.segments, config)
    return output, (qkv, lse)


@functools.partial(jax.jit, static_argnames="config")
def run_backward(
    d_output: Array,
    inputs: ProjectionInputs,
    layout: RowLayout,
    output: Array,
    residuals: Residuals,
    config: AttentionConfig,
) -> ProjectionInputs:
    """The gradients of `inputs`."""
    (qkv, lse), (x, weights, biases) = residuals, inputs
    groups, x_rows, rotation = _prepare_operands(inputs, layout, config)
    d_qkv = flash_attention.run_backward(
        d_output, qkv, layout.segments, output, lse, config, rotation
    )
    d_rows = [jax.lax.collapse(gradient, 1) for gradient in d_qkv]
    dgrads = [
        GemmOperands(d, (weight,), x.dtype, b_k_major=True)
        for d, weight in zip(d_rows, weights, strict=True)
    ]
    dx_rows = sum_grouped_gemms("attention_input_gradient", groups, dgrads)
    wgrad = functools.partial(compute_wgrad, "attention_weight_gradient", groups, x_rows)
    # One kernel takes operands of one shape, so grouped-query attention needs two.
    first = 0 if weights.query.shape == weights.key.shape else 1
    d_query = wgrad(d_rows[:1], weights.query.shape[1:]) if first else []
    *d_weights, dx = wgrad(
        d_rows[first:], weights.key.shape[1:], fused_combine=FusedCombine(dx_rows, layout.pair_rows)
    )
    d_biases = biases and QKV._make(compute_bias_gradients(d_rows, biases, groups))
    return ProjectionInputs(dx, QKV(*d_query, *d_weights), d_biases)


def _prepare_operands(
    inputs: ProjectionInputs, layout: RowLayout, config: AttentionConfig
) -> tuple[GroupOffsets, Gathered, Rotation | None]:
    groups = GroupOffsets.from_sizes(layout.group_sizes, len(layout.row_pairs))
    x_rows = Gathered(inputs.x, layout.row_pairs // layout.pair_rows.shape[1])
    if config.rope_base is None:
        return groups, x_rows, None
    positions = layout.positions[None].astype(jnp.float32)
    frequencies = compute_rope_frequencies(config.head_dim, config.rope_base, jnp.float32)
    return groups, x_rows, Rotation(positions, jnp.asarray(frequencies))


def _project_heads(
    x_rows: Gathered,
    groups: GroupOffsets,
    head_dim: int,
    weight: Array,
    bias: Array | None,
    rotation: Rotation | None,
) -> Array:
    """Returns `[R, heads, head_dim]`. Rows past the last group are not written."""
    dtype, width = weight.dtype, weight.shape[2]

    def make_epilogue(inputs: Any, output: Ref, fragment: OutputFragment) -> Epilogue:
        # The barrier below keeps this ahead of the next accumulator, which takes the registers.
        (bias, rotation), tile, values = inputs, fragment.tile, fragment.values
        if bias is not None:
            # Out-of-bounds columns are not stored, so they may get any bias.
            offsets = range(0, values.shape[1], SUBTILE_N)
            columns = [jnp.minimum(tile.column + offset, width - SUBTILE_N) for offset in offsets]
            subtiles = [load_per_column(bias.at[tile.group], c, SUBTILE_N) for c in columns]
            values += jnp.concatenate(subtiles, axis=1)
        if rotation is not None:
            positions = load_per_row(rotation.positions.at[0], fragment.rows.start)
            values = rotation.apply(values, positions)
        store = functools.partial(store_columns, fragment, output)
        result = fragment._replace(values=jax.lax.optimization_barrier(values))
        return lambda interleaver: result.store_subtiles(interleaver, store)

    whole_heads = SUBTILE_N if rotation is None else head_dim
    gemm = GemmOperands(x_rows, (weight,), dtype, tile_n_multiple=whole_heads)
    shape = jax.ShapeDtypeStruct(gemm.output_shape, dtype)
    rows = run_grouped_gemm(
        "attention_projection", groups, [gemm], make_epilogue, (bias, rotation), shape
    )
    return rows.reshape(len(rows), -1, head_dim)
