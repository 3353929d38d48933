"""Copies of a user's module, stacked on a leading expert axis."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.core import ShapedArray
from jax.extend import core

from jmoe.core import validation
from jmoe.modules.common.parameter_sharding import (
    get_arrays,
    get_global_shapes,
    replace_arrays,
    shard_weights,
)
from jmoe.modules.common.partitioning import add_expert_axis, stack_variables
from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions
from jmoe.modules.experts.custom.batched_cond import replace_conds
from jmoe.modules.experts.custom.gradient_masking import is_differentiable, mask_gradient
from jmoe.modules.experts.custom.mutation_checks import (
    Writes,
    check_writes,
    forbid_external_mutation,
    get_non_rng_arrays,
    list_writes,
)
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.sharding.mesh import filter_manual_axes, get_axis_roles, get_current_mesh
from jmoe.parallel.sharding.rules import WeightSpec

# `call(one expert's state, token_index, positional arguments, token_args)` returns its output.
ExpertCall = Callable[[nnx.State, jax.Array, tuple[Any, ...], Arguments], jax.Array]


class StackedExperts(RoutedExperts):
    """The base of `Experts` and `SequenceExperts`: builds the E copies, and calls one of them."""

    _positional_names: ClassVar[str]  # The names of an expert's positional arguments, for errors.

    def __init__(
        self, make_expert: Callable[[nnx.Rngs], nnx.Module], num_experts: int, *, rngs: nnx.Rngs
    ):
        validation.check_size("num_experts", num_experts)
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs(seed), got {type(rngs).__name__}.")
        example = "as in lambda rngs: MyExpert(..., rngs=rngs)"
        if isinstance(make_expert, nnx.Module) or _find_signature_error(make_expert, rngs):
            raise TypeError(f"make_expert must be a function of rngs that builds one, {example}.")

        def build_expert(keys: dict[str, jax.Array]) -> Any:
            with forbid_external_mutation():
                expert = make_expert(nnx.Rngs(**keys))
            if not (isinstance(expert, nnx.Module) and callable(expert)):
                raise TypeError(
                    f"make_expert must return an nnx.Module with a __call__, {example}; "
                    f"got {type(expert).__name__}."
                )
            return nnx.split(expert)

        keys = {name: jax.random.split(stream(), num_experts) for name, stream in rngs.items()}
        self.num_experts = num_experts
        self.stack = nnx.merge(*stack_variables(build_expert, keys))
        self.weight_specs = tuple((n, WeightSpec(a.shape)) for n, a in get_arrays(self).items())
        # Flax's utilities, such as `nnx.split_rngs`, assume that a stream holds one key.
        nnx.update(self.stack, jax.tree.map(_get_first_entry, nnx.state(self.stack, nnx.RngState)))
        add_expert_axis(self)
        shard_weights(self)

    def split_rngs_per_expert(self) -> Self:
        if not _list_streams(self.stack):
            return self
        copy, indices = nnx.clone(self), self._get_expert_indices()
        for stream in _list_streams(copy.stack):
            stream.key.set_value(jax.vmap(functools.partial(_derive_keys, stream))(indices))
            stream.count.set_value(jnp.zeros(stream.key.shape, stream.count.dtype))
        return copy

    def _get_expert_indices(self) -> jax.Array:
        """The global indices of this device's experts. A caller's `shard_map` may shard them."""
        weights = jax.tree.leaves(nnx.state(self.stack, nnx.Not(nnx.RngState)))
        local_count = len(weights[0]) if weights else self.num_experts
        if local_count == self.num_experts:
            return jnp.arange(local_count)
        shard_index = jax.lax.axis_index(filter_manual_axes(get_axis_roles().expert))
        return jnp.arange(local_count) + local_count * shard_index

    def compute_outputs(
        self, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
    ) -> jax.Array:
        _check_distinct_names(
            expert_args=expert_args, token_args=tokens.args, sequence_args=tokens.sequence_args
        )
        if 0 in tokens.shape:
            output_type, _ = self._trace_sequence(tokens, expert_args)
            return jnp.zeros((*tokens.shape, *output_type.shape[2:]), output_type.dtype)
        graph, shared = nnx.split(expert_args)
        has_shared_gradient = any(map(_may_need_gradient, jax.tree.leaves(shared)))
        if has_shared_gradient:  # If no token is routed, the experts run on padding alone.
            mask = functools.partial(mask_gradient, (tokens.expert_ids >= 0).any())
            shared = jax.tree.map(lambda x: mask(x) if _may_need_gradient(x) else x, shared)
            expert_args = nnx.merge(graph, shared)
        call = functools.partial(self._call_expert, expert_args, set())
        sequences = tokens.reshape(math.prod(tokens.shape[:-1]), tokens.shape[-1])
        y = self._compute_batch(call, sequences, options, has_shared_gradient)
        return y.reshape(*tokens.shape, *y.shape[2:])

    def advance_rngs(self, tokens: RoutedTokens, expert_args: Arguments) -> None:
        # As in `nnx.Dropout`, an unused stream is not updated, so that evaluation works under
        # transformations that forbid mutation.
        if streams := _list_streams(self.stack):
            for index in self.split_rngs_per_expert()._trace_sequence(tokens, expert_args)[1]:
                streams[index].count[...] += 1

    def _compute_batch(
        self, call: ExpertCall, tokens: RoutedTokens, options: RunOptions, has_shared_gradient: bool
    ) -> jax.Array:
        """`compute_outputs` for non-empty `[B, T]`. `has_shared_gradient` is of `expert_args`."""
        raise NotImplementedError

    def _trace_sequence(
        self, tokens: RoutedTokens, expert_args: Arguments
    ) -> tuple[jax.ShapeDtypeStruct, set[int]]:
        """Traces one sequence. Returns the output type and the indices of the used streams."""
        used_rngs: set[int] = set()
        call = functools.partial(self._call_expert, expert_args, used_rngs)
        shape, rank = (1, max(1, tokens.shape[-1])), len(tokens.shape)
        avals = tokens.map_arrays(
            lambda x: ShapedArray(shape + x.shape[rank:], x.dtype),
            lambda x: ShapedArray((1, *x.shape[rank - 1 :]), x.dtype),
        )

        def run_sequence(tokens: RoutedTokens, arrays: dict[str, jax.Array]) -> jax.Array:
            return replace_arrays(self, arrays)._compute_batch(call, tokens, RunOptions(), False)

        output_type = jax.eval_shape(run_sequence, avals, get_global_shapes(self, self.num_experts))
        return output_type, used_rngs

    def _call_expert(self, expert_args: Arguments, used_rngs: set[int], *inputs: Any) -> jax.Array:
        """Traces one expert, checks that it mutates no variable, and evaluates its jaxpr."""
        invoke = functools.partial(self._invoke_module, expert_args, used_rngs)
        jaxpr, (_, writes) = jax.make_jaxpr(invoke, return_shape=True)(*inputs)
        check_writes(jaxpr, jax.tree.unflatten(jax.tree.structure(writes), jaxpr.outvars[1:]))
        return core.jaxpr_as_fun(replace_conds(jaxpr))(*jax.tree.leaves(inputs))[0]

    def _invoke_module(
        self,
        expert_args: Arguments,
        used_rngs: set[int],
        state: nnx.State,
        token_index: jax.Array,
        positional: tuple[Any, ...],
        token_args: Arguments,
    ) -> tuple[jax.Array, Writes]:
        """Calls one expert with its own RNG streams, and adds those it uses to `used_rngs`."""
        expert = nnx.merge(nnx.graphdef(self.stack), state, copy=True)
        self._check_signature(expert, positional, expert_args, token_args)
        streams = _list_streams(expert)
        for stream in streams:
            stream.key[...] = _derive_keys(stream, token_index)
        counts = [stream.count.get_value() for stream in streams]
        before = get_non_rng_arrays(expert)
        with forbid_external_mutation():
            output = expert(*positional, **expert_args, **token_args)
        used_rngs.update(i for i, s in enumerate(streams) if s.count.get_value() is not counts[i])
        writes = list_writes(before, get_non_rng_arrays(expert))
        if not (_is_array(output) and jnp.issubdtype(output.dtype, jnp.floating)):
            types = jax.tree.map(lambda x: jax.typeof(x).str_short() if _is_array(x) else x, output)
            raise TypeError(f"An expert must return one floating-point array, got {types}.")
        return jnp.asarray(output), writes

    def _check_signature(
        self, expert: Any, args: tuple[Any, ...], expert_args: Arguments, token_args: Arguments
    ) -> None:
        if error := _find_signature_error(expert, *args, **expert_args, **token_args):
            keywords = "".join(f", {name}=..." for name in (*expert_args, *token_args))
            raise TypeError(
                f"jmoe.{type(self).__name__} calls expert({self._positional_names}{keywords}), "
                f"which {type(expert).__name__}.__call__ does not accept: {error}. Keywords come "
                "from expert_args, token_args and sequence_args. Experts passes one token; "
                "SequenceExperts passes a sequence's rows and their slots."
            )


def _check_distinct_names(**arguments: Arguments) -> None:
    for first, second in itertools.combinations(arguments, 2):
        if names := sorted(arguments[first].keys() & arguments[second].keys()):
            raise TypeError(f"{names} are in both {first} and {second}. Pass each name once.")


def _find_signature_error(function: Any, /, *args: Any, **kwargs: Any) -> TypeError | None:
    """Returns the error of binding these arguments to `function`, or None."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return error
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _may_need_gradient(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and is_differentiable(value)


def _list_streams(module: nnx.Module) -> list[nnx.RngStream]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]


def _get_first_entry(stacked: jax.Array) -> jax.Array:
    """Returns `stacked[0]`, replicated on every device."""
    return (jax.reshard(stacked, jax.P()) if get_current_mesh().explicit_axes else stacked)[0]


def _derive_keys(stream: nnx.RngStream, index: jax.Array) -> jax.Array:
    """Folds the stream's count and `index` into its keys, of which stacked layers have several."""

    def fold_key(key: jax.Array, count: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, count), index)

    keys, counts = stream.key[...], stream.count[...]
    return jax.vmap(fold_key)(keys.ravel(), counts.ravel()).reshape(keys.shape)
