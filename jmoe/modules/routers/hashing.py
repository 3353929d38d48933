"""Hash routing, in which a token's id determines its experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jmoe.core import validation
from jmoe.modules.routers.top_k import Router


class RoutingTable(nnx.Variable[jax.Array]):
    """int32 `[V, K]`, the experts of each token id. Not a `Param`: optimizers skip it."""


class HashRouter(Router):
    """Looks up each token's experts in `table [V, K]`. The gate only computes their weights.

    Call it with `router_args={"token_ids": token_ids}`, integers `[..., T]`. A real token whose id
    is outside `[0, V)` gets NaN weights. The initial table is random and balanced.

    Args:
        d_model: D.
        num_experts: E.
        top_k: K, the number of experts per token.
        vocab_size: V.
        rngs: for the table and the default gate.
        **options: as in `Router`, except `groups` and `balancing_bias`.

    Example:
        >>> router = jmoe.HashRouter(16, num_experts=4, top_k=1, vocab_size=8, rngs=nnx.Rngs(0))
        >>> choices = router(jnp.ones((8, 16)), router_args={"token_ids": jnp.arange(8)})
        >>> choices.count(choices.expert_ids).tolist()
        [2, 2, 2, 2]
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int = 2,
        *,
        vocab_size: int,
        rngs: nnx.Rngs,
        **options: Any,
    ):
        validation.check_size("vocab_size", vocab_size)
        super().__init__(d_model, num_experts, top_k, rngs=rngs, **options)
        if self.groups is not None or self.balancing_bias is not None:
            raise ValueError("A HashRouter ranks no experts. Omit groups and balancing_bias.")
        first_ids = jax.random.permutation(rngs.params(), vocab_size)[:, None]
        table = (first_ids + jnp.arange(top_k) * (num_experts // top_k)) % num_experts
        self.table = RoutingTable(table.astype(jnp.int32))

    def compute_logits(
        self, x: jax.Array, token_ids: ArrayLike | None = None, **router_args: Any
    ) -> jax.Array:
        if token_ids is None:
            raise TypeError('A HashRouter needs router_args={"token_ids": token_ids}.')
        token_ids = validation.as_integers("token_ids", token_ids)
        validation.check_shape("token_ids", token_ids, x.shape[:-1], "one for each token")
        max_id = min(self.table.shape[0] - 1, jnp.iinfo(token_ids.dtype).max)
        is_valid = (token_ids >= 0) & (token_ids <= max_id)
        return jnp.where(is_valid[..., None], super().compute_logits(x, **router_args), jnp.nan)

    def select_ids(self, logits: jax.Array, top_ids: jax.Array, **router_args: Any) -> jax.Array:
        top_k, table = top_ids.shape[-1], self.table[...]
        if top_k > table.shape[-1]:
            raise ValueError(f"top_k={top_k} exceeds the table's {table.shape[-1]} columns.")
        token_ids = validation.as_integers("token_ids", router_args["token_ids"])
        return jnp.take(table[:, :top_k], token_ids, axis=0, mode="clip")
