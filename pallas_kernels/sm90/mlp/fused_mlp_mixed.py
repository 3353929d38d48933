"""The fused expert MLP on the mixed-input mainloop: for packed weights, and for few tokens.

It rounds where `fused_mlp` does, and sums in the same order, so 16-bit weights give the same bits
in both. Only packed weights have a backward pass here.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.launch import Ref, round_up
from pallas_kernels.interface.activation_tracing import TracedActivation
from pallas_kernels.interface.mlp_operands import (
    AssignmentMap,
    GradientRequest,
    MLPParameters,
    Residuals,
    WeightOnlyKernels,
)
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, interleave_columns
from pallas_kernels.sm90.mixed_input.epilogue import OutputBlock, store_blocks
from pallas_kernels.sm90.mixed_input.grouped_gemm import run_mixed_gemm
from pallas_kernels.sm90.mixed_input.spec import Term
from pallas_kernels.sm90.mixed_input.weight_tiles import WeightTiles, describe_weight
from pallas_kernels.sm90.mlp import passes
from pallas_kernels.sm90.mlp.low_rank import LowRankTerm


@dataclasses.dataclass(frozen=True)
class MixedMLP:
    """The functions of `fused_mlp`, for assignments that are sorted into tiles of `tile_m` rows."""

    tile_m: int

    def get_residual_shapes(self, x: Array, parameters: MLPParameters, row_count: int) -> Residuals:
        shape = jax.ShapeDtypeStruct((row_count, parameters.ups[0].shape[2]), x.dtype)
        saved = (shape,) * len(parameters.ups)
        return passes.get_residual_shapes(saved, parameters, row_count, x.dtype)

    @functools.partial(jax.jit, static_argnames=("self", "activation", "save"))
    def run_forward(
        self,
        x: Array,
        routing_weights: Array,
        parameters: MLPParameters,
        assignments: AssignmentMap,
        activation: TracedActivation,
        save: bool,
    ) -> tuple[Array, Residuals]:
        gemms = MixedGemms(parameters, assignments, activation, self.tile_m)
        if (adapters := parameters.adapters) and adapters.down:  # It reads the hidden values too.
            down = adapters.down._replace(a=gemms.order_inputs(adapters.down.a))
            parameters = parameters._replace(adapters=adapters._replace(down=down))
        return passes.run_forward(gemms, x, routing_weights, parameters, assignments, save)

    @functools.partial(jax.jit, static_argnames=("self", "activation", "request"))
    def run_backward(
        self,
        dy: Array,
        residuals: Residuals,
        x: Array,
        routing_weights: Array,
        parameters: MLPParameters,
        assignments: AssignmentMap,
        activation: TracedActivation,
        request: GradientRequest,
    ) -> tuple[Array, Array, MLPParameters]:
        gemms = MixedGemms(parameters, assignments, activation, self.tile_m)
        return passes.run_backward(
            gemms, dy, residuals, x, routing_weights, parameters, assignments, request
        )


@dataclasses.dataclass(frozen=True)
class MixedGemms:
    """`passes.BaseGemms`. The forward pass's hidden values are in the order of `order_inputs`."""

    parameters: MLPParameters
    assignments: AssignmentMap
    activation: TracedActivation
    tile_m: int

    @property
    def ups(self) -> tuple[Any, ...]:
        return tuple(map(_get_stored, self.parameters.ups))

    @property
    def down(self) -> Any:
        return _get_stored(self.parameters.down)

    @property
    def tiles(self) -> WeightTiles:
        return describe_weight(self.down, transposed=False)

    def order_inputs(self, rows: Array) -> Array:
        """Puts axis 1 in the order in which the forward pass dequantizes weights."""
        tiles = self.tiles
        return interleave_columns(rows, tiles.values_per_half) if tiles.interleaves_inputs else rows

    def run_up(
        self, x_rows: Gathered, term: LowRankTerm | None, save: bool
    ) -> tuple[Array, tuple[Array, ...]]:
        x, tiles, up_count = x_rows.matrix, self.tiles, len(self.ups)

        def activate(biases: Sequence[Ref], outputs: Any, blocks: list[OutputBlock]) -> None:
            hidden, saved = outputs
            for first in range(0, len(blocks), up_count):
                pairs, block = zip(blocks[first:], biases, strict=False), blocks[first]
                zs = [z.values if b is None else z.values + z.load_per_column(b) for z, b in pairs]
                values = self.activation(*(z.astype(jnp.float32) for z in zs)).astype(x.dtype)
                if tiles.interleaves_inputs:
                    block.store_interleaved(hidden, values, tiles.values_per_half)
                else:
                    block.store(hidden, values)
                for matrix, z in zip(saved, zs, strict=False):
                    block.store(matrix, z)

        shape = self._describe_rows(self.parameters.ups[0].shape[2], x.dtype)
        return self._run_gemm(
            "mixed_up",
            [Term(self.order_inputs(x), self.ups)],
            _make_fprop_term(term),
            activate,
            (shape, (shape,) * (up_count * save)),
            epilogue_inputs=self.parameters.biases,
            gathers_tokens=True,
        )

    def run_down(self, hidden: Array, term: LowRankTerm | None) -> Array:
        shape = self._describe_rows(self.parameters.down.shape[2], hidden.dtype)
        terms = [Term(hidden, (self.down,))]
        return self._run_gemm("mixed_down", terms, _make_fprop_term(term), store_blocks, shape)

    def run_hidden_gradient(
        self,
        dy_rows: Gathered,
        term: LowRankTerm | None,
        pre_activations: tuple[Array, ...],
        row_weights: Array,
        with_hidden: bool,
    ) -> tuple[list[Array], Array]:
        def apply_vjp(inputs: Any, outputs: Any, blocks: list[OutputBlock]) -> None:
            (saved, row_weights), (matrices, dots) = inputs, outputs
            # All the loads start before the first store, so that their latencies overlap.
            loaded = [(b.load_per_row(row_weights), *map(b.load, saved)) for b in blocks]
            for block, (weights, *zs) in zip(blocks, loaded, strict=True):
                d_hidden, *zs = (values.astype(jnp.float32) for values in (block.values, *zs))
                hidden, *d_zs = self.activation.compute_vjp(d_hidden * weights, *zs)
                for matrix, values in zip(matrices, [*d_zs, hidden * weights], strict=False):
                    block.store(matrix, values)
                block.store_row_sums(dots, d_hidden * hidden)

        row_count, width = pre_activations[0].shape
        shapes = [self._describe_rows(width, dy_rows.matrix.dtype)] * (len(self.ups) + with_hidden)
        matrices, partial_dots = self._run_gemm(
            "mixed_hidden_gradient",
            [Term(dy_rows.matrix, (self.down,))],
            _make_dgrad_term(term, [self.parameters.get_adapters().down]),
            apply_vjp,
            (shapes, jax.ShapeDtypeStruct((width // MMA_M, row_count), jnp.float32)),
            epilogue_inputs=(pre_activations, row_weights),
            gathers_tokens=True,
            transposed=True,
        )
        # Or XLA would gather each of the partial sums, and add them afterwards.
        return matrices, lax.optimization_barrier(partial_dots.sum(0))

    def run_input_gradient(self, d_zs: Sequence[Array], term: LowRankTerm | None) -> Array:
        return self._run_gemm(
            "mixed_input_gradient",
            [Term(d_z, (up,)) for d_z, up in zip(d_zs, self.ups, strict=True)],
            _make_dgrad_term(term, self.parameters.get_adapters().ups),
            store_blocks,
            self._describe_rows(self.parameters.ups[0].shape[1], d_zs[0].dtype),
            transposed=True,
        )

    def _run_gemm(self, name: str, *operands: Any, **options: Any) -> Any:
        return run_mixed_gemm(name, self.assignments, self.tile_m, *operands, **options)

    def _describe_rows(self, width: int, dtype: Any) -> jax.ShapeDtypeStruct:
        shape = len(self.assignments.row_pairs), round_up(width, MMA_M)
        return jax.ShapeDtypeStruct(shape, dtype)


def _get_stored(weight: Any) -> Any:
    return weight.stored if isinstance(weight, WeightOnlyKernels) else weight


def _make_fprop_term(term: LowRankTerm | None) -> Term | None:
    if term is None:
        return None
    return Term(term.rows, tuple(factor.mT for factor in term.factors))


def _make_dgrad_term(term: LowRankTerm | None, adapters: Sequence[Any]) -> Term | None:
    if term is None:
        return None
    rank = sum(adapter.b.shape[1] for adapter in adapters if adapter)
    return Term(term.rows, (term.factors[0][..., :rank],))
