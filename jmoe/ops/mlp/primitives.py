"""The fused expert MLP as JAX primitives.

Calls, their gradients and `vmap` over tokens run on the fused kernels. Everything else (forward
mode, second derivatives, `vmap` over parameters or of a gradient) uses the reference MLP.

Residuals are opaque here: the Pallas back end declares their shapes, and only it writes or reads
them. The reference recomputes what it needs.
"""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jmoe.core import validation
from jmoe.core.backend import Backends, Implementation
from jmoe.core.fused_function import TreeOperation, instantiate_tangents, select_cotangents
from jmoe.core.primitive import is_zero, merge_batch, move_batch_to_front
from jmoe.ops.mlp.xla import ReferenceMLP
from pallas_kernels.interface.activation_tracing import TracedActivation
from pallas_kernels.interface.group_offsets import (
    GROUP_ALIGNMENT,
    TILE_M,
    WEIGHT_ROW_ALIGNMENT,
    GroupOffsets,
)
from pallas_kernels.interface.mixed_tiling import Tiling, choose_mlp_tiling
from pallas_kernels.interface.mlp_operands import (
    Adapter,
    AssignmentMap,
    FP8Weights,
    GradientRequest,
    MLPParameters,
    Residuals,
    WeightOnlyKernels,
)
from pallas_kernels.interface.quantization import FP8_ALIGNMENT, Quantized

BACKENDS = Backends(
    ReferenceMLP("xla"),
    "pallas_kernels.sm90.mlp.fused_mlp",
    (jnp.bfloat16, jnp.float16),
)
MAX_SORTED_EXPERTS = 2048  # The sort kernel holds a few integers for each expert in registers.
# `_call_and_save` returns y, the leaves of an `AssignmentMap`, and from this index the residuals.
_FIRST_RESIDUAL = 1 + len(GroupOffsets._fields) + 2


class Inputs(NamedTuple):
    """The differentiable operands."""

    x: Array
    weights: Array
    parameters: MLPParameters


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    """The static options.

    Attributes:
        mixed_tiling: that of the mixed-input kernels, if they run. `choose_tiling` sets it.
    """

    activation: TracedActivation
    fp8: bool
    mixed_tiling: Tiling | None = None

    @property
    def tiling(self) -> Tiling:
        return self.mixed_tiling or Tiling(FP8_ALIGNMENT if self.fp8 else GROUP_ALIGNMENT, TILE_M)

    def choose_tiling(self, parameters: MLPParameters, max_count: int, save: bool) -> "MLPConfig":
        tiling = None if self.fp8 else choose_mlp_tiling(parameters, max_count, save)
        return dataclasses.replace(self, mixed_tiling=tiling)

    def select_variant(self, backend: Any) -> Any:
        if self.mixed_tiling:
            return backend.make_mixed(self.mixed_tiling.tile_m)
        return backend.fp8 if self.fp8 else backend

    def run_forward(
        self, backend: Any, inputs: Inputs, assignments: AssignmentMap, save: bool
    ) -> Any:
        return self.select_variant(backend).run_forward(*inputs, assignments, self.activation, save)

    def get_residual_shapes(self, inputs: Inputs, assignments: AssignmentMap) -> Residuals:
        kernels = self.select_variant(importlib.import_module(BACKENDS.pallas))
        return kernels.get_residual_shapes(inputs.x, inputs.parameters, len(assignments.row_pairs))


def fused_mlp(
    inputs: Inputs,
    expert_ids: Array,
    config: MLPConfig,
    implementation: Implementation,
    max_assignment_count: int,
) -> Array:
    """Returns `y [T, O]`, for up to `max_assignment_count` routed assignments. It pads widths."""
    x, weights, parameters = inputs
    x, parameters = _pad_widths((x, parameters), config)
    if config.fp8 and not parameters.is_quantized:
        parameters = parameters._replace(
            fp8_weights=_quantize_parameters(parameters, implementation)
        )
    [y] = _call(
        Inputs(x, weights.astype(jnp.float32), parameters),
        expert_ids,
        config=config,
        implementation=implementation,
        max_count=max_assignment_count,
    )
    return y[:, : inputs.parameters.down.shape[-1]]


