"""Experts that are each a self-attention layer."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.modules.common.partitioning import make_output_initializers
from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions, check_builtin_input
from jmoe.modules.experts.kv_cache import KVCache
from jmoe.modules.experts.linear import Projection
from jmoe.ops.attention.api import make_window
from jmoe.ops.attention.projections import choose_alignment, project_and_attend, split_heads
from jmoe.ops.dispatch.api import combine_to_tokens
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.row_map import RowMap
from jmoe.routing.segments import sort_into_segments
from jmoe.routing.slots import merge_duplicate_assignments
from pallas_kernels.interface.attention_operands import QKV, AttentionConfig, ProjectionInputs


class AttentionExperts(RoutedExperts):
    """Each expert is multi-head self-attention over the tokens that one document sends it.

    Only routed rows are projected. The parameters are `query.kernel [E, D, N * W]`, `key.kernel`
    and `value.kernel [E, D, M * W]`, `out.kernel [E, N * W, D]`, and with `use_bias`, their biases.

    Args:
        d_model: D.
        num_heads: N, the query heads of each expert.
        num_experts: E.
        causal: whether a token sees only itself and earlier ones.
        head_dim: W. By default, D / N.
        num_kv_heads: M, which divides N. By default, N.
        rope_base: if given, such as 10000, the base of rotary embeddings of the tokens' positions.
        sliding_window: if given, a token attends only to tokens that are fewer than this many away,
            counting only the expert's own tokens of the document.
        use_bias: whether each projection adds a bias.
        dtype: the dtype of the computation and the output, as in `nnx.Linear`.
        param_dtype: the dtype of the parameters.
        kernel_init: initializes one expert's 2-D kernel.
        bias_init: initializes one expert's bias.
        rngs: the source of their random values.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> experts = jmoe.AttentionExperts(16, num_heads=2, num_experts=4, rngs=rngs)
        >>> layer = jmoe.MoE(jmoe.Router(16, num_experts=4, rngs=rngs), experts)
        >>> jax.eval_shape(layer, jnp.ones((3, 5, 16)))[0].shape
        (3, 5, 16)
    """

    mixes_tokens = True

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        num_experts: int,
        causal: bool = True,
        *,
        head_dim: int | None = None,
        num_kv_heads: int | None = None,
        rope_base: float | None = None,
        sliding_window: int | None = None,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ):
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        validation.check_size("num_experts", num_experts)
        make_window(causal, sliding_window)  # It validates them.
        validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
        self.d_model = d_model
        self.num_experts = num_experts
        self.causal = causal
        self.head_dim = _resolve_head_dim(d_model, num_heads, num_kv_heads, head_dim, rope_base)
        self.num_kv_heads = num_kv_heads
        self.rope_base = rope_base
        self.sliding_window = sliding_window
        self.dtype = dtype

        projection = functools.partial(
            Projection,
            num_experts=num_experts,
            use_bias=use_bias,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.query = projection(d_model, num_heads * self.head_dim)
        self.key = projection(d_model, num_kv_heads * self.head_dim)
        self.value = projection(d_model, num_kv_heads * self.head_dim)
        initializers = make_output_initializers(kernel_init, bias_init)
        self.out = projection(num_heads * self.head_dim, d_model, **initializers)

    def compute_outputs(
        self, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
    ) -> jax.Array:
        x = self.query.cast_input(
            check_builtin_input(tokens, expert_args, self.d_model), self.dtype
        )
        if x.size == 0:
            return x
        tokens = tokens.reshape(-1, tokens.shape[-1])
        expert_ids, weights = merge_duplicate_assignments(tokens.expert_ids, tokens.weights)
        inputs, implementation = self._get_projection_inputs(x), options.implementation
        layout = sort_into_segments(
            expert_ids,
            tokens.segment_ids,
            tokens.positions,
            num_experts=self.num_experts,
            capacity=options.capacity,
            alignment=choose_alignment(inputs, self._config, implementation),
        )
        weights = weights.reshape(layout.pair_rows.shape)
        input_weights, output_weights = (
            (weights, None) if options.weight_inputs else (None, weights)
        )
        heads = project_and_attend(inputs, layout, self._config, implementation, input_weights)
        rows = self.out.apply_to_rows(
            jax.lax.collapse(heads, 1), layout.group_sizes, implementation
        )
        row_map = RowMap(layout.pair_rows, layout.row_pairs)
        return combine_to_tokens(rows, row_map, implementation, output_weights).reshape(x.shape)

    def init_cache(
        self, batch_shape: Sequence[int], max_len: int, top_k: int, dtype: DTypeLike | None
    ) -> KVCache:
        """See `MoE.init_cache`."""
        if not isinstance(batch_shape, Sequence):
            raise TypeError(f"batch_shape must be a tuple, such as (8,); got {batch_shape!r}.")
        validation.check_size("max_len", max_len)
        validation.check_float_dtypes(dtype=dtype)
        dtype = next(d for d in (dtype, self.dtype, self.key.kernel.dtype) if d is not None)
        shape = (*batch_shape, max_len, top_k)
        keys, values = (jnp.zeros((*shape, self.num_kv_heads, self.head_dim), dtype) for _ in "kv")
        expert_ids = jnp.full(shape, NO_EXPERT, jnp.int32)
        segment_ids, positions = (jnp.zeros(shape[:-1], jnp.int32) for _ in range(2))
        return KVCache(keys, values, expert_ids, segment_ids, positions, jnp.int32(0))

    def decode_step(
        self, tokens: RoutedTokens, cache: KVCache, options: RunOptions
    ) -> tuple[jax.Array, KVCache]:
        """See `MoE.decode_step`. On a mesh, only the projections dispatch: the cache is local."""
        expert_ids, weights = merge_duplicate_assignments(tokens.expert_ids, tokens.weights)
        x = self.query.cast_input(tokens.x, self.dtype)
        settings = options.implementation, options.strategy
        if options.weight_inputs:
            x = (x[..., None, :] * weights[..., None]).astype(x.dtype)
            weights = jnp.ones_like(weights)
        qkv = (p.apply_to_assignments(x, expert_ids, None, *settings) for p in self._projections)
        queries, keys, values = split_heads(QKV(*qkv), tokens.positions[..., None], self._config)
        cache = cache.append(keys, values, expert_ids, tokens.documents, tokens.positions)
        attended = jax.lax.collapse(cache.attend(queries, self.sliding_window), expert_ids.ndim)
        return self.out.apply_to_assignments(attended, expert_ids, weights, *settings), cache

    @property
    def _config(self) -> AttentionConfig:
        window = make_window(self.causal, self.sliding_window)
        return AttentionConfig(window, self.head_dim, self.rope_base)

    @property
    def _projections(self) -> QKV[Projection]:
        return QKV(self.query, self.key, self.value)

    def _get_projection_inputs(self, x: jax.Array) -> ProjectionInputs:
        arrays = [projection.get_weights(x.dtype) for projection in self._projections]
        biases = None if self.query.bias is None else QKV(*(a["bias"] for a in arrays))
        weights = QKV(*(a["kernel"] for a in arrays))
        return ProjectionInputs(jax.lax.collapse(x, 0, -1), weights, biases)


def _resolve_head_dim(
    d_model: int, num_heads: int, num_kv_heads: int, head_dim: int | None, rope_base: float | None
) -> int:
    """Checks the sizes of the heads, and returns their width."""
    validation.check_sizes(d_model=d_model, num_heads=num_heads, num_kv_heads=num_kv_heads)
    if num_heads % num_kv_heads:
        raise ValueError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}.")
    if head_dim is None:
        head_dim, rest = divmod(d_model, num_heads)
        if rest:
            raise ValueError(
                f"num_heads={num_heads} must divide d_model={d_model}, or pass head_dim."
            )
    validation.check_size("head_dim", head_dim)
    if rope_base is not None:
        validation.check_positive(rope_base=rope_base)
        if head_dim % 2:
            raise ValueError(f"Rotary embeddings need an even head_dim, got {head_dim}.")
    return head_dim
