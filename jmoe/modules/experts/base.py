"""The interface between a layer and its experts.

`RoutedExperts.compute_outputs` is a pure function of three inputs. Every array of the tokens starts
with the token axes, every variable of the experts starts with the expert axis, and `expert_args`
are replicated. So it can run on any shard: a subset of the experts (their slices of the variables,
with `num_experts` and the ids to match) and a subset of the tokens (full sequences, if the experts
mix tokens). The shards' outputs sum to the global output, random numbers included.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import qwix_hooks, validation
from jmoe.core.backend import Implementation, check_unpartitioned
from jmoe.core.eager_modules import compile_eager_method
from jmoe.modules.common.parameter_sharding import get_arrays
from jmoe.modules.experts.distributed import apply_on_mesh
from jmoe.modules.experts.qwix_rules import reject_qwix_rules
from jmoe.ops import unpermute
from jmoe.ops.common.quantization import FP8_COMPUTE_DTYPE
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.dispatcher.strategy import Method, Strategy, as_strategy
from jmoe.parallel.sharding.auto_axes import with_auto_axes
from jmoe.parallel.sharding.mesh import get_current_mesh
from jmoe.routing.ranking import sanitize_expert_ids

Arguments = Mapping[str, Any]
CapacityScope = Literal["sequence", "device"]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The static options of a call.

    Attributes:
        capacity: an unchecked upper bound on each expert's assignments, or None. It sizes buffers.
        capacity_scope: whether that bound holds for each sequence, or for all the tokens together.
        weight_inputs: whether weights scale the experts' inputs instead of their outputs.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.
        strategy: the options of the token dispatcher, on a mesh.
        max_assignment_count: an unchecked upper bound on the assignments of flat tokens, or None.
        is_expert_choice: whether K = E, and each expert selected `capacity` tokens of a sequence.
    """

    capacity: int | None = None
    capacity_scope: CapacityScope = "sequence"
    weight_inputs: bool = False
    implementation: Implementation = None
    strategy: Strategy = dataclasses.field(default_factory=Strategy)
    max_assignment_count: int | None = None
    is_expert_choice: bool = False


