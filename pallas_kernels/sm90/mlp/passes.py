"""The forward and backward passes of the fused expert MLP, around the four GEMMs of its weights.

Without adapters, forward saves only the pre-activations. Backward recomputes the hidden values, and
gets each routing weight's gradient as a dot product in the hidden space, so it never needs the
experts' outputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.dispatch.dispatch_combine import combine
from pallas_kernels.interface.group_offsets import TILE_M, GroupOffsets
from pallas_kernels.interface.mlp_operands import (
    Adapters,
    AssignmentMap,
    GradientRequest,
    MLPParameters,
)
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm.fused_combine import FusedCombine
from pallas_kernels.sm90.grouped_gemm.wgrad import compute_bias_gradients, compute_wgrad
from pallas_kernels.sm90.mlp import low_rank
from pallas_kernels.sm90.mlp.low_rank import LowRankTerm


class BaseGemms(Protocol):
    """The GEMMs that read the base weights. Each adds any `term` to its accumulator.

    Adapters, and the gradients of parameters, need groups that are aligned to 64 rows.
    """

    @property
    def tile_m(self) -> int:
        """The tile height that the assignments were sorted for."""

    def run_up(
        self, x_rows: Gathered, term: LowRankTerm | None, save: bool
    ) -> tuple[Array, tuple[Array, ...]]:
        """Returns the hidden values `[R, H]` and, if `save`, the pre-activations, in any layout."""

    def run_down(self, hidden: Array, term: LowRankTerm | None) -> Array:
        """Returns the experts' unweighted outputs, `[R, O]`."""

    def run_hidden_gradient(
        self,
        dy_rows: Gathered,
        term: LowRankTerm | None,
        pre_activations: tuple[Array, ...],
        row_weights: Array,
        with_hidden: bool,
    ) -> tuple[list[Array], Array]:
        """Returns the gradients of the pre-activations, each `[R, H]`, and that of `row_weights`.

        If `with_hidden`, the hidden values times `row_weights` follow the former.
        """

    def run_input_gradient(self, d_zs: Sequence[Array], term: LowRankTerm | None) -> Array:
        """Returns the gradient of the gathered tokens, `[R, D]`."""


class SavedRows(NamedTuple):
    """The residuals."""

    pre_activations: Any
    up_low_rank: Any  # `LowRankTerm.rows`, or None with no adapter
    down_low_rank: Any
    hidden: Any  # None unless `save_hidden`


def get_residual_shapes(
    pre_activations: Any,
    parameters: MLPParameters,
    row_count: int,
    dtype: Any,
    save_hidden: bool = False,
) -> SavedRows:
    """The shapes of the residuals, given those that `BaseGemms.run_up` saves."""
    adapters = parameters.get_adapters()
    ranks = map(low_rank.get_padded_rank, (adapters.ups, [adapters.down]))
    widths = *ranks, parameters.ups[0].shape[2] if save_hidden else 0
    shapes = (jax.ShapeDtypeStruct((row_count, n), dtype) if n else None for n in widths)
    return SavedRows(pre_activations, *shapes)


def run_forward(
    gemms: BaseGemms,
    x: Array,
    routing_weights: Array,
    parameters: MLPParameters,
    assignments: AssignmentMap,
    save: bool,
    save_hidden: bool = False,
) -> tuple[Array, SavedRows | tuple[()]]:
    """Returns `y [T, O]` and, if `save`, the residuals for `run_backward`.

    With `save_hidden` they include `run_up`'s hidden values, whose columns must then be in order.
    The backward pass then need not store those again for the down adapter's gradient.
    """
    adapters, groups = parameters.get_adapters(), _retile_groups(assignments, gemms.tile_m)
    x_rows = Gathered(x, assignments.row_tokens)
    up_term = low_rank.make_fprop_term("lora_up", x_rows, adapters.ups, groups)
    hidden, pre_activations = gemms.run_up(x_rows, up_term, save)
    down_term = low_rank.make_fprop_term("lora_down", hidden, [adapters.down], groups)
    y = combine(gemms.run_down(hidden, down_term), assignments.pair_rows, routing_weights)
    up_u, down_u = (term and term.rows for term in (up_term, down_term))
    saved = SavedRows(pre_activations, up_u, down_u, hidden if save_hidden else None)
    return y, saved if save else ()