def _pad_widths(arrays: Any, config: MLPConfig) -> Any:
    """Pads every axis but the first. The middle axis of three holds a weight's rows."""
    row_alignment = GROUP_ALIGNMENT if config.fp8 else WEIGHT_ROW_ALIGNMENT
    # Mosaic drops a TMA axis of one tile, so the second half of an FP8 tile would alias the first.
    min_width = FP8_ALIGNMENT if config.fp8 else 0

    def pad(array: Any, column_alignment: int = GROUP_ALIGNMENT) -> Any:
        if isinstance(array, Adapter):  # The columns of `a` are the rows of `b`.
            return Adapter(pad(array.a, row_alignment), pad(array.b))
        if isinstance(array, WeightOnlyKernels):  # With no copy.
            return WeightOnlyKernels(array.stored, column_alignment)
        multiples = (
            (1, row_alignment, column_alignment) if array.ndim == 3 else (1, column_alignment)
        )
        padding = [
            (0, max(-size % n, min_width - size) if n > 1 else 0)
            for size, n in zip(array.shape, multiples, strict=False)
        ]
        return jnp.pad(array, padding) if any(map(any, padding)) else array

    return jax.tree.map(pad, arrays, is_leaf=lambda n: isinstance(n, Adapter | WeightOnlyKernels))


_define_operation = functools.partial(TreeOperation, backends=BACKENDS, make_reference=ReferenceMLP)


@_define_operation
def _quantize_weights(backend: Any, weights: Sequence[Array]) -> Any:
    return backend.fp8.quantize_weights(weights)


def is_weight_quantization(equation: JaxprEqn) -> bool:
    """Whether `equation` quantizes weights, which `jmoe.quantize_once` moves out of loops."""
    return _quantize_weights.operation.matches(equation)


def _quantize_parameters(parameters: MLPParameters, implementation: Implementation) -> FP8Weights:
    quantized = []
    for weights in jax.lax.stop_gradient((parameters.ups, (parameters.down,))):
        leaves = _quantize_weights(weights, implementation=implementation)
        quantized.append([Quantized(data, scales) for data, scales in itertools.batched(leaves, 2)])
    (ups, (down, k_major_down)), count = quantized, len(parameters.ups)
    return FP8Weights([*ups[:count], down], [*ups[count:], k_major_down])


def _sort_assignments(
    backend: Any, inputs: Inputs, expert_ids: Array, config: MLPConfig, max_count: int
) -> AssignmentMap:
    num_experts, (alignment, tile_m) = inputs.parameters.down.shape[0], config.tiling
    max_rows = max_count + min(num_experts, max_count) * (alignment - 1)
    validation.check_row_count("expert_ids", max_rows)
    sorter = backend if num_experts <= MAX_SORTED_EXPERTS else ReferenceMLP("xla")
    row_count = max_rows - max_rows % alignment
    return sorter.sort_assignments(expert_ids, num_experts, row_count, alignment, tile_m)


@_define_operation
def _call(
    backend: Any, inputs: Inputs, expert_ids: Array, config: MLPConfig, max_count: int
) -> Array:
    config = config.choose_tiling(inputs.parameters, max_count, save=False)
    assignments = _sort_assignments(backend, inputs, expert_ids, config, max_count)
    return config.run_forward(backend, inputs, assignments, save=False)[0]


@_define_operation
def _call_and_save(
    backend: Any, inputs: Inputs, expert_ids: Array, config: MLPConfig, max_count: int
) -> tuple[Array, AssignmentMap, Residuals]:
    assignments = _sort_assignments(backend, inputs, expert_ids, config, max_count)
    y, residuals = config.run_forward(backend, inputs, assignments, save=True)
    if residuals is None:  # The types are fixed while tracing, before the back end is chosen.
        shapes = config.get_residual_shapes(inputs, assignments)
        residuals = jax.tree.map(lambda leaf: jnp.full(leaf.shape, jnp.nan, leaf.dtype), shapes)
    return y, assignments, residuals


@_define_operation
def _tangent(
    _: Any,
    inputs: Inputs,
    assignments: AssignmentMap,
    residuals: Residuals,
    tangents: list[Array | None],
    config: MLPConfig,
) -> Array:
    """Linear in `tangents`, one for each leaf of `inputs`. Its transpose is `_gradients`."""

    def run_mlp(inputs: Inputs) -> Array:
        return config.run_forward(ReferenceMLP(None), inputs, assignments, save=False)[0]

    return jax.jvp(run_mlp, (inputs,), (instantiate_tangents(inputs, tangents),))[1]


@_define_operation
def _gradients(
    backend: Any,
    inputs: Inputs,
    assignments: AssignmentMap,
    residuals: Residuals,
    dy: Array,
    config: MLPConfig,
    request: GradientRequest,
) -> Any:
    variant = config.select_variant(backend)
    return variant.run_backward(dy, residuals, *inputs, assignments, config.activation, request)


