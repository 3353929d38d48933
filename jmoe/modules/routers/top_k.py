"""The router, which selects each token's experts and computes their weights."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.backend import Implementation, check_implementation, layer_implementation
from jmoe.core.remat import keep_for_backward
from jmoe.modules.common.choices import Choices
from jmoe.modules.common.masking import replace_masked
from jmoe.modules.routers import losses
from jmoe.modules.routers.balancing_bias import BalancingBias
from jmoe.modules.routers.expert_groups import ExpertGroups
from jmoe.modules.routers.gates import LinearGate
from jmoe.modules.routers.noise import RouterNoise
from jmoe.ops.router.linear_router import route_tokens
from jmoe.ops.router.logits import resolve_gate_implementation
from jmoe.ops.router.scores import (
    Score,
    check_score,
    compute_chosen_weights,
    compute_log_score_sum,
    compute_scores,
    compute_unnormalized_log_scores,
)
from jmoe.parallel.sharding.auto_axes import with_auto_axes
from jmoe.parallel.sharding.tokens import map_tokens
from jmoe.routing.ranking import NO_EXPERT, sanitize_expert_ids
from jmoe.routing.top_k import MAX_KERNEL_EXPERTS, select_top_k
from pallas_kernels.interface.router_operands import (
    Normalization,
    RouterConfig,
    RouterParameters,
    get_score_normalization,
)

Gate = Callable[..., jax.Array]
RouterArguments = Mapping[str, Any]
SelectExperts = Callable[[jax.Array, jax.Array | None], tuple[jax.Array, jax.Array]]


class BaseRouter(nnx.Module):
    """The base class of routers: it computes logits, and builds `Choices` from a selection."""

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        gate: Gate | None,
        score: Score,
        scale: float,
        noise: RouterNoise | None,
        balance_loss: losses.Loss,
        rngs: nnx.Rngs | None,
        **gate_options: object,
    ):
        validation.check_sizes(d_model=d_model, num_experts=num_experts)
        check_score(score)
        validation.check_positive(scale=scale)
        validation.check_instance("noise", noise, RouterNoise)
        validation.check_callable("balance_loss", balance_loss, "jmoe.losses.first_choice")
        self.d_model = d_model
        self.num_experts = num_experts
        self.gate = _make_gate(gate, d_model, num_experts, rngs, gate_options)
        self.score = score
        self.scale = scale
        self.noise = noise
        self.balance_loss = balance_loss

    def compute_logits(self, x: jax.Array, **router_args: Any) -> jax.Array:
        """Maps `x [..., T, D]` to logits `[..., T, E]`. By default, `gate(x, **router_args)`."""
        return self.gate(x, **router_args)

    def _route(
        self,
        x: jax.Array,
        mask: ArrayLike | None,
        segment_ids: ArrayLike | None,
        router_args: RouterArguments | None,
        select: SelectExperts,
        capacity: int | None = None,
    ) -> Choices:
        """Runs the gate, then `select(logits, mask) -> (expert_ids, weights)`."""
        mask = validation.as_token_mask(mask, x.shape[:-1])
        logits, noisy_logits = self._run_gate(x, mask, router_args)
        expert_ids, weights = select(noisy_logits, mask)
        weights = weights if self.scale == 1 else weights * self.scale
        return self._make_choices(
            logits, noisy_logits, expert_ids, weights, mask, segment_ids, capacity
        )

    def _make_choices(
        self,
        logits: jax.Array,
        noisy_logits: jax.Array,
        expert_ids: jax.Array,
        weights: jax.Array,
        mask: jax.Array | None,
        segment_ids: ArrayLike | None,
        capacity: int | None = None,
    ) -> Choices:
        shape = logits.shape[:-1]
        if segment_ids is not None:
            segment_ids = validation.as_token_labels("segment_ids", segment_ids, shape)
        return Choices(
            expert_ids=replace_masked(expert_ids, mask, NO_EXPERT),
            weights=replace_masked(weights, mask, 0),
            logits=logits,
            noisy_logits=noisy_logits,
            probabilities=jax.nn.softmax(compute_unnormalized_log_scores(self.score, noisy_logits)),
            mask=jnp.ones(shape, bool) if mask is None else mask,
            noise_std=0.0 if self.noise is None else self.noise.std,
            capacity=capacity,
            segment_ids=segment_ids,
        )

    def _run_gate(
        self, x: jax.Array, mask: jax.Array | None, router_args: RouterArguments | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the logits without and with noise."""
        router_args = validation.as_arguments("router_args", router_args)
        x = replace_masked(x, mask)
        x = x if self.noise is None else self.noise.on_inputs(x)
        logits = self.compute_logits(x, **router_args)
        expected = (*x.shape[:-1], self.num_experts)
        validation.check_shape(
            "gate's output", logits, expected, "a logit for each token and expert"
        )
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        if router_args:  # They may be invalid for masked tokens, as a token id of -100 is.
            logits = replace_masked(logits, mask, 0)
        return logits, logits if self.noise is None else self.noise.on_logits(logits)


