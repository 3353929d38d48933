"""The token dispatcher: sends tokens to the devices of their experts, and the outputs back.

    received, row_map = dispatcher.dispatch(tokens)
    outputs = ...  # This device's experts, on the received tokens.
    y = dispatcher.combine(outputs, row_map)

| Method | Dispatch | Combine |
|---|---|---|
| `"exchange_tokens"` | permute, all-to-all (EP), all-gather (TP) | the transpose of that |
| `"gather_tokens"` | all-gather (EP and TP) | reduce-scatter |
| `"gather_weights"` | nothing: every device has all experts | nothing |

EP and TP are the mesh axes of expert and tensor parallelism. Call it inside a `jax.shard_map`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.core.backend import Implementation
from jmoe.ops.common.quantization import FP8_COMPUTE_DTYPE, move_in_fp8
from jmoe.ops.dispatch.api import combine_to_tokens, dispatch_to_rows
from jmoe.parallel.dispatcher.all_to_all import exchange, exchange_back
from jmoe.parallel.dispatcher.buffer_sizes import BufferSizeModel, RoundPlan
from jmoe.parallel.dispatcher.cursor import DispatchCursor
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.dispatcher.strategy import Method, Strategy
from jmoe.parallel.sharding.manual_axes import get_possible_batch_axes
from jmoe.parallel.sharding.mesh import MeshAxes, count_devices, get_current_mesh
from jmoe.parallel.sharding.weights import WeightSharding, get_common_axes
from jmoe.routing.ranking import NO_EXPERT, sanitize_expert_ids
from jmoe.routing.row_map import RowMap
from pallas_kernels.interface.quantization import E4M3


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TokenDispatcher:
    """Moves flat tokens `[N, ...]`, or sequences `[B, T, ...]` if it has a `sequence_capacity`.

    Attributes:
        num_experts: E, over all devices.
        expert_axes: the P devices along these have different experts.
        tensor_axes: the devices along these each compute a partial sum of an expert's output.
        all_axes: the devices along these run the layer together, with equal numbers of rounds.
        sequence_capacity: for experts that mix tokens, the maximum number of tokens that one
            sequence assigns to one expert. None for other experts.
        strategy: the method, the buffer sizes and the stages of the all-to-all.
        implementation: the back end of the permutations.
    """

    num_experts: int
    expert_axes: MeshAxes
    tensor_axes: MeshAxes
    all_axes: MeshAxes
    sequence_capacity: int | None
    strategy: Strategy
    implementation: Implementation

    @classmethod
    def create(
        cls,
        tokens: RoutedTokens,
        shardings: Mapping[str, WeightSharding],
        num_experts: int,
        sequence_capacity: int | None,
        strategy: Strategy,
        implementation: Implementation,
    ) -> "TokenDispatcher":
        """Takes the axes from the weights' `shardings`, and selects a method if none is given."""
        weights = shardings.values()
        used = {name for weight in weights for axes in weight.partition for name in axes}
        used.update(get_possible_batch_axes(tokens.x))
        dispatcher = cls(
            num_experts,
            get_common_axes(weight.partition[0] for weight in weights),
            get_common_axes(weight.tensor_axes for weight in weights),
            tuple(name for name in get_current_mesh().axis_names if name in used),
            sequence_capacity,
            strategy,
            implementation,
        )
        if count_devices(dispatcher.expert_axes) == 1:
            strategy = dataclasses.replace(strategy, redundant_experts=0)
            dispatcher = dataclasses.replace(dispatcher, strategy=strategy)
        method = strategy.method or dispatcher._select_method(tokens, shardings)
        if method == "gather_weights" or not tokens.expert_ids.size:
            strategy = Strategy("gather_weights")
            return dataclasses.replace(
                dispatcher, expert_axes=(), tensor_axes=(), strategy=strategy
            )
        if not dispatcher.expert_axes:  # Tensor parallelism alone is one all-gather.
            method, strategy = "gather_tokens", dataclasses.replace(strategy, chunks=1)
        strategy = dataclasses.replace(strategy, method=method)
        return dataclasses.replace(dispatcher, strategy=strategy)

    @property
    def group_size(self) -> int:
        """The number of devices whose tokens this device receives, including itself."""
        return count_devices(self.expert_axes + self.tensor_axes)

    @property
    def is_local(self) -> bool:
        """Whether no token moves, so that there is nothing to dispatch or combine."""
        return not self.expert_axes + self.tensor_axes

    @property
    def local_expert_count(self) -> int:
        """The number of experts on each device: E / P, and the redundant ones."""
        return self.num_experts // count_devices(self.expert_axes) + self.strategy.redundant_experts

    @property
    def uses_all_to_all(self) -> bool:
        """Whether each token goes only to the devices of its experts."""
        return self.strategy.method == "exchange_tokens"

    def dispatch(
        self, tokens: RoutedTokens, token_capacity: int | None = None
    ) -> tuple[RoutedTokens, RowMap | None]:
        """Sends this device's tokens, and receives those of its experts.

        Args:
            tokens: this device's tokens, with global expert ids, or those of `replicate_experts`.
            token_capacity: for an all-to-all of flat tokens, the rows of each destination's buffer.
                No destination may have more tokens: see `plan_rounds`.

        Returns:
            The received tokens, with local expert ids, and the `row_map` argument of `combine`.
        """
        if not self.uses_all_to_all:
            received = self._all_gather(tokens, self.expert_axes + self.tensor_axes)
            return self._localize_expert_ids(received), None

        row_map = _map_to_buffers(
            self._get_destinations(tokens),
            count_devices(self.expert_axes),
            token_capacity or self._count_sequence_rows(tokens.shape[-1]),
        )
        received = self._all_to_all(self._fill_buffers(tokens.replace(sequence_args={}), row_map))
        if tokens.sequence_args:  # Every sequence has a buffer on every device.
            gather = functools.partial(lax.all_gather, axis_name=self.expert_axes, tiled=True)
            received = received.replace(sequence_args=jax.tree.map(gather, tokens.sequence_args))
        return self._all_gather(self._localize_expert_ids(received), self.tensor_axes), row_map

    def combine(self, outputs: jax.Array, row_map: RowMap | None) -> jax.Array:
        """Returns the received tokens' weighted `outputs` to their devices, and sums them there."""
        if row_map is None:
            return _reduce_scatter(outputs, self.expert_axes + self.tensor_axes)
        outputs, axis = _reduce_scatter(outputs, self.tensor_axes), self._destination_axis
        buffers = exchange_back(
            outputs[None], self.expert_axes, devices_per_host=self.strategy.devices_per_host
        ).swapaxes(0, axis)
        rows = lax.collapse(buffers, axis, axis + 2)
        return combine_to_tokens(rows, row_map, self.implementation)

    def plan_rounds(self, tokens: RoutedTokens) -> tuple[DispatchCursor, RoundPlan]:
        """Divides the assignments of flat tokens into rounds that fit buffers of a static size.

        An all-to-all needs that before `dispatch`, for its send buffers. An all-gather needs it
        afterwards, for the experts' rows.
        """
        model = self._model_buffer_sizes(*tokens.expert_ids.shape)
        if self.uses_all_to_all:
            destinations = self._get_destinations(tokens)
            destination_count = model.destination_count
            plan = model.plan_all_to_all(self.strategy.slack, self.strategy.chunks)
        else:  # All local experts are destination 0, and -1 stays -1.
            destinations, destination_count = jnp.minimum(tokens.expert_ids, 0), 1
            plan = model.plan_all_gather(self.strategy.slack)
        return DispatchCursor.create(destinations, destination_count, self.all_axes), plan

    def split_chunks(self, tokens: RoutedTokens) -> list[RoutedTokens]:
        """Splits the first axis into `Strategy.chunks` parts, whose transfers XLA can overlap."""
        size = math.ceil(len(tokens.x) / self.strategy.chunks)
        return [
            jax.tree.map(lambda leaf, start=start: leaf[start : start + size], tokens)
            for start in range(0, len(tokens.x), size)
        ]

    # Expert placement: device d has the ids from d * `local_expert_count` on.

    def _get_destinations(self, tokens: RoutedTokens) -> jax.Array:
        return tokens.expert_ids // self.local_expert_count  # Rounds down, so -1 stays -1.

    def _localize_expert_ids(self, tokens: RoutedTokens) -> RoutedTokens:
        """Numbers this device's experts from 0, and replaces all other ids with -1."""
        if not self.expert_axes:
            return tokens
        count = self.local_expert_count
        local_ids = tokens.expert_ids - lax.axis_index(self.expert_axes) * count
        return tokens.replace(expert_ids=sanitize_expert_ids(local_ids, count))

    # Communication.

    @property
    def _destination_axis(self) -> int:
        """Send buffers are `[P, rows, ...]` for flat tokens, and `[B, P, rows, ...]` otherwise."""
        return 0 if self.sequence_capacity is None else 1

    def _fill_buffers(self, tokens: RoutedTokens, row_map: RowMap) -> RoutedTokens:
        """Copies tokens into the send buffers, in order. An unused row gets no expert."""
        shifted = tokens.replace(x=None, expert_ids=tokens.expert_ids - NO_EXPERT)  # Padding is 0.
        buffers = dispatch_to_rows(shifted, row_map, "xla")
        x = dispatch_to_rows(tokens.x, row_map, self.implementation)
        return buffers.replace(x=x, expert_ids=buffers.expert_ids + NO_EXPERT)

    def _all_to_all(self, buffers: RoutedTokens) -> RoutedTokens:
        def exchange_leaf(leaf: jax.Array) -> jax.Array:
            axis, device_count = self._destination_axis, count_devices(self.expert_axes)
            buffer_shape = device_count, leaf.shape[axis] // device_count
            leaf = leaf.reshape(*leaf.shape[:axis], *buffer_shape, *leaf.shape[axis + 1 :])
            leaf = leaf.swapaxes(0, axis)
            per_host = self.strategy.devices_per_host
            # `exchange` sees one expert for each device, so it returns `[1, P * rows, ...]`.
            return exchange(leaf, self.expert_axes, devices_per_host=per_host)[0]

        return self._apply_collective(exchange_leaf, buffers)

    def _all_gather(self, tokens: RoutedTokens, axes: MeshAxes) -> RoutedTokens:
        if count_devices(axes) == 1:
            return tokens
        return self._apply_collective(lambda leaf: lax.all_gather(leaf, axes, tiled=True), tokens)

    def _apply_collective(
        self, collective: Callable[[jax.Array], jax.Array], tokens: RoutedTokens
    ) -> RoutedTokens:
        if not self.strategy.fp8:
            return jax.tree.map(collective, tokens)
        x = move_in_fp8(collective, tokens.x.astype(FP8_COMPUTE_DTYPE)).astype(tokens.x.dtype)
        return jax.tree.map(collective, tokens.replace(x=None)).replace(x=x)

    # Sizes and costs.

    def _model_buffer_sizes(self, token_count: int, top_k: int) -> BufferSizeModel:
        device_counts = count_devices(self.expert_axes), count_devices(self.all_axes)
        has_replicas = self.strategy.redundant_experts > 0
        return BufferSizeModel(token_count, top_k, self.num_experts, *device_counts, has_replicas)

    def _count_sequence_rows(self, length: int) -> int:
        """The maximum number of tokens that a sequence of `length` sends to one device."""
        assert self.sequence_capacity is not None
        return min(length, max(1, self.local_expert_count * self.sequence_capacity))

    def _select_method(
        self, tokens: RoutedTokens, shardings: Mapping[str, WeightSharding]
    ) -> Method:
        """The method that sends the fewest bytes, if an output is as large as its token."""
        *batch, length, top_k = tokens.expert_ids.shape
        token_count = max(1, math.prod(batch) * length)
        if self.sequence_capacity is None:
            model = self._model_buffer_sizes(token_count, top_k)
            plan = model.plan_all_to_all(self.strategy.slack, self.strategy.chunks)
            buffer_rows = model.estimate_sent_rows(plan)
        else:
            buffer_rows = math.prod(batch) * self._count_sequence_rows(length)
        sequence_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tokens.sequence_args))
        sent = tokens.replace(sequence_args={})
        sent = sent.replace(x=tokens.x.astype(E4M3)) if self.strategy.fp8 else sent
        row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((sent, tokens.x))) // token_count
        weight_bytes = sum(weight.global_bytes for weight in shardings.values())
        replica_bytes = self.strategy.redundant_experts * weight_bytes // self.num_experts
        extra_bytes = sequence_bytes + replica_bytes // count_devices(self.tensor_axes)
        bytes_per_peer: dict[Method, float] = {  # A tie selects the first, which is the simplest.
            "gather_weights": weight_bytes // self.group_size,
            "gather_tokens": token_count * row_bytes + extra_bytes,
            "exchange_tokens": buffer_rows * row_bytes + extra_bytes,
        }
        peer_count = self.group_size - 1
        return min(bytes_per_peer, key=lambda method: peer_count * bytes_per_peer[method])


def _reduce_scatter(outputs: jax.Array, axes: MeshAxes) -> jax.Array:
    return outputs if count_devices(axes) == 1 else lax.psum_scatter(outputs, axes, tiled=True)


def _map_to_buffers(destinations: jax.Array, device_count: int, capacity: int) -> RowMap:
    """Maps tokens with `destinations [..., N, K]`, in order, to P buffers of `capacity` rows.

    A token takes one row for each destination, however many of its experts are there. The map has
    a column for each device, or for each choice if those are fewer.
    """
    devices = jnp.arange(device_count, dtype=jnp.int32)
    is_sent = (destinations[..., None] == devices).any(axis=-2)
    counts = jnp.cumsum(is_sent, axis=-2, dtype=jnp.int32)
    rows = jnp.where(is_sent & (counts <= capacity), devices * capacity + counts - 1, -1)
    if device_count > destinations.shape[-1]:
        is_repeated = jnp.tril(destinations[..., None] == destinations[..., None, :], k=-1).any(-1)
        rows = jnp.take_along_axis(rows, destinations, axis=-1)
        rows = jnp.where(is_repeated | (destinations == NO_EXPERT), -1, rows)
    return RowMap.from_pair_rows(rows, device_count * capacity)