@_call.operation.define_jvp
def _call_jvp(primals: Sequence[Array], tangents: Sequence[Any], tree: Any, **options: Any) -> Any:
    inputs, expert_ids = tree.unflatten(primals)
    if inputs.parameters.is_quantized:  # The kernels give y, so that it has the bits of inference.
        _, d_outputs = _call.jvp(primals, tangents, tree=tree, **options)
        return _call(inputs, expert_ids, **options), d_outputs
    config = options["config"].choose_tiling(inputs.parameters, options["max_count"], save=True)
    options["config"] = config
    outputs = _call_and_save(inputs, expert_ids, **options)
    y, *offsets, pair_rows, row_pairs = outputs[:_FIRST_RESIDUAL]
    assignments = AssignmentMap(GroupOffsets(*offsets), pair_rows, row_pairs)
    shapes = config.get_residual_shapes(inputs, assignments)
    residuals = jax.tree.unflatten(jax.tree.structure(shapes), outputs[_FIRST_RESIDUAL:])
    if fp8_weights := inputs.parameters.fp8_weights:  # Backward needs only one of their layouts.
        parameters = inputs.parameters._replace(fp8_weights=fp8_weights._replace(k_major=[]))
        inputs = inputs._replace(parameters=parameters)  # Those were its last leaves.
    nonzero = [None if is_zero(t) else t for t in tangents[: len(jax.tree.leaves(inputs))]]
    del options["max_count"]  # `assignments` determines the row count.
    return [y], _tangent(inputs, assignments, residuals, nonzero, **options)


@_tangent.operation.define_transpose
def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, tree: Any, **options: Any) -> Any:
    *constants, tangents = tree.unflatten(operands)
    tangent_indices = jax.tree.unflatten(jax.tree.structure(constants[0]), range(len(tangents)))
    x, weights, parameters = tangent_indices

    def has_tangent(*indices: Any) -> bool:
        return any(tangents[i] is not None for i in jax.tree.leaves(indices))

    request = GradientRequest(
        weights=has_tangent(parameters.ups, parameters.down),
        biases=has_tangent(parameters.biases),
        adapters=has_tangent(parameters.adapters),
    )
    dy = ad.instantiate_zeros(cotangents[0])
    gradients = _gradients(*constants, dy, request=request, **options)
    computed = jax.tree.leaves((x, weights, request.select(parameters)))
    return select_cotangents(gradients, [tangents[i] for i in computed], len(operands))


@_call.operation.define_vmap
def _call_vmap(operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Any:
    x, weights, *parameters, expert_ids = operands
    if any(axis is not None for axis in axes[2:-1]):
        return _call.vmap(operands, axes, **options)
    tokens = move_batch_to_front((x, weights, expert_ids), (*axes[:2], axes[-1]))
    x, weights, expert_ids = map(merge_batch, tokens)
    options["max_count"] *= len(tokens[0])
    [y] = _call.operation(x, weights, *parameters, expert_ids, **options)
    return [y.reshape(*tokens[0].shape[:2], y.shape[-1])]


# A pullback that leaves `jvp` or `vmap` runs on the kernels, so these two rules take the residuals
# from the primitive itself. That call is dead code if the pullback is applied inside.
@_call_and_save.operation.define_jvp
def _call_and_save_jvp(primals: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
    outputs, d_outputs = _call_and_save.jvp(primals, tangents, **options)
    residuals = _call_and_save.operation(*primals, **options)[_FIRST_RESIDUAL:]
    zeros = [ad.Zero(jax.typeof(residual).to_tangent_aval()) for residual in residuals]
    return outputs[:_FIRST_RESIDUAL] + residuals, d_outputs[:_FIRST_RESIDUAL] + zeros


@_call_and_save.operation.define_vmap
def _call_and_save_vmap(
    operands: Sequence[Array], axes: Sequence[int | None], **options: Any
) -> Any:
    def compute_residuals(batched: dict[int, Array]) -> list[Array]:
        unbatched = (batched.get(i, operand) for i, operand in enumerate(operands))
        return _call_and_save.operation(*unbatched, **options)[_FIRST_RESIDUAL:]

    batched = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    outputs = _call_and_save.vmap(operands, axes, **options)
    return outputs[:_FIRST_RESIDUAL] + jax.lax.map(compute_residuals, batched)
