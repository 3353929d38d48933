"""The q, k and v projections of attention experts and their attention, fused where possible."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.core.backend import Backends, Implementation
from jmoe.core.fused_function import FusedFunction
from jmoe.ops.attention.api import attend_in_segments
from jmoe.ops.attention.primitives import attention
from jmoe.ops.attention.rotary import apply_rotary_embeddings
from jmoe.ops.dispatch.api import dispatch_to_rows
from jmoe.ops.matmul.api import apply_grouped_linear
from jmoe.routing.row_map import RowMap
from pallas_kernels.interface.attention_operands import (
    HEAD_DIM_ALIGNMENT,
    MAX_HEAD_DIM,
    QKV,
    AttentionConfig,
    ProjectionInputs,
    RowLayout,
)
from pallas_kernels.interface.group_offsets import GROUP_ALIGNMENT

FUSED_ROTARY_HEAD_DIMS = (64, 128)


def project_and_attend(
    inputs: ProjectionInputs,
    layout: RowLayout,
    config: AttentionConfig,
    implementation: Implementation,
    input_weights: Array | None,
) -> Array:
    """Returns the attention's output `[R, heads, head_dim]`, with zeros in the padding.

    `layout` has the alignment of `choose_alignment`. `input_weights [T, K]` scale the tokens.
    """
    if input_weights is None and choose_alignment(inputs, config, implementation) > 1:
        return _fused_attention(inputs, layout, config=config, implementation=implementation)
    qkv = _project_rows(inputs, layout, config, implementation, input_weights)
    return attend_in_segments(qkv, layout.segments, config, implementation)


def choose_alignment(
    inputs: ProjectionInputs, config: AttentionConfig, implementation: Implementation
) -> int:
    """The multiple that each expert's rows are padded to: 1, unless the fused kernels can run."""
    head_dim = config.head_dim
    is_fusable = (
        _BACKENDS.expect_pallas(implementation, inputs.x.dtype)
        and all(size % GROUP_ALIGNMENT == 0 for w in inputs.weights for size in w.shape[1:])
        and head_dim % HEAD_DIM_ALIGNMENT == 0
        and head_dim <= MAX_HEAD_DIM
        and (config.rope_base is None or head_dim in FUSED_ROTARY_HEAD_DIMS)
    )
    return GROUP_ALIGNMENT if is_fusable else 1


def split_heads(qkv: QKV[Array], positions: Array, config: AttentionConfig) -> QKV[Array]:
    """Reshapes `[..., heads * W]` to `[..., heads, W]`, and applies any rotary embeddings."""
    width = config.head_dim
    query, key, value = (x.reshape(*x.shape[:-1], x.shape[-1] // width, width) for x in qkv)
    if config.rope_base is not None:
        query, key = (apply_rotary_embeddings(x, positions, config.rope_base) for x in (query, key))
    return QKV(query, key, value)


def _project_rows(
    inputs: ProjectionInputs,
    layout: RowLayout,
    config: AttentionConfig,
    implementation: Implementation,
    input_weights: Array | None = None,
) -> QKV[Array]:
    row_map = RowMap(layout.pair_rows, layout.row_pairs)
    rows = dispatch_to_rows(inputs.x, row_map, implementation, input_weights)
    projected = (
        apply_grouped_linear(rows, weight, bias, layout.group_sizes, implementation)
        for weight, bias in zip(inputs.weights, inputs.biases or [None] * 3, strict=True)
    )
    return split_heads(QKV(*projected), layout.positions, config)


@dataclasses.dataclass(frozen=True)
class _UnfusedAttention:
    """The reference for the fused kernels, as separate operations on `implementation`."""

    implementation: Implementation

    def run_forward(
        self, inputs: ProjectionInputs, indices: RowLayout, config: AttentionConfig
    ) -> tuple[Array, Any]:
        qkv = _project_rows(inputs, indices, config, self.implementation)
        output, lse = attention.forward(qkv, indices.segments, **self._get_options(config))
        return output, (qkv, lse)

    def run_backward(
        self,
        d_output: Array,
        inputs: ProjectionInputs,
        indices: RowLayout,
        output: Array,
        residuals: Any,
        config: AttentionConfig,
    ) -> ProjectionInputs:
        (qkv, lse), options = residuals, self._get_options(config)
        d_qkv = attention.backward(d_output, qkv, indices.segments, [output, lse], **options)
        project = functools.partial(
            _project_rows, layout=indices, config=config, implementation=self.implementation
        )
        return jax.vjp(project, inputs)[1](QKV(*d_qkv))[0]

    def _get_options(self, config: AttentionConfig) -> dict[str, Any]:
        precision = jax.default_matmul_precision.value
        return {"config": config, "implementation": self.implementation, "precision": precision}


_BACKENDS = Backends(
    _UnfusedAttention("xla"),
    "pallas_kernels.sm90.attention.projected_attention",
    (jnp.bfloat16, jnp.float16),
)
_fused_attention = FusedFunction("projected_attention", _BACKENDS, _UnfusedAttention)