class RoutedExperts(nnx.Module):
    """The base class of a set of experts.

    Attributes:
        mixes_tokens: whether a token's output depends on others of its sequence.
        takes_sequence_args: whether `compute_outputs` reads `RoutedTokens.sequence_args`.
        compacts_assignments: whether `compute_outputs` sizes its buffers by
            `RunOptions.max_assignment_count`. If not, it gets compacted tokens.
        has_adapters: whether it has low-rank adapters.
        num_experts: E.
        dtype: that of the output, or None if it follows x and the weights.
        fp8: whether `compute_outputs` rounds x to FP8, so that x may be dispatched in FP8.
    """

    mixes_tokens: ClassVar[bool] = False
    takes_sequence_args: ClassVar[bool] = False
    compacts_assignments: ClassVar[bool] = False
    has_adapters: ClassVar[bool] = False
    num_experts: int
    dtype: DTypeLike | None = None
    fp8: bool = False

    def compute_outputs(
        self, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
    ) -> jax.Array:
        """Returns `[..., T, *out]`, each token's weighted sum of its experts. Changes no state."""
        raise NotImplementedError

    def split_rngs_per_expert(self) -> Self:
        """Returns these experts with an expert axis on every variable, RNG state included."""
        return self

    def advance_rngs(self, tokens: RoutedTokens, expert_args: Arguments) -> None:
        """Advances the RNG streams of `compute_outputs`, once per call. Reads only shapes."""

    @property
    def is_quantized(self) -> bool:
        """Whether the weights are stored quantized, or rounded to FP8 at each call."""
        return self.fp8

    @property
    def operand_dtype(self) -> DTypeLike | None:
        """If not None, the dtype that x and the weights are cast to, before any collective."""
        return FP8_COMPUTE_DTYPE if self.fp8 and self.dtype is not None else self.dtype

    def get_compute_weights(self) -> dict[str, jax.Array]:
        """The arrays by name, in the dtypes in which collectives transfer them."""
        arrays, dtype = get_arrays(self), self.operand_dtype
        return arrays if dtype is None else jax.tree.map(lambda array: array.astype(dtype), arrays)

    @qwix_hooks.disable_interception
    @compile_eager_method
    def apply_to_tokens(
        self, tokens: RoutedTokens, expert_args: Arguments | None, options: RunOptions
    ) -> jax.Array:
        """Computes the outputs, on the current mesh if there is one, and advances the RNGs."""
        expert_args = validation.as_arguments("expert_args", expert_args)
        if not self.takes_sequence_args:
            reject_sequence_args(tokens.sequence_args)
        experts = self.split_rngs_per_expert()
        if get_current_mesh().empty:
            y = experts._apply_without_mesh(tokens, expert_args, options)
        else:
            y = apply_on_mesh(experts, tokens, expert_args, options)
        self.advance_rngs(tokens, expert_args)
        return y

    def _apply_without_mesh(
        self, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
    ) -> jax.Array:
        implementation = options.implementation
        tokens = tokens.replace(expert_ids=check_unpartitioned(tokens.expert_ids, implementation))
        if not options.is_expert_choice:
            return self.compute_outputs(tokens, expert_args, options)
        assert options.capacity is not None
        tokens, order = tokens.compact_expert_choice(options.capacity, implementation)
        outputs = self.compute_outputs(tokens, expert_args, options)
        return unpermute(outputs, order, implementation=implementation)

    @reject_qwix_rules
    @with_auto_axes
    def __call__(
        self,
        x: ArrayLike,
        expert_ids: ArrayLike,
        weights: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        expert_args: Arguments | None = None,
        token_args: Arguments | None = None,
        sequence_args: Arguments | None = None,
        weight_inputs: bool = False,
        implementation: Implementation = None,
        strategy: Strategy | Method | None = None,
    ) -> jax.Array:
        """Applies the experts to assignments of your own, with no token dropping.

        Args:
            x: `[..., T, D]`.
            expert_ids: integers `[..., T, K]`. An id outside `[0, E)` means "no expert".
            weights: `[..., T, K]`.
            segment_ids: as in `MoE.__call__`.
            positions: as in `MoE.__call__`.
            expert_args: as in `MoE.__call__`.
            token_args: as in `MoE.__call__`.
            sequence_args: as in `MoE.__call__`.
            weight_inputs: as in `MoE`.
            implementation: as in `MoE`.
            strategy: as in `MoE`.

        Returns:
            `[..., T, O]`.
        """
        x, weights = validation.as_floats("x", x), validation.as_floats("weights", weights)
        expert_ids = validation.as_expert_ids(expert_ids, x.shape[: min(weights.ndim, x.ndim) - 1])
        validation.check_shape("weights", weights, expert_ids.shape, "like expert_ids")
        expert_ids = sanitize_expert_ids(expert_ids, self.num_experts)
        tokens = RoutedTokens.create(
            x, expert_ids, weights, segment_ids, positions, token_args, sequence_args
        )
        options = RunOptions(None, "sequence", weight_inputs, implementation, as_strategy(strategy))
        return self.apply_to_tokens(tokens, expert_args, options)


def reject_sequence_args(sequence_args: Arguments) -> None:
    """Raises if experts that cannot take `sequence_args` got any."""
    if sequence_args:
        raise TypeError(
            f"Only jmoe.SequenceExperts take sequence_args, but got {list(sequence_args)}. Wrap "
            "your module in it, or for jmoe.Experts, pass a value for each token in token_args."
        )


def check_builtin_input(tokens: RoutedTokens, expert_args: Arguments, d_model: int) -> jax.Array:
    """Returns `x [..., T, D]` for built-in experts, which take nothing else."""
    if names := [*expert_args, *tokens.args]:
        raise TypeError(
            f"Built-in experts take no expert_args or token_args, but got {names}. Write the "
            "expert as a module, and wrap it in jmoe.Experts or jmoe.SequenceExperts."
        )
    reason = f"since the experts have d_model={d_model}"
    validation.check_shape("x", tokens.x, (*tokens.shape, d_model), reason)
    return tokens.x