def run_backward(
    gemms: BaseGemms,
    dy: Array,
    saved: SavedRows,
    x: Array,
    routing_weights: Array,
    parameters: MLPParameters,
    assignments: AssignmentMap,
    request: GradientRequest,
) -> tuple[Array, Array, MLPParameters]:
    """Returns the gradients of `x`, `routing_weights` and `request.select(parameters)`."""
    adapters, groups = parameters.get_adapters(), _retile_groups(assignments, gemms.tile_m)
    dy_rows, x_rows = Gathered(dy, assignments.row_tokens), Gathered(x, assignments.row_tokens)
    row_weights, up_count = assignments.gather_to_rows(routing_weights), len(parameters.ups)
    up_u, down_u = (saved.up_low_rank, saved.down_low_rank) if request.adapters else (None, None)

    down_term, d_down_bs = low_rank.make_dgrad_term(
        "lora_down_b_gradient", [dy_rows], down_u, [adapters.down], groups, row_weights
    )
    with_hidden = request.weights or (down_u is not None and saved.hidden is None)
    matrices, d_row_weights = gemms.run_hidden_gradient(
        dy_rows, down_term, saved.pre_activations, row_weights, with_hidden
    )
    d_zs, hidden = matrices[:up_count], matrices[up_count:]
    d_down = d_down_adapter = None
    if request.weights:
        shape = parameters.down.shape[1:]
        [d_down] = compute_wgrad(
            "expert_down_gradient", groups, dy_rows, hidden, shape, transpose_output=True
        )
    if down_u is not None:
        rows, weights = (hidden[0], None) if with_hidden else (saved.hidden, row_weights)
        [d_down_adapter] = low_rank.compute_adapter_gradients(
            "lora_down_a_gradient", rows, down_term, d_down_bs, [adapters.down], groups, weights
        )
    if request.weights or request.adapters:
        # On a mesh XLA would delay these to overlap a collective, and keep dy and `hidden` alive.
        d_down, d_down_adapter, d_zs = jax.lax.optimization_barrier((d_down, d_down_adapter, d_zs))

    up_term, d_up_bs = low_rank.make_dgrad_term(
        "lora_up_b_gradient", d_zs, up_u, adapters.ups, groups
    )
    dx_combine = FusedCombine(gemms.run_input_gradient(d_zs, up_term), assignments.pair_rows)
    if request.weights:
        shape = parameters.ups[0].shape[1:]
        *d_ups, dx = compute_wgrad(
            "expert_up_gradient", groups, x_rows, d_zs, shape, fused_combine=dx_combine
        )
    else:
        d_ups, dx = [], combine(*dx_combine)
    d_biases = compute_bias_gradients(d_zs, parameters.biases, groups) if request.biases else ()
    d_adapters = None
    if request.adapters:
        d_up_adapters = low_rank.compute_adapter_gradients(
            "lora_up_a_gradient", x_rows, up_term, d_up_bs, adapters.ups, groups
        )
        d_adapters = Adapters(d_up_adapters, d_down_adapter)
    d_parameters = MLPParameters(tuple(d_ups), d_biases, d_down, d_adapters)
    return dx, assignments.gather_from_rows(d_row_weights), d_parameters


def _retile_groups(assignments: AssignmentMap, tile_m: int) -> GroupOffsets:
    """The groups with tiles of `TILE_M` rows, as the adapters' GEMMs need them."""
    if tile_m == TILE_M:
        return assignments.groups
    sizes = jnp.diff(assignments.groups.row_offsets)
    return GroupOffsets.from_sizes(sizes, len(assignments.row_pairs))
