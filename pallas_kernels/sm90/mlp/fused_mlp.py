"""The fused expert MLP for 16-bit weights, with gathers in loads and activations in epilogues.

Group sizes and widths are multiples of 64, and the weights' row counts and adapters' ranks of 8.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import Array

from pallas_kernels.interface.activation_tracing import TracedActivation
from pallas_kernels.interface.group_offsets import TILE_M, GroupOffsets
from pallas_kernels.interface.mlp_operands import (
    AssignmentMap,
    GradientRequest,
    MLPParameters,
    Residuals,
)
from pallas_kernels.routing.sort import sort_assignments as sort_assignments
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm.fprop_dgrad import (
    GemmOperands,
    as_gathered,
    sum_grouped_gemms,
)
from pallas_kernels.sm90.mlp import fused_mlp_fp8 as fp8  # noqa: F401  Part of the back end's API.
from pallas_kernels.sm90.mlp import passes, pre_activations
from pallas_kernels.sm90.mlp.activation_epilogues import (
    run_activation_backward,
    run_up_projection,
)
from pallas_kernels.sm90.mlp.fused_mlp_mixed import MixedMLP
from pallas_kernels.sm90.mlp.low_rank import LowRankTerm

make_mixed = MixedMLP  # Part of the back end's API.


def get_residual_shapes(x: Array, parameters: MLPParameters, row_count: int) -> Residuals:
    """The shapes of the residuals that `run_forward` saves."""
    hidden_shape = row_count, parameters.ups[0].shape[2]
    saved = pre_activations.get_shapes(len(parameters.ups), hidden_shape, x.dtype)
    return passes.get_residual_shapes(
        saved, parameters, row_count, x.dtype, _saves_hidden(parameters)
    )


@functools.partial(jax.jit, static_argnames=("activation", "save"))
def run_forward(
    x: Array,
    routing_weights: Array,
    parameters: MLPParameters,
    assignments: AssignmentMap,
    activation: TracedActivation,
    save: bool,
) -> tuple[Array, Residuals]:
    """Returns `y [T, O]` and, if `save`, the residuals for `run_backward`."""
    gemms = DenseGemms(parameters, assignments.groups, activation)
    return passes.run_forward(
        gemms, x, routing_weights, parameters, assignments, save, _saves_hidden(parameters)
    )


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
    gemms = DenseGemms(parameters, assignments.groups, activation)
    return passes.run_backward(
        gemms, dy, residuals, x, routing_weights, parameters, assignments, request
    )


@dataclasses.dataclass(frozen=True)
class DenseGemms:
    """`passes.BaseGemms` on the persistent mainloop."""

    parameters: MLPParameters
    groups: GroupOffsets
    activation: TracedActivation
    tile_m: int = TILE_M

    def run_up(
        self, x_rows: Gathered, term: LowRankTerm | None, save: bool
    ) -> tuple[Array, tuple[Array, ...]]:
        gemm = GemmOperands(x_rows, self.parameters.ups, x_rows.matrix.dtype)
        ([hidden], _), saved = run_up_projection(
            gemm,
            self.parameters.biases,
            self.groups,
            self.activation,
            save,
            addends=_make_addends(gemm, term),
        )
        return hidden, saved

    def run_down(self, hidden: Array, term: LowRankTerm | None) -> Array:
        gemm = GemmOperands(hidden, (self.parameters.down,), hidden.dtype)
        return sum_grouped_gemms("expert_down", self.groups, [gemm, *_make_addends(gemm, term)])

    def run_hidden_gradient(
        self,
        dy_rows: Gathered,
        term: LowRankTerm | None,
        pre_activations: tuple[Array, ...],
        row_weights: Array,
        with_hidden: bool,
    ) -> tuple[list[Array], Array]:
        gemm = GemmOperands(dy_rows, (self.parameters.down,), dy_rows.matrix.dtype, b_k_major=True)
        (matrices, _), d_row_weights = run_activation_backward(
            gemm,
            pre_activations,
            row_weights,
            self.groups,
            self.activation,
            with_hidden,
            addends=_make_addends(gemm, term),
        )
        return matrices, d_row_weights

    def run_input_gradient(self, d_zs: Sequence[Array], term: LowRankTerm | None) -> Array:
        pairs = zip(d_zs, self.parameters.ups, strict=True)
        gemms = [GemmOperands(d_z, (up,), d_z.dtype, b_k_major=True) for d_z, up in pairs]
        gemms += _make_addends(gemms[0], term)
        return sum_grouped_gemms("expert_input_gradient", self.groups, gemms)


def _saves_hidden(parameters: MLPParameters) -> bool:
    """Storing the hidden values again would slow the backward pass's longest epilogue by 9%."""
    return parameters.get_adapters().down is not None


def _make_addends(gemm: GemmOperands, term: LowRankTerm | None) -> list[GemmOperands]:
    """`term` as more K tiles of `gemm`. A pipeline loads all its A tiles in the same way."""
    if term is None:
        return []
    rows = as_gathered(term.rows) if isinstance(gemm.a, Gathered) else term.rows
    return [dataclasses.replace(gemm, a=rows, bs=term.factors)]
