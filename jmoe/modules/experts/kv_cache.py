"""The keys and values that attention experts keep between decoding steps."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.core.eager import record_error_condition
from jmoe.ops.attention.xla import flag_non_finite, zero_non_finite
from jmoe.routing.ranking import NO_EXPERT
from jmoe.routing.row_map import flatten_assignments

QUERY_CHUNK = 64  # A prompt's tokens attend this many at a time, which bounds the logits' memory.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """One key and value for each assignment of up to L tokens. Made by `MoE.init_cache`.

    Attributes:
        keys: `[..., L, K, heads, width]`.
        values: the same.
        expert_ids: int32 `[..., L, K]`, or -1 for no assignment.
        segment_ids: int32 `[..., L]`.
        positions: int32 `[..., L]`.
        length: int32, the number of tokens stored, padding included.
    """

    keys: jax.Array
    values: jax.Array
    expert_ids: jax.Array
    segment_ids: jax.Array
    positions: jax.Array
    length: jax.Array

    def next_labels(
        self, shape: tuple[int, ...], segment_ids: ArrayLike | None, positions: ArrayLike | None
    ) -> tuple[ArrayLike, ArrayLike]:
        """Returns `segment_ids` and `positions`. None continues from the last unmasked token's."""
        if shape[:-1] != self.positions.shape[:-1]:
            raise ValueError(
                f"x must start with the axes {self.positions.shape[:-1]}, to match the batch_shape "
                f"of the cache; got {shape[:-1]}."
            )
        is_real = (self.expert_ids != NO_EXPERT).any(axis=-1)
        times = jnp.arange(is_real.shape[-1], dtype=jnp.int32)
        is_last = times == jnp.where(is_real, times, -1).max(axis=-1, keepdims=True)

        def get_last(labels: jax.Array) -> jax.Array:
            return labels.sum(axis=-1, where=is_last, keepdims=True)

        if segment_ids is None:
            segment_ids = jnp.broadcast_to(get_last(self.segment_ids), shape)
        if positions is None:
            positions = get_last(self.positions - times) + self.length + jnp.arange(shape[-1])
        return segment_ids, positions

    def append(
        self,
        keys: jax.Array,
        values: jax.Array,
        expert_ids: jax.Array,
        segment_ids: jax.Array,
        positions: jax.Array,
    ) -> "KVCache":
        """Returns the cache with T more tokens, given as its own fields with T for L."""
        *batch, max_len, top_k = self.expert_ids.shape
        num_tokens = expert_ids.shape[-2]
        reason = "to match the batch_shape and the top_k of the cache"
        validation.check_shape("x's choices", expert_ids, (*batch, num_tokens, top_k), reason)
        used = 0 if isinstance(self.length, jax.core.Tracer) else int(self.length)
        record_error_condition(self.length + num_tokens > max_len)
        if used + num_tokens > max_len:
            raise ValueError(
                f"{used + num_tokens} tokens do not fit a cache of {max_len}. Raise max_len."
            )

        def write(stored: jax.Array, new: jax.Array) -> jax.Array:
            new = new.astype(stored.dtype)
            return jax.lax.dynamic_update_slice_in_dim(stored, new, self.length, len(batch))

        return KVCache(
            write(self.keys, keys),
            write(self.values, values),
            write(self.expert_ids, expert_ids),
            write(self.segment_ids, segment_ids),
            write(self.positions, positions),
            self.length + num_tokens,
        )

    def attend(self, queries: jax.Array, sliding_window: int | None = None) -> jax.Array:
        """Attention for the last T tokens appended, whose queries are `[..., T, K, heads, width]`.

        It is NaN if the cache has overflowed, since a traced length cannot raise an error.
        """
        attend = functools.partial(_attend_in_one_sequence, sliding_window=sliding_window)
        for _ in self.segment_ids.shape[:-1]:
            attend = jax.vmap(attend, in_axes=(KVCache(0, 0, 0, 0, 0, None), 0))  # type: ignore[arg-type]
        return jnp.where(self.length <= self.segment_ids.shape[-1], attend(self, queries), jnp.nan)


def _attend_in_one_sequence(
    cache: KVCache, queries: jax.Array, sliding_window: int | None
) -> jax.Array:
    times, documents = jnp.arange(len(cache.keys)), cache.segment_ids
    # Off a GPU, JAX's attention does not take float16.
    dtype = jnp.float32 if queries.dtype == jnp.float16 else queries.dtype
    keys, values = (jax.lax.collapse(x, 0, 2).astype(dtype) for x in (cache.keys, cache.values))
    # Attention runs on finite values, and NaN is restored where it is visible.
    key_flags = flag_non_finite(keys, values).sum(axis=-1)
    keys, values = zero_non_finite(keys), zero_non_finite(values)

    def attend_one(token: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, time = token  # The token's K choices are a sequence of queries.
        visible = (documents == documents[time]) & (times <= time)
        same_expert = cache.expert_ids[time, :, None, None] == cache.expert_ids
        mask = flatten_assignments(same_expert & visible[:, None])
        if sliding_window is not None:
            distances = jax.lax.cumsum(mask.astype(jnp.int32), axis=1, reverse=True)
            mask &= distances <= min(sliding_window, len(times))
        finite_query = zero_non_finite(query).astype(dtype)
        output = jax.nn.dot_product_attention(finite_query, keys, values, mask=mask)
        flags = flag_non_finite(query) + jnp.where(mask, key_flags, 0).sum(axis=1, keepdims=True)
        return jnp.where(jnp.isnan(flags)[..., None], jnp.nan, output).astype(query.dtype)

    query_times = cache.length - len(queries) + jnp.arange(len(queries))
    return jax.lax.map(attend_one, (queries, query_times), batch_size=QUERY_CHUNK)
