"""One linear layer for each expert."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.backend import Implementation, check_unpartitioned
from jmoe.modules.common.choices import Choices
from jmoe.modules.common.parameter_sharding import shard_weights
from jmoe.modules.common.partitioning import add_expert_axis, stack_variables
from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions
from jmoe.modules.experts.qwix_rules import reject_qwix_rules
from jmoe.ops.dispatch.api import combine_to_tokens, dispatch_to_rows
from jmoe.ops.matmul.api import apply_grouped_linear
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.dispatcher.strategy import Method, Strategy, as_strategy
from jmoe.parallel.sharding.auto_axes import with_auto_axes
from jmoe.parallel.sharding.mesh import get_current_mesh
from jmoe.parallel.sharding.rules import WeightSpec
from jmoe.routing.permutation import Permutation
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.slots import Routing


class Projection(nnx.Module):
    """Holds one linear layer of every expert: `kernel [E, I, O]`, and `bias [E, O]` or None.

    `hidden` names the side that holds an MLP's hidden units, which tensor parallelism shards.
    """

    def __init__(
        self,
        d_in: int,
        d_out: int,
        num_experts: int,
        *,
        hidden: Literal["inputs", "outputs"] | None = None,
        use_bias: bool,
        param_dtype: DTypeLike,
        kernel_init: nnx.Initializer,
        bias_init: nnx.Initializer,
        rngs: nnx.Rngs,
    ):
        def create_parameter(init: nnx.Initializer, *shape: int) -> nnx.Param[jax.Array]:
            # One call per expert, so that an initializer sees the true fan-in.
            keys = jax.random.split(rngs.params(), num_experts)
            return stack_variables(lambda key: nnx.Param(init(key, shape, param_dtype)), keys)

        self.kernel = create_parameter(kernel_init, d_in, d_out)
        self.bias = create_parameter(bias_init, d_out) if use_bias else nnx.data(None)
        self.num_experts = num_experts
        hidden_axes = {"inputs": (1, None), "outputs": (2, 1), None: (None, None)}
        kernel_axis, bias_axis = hidden_axes[hidden]
        self.weight_specs = (
            ("kernel", WeightSpec((num_experts, d_in, d_out), kernel_axis)),
            ("bias", WeightSpec((num_experts, d_out), bias_axis)),
        )
        add_expert_axis(self)
        shard_weights(self)

    def apply_to_assignments(
        self,
        x: jax.Array,
        expert_ids: jax.Array,
        weights: jax.Array | None,
        implementation: Implementation,
        strategy: Strategy,
    ) -> jax.Array:
        """Applies experts in x's dtype, on the current mesh if there is one.

        Args:
            x: `[..., T, I]`, or `[..., T, K, I]` to give each choice its own input.
            expert_ids: int32 `[..., T, K]`, or -1.
            weights: `[..., T, K]` for the sum `[..., T, O]`, or None for `[..., T, K, O]`.
            implementation: as in `MoE`.
            strategy: as in `MoE`.
        """
        if get_current_mesh().empty:
            expert_ids = check_unpartitioned(expert_ids, implementation)
            return self.apply_locally(x, expert_ids, weights, implementation)

        experts = _LinearExperts(self, x.dtype)
        options = RunOptions(implementation=implementation, strategy=strategy)
        if weights is not None and x.ndim == expert_ids.ndim:
            tokens = RoutedTokens.create_without_metadata(x, expert_ids, weights)
            return experts.apply_to_tokens(tokens, None, options)
        # Each assignment is dispatched as a token with K = 1.
        shape = expert_ids.shape
        x = jnp.broadcast_to(x[..., None, :] if x.ndim == len(shape) else x, (*shape, x.shape[-1]))
        scales = jnp.ones(shape) if weights is None else weights
        tokens = RoutedTokens.create_without_metadata(x, expert_ids[..., None], scales[..., None])
        tokens = tokens.reshape(*shape[:-2], shape[-2] * shape[-1])
        y = experts.apply_to_tokens(tokens, None, options)
        y = y.reshape(*shape, y.shape[-1])
        return y if weights is None else y.sum(axis=-2)

    def apply_locally(
        self,
        x: jax.Array,
        expert_ids: jax.Array,
        weights: jax.Array | None,
        implementation: Implementation,
    ) -> jax.Array:
        """`apply_to_assignments` on one device."""
        (num_experts, _, d_out), shape = self.kernel.shape, expert_ids.shape
        # Under `jax.jit`, layers that get the same choices share this sort.
        order = Permutation.from_indices(jax.lax.collapse(expert_ids, 0, -1), num_experts)
        by_token, by_assignment = order.row_map, order.row_map.per_pair()
        row_map = by_token if x.ndim == len(shape) else by_assignment
        rows = dispatch_to_rows(jax.lax.collapse(x, 0, -1), row_map, implementation)
        rows = self.apply_to_rows(rows, order.group_sizes, implementation)
        if weights is None:
            return combine_to_tokens(rows, by_assignment, implementation).reshape(*shape, d_out)
        y = combine_to_tokens(rows, by_token, implementation, jax.lax.collapse(weights, 0, -1))
        return y.reshape(*shape[:-1], d_out)

    def apply_to_rows(
        self, rows: jax.Array, group_sizes: jax.Array, implementation: Implementation
    ) -> jax.Array:
        """Maps `rows [R, I]`, sorted by expert, to `[R, O]` in their own dtype."""
        arrays = self.get_weights()
        kernel, bias = arrays["kernel"], arrays.get("bias")
        return apply_grouped_linear(rows, kernel, bias, group_sizes, implementation)

    def get_weights(self, dtype: DTypeLike | None = None) -> dict[str, jax.Array]:
        """The `"kernel"`, and the `"bias"` if there is one, in `dtype` or else as stored."""
        parameters = {"kernel": self.kernel, "bias": self.bias}
        arrays = {name: p[...] for name, p in parameters.items() if p is not None}
        return arrays if dtype is None else {name: a.astype(dtype) for name, a in arrays.items()}

    def cast_input(self, x: jax.Array, dtype: DTypeLike | None) -> jax.Array:
        """Casts x to `dtype`, or else, as `nnx.Linear` does, to the wider of it and the kernel."""
        return x.astype(jnp.result_type(x, self.kernel[...]) if dtype is None else dtype)


class _LinearExperts(RoutedExperts):
    """A `Projection` with the interface that runs on a mesh."""

    def __init__(self, projection: Projection, dtype: DTypeLike):
        self.projection = projection
        self.num_experts = projection.num_experts
        self.dtype = dtype

    def compute_outputs(
        self, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
    ) -> jax.Array:
        return self.projection.apply_locally(
            tokens.x, tokens.expert_ids, tokens.weights, options.implementation
        )


class ExpertLinear(Projection):
    """A linear layer whose weights depend on the expert. Several can reuse one router's choices.

    The parameters are `kernel [E, I, O]` and, with `use_bias`, `bias [E, O]`.

    Args:
        d_in: I.
        d_out: O.
        num_experts: E.
        use_bias: whether to add a bias.
        dtype: the dtype of the computation and the output, as in `nnx.Linear`.
        param_dtype: the dtype of the parameters.
        kernel_init: initializes one expert's 2-D kernel.
        bias_init: initializes one expert's bias.
        rngs: the source of their random values.

    Example:
        >>> rngs, x = nnx.Rngs(0), jnp.ones((5, 16))
        >>> choices = jmoe.Router(16, num_experts=4, top_k=2, rngs=rngs)(x)
        >>> heads = jmoe.ExpertLinear(16, 8, 4, rngs=rngs)(x, choices, per_choice=True)
        >>> heads.shape, jmoe.ExpertLinear(8, 16, 4, rngs=rngs)(heads, choices).shape
        ((5, 2, 8), (5, 16))
    """

    has_adapters = is_quantized = False

    def __init__(
        self,
        d_in: int,
        d_out: int,
        num_experts: int,
        *,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ):
        validation.check_sizes(d_in=d_in, d_out=d_out, num_experts=num_experts)
        validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
        super().__init__(
            d_in,
            d_out,
            num_experts,
            use_bias=use_bias,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.d_in = d_in
        self.dtype = dtype

    @reject_qwix_rules
    @with_auto_axes
    def __call__(
        self,
        x: ArrayLike,
        choices: Choices | Routing,
        *,
        per_choice: bool = False,
        implementation: Implementation = None,
        strategy: Strategy | Method | None = None,
    ) -> jax.Array:
        """Applies each token's experts. An invalid or dropped assignment gives zero.

        Args:
            x: `[..., T, I]`, or `[..., T, K, I]` to give each choice its own input.
            choices: from a `Router`, or a `Routing` from `top_k_routing` or `route`.
            per_choice: whether to return each choice's output, unweighted.
            implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.
            strategy: as in `MoE`.

        Returns:
            The weighted sum `[..., T, O]`, or with `per_choice`, `[..., T, K, O]`.
        """
        x, expert_ids = validation.as_floats("x", x), self._get_kept_expert_ids(choices)
        token_shape = (*expert_ids.shape[:-1], self.d_in)
        choice_shape = (*expert_ids.shape, self.d_in)
        if x.shape not in (token_shape, choice_shape):
            raise ValueError(
                f"x must have shape {token_shape}, a row for each token, or {choice_shape}, one "
                f"for each choice; got {x.shape}."
            )
        x, weights = self.cast_input(x, self.dtype), None if per_choice else choices.weights
        return self.apply_to_assignments(
            x, expert_ids, weights, implementation, as_strategy(strategy)
        )

    def _get_kept_expert_ids(self, choices: Choices | Routing) -> jax.Array:
        if not isinstance(choices, Choices | Routing):
            raise TypeError(
                f"choices must be a jmoe.Choices or a jmoe.Routing, got {type(choices).__name__}. "
                "For ids of your own, pass jmoe.route(expert_ids, weights, num_experts)."
            )
        if choices.num_experts != self.num_experts:
            raise ValueError(
                f"choices are among {choices.num_experts} experts, but the layer has "
                f"{self.num_experts}. Build both with the same num_experts."
            )
        if isinstance(choices, Routing):
            return jnp.where(choices.kept, choices.expert_ids, NO_EXPERT)
        if choices.capacity is not None:
            raise ValueError("ExpertLinear takes K choices a token, not expert choice. Use Router.")
        return choices.expert_ids
