"""Custom experts that see one token at a time."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.core.backend import relax_implementation
from jmoe.core.primitive import cast_to_varying
from jmoe.modules.experts.base import Arguments, RunOptions
from jmoe.modules.experts.custom.jaxpr_interpreter import Interpreter, UnsupportedJaxprError
from jmoe.modules.experts.custom.mlp_matcher import MLPMatch
from jmoe.modules.experts.custom.padded_vmap import PaddedBlocks
from jmoe.modules.experts.custom.sorted_rows import SortedRows
from jmoe.modules.experts.custom.stacked_module import ExpertCall, StackedExperts
from jmoe.ops import expert_mlp
from jmoe.ops.dispatch.api import combine_to_tokens, dispatch_to_rows
from jmoe.ops.matmul.primitives import MATMULS
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.routing.row_map import RowMap

# `apply_expert(one expert's state, token, token_index, token_args)` returns its output.
ExpertFunction = Callable[[nnx.State, jax.Array, jax.Array, Arguments], jax.Array]


class Experts(StackedExperts):
    """E copies of your own module, each called as `expert(token, **args)` on one token.

    An expert maps `[D]` to `[O]`. Each copy has its own initial values, and each token its own
    random numbers, new at every call. The copies' variables are in `stack`, as `[E, ...]`.

    Args:
        make_expert: builds one expert from an `nnx.Rngs`. It runs once, under `jax.vmap`.
        num_experts: E.
        rngs: split among the copies.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> experts = jmoe.Experts(lambda rngs: nnx.Linear(16, 8, rngs=rngs), 4, rngs=rngs)
        >>> y, stats = jmoe.MoE(jmoe.Router(16, 4, rngs=rngs), experts)(jnp.ones((5, 16)))
        >>> y.shape, experts.stack.kernel.shape
        ((5, 8), (4, 16, 8))
    """

    _positional_names = "token"

    def _compute_batch(
        self, call: ExpertCall, tokens: RoutedTokens, options: RunOptions, has_shared_gradient: bool
    ) -> jax.Array:
        def apply_expert(
            state: nnx.State, token: jax.Array, token_index: jax.Array, args: Arguments
        ) -> jax.Array:
            return _check_output(call(state, token_index, (token,), args), token)

        shape, capacity = tokens.shape, options.capacity
        if capacity is not None and options.capacity_scope == "sequence":
            capacity *= shape[0]
        options = dataclasses.replace(options, capacity=capacity, capacity_scope="device")
        state, tokens = cast_to_varying((nnx.state(self.stack), tokens.reshape(math.prod(shape))))
        if mlp := _match_fusable_mlp(apply_expert, state, tokens, options):
            return self._run_fused_mlp(mlp, state, tokens, options).reshape(*shape, -1)
        if interpreter := self._trace_interpreter(apply_expert, state, tokens, options):
            outputs, row_map = self._run_sorted_rows(interpreter, state, tokens, options)
        else:
            outputs, row_map = self._run_padded_blocks(
                apply_expert, state, tokens, options, has_shared_gradient
            )
        weights = None if options.weight_inputs else tokens.weights
        y = combine_to_tokens(outputs, row_map, options.implementation, weights)
        return y.reshape(*shape, *y.shape[1:])

    def _run_fused_mlp(
        self, mlp: MLPMatch, state: nnx.State, tokens: RoutedTokens, options: RunOptions
    ) -> jax.Array:
        leaves = jax.tree.leaves(state)
        return expert_mlp(
            tokens.x.astype(mlp.dtype),
            tokens.expert_ids,
            tokens.weights,
            **{name: leaves[i].astype(mlp.dtype) for name, i in mlp.parameters.items()},
            activation=mlp.activation,
            implementation=options.implementation,
            _max_assignment_count=self._count_max_rows(tokens, options),
        )

    def _count_max_rows(self, tokens: RoutedTokens, options: RunOptions) -> int:
        assignment_count = tokens.expert_ids.size
        return min(assignment_count, self.num_experts * (options.capacity or assignment_count))

    def _trace_interpreter(
        self, expert: ExpertFunction, state: nnx.State, tokens: RoutedTokens, options: RunOptions
    ) -> Interpreter | None:
        """Returns None if the expert needs padded blocks, or is faster on them."""
        try:
            interpreter = Interpreter.trace(
                expert, state, tokens.x, tokens.token_indices, tokens.args
            )
        except UnsupportedJaxprError:
            return None
        dtypes = interpreter.matmul_dtypes
        if all(MATMULS.expect_pallas(options.implementation, dtype) for dtype in dtypes):
            return interpreter
        # The XLA grouped matmul is faster only than blocks that copy weights, and only on a CPU.
        is_cpu_fallback = jax.default_backend() == "cpu" and options.implementation != "pallas"
        copies_weights = not PaddedBlocks.is_one_per_expert(
            tokens.expert_ids.size, self.num_experts, options.capacity
        )
        return interpreter if is_cpu_fallback and copies_weights else None

    def _run_sorted_rows(
        self, interpreter: Interpreter, state: nnx.State, tokens: RoutedTokens, options: RunOptions
    ) -> tuple[jax.Array, RowMap]:
        rows = SortedRows(tokens, self.num_experts, self._count_max_rows(tokens, options), options)
        implementation = relax_implementation(options.implementation)
        metadata = dispatch_to_rows(
            (tokens.token_indices, tokens.args), rows.row_map, implementation
        )
        [outputs] = interpreter(rows, *jax.tree.leaves((state, rows.x, metadata)))
        return outputs, rows.row_map

    def _run_padded_blocks(
        self,
        apply_expert: ExpertFunction,
        state: nnx.State,
        tokens: RoutedTokens,
        options: RunOptions,
        has_shared_gradient: bool,
    ) -> tuple[jax.Array, RowMap]:
        blocks = PaddedBlocks.from_expert_ids(tokens.expert_ids, self.num_experts, options.capacity)
        rows = blocks.dispatch(tokens.x, options.implementation)
        if options.weight_inputs:
            rows = _scale_rows(rows, tokens.weights, blocks, options)
        outputs = jax.vmap(jax.vmap(apply_expert, in_axes=(None, 0, 0, 0)))(
            blocks.gather_weights(state, has_shared_gradient),
            rows,
            *blocks.dispatch(
                (tokens.token_indices, tokens.args), relax_implementation(options.implementation)
            ),
        )
        return jax.lax.collapse(outputs, 0, 2), blocks.row_map


def _match_fusable_mlp(
    apply_expert: ExpertFunction, state: nnx.State, tokens: RoutedTokens, options: RunOptions
) -> MLPMatch | None:
    """Returns None unless the expert is an MLP that the fused kernels can run."""
    if options.weight_inputs or not MATMULS.expect_pallas(options.implementation, jnp.bfloat16):
        return None
    mlp = MLPMatch.trace(apply_expert, state, tokens.x, tokens.token_indices, tokens.args)
    return mlp if mlp and MATMULS.expect_pallas(options.implementation, mlp.dtype) else None


def _scale_rows(
    rows: jax.Array, weights: jax.Array, blocks: PaddedBlocks, options: RunOptions
) -> jax.Array:
    per_assignment = dataclasses.replace(blocks, row_map=blocks.row_map.per_pair())
    weights = weights.reshape(-1, *[1] * (rows.ndim - 2))
    row_weights = per_assignment.dispatch(weights, relax_implementation(options.implementation))
    return (rows * row_weights).astype(rows.dtype)


def _check_output(output: jax.Array, token: jax.Array) -> jax.Array:
    if not 1 <= output.ndim <= token.ndim:
        raise ValueError(
            f"An expert gets one token, of shape {token.shape}, and must return one: shape [O], or "
            f"as many axes as it got. It returned shape {output.shape}."
        )
    return output
