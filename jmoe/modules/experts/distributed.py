"""Applies experts of any kind on a mesh, with expert, tensor and FSDP parallelism.

1. `apply_on_mesh` shards the tokens and the weights, in a `jax.shard_map`.
2. `_apply_on_device` creates the `TokenDispatcher`, all-gathers the FSDP shards of the weights,
   fills any redundant expert slots, and divides the tokens into rounds or chunks.
3. Each round or chunk is dispatch, compute, combine.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.core.primitive import cast_to_varying
from jmoe.modules.common.parameter_sharding import get_weight_specs, replace_arrays
from jmoe.ops import unpermute
from jmoe.parallel.dispatcher.buffer_sizes import BufferCapacity
from jmoe.parallel.dispatcher.overflow_rounds import sum_over_rounds
from jmoe.parallel.dispatcher.redundant_experts import replicate_experts
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.dispatcher.token_dispatcher import TokenDispatcher
from jmoe.parallel.sharding.manual_axes import is_vma_checked, restore_replication
from jmoe.parallel.sharding.rules import align_partitions, as_spec
from jmoe.parallel.sharding.tokens import map_tokens, shard_sequences
from jmoe.parallel.sharding.weights import WeightSharding

if TYPE_CHECKING:
    from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions


def apply_on_mesh(
    experts: RoutedExperts, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
) -> jax.Array:
    """Returns `[..., T, *out]`: each token's weighted sum of its experts' outputs."""
    if options.strategy.fp8 and (not experts.fp8 or options.weight_inputs):
        raise ValueError(
            "Strategy(fp8=True) would change these experts' results. It is for MLP experts with "
            'fp8=True, or FrozenExperts with format="fp8", without LoRA or weight_inputs.'
        )
    if options.strategy.redundant_experts and experts.mixes_tokens:
        raise ValueError(
            f"Strategy(redundant_experts={options.strategy.redundant_experts}) divides an expert's "
            f"tokens among devices, but {type(experts).__name__} mix them. Leave it at 0."
        )
    weights = experts.get_compute_weights()
    if experts.operand_dtype is not None:
        tokens = tokens.replace(x=tokens.x.astype(experts.operand_dtype))
    specs = align_partitions(get_weight_specs(experts, experts.num_experts))
    shardings = {name: WeightSharding.create(value, specs[name]) for name, value in weights.items()}
    args_graph, args_state = nnx.split(expert_args)  # What is not an array stays a Python value.

    def apply_to_shard(
        tokens: RoutedTokens, sequence_args: Any, weights: Any, args_state: Any
    ) -> jax.Array:
        tokens = tokens.replace(sequence_args=sequence_args)
        local = _LocalExperts(weights, args_state, experts, args_graph, options)
        if not options.is_expert_choice:
            return _apply_on_device(local, shardings, tokens)
        assert options.capacity is not None
        tokens, order = tokens.compact_expert_choice(options.capacity, options.implementation)
        outputs = _apply_on_device(local, shardings, tokens)
        return unpermute(outputs, order, implementation=options.implementation)

    y = map_tokens(
        apply_to_shard,
        tokens.replace(sequence_args={}),
        tokens.shape,
        shard_sequences(tokens.sequence_args, tokens.shape),
        (weights, {name: as_spec(sharding.partition) for name, sharding in shardings.items()}),
        (args_state, jax.P()),
        full_sequences=experts.mixes_tokens or options.is_expert_choice,
    )
    return restore_replication(y, tokens.x)


def _apply_on_device(
    experts: _LocalExperts, shardings: Mapping[str, WeightSharding], tokens: RoutedTokens
) -> jax.Array:
    module, options, shape = experts.module, experts.options, tokens.shape
    sequence_capacity = None
    if module.mixes_tokens:
        sequence_capacity = options.capacity or shape[-1]
        # A sequence is seeded by its first token, which the experts' device may not receive.
        tokens = tokens.replace(
            token_indices=jnp.broadcast_to(tokens.token_indices[..., :1], shape)
        )
    dispatcher = TokenDispatcher.create(
        tokens,
        shardings,
        module.num_experts,
        sequence_capacity,
        options.strategy,
        options.implementation,
    )
    weights = {
        name: shardings[name].all_gather(shard, dispatcher.expert_axes, dispatcher.tensor_axes)
        for name, shard in experts.weights.items()
    }
    experts = dataclasses.replace(experts, weights=weights)
    if is_vma_checked():  # Before any loop, so that gradients are all-reduced once, not each round.
        tokens, experts = cast_to_varying((tokens, experts), dispatcher.all_axes)
    if dispatcher.is_local:
        return experts.compute_outputs(dispatcher, tokens)

    flat = (math.prod(shape[:-1]), shape[-1]) if module.mixes_tokens else (math.prod(shape),)
    tokens = tokens.reshape(*flat)
    if dispatcher.strategy.redundant_experts:
        expert_ids, weights = replicate_experts(dispatcher, tokens.expert_ids, experts.weights)
        tokens = tokens.replace(expert_ids=expert_ids)
        experts = dataclasses.replace(experts, weights=weights)
    if dispatcher.uses_all_to_all and not module.mixes_tokens:
        operands = dispatcher, experts, tokens
        y = sum_over_rounds(_process_all_to_all_round, operands, *dispatcher.plan_rounds(tokens))
    else:
        chunks = dispatcher.split_chunks(tokens)
        y = jnp.concatenate([_process_chunk(dispatcher, experts, chunk) for chunk in chunks])
    return y.reshape(*shape, *y.shape[len(flat) :])


def _process_all_to_all_round(
    dispatcher: TokenDispatcher,
    experts: _LocalExperts,
    tokens: RoutedTokens,
    mask: jax.Array,
    capacity: BufferCapacity,
) -> jax.Array:
    """Dispatch, compute and combine for the assignments in `mask`, which fit in `capacity`."""
    received, row_map = dispatcher.dispatch(tokens.mask_assignments(mask), capacity.token_count)
    max_assignment_count = dispatcher.group_size * capacity.assignment_count
    outputs = experts.compute_outputs(dispatcher, received, max_assignment_count)
    return dispatcher.combine(outputs, row_map)


def _process_chunk(
    dispatcher: TokenDispatcher, experts: _LocalExperts, tokens: RoutedTokens
) -> jax.Array:
    """Dispatch, compute and combine where no send buffer can overflow: all-gather, or sequences."""
    received, row_map = dispatcher.dispatch(tokens)
    if experts.module.mixes_tokens or not dispatcher.expert_axes:
        outputs = experts.compute_outputs(dispatcher, received)
    else:  # About 1 / P of the gathered assignments are local, so the experts allocate only that.
        operands = dispatcher, experts, received
        outputs = sum_over_rounds(_compute_local_round, operands, *dispatcher.plan_rounds(received))
    return dispatcher.combine(outputs, row_map)


def _compute_local_round(
    dispatcher: TokenDispatcher,
    experts: _LocalExperts,
    tokens: RoutedTokens,
    mask: jax.Array,
    capacity: BufferCapacity,
) -> jax.Array:
    """Computes the all-gathered assignments in `mask`, with no communication."""
    tokens = tokens.mask_assignments(mask)
    return experts.compute_outputs(dispatcher, tokens, capacity.assignment_count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LocalExperts:
    """One device's experts, as a pytree of the arrays that they read.

    Attributes:
        weights: this device's part of each weight, by name.
        args_state: the arrays in `expert_args`.
        module: the global experts, whose own arrays `weights` replaces.
        args_graph: the rest of `expert_args`.
        options: those of the call.
    """

    weights: dict[str, jax.Array]
    args_state: Any
    module: RoutedExperts = dataclasses.field(metadata={"static": True})
    args_graph: Any = dataclasses.field(metadata={"static": True})
    options: RunOptions = dataclasses.field(metadata={"static": True})

    def compute_outputs(
        self,
        dispatcher: TokenDispatcher,
        tokens: RoutedTokens,
        max_assignment_count: int | None = None,
    ) -> jax.Array:
        """Applies the experts to tokens with local expert ids, and at most that many valid ones."""
        module = replace_arrays(self.module, self.weights)
        module.num_experts = dispatcher.local_expert_count
        expert_args = nnx.merge(self.args_graph, self.args_state)
        options = dataclasses.replace(self.options, max_assignment_count=max_assignment_count)
        if not (dispatcher.is_local or module.mixes_tokens):
            # The capacity bounds one device's tokens, not all the received ones.
            options = dataclasses.replace(options, capacity=None)
        if (
            module.compacts_assignments
            or max_assignment_count is None
            or max_assignment_count >= tokens.expert_ids.size
        ):
            return module.compute_outputs(tokens, expert_args, options)
        tokens, order = tokens.compact(max_assignment_count, options.implementation)
        outputs = module.compute_outputs(tokens, expert_args, options)
        return unpermute(outputs, order, implementation=options.implementation)
