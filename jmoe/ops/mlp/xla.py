"""The reference expert MLP, composed of public functions. It runs on any device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.core.backend import Implementation
from jmoe.ops.dispatch.api import permute, unpermute
from jmoe.ops.matmul.api import (
    Groups,
    add_group_biases,
    choose_layout,
    multiply_groups,
    zero_padding_rows,
)
from jmoe.ops.matmul.padded_layout import PaddedLayout
from jmoe.ops.matmul.weight_only import multiply_weight_only
from jmoe.ops.mlp.fp8_emulation import fp8_linear, quantize_weights, round_gradients, upcast_exactly
from jmoe.routing.permutation import Permutation
from jmoe.routing.row_map import RowMap
from pallas_kernels.interface.activation_tracing import TracedActivation
from pallas_kernels.interface.group_offsets import TILE_M, GroupOffsets
from pallas_kernels.interface.mlp_operands import (
    Adapter,
    AssignmentMap,
    GradientRequest,
    MLPParameters,
    Residuals,
    Weight,
    WeightOnlyKernels,
)


def unfused_mlp(
    x: Array,
    weights: Array,
    parameters: MLPParameters,
    order: Permutation,
    activate: Callable[..., Array],
    implementation: Implementation,
    weight_inputs: bool = False,
) -> Array:
    """Returns `y [T, O]`."""
    sizes: Groups = order.group_sizes
    if not parameters.is_weight_only:
        order, sizes = choose_layout(order, x.dtype, implementation)
    adapters = parameters.get_adapters()
    zero_padding = functools.partial(zero_padding_rows, order=order, groups=sizes)

    def apply_linear(
        rows: Array, kernels: Weight, adapter: Adapter | None, bias: Array | None = None
    ) -> Array:
        rows = rows[:, : kernels.shape[1]]  # `fused_mlp` pads rows more than kernels.
        if isinstance(kernels, WeightOnlyKernels):
            out = multiply_weight_only(rows, kernels, order.group_sizes, implementation)
        else:
            out = multiply_groups(rows, kernels, sizes, implementation)
        out = _add_adapter(out, rows, adapter, sizes, implementation, zero_padding)
        return add_group_biases(out, bias, sizes, implementation)

    input_weights, output_weights = (weights, None) if weight_inputs else (None, weights)
    gather = functools.partial(permute, implementation=implementation)
    if isinstance(sizes, PaddedLayout):
        rows = _repeat_result(gather, len(parameters.ups), x, order, input_weights)
    else:
        rows = [gather(x, order, input_weights)] * len(parameters.ups)
    projections = zip(rows, parameters.ups, adapters.ups, parameters.biases, strict=True)
    ups = [zero_padding(apply_linear(*projection)) for projection in projections]
    hidden = zero_padding(activate(*ups).astype(x.dtype))
    outputs = apply_linear(hidden, parameters.down, adapters.down)
    return unpermute(outputs, order, output_weights, implementation=implementation)


def unfused_fp8_mlp(
    x: Array,
    weights: Array,
    parameters: MLPParameters,
    order: Permutation,
    activate: Callable[..., Array],
    implementation: Implementation,
    weight_inputs: bool = False,
) -> Array:
    """`unfused_mlp` with the roundings of the FP8 kernels, which do not apply to adapters."""
    sizes, parameters = order.group_sizes, parameters.dequantize_weights(x.dtype)
    rows = permute(x, order, weights if weight_inputs else None, implementation=implementation)
    linear = functools.partial(fp8_linear, sizes=sizes, implementation=implementation)
    add_adapter = functools.partial(_add_adapter, sizes=sizes, implementation=implementation)
    adapters = parameters.get_adapters()
    joined = linear(rows, jnp.concatenate(parameters.ups, -1), is_down=False)
    joined = jax.lax.optimization_barrier(joined)  # Rounds before the bias: see `upcast_exactly`.
    parts = zip(jnp.split(joined, len(parameters.ups), -1), parameters.biases, strict=True)
    ups = [add_group_biases(up, bias, sizes, implementation) for up, bias in parts]
    ups = round_gradients([upcast_exactly(up) for up in ups])
    hidden = activate(*(add_adapter(z, rows, a) for z, a in zip(ups, adapters.ups, strict=True)))
    if not weight_inputs:
        hidden *= order.row_weights(weights).astype(jnp.float32)[:, None]
    hidden = hidden.astype(x.dtype)
    outputs = add_adapter(linear(hidden, parameters.down, is_down=True), hidden, adapters.down)
    return unpermute(outputs, order, implementation=implementation)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _repeat_result(function: Callable[..., Array], count: int, *arguments: Any) -> list[Array]:
    """`[function(*arguments)] * count`, whose cotangents are each pulled back before their sum.

    For `permute`, that sums `[T, D]` arrays, and saves a pass over `[R, D]` ones.
    """
    return [function(*arguments)] * count


@_repeat_result.defjvp
def _repeat_result_jvp(
    function: Callable[..., Array], count: int, primals: tuple, tangents: tuple
) -> tuple[list[Array], list[Array]]:
    results = [jax.jvp(function, primals, tangents) for _ in range(count)]
    return [results[0][0]] * count, [tangent for _, tangent in results]


def _add_adapter(
    out: Array,
    rows: Array,
    adapter: Adapter | None,
    sizes: Groups,
    implementation: Implementation,
    zero_padding: Callable[[Array], Array] = lambda rows: rows,
) -> Array:
    """Returns `out + (rows @ adapter.a) @ adapter.b`, group by group."""
    if adapter is None:
        return out
    low_rank_rows = zero_padding(multiply_groups(rows, adapter.a, sizes, implementation))
    update = multiply_groups(low_rank_rows, adapter.b, sizes, implementation)
    # Fused into its consumer, the sum changes XLA's choice of FMAs, so b = 0 would change bits.
    return jax.lax.optimization_barrier(out + update)


@dataclasses.dataclass(frozen=True)
class ReferenceMLP:
    """The functions above, with the API of a fused MLP's back end. It saves no residuals."""

    implementation: Implementation
    function: Callable[..., Array] = unfused_mlp

    @property
    def fp8(self) -> "ReferenceMLP":
        return ReferenceMLP(self.implementation, unfused_fp8_mlp)

    quantize_weights = staticmethod(quantize_weights)

    def make_mixed(self, tile_m: int) -> "ReferenceMLP":
        return self

    def sort_assignments(
        self,
        expert_ids: Array,
        num_experts: int,
        row_count: int,
        alignment: int,
        tile_m: int = TILE_M,
    ) -> AssignmentMap:
        order = Permutation.from_indices(expert_ids, num_experts, row_count, alignment=alignment)
        groups = GroupOffsets.from_sizes(order.group_sizes, row_count, tile_m)
        return AssignmentMap(groups, order.row_map.pair_rows, order.row_map.row_pairs)

    def run_forward(
        self,
        x: Array,
        weights: Array,
        parameters: MLPParameters,
        assignments: AssignmentMap,
        activation: TracedActivation,
        save: bool,
    ) -> tuple[Array, None]:
        row_map = RowMap(assignments.pair_rows, assignments.row_pairs)
        order = Permutation(row_map, jnp.diff(assignments.groups.row_offsets), dropped=jnp.int32(0))
        y = self.function(x, weights, parameters, order, activation.function, self.implementation)
        return y, None

    def run_backward(
        self,
        dy: Array,
        residuals: Residuals,
        x: Array,
        weights: Array,
        parameters: MLPParameters,
        assignments: AssignmentMap,
        activation: TracedActivation,
        request: GradientRequest,
    ) -> tuple[Array, Array, MLPParameters]:
        def run_mlp(x: Array, weights: Array, parameters: MLPParameters) -> Array:
            return self.run_forward(x, weights, parameters, assignments, activation, save=False)[0]

        dx, d_weights, d_parameters = jax.vjp(run_mlp, x, weights, parameters)[1](dy)
        return dx, d_weights, request.select(d_parameters)
