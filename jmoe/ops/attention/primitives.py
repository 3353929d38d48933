"""Attention on segments as JAX primitives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jmoe.core import validation
from jmoe.core.backend import Backends
from jmoe.core.fused_function import FusedFunction
from jmoe.core.primitive import Operation, merge_batch, move_batch_to_front
from jmoe.ops.attention.xla import PortableAttention
from pallas_kernels.interface.attention_operands import MAX_HEAD_DIM

BACKENDS = Backends(
    PortableAttention(),
    "pallas_kernels.sm90.attention.flash_attention",
    (jnp.bfloat16, jnp.float16),
    pallas_max_width=MAX_HEAD_DIM,
)

attention = FusedFunction("attention", BACKENDS, lambda _: PortableAttention(static_loops=True))


def _concatenate_batch(
    operation: Operation, operands: Sequence[Array], axes: Sequence[int | None], **options: Any
) -> list[Array]:
    """Every operand has an entry for each row or each segment, so a batch is just more of them."""
    batched = move_batch_to_front(operands, axes)
    batch_size, row_count = batched[0].shape[:2]
    validation.check_row_count("The batch of rows", batch_size * row_count)
    results = operation(*map(merge_batch, batched), **options)
    return [result.reshape(batch_size, row_count, *result.shape[1:]) for result in results]


for _primitive in (attention.call, attention.forward, attention.backward, attention.tangent):
    _primitive.operation.define_vmap(functools.partial(_concatenate_batch, _primitive.operation))