class Router(BaseRouter):
    """Token-choice top-k routing. By default, a linear gate and a softmax over the K logits.

    For other token-choice routing, subclass it and override any of `compute_logits`, `select_ids`
    and `compute_weights`. Masks, noise, replay, statistics and meshes need no code in the subclass.

    Args:
        d_model: D.
        num_experts: E.
        top_k: K, the number of experts per token. Ties go to the lower index.
        gate: `LinearGate`, `CosineGate`, or any module from `[..., D]` to logits `[..., E]`. By
            default a `LinearGate`, whose one parameter is `gate.kernel [D, E]`.
        score: `"softmax"`, `"sigmoid"` or `"sqrt_softplus"`, which turns logits into scores, or a
            function from logits `[..., E]` to non-negative scores `[..., E]`.
        normalize: True makes a token's weights sum to 1, unless K = 1, where the router would get
            no gradient from them. `"always"` does so even then. False keeps the scores.
        scale: multiplies the final weights.
        groups: `ExpertGroups`, for group-limited routing.
        balancing_bias: whether to choose by score plus a bias; see `update_balancing_bias`.
        noise: `RouterNoise`.
        balance_loss: what a layer reports as `stats.balance_loss`: a function of `Choices`, such as
            those of `jmoe.losses`.
        dtype: for the default gate, as in `LinearGate`. Logits are float32.
        param_dtype: for the default gate. By default, float32.
        kernel_init: for the default gate. By default, LeCun normal.
        rngs: for the default gate.

    Example:
        >>> router = jmoe.Router(16, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
        >>> router(jnp.zeros((1, 16))).weights.tolist()
        [[0.5, 0.5]]
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int = 2,
        *,
        gate: Gate | None = None,
        score: Score = "softmax",
        normalize: bool | Literal["always"] = True,
        scale: float = 1.0,
        groups: ExpertGroups | None = None,
        balancing_bias: bool = False,
        noise: RouterNoise | None = None,
        balance_loss: losses.Loss = losses.all_choices,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs | None = None,
    ):
        gate_options = dict(dtype=dtype, param_dtype=param_dtype, kernel_init=kernel_init)
        super().__init__(
            d_model, num_experts, gate, score, scale, noise, balance_loss, rngs, **gate_options
        )
        validation.check_option("normalize", normalize, (True, False, "always"))
        validation.check_option("balancing_bias", balancing_bias, (True, False))
        validation.check_instance("groups", groups, ExpertGroups)
        if (balancing_bias or callable(score)) and groups is not None and groups.sum_logits:
            raise ValueError(
                "balancing_bias=True and a function as score rank experts by their scores, which "
                "groups with sum_logits=True do not use. Set sum_logits=False."
            )
        self.top_k = top_k
        self.normalize = normalize
        self.groups = groups
        self.balancing_bias = (
            BalancingBias(jnp.zeros(num_experts, jnp.float32)) if balancing_bias else None
        )
        self._check_top_k(top_k)

    @with_auto_axes
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        router_args: RouterArguments | None = None,
        top_k: int | None = None,
        expert_ids: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Choices:
        """Selects the experts of each token.

        Args:
            x: `[..., T, D]`.
            mask: bool `[..., T]`, True for real tokens. Others may hold NaN.
            segment_ids: integers `[..., T]`, each token's document, for `losses.per_sequence`.
            router_args: keyword arguments for `compute_logits`, which passes them to the gate, and
                for `select_ids`.
            top_k: K for this call only.
            expert_ids: integers `[..., T, K]` to replay, instead of top-k. The weights and
                their gradients still come from the gate. An id outside `[0, E)` means "no expert".
            implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.
        """
        x = validation.as_tokens(x, self.d_model)
        check_implementation(implementation)
        if expert_ids is not None:
            replayed = self._as_replayed_ids(expert_ids, x, top_k)
        else:
            replayed, top_k = None, self.top_k if top_k is None else top_k
            self._check_top_k(top_k)
            validation.check_row_count("x", math.prod(x.shape[:-1]) * top_k)

        def select(logits: jax.Array, _: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            ids = replayed
            if ids is None:
                assert top_k is not None
                ids = self._select_experts(logits, top_k, implementation, router_args or {})
            weights = self.compute_weights(logits, ids)
            validation.check_shape("compute_weights' result", weights, ids.shape, "like the ids")
            return ids, jnp.where(ids == NO_EXPERT, 0, weights.astype(logits.dtype))

        with layer_implementation(implementation):
            if top_k is not None and not router_args and self._is_fusable(x):
                return self._route_fused(x, mask, segment_ids, top_k, implementation)
            return self._route(x, mask, segment_ids, router_args, select)

    def select_ids(self, logits: jax.Array, top_ids: jax.Array, **router_args: Any) -> jax.Array:
        """Returns each token's experts. By default, `top_ids`. A replay does not call it.

        Args:
            logits: float32 `[..., T, E]`, noise included.
            top_ids: int32 `[..., T, K]`, the top K, best first, with any balancing bias and groups.
            **router_args: the call's.

        Returns:
            Integers `[..., T, K]`, for any K. An id outside `[0, E)` means "no expert".
        """
        return top_ids

    def compute_weights(self, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
        """Returns `[..., T, K]`, the weights before `scale`. By default, the (normalized) scores.

        Args:
            logits: float32 `[..., T, E]`, noise included.
            expert_ids: int32 `[..., T, K]`. Where one is -1, its weight is replaced by 0.
        """
        normalization = self._get_normalization(expert_ids.shape[-1])
        return compute_chosen_weights(self.score, logits, expert_ids, normalization)

    @property
    def may_repeat_ids(self) -> bool:
        """Whether one token's ids may hold an expert twice, which a top-k never does."""
        return type(self).select_ids is not Router.select_ids

    def _get_normalization(self, top_k: int) -> Normalization:
        is_normalized = self.normalize == "always" or (self.normalize and top_k > 1)
        return "chosen" if is_normalized else get_score_normalization(self.score)

    def _is_fusable(self, x: jax.Array) -> bool:
        """Whether `_route_fused` equals `_route` for this router, and has kernels for x."""
        steps = "compute_logits", "_compute_sort_keys", "select_ids", "compute_weights"
        methods = {step: getattr(getattr(self, step), "__func__", None) for step in steps}
        return (
            all(method is getattr(Router, step) for step, method in methods.items())
            and type(self.gate) is LinearGate
            and (self.noise, self.groups) == (None, None)
            and not callable(self.score)
            and self.gate.kernel.shape == (self.d_model, self.num_experts)
            and self.num_experts <= MAX_KERNEL_EXPERTS
            and resolve_gate_implementation(x, *self._get_parameters()) != "xla"
        )

    def _get_parameters(self) -> RouterParameters:
        assert isinstance(self.gate, LinearGate)
        variables = self.gate.kernel, self.gate.bias, self.balancing_bias
        return RouterParameters(*(None if v is None else v[...] for v in variables))  # type: ignore[arg-type]

    def _route_fused(
        self,
        x: jax.Array,
        mask: ArrayLike | None,
        segment_ids: ArrayLike | None,
        top_k: int,
        implementation: Implementation,
    ) -> Choices:
        assert isinstance(self.gate, LinearGate) and not callable(self.score)
        mask = validation.as_token_mask(mask, x.shape[:-1])
        config = RouterConfig(top_k, self.score, self._get_normalization(top_k), float(self.scale))
        dtype = x.dtype if self.gate.dtype is None else self.gate.dtype
        logits, expert_ids, weights = route_tokens(
            replace_masked(x, mask), self._get_parameters(), config, dtype, implementation
        )
        return self._make_choices(logits, logits, expert_ids, weights, mask, segment_ids)

    def _select_experts(
        self,
        logits: jax.Array,
        top_k: int,
        implementation: Implementation,
        router_args: RouterArguments,
    ) -> jax.Array:
        def select(sort_keys: jax.Array) -> jax.Array:
            if self.groups is not None:
                # A logit of -inf must still outrank the experts of the excluded groups.
                sort_keys = jnp.maximum(sort_keys, jnp.finfo(sort_keys.dtype).min)
                is_sum = self.balancing_bias is not None or self.groups.sum_logits
                score_group = (
                    None if is_sum else functools.partial(compute_log_score_sum, self.score)
                )
                sort_keys = self.groups.limit(sort_keys, top_k, implementation, score_group)
            return select_top_k(sort_keys, top_k, implementation)

        sort_keys = jax.lax.stop_gradient(self._compute_sort_keys(logits))
        top_ids = map_tokens(select, sort_keys, sort_keys.shape[:-1])
        expert_ids = self.select_ids(logits, top_ids, **router_args)
        if expert_ids is top_ids:
            return top_ids
        expert_ids = validation.as_expert_ids(expert_ids, logits.shape[:-1])
        return keep_for_backward(sanitize_expert_ids(expert_ids, self.num_experts))

    def _compute_sort_keys(self, logits: jax.Array) -> jax.Array:
        if self.balancing_bias is not None:
            scores = compute_scores(self.score, logits, None, get_score_normalization(self.score))
            return scores + self.balancing_bias[...]
        # Logits have the order of a built-in score, without underflow or saturation.
        return (
            compute_unnormalized_log_scores(self.score, logits) if callable(self.score) else logits
        )

    def _check_top_k(self, top_k: int) -> None:
        validation.check_top_k(top_k, self.num_experts)
        if self.groups is not None:
            self.groups.check(self.num_experts, top_k)

    def _as_replayed_ids(self, expert_ids: ArrayLike, x: jax.Array, top_k: int | None) -> jax.Array:
        if top_k is not None:
            raise ValueError(
                "Pass top_k or expert_ids, not both: the last axis of expert_ids is K."
            )
        expert_ids = validation.as_expert_ids(expert_ids, x.shape[:-1])
        return sanitize_expert_ids(expert_ids, self.num_experts)


def _make_gate(
    gate: Gate | None, d_model: int, num_experts: int, rngs: nnx.Rngs | None, options: dict
) -> Gate:
    specified = {name: value for name, value in options.items() if value is not None}
    if gate is None:
        if rngs is None:
            raise TypeError("A router needs rngs=nnx.Rngs(...) to build its gate, or else gate=.")
        return LinearGate(d_model, num_experts, **specified, rngs=rngs)
    if specified:
        raise ValueError(
            f"With gate=, pass {' and '.join(specified)} to the gate, not to the router."
        )
    validation.check_callable("gate", gate, "jmoe.CosineGate(...)")
    return gate
