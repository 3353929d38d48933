"""The Mixture-of-Experts layer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.backend import Implementation, check_implementation, layer_implementation
from jmoe.modules.common.choices import Choices
from jmoe.modules.common.masking import replace_masked
from jmoe.modules.experts.attention import AttentionExperts
from jmoe.modules.experts.base import Arguments, CapacityScope, RoutedExperts, RunOptions
from jmoe.modules.experts.dense import apply_linear
from jmoe.modules.experts.extra import ExtraExperts, add_extra_experts
from jmoe.modules.experts.kv_cache import KVCache
from jmoe.modules.experts.latent import Latent
from jmoe.modules.experts.qwix_rules import reject_qwix_rules
from jmoe.modules.experts.shared import add_shared
from jmoe.modules.part_checks import check_parts
from jmoe.modules.routers.expert_choice import ExpertChoiceRouter
from jmoe.modules.routers.top_k import Router, RouterArguments
from jmoe.modules.stats import MoEStats, collect_stats
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.dispatcher.strategy import Method, Strategy, as_strategy
from jmoe.parallel.sharding.auto_axes import reshard_like, with_auto_axes
from jmoe.parallel.sharding.tokens import count_local_tokens, map_tokens
from jmoe.routing.capacity import Priority, assign_slots, check_capacity, compute_capacity
from jmoe.routing.ranking import NO_EXPERT


class MoE(nnx.Module):
    """Sends each token to the experts that a router chooses, and sums their weighted outputs.

    By default nothing is dropped. Under a capacity, a dropped token-expert assignment adds nothing
    to its token's output, and the token's other weights are unchanged.

    Args:
        router: a `Router`, a subclass such as `TopPRouter`, or an `ExpertChoiceRouter`.
        experts: `MLPExperts`, `GatedMLPExperts`, `FrozenExperts`, `LoRAExperts`,
            `AttentionExperts`, `Experts` or `SequenceExperts`, with the router's D and E. Several
            layers may share them.
        shared: `SharedExperts`, or any module from `[..., D]` to `[..., O]`. It is applied to every
            unmasked token, and its output is added unweighted.
        latent: `LatentProjection`, or any module with the callables `down` and `up`, which run
            before and after the routed experts.
        extra_experts: `IdentityExperts` or `NullExperts`: the router's last experts, beyond those
            of `experts`. They have no capacity limit.
        capacity_factor: f, to limit each expert to C = K * floor(f * ceil(T / E)) assignments, at
            least 1. T counts padding.
        capacity: C, the expert capacity, given directly.
        priority: the order of slot allocation: `"position"`, which is causal, `"choice"` or
            `"score"`. See `route`. A token's score is its highest probability.
        capacity_scope: `"sequence"` gives each sequence its own C slots, so that other sequences
            cannot affect it. `"device"` shares them among the tokens of the call, or on a mesh, of
            each device.
        weight_inputs: whether weights scale the experts' inputs instead of their outputs.
        token_ndim: how many of x's last axes make one token. The router sees them flattened.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.
        strategy: the token dispatch on a mesh: a `Strategy`, or the name of its method. By default,
            the method that sends the fewest bytes.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = jmoe.MoE(
        ...     jmoe.Router(16, num_experts=4, top_k=2, rngs=rngs),
        ...     jmoe.GatedMLPExperts(16, 32, num_experts=4, rngs=rngs),
        ... )
        >>> y, stats = layer(jnp.ones((3, 5, 16)))
        >>> y.shape, int(stats.counts.sum())
        ((3, 5, 16), 30)
    """

    def __init__(
        self,
        router: Router | ExpertChoiceRouter,
        experts: RoutedExperts,
        *,
        shared: Callable[[jax.Array], jax.Array] | None = None,
        latent: Latent | None = None,
        extra_experts: ExtraExperts | None = None,
        capacity_factor: float | None = None,
        capacity: int | None = None,
        priority: Priority = "position",
        capacity_scope: CapacityScope = "sequence",
        weight_inputs: bool = False,
        token_ndim: int = 1,
        implementation: Implementation = None,
        strategy: Strategy | Method | None = None,
    ):
        check_parts(router, experts, latent, extra_experts)
        check_capacity(capacity_factor, capacity)
        validation.check_option("priority", priority, get_args(Priority))
        validation.check_option("capacity_scope", capacity_scope, get_args(CapacityScope))
        validation.check_size("token_ndim", token_ndim)
        check_implementation(implementation)
        if shared is not None:
            validation.check_callable("shared", shared, "jmoe.SharedExperts(...)")
        self.router = router
        self.experts = experts
        self.shared = nnx.data(None) if shared is None else shared
        self.latent = nnx.data(None) if latent is None else latent
        self.extra_experts = nnx.data(None) if extra_experts is None else extra_experts
        self.capacity_factor = capacity_factor
        self.capacity = capacity
        self.priority = priority
        self.capacity_scope = capacity_scope
        self.weight_inputs = weight_inputs
        self.token_ndim = token_ndim
        self.implementation = implementation
        self.strategy = as_strategy(strategy)

    @overload
    def __call__(
        self, x: ArrayLike, *, return_choices: Literal[False] = False, **options: Any
    ) -> tuple[jax.Array, MoEStats]: ...

    @overload
    def __call__(
        self, x: ArrayLike, *, return_choices: Literal[True], **options: Any
    ) -> tuple[jax.Array, MoEStats, Choices]: ...

    @reject_qwix_rules  # type: ignore[misc]
    @with_auto_axes
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        expert_args: Arguments | None = None,
        token_args: Arguments | None = None,
        sequence_args: Arguments | None = None,
        router_args: RouterArguments | None = None,
        expert_ids: ArrayLike | None = None,
        top_k: int | None = None,
        capacity_factor: float | None = None,
        capacity: int | None = None,
        strategy: Strategy | Method | None = None,
        return_choices: bool = False,
    ) -> tuple[jax.Array, MoEStats] | tuple[jax.Array, MoEStats, Choices]:
        """Applies the layer.

        Args:
            x: `[..., T, D]`.
            mask: bool `[..., T]`, True for real tokens. Others take no slot, count in no statistic,
                get zero output and zero gradient, and may hold NaN.
            segment_ids: integers `[..., T]`, each token's document, for experts that mix tokens
                and for `losses.per_sequence`.
            positions: integers `[..., T]`, for experts that mix tokens. By default, 0 to T - 1.
            expert_args: keyword arguments that every custom expert gets unchanged.
            token_args: keyword arguments `[..., T, *rest]` that are dispatched with their tokens.
            sequence_args: keyword arguments `[..., *rest]` for `SequenceExperts`, each of which
                gets its sequence's `[*rest]`.
            router_args: keyword arguments for the router and its gate; see `Router.__call__`.
            expert_ids: integers `[..., T, K]` to replay; see `Router.__call__`.
            top_k: K for this call only.
            capacity_factor: replaces the layer's limit for this call only. `math.inf` removes it.
            capacity: replaces the layer's limit for this call only.
            strategy: replaces the layer's for this call only.
            return_choices: whether to return the router's `Choices` too. Static.

        Returns:
            The output `[..., T, O]`, the statistics and, if requested, the `Choices`.
        """
        if capacity_factor is None and capacity is None:
            capacity_factor, capacity = self.capacity_factor, self.capacity
        x = validation.as_floats("x", x)
        choices = self._route(x, mask, router_args, top_k, expert_ids, capacity_factor, capacity)
        token_mask = None if mask is None else choices.mask
        kept_ids, limit = choices.expert_ids, choices.capacity
        if limit is None:
            assert isinstance(self.router, Router)
            may_repeat = expert_ids is not None or self.router.may_repeat_ids
            kept_ids, limit = self._drop_overflow(choices, capacity_factor, capacity, may_repeat)

        routed = self._select_routed_inputs(x, choices, kept_ids, token_mask)
        tokens = RoutedTokens.create(*routed, segment_ids, positions, token_args, sequence_args)
        choices = dataclasses.replace(choices, segment_ids=tokens.segment_ids)
        options = self._make_options(limit, strategy, is_expert_choice=choices.capacity is not None)
        with jax.named_scope("moe_experts"):
            y = self.experts.apply_to_tokens(tokens, self._get_expert_args(expert_args), options)
        y = self._combine_outputs(y, x, choices, token_mask)
        stats = collect_stats(x, choices, kept_ids, self.router.balance_loss)
        return (y, stats, choices) if return_choices else (y, stats)

    def init_cache(
        self, batch_shape: Sequence[int], max_len: int, dtype: DTypeLike | None = None
    ) -> KVCache:
        """Returns an empty cache for `decode_step`.

        Args:
            batch_shape: the axes of x before T, such as `(B,)`.
            max_len: the maximum sequence length, padding included.
            dtype: of the stored keys and values. By default, the experts' `dtype`, or else that of
                their parameters.
        """
        router, experts = self._get_decoding_modules()
        return experts.init_cache(batch_shape, max_len, router.top_k, dtype)

    @reject_qwix_rules
    def decode_step(
        self,
        x: ArrayLike,
        cache: KVCache,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        router_args: RouterArguments | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """Runs the next tokens through causal `AttentionExperts`, as the dropless full pass would.

        Args:
            x: `[..., T, D]`: a prompt, or one token. Past the cache's end the output is NaN.
            cache: from `init_cache` or the previous step.
            mask: as in a call.
            segment_ids: as in a call, but by default that of the last unmasked token.
            positions: as in a call, but by default they continue from the last unmasked token's.
            router_args: as in a call.

        Returns:
            The output `[..., T, D]`, and the cache with these tokens in it.
        """
        y, new_cache = self._decode_step(x, cache, mask, segment_ids, positions, router_args)
        return y, reshard_like(new_cache, cache)

    @with_auto_axes
    def _decode_step(
        self,
        x: ArrayLike,
        cache: KVCache,
        mask: ArrayLike | None,
        segment_ids: ArrayLike | None,
        positions: ArrayLike | None,
        router_args: RouterArguments | None,
    ) -> tuple[jax.Array, KVCache]:
        router, experts = self._get_decoding_modules()
        x = validation.as_floats("x", x)
        choices = router(x, mask=mask, router_args=router_args, implementation=self.implementation)
        token_mask = None if mask is None else choices.mask
        segment_ids, positions = cache.next_labels(x.shape[:-1], segment_ids, positions)
        routed = self._select_routed_inputs(x, choices, choices.expert_ids, token_mask)
        tokens = RoutedTokens.create(*routed, segment_ids, positions)
        y, cache = experts.decode_step(tokens, cache, self._make_options())
        return self._combine_outputs(y, x, choices, token_mask), cache

    def _select_routed_inputs(
        self, x: jax.Array, choices: Choices, expert_ids: jax.Array, mask: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the rows, ids and weights for `experts`, with -1 for the extra experts."""
        if self.latent is not None:
            with jax.named_scope("moe_latent"), layer_implementation(self.implementation):
                x = apply_linear(self.latent.down, replace_masked(x, mask))
        if self.extra_experts is None:
            return x, expert_ids, choices.weights
        num_routed = choices.num_experts - self.extra_experts.num_experts
        if choices.capacity is not None:  # Under expert choice, column e holds expert e.
            return x, expert_ids[..., :num_routed], choices.weights[..., :num_routed]
        return x, jnp.where(expert_ids < num_routed, expert_ids, NO_EXPERT), choices.weights

    def _get_expert_args(self, expert_args: Arguments | None) -> Arguments | None:
        """A subclass may add variables that all experts share."""
        return expert_args

    def _combine_outputs(
        self, y: jax.Array, x: jax.Array, choices: Choices, mask: jax.Array | None
    ) -> jax.Array:
        """Maps the routed experts' sum `y` to the layer's output."""
        if self.latent is not None:
            with jax.named_scope("moe_latent"), layer_implementation(self.implementation):
                y = replace_masked(apply_linear(self.latent.up, replace_masked(y, mask)), mask, 0)
        if self.extra_experts is not None:
            y = add_extra_experts(y, self.extra_experts, x, choices, mask)
        with layer_implementation(self.implementation):
            return add_shared(y, self.shared, x, mask)

    def _make_options(
        self,
        capacity: int | None = None,
        strategy: Strategy | Method | None = None,
        is_expert_choice: bool = False,
    ) -> RunOptions:
        return RunOptions(
            capacity,
            self.capacity_scope,
            self.weight_inputs,
            self.implementation,
            as_strategy(strategy or self.strategy),
            is_expert_choice=is_expert_choice,
        )

    @jax.named_scope("moe_router")
    def _route(
        self,
        x: jax.Array,
        mask: ArrayLike | None,
        router_args: RouterArguments | None,
        top_k: int | None,
        expert_ids: ArrayLike | None,
        capacity_factor: float | None,
        capacity: int | None,
    ) -> Choices:
        validation.check_axes("x", x, "T", *["D"] * self.token_ndim)
        x = jax.lax.collapse(x, x.ndim - self.token_ndim)
        if isinstance(self.router, Router):
            return self.router(
                x,
                mask=mask,
                router_args=router_args,
                top_k=top_k,
                expert_ids=expert_ids,
                implementation=self.implementation,
            )
        if top_k is not None or expert_ids is not None or self.capacity_scope != "sequence":
            raise ValueError(
                "Under expert choice, experts select from each sequence, so top_k, expert_ids and "
                "capacity_scope do not apply. To select from the whole batch, flatten it."
            )
        with layer_implementation(self.implementation):
            return self.router(
                x,
                mask=mask,
                router_args=router_args,
                capacity_factor=capacity_factor,
                capacity=capacity,
            )

    @jax.named_scope("moe_capacity")
    def _drop_overflow(
        self,
        choices: Choices,
        capacity_factor: float | None,
        capacity: int | None,
        may_repeat: bool,
    ) -> tuple[jax.Array, int]:
        """Returns the ids, with `NO_EXPERT` for each assignment over capacity, and C."""
        shape, top_k = choices.mask.shape, choices.expert_ids.shape[-1]
        is_device_scope = self.capacity_scope == "device"
        full_sequences = self.experts.mixes_tokens or not is_device_scope
        num_tokens = count_local_tokens(shape, full_sequences) if is_device_scope else shape[-1]
        limit = compute_capacity(num_tokens, top_k, choices.num_experts, capacity_factor, capacity)
        max_load = num_tokens * top_k if may_repeat else num_tokens
        if limit is None or limit >= max_load:
            return choices.expert_ids, max_load

        def drop_assignments(tokens: tuple[jax.Array, jax.Array]) -> jax.Array:
            ids, scores = tokens
            if is_device_scope:
                ids, scores = jax.lax.collapse(ids, 0, -1), scores.ravel()
            slots, _ = assign_slots(ids, choices.num_experts, self.priority, scores)
            is_kept = slots < limit
            if self.extra_experts is not None:
                is_kept |= ids >= choices.num_experts - self.extra_experts.num_experts
            return jnp.where(is_kept, ids, NO_EXPERT).reshape(tokens[0].shape)

        scores = jax.lax.stop_gradient(choices.probabilities.max(axis=-1))
        tokens = choices.expert_ids, scores
        return map_tokens(drop_assignments, tokens, shape, full_sequences=full_sequences), limit

    def _get_decoding_modules(self) -> tuple[Router, AttentionExperts]:
        router, experts = self.router, self.experts
        if isinstance(router, Router) and isinstance(experts, AttentionExperts) and experts.causal:
            return router, experts
        raise TypeError(
            "A cache needs a jmoe.Router and causal jmoe.AttentionExperts. Experts that see one "
            "token at a time need none: call the layer on the new tokens."
        )
