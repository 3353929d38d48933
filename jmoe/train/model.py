"""A causal transformer over bytes, with a `jmoe.MoE` in place of each MLP."""

import chex
import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from jmoe.modules.experts.base import RoutedExperts
from jmoe.ops.attention.rotary import apply_rotary_embeddings
from jmoe.train.config import Config

VOCAB_SIZE = 256
ROPE_BASE = 10_000
# The fields of `Config` that define the model and its initial weights.
MODEL_SETTINGS = (
    *("d_model", "d_hidden", "layers", "heads", "attention", "experts", "top_k", "seed"),
    *("capacity_factor", "dtype", "fp8", "implementation"),
)


class Attention(nnx.Module):
    """Causal self-attention."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        d_model, dtype = config.d_model, config.dtype
        self.num_heads = config.heads
        self.qkv = nnx.Linear(d_model, 3 * d_model, use_bias=False, dtype=dtype, rngs=rngs)
        self.out = nnx.Linear(d_model, d_model, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(x).reshape(*x.shape[:2], 3 * self.num_heads, -1), 3, axis=2)
        q, k = (
            apply_rotary_embeddings(heads, jnp.arange(x.shape[1]), ROPE_BASE) for heads in (q, k)
        )
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.reshape(x.shape))


def make_moe(experts: RoutedExperts, config: Config, rngs: nnx.Rngs) -> jmoe.MoE:
    """Builds an MoE layer from `experts` and a new router."""
    return jmoe.MoE(
        jmoe.Router(config.d_model, config.experts, config.top_k, rngs=rngs),
        experts,
        capacity_factor=config.capacity_factor,
        implementation=config.implementation,
    )


def make_attention(config: Config, rngs: nnx.Rngs) -> Attention | jmoe.MoE:
    """Dense attention, or a mixture of attention experts."""
    if config.attention == "dense":
        return Attention(config, rngs)
    sizes = config.d_model, config.heads, config.experts
    experts = jmoe.AttentionExperts(*sizes, rope_base=ROPE_BASE, dtype=config.dtype, rngs=rngs)
    return make_moe(experts, config, rngs)


class Block(nnx.Module):
    """Attention, then a mixture of MLPs, each added to the residual stream."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        d_model, dtype = config.d_model, config.dtype
        self.attention_norm = nnx.RMSNorm(d_model, dtype=dtype, rngs=rngs)
        self.attention = make_attention(config, rngs)
        self.moe_norm = nnx.RMSNorm(d_model, dtype=dtype, rngs=rngs)
        mlps = jmoe.GatedMLPExperts(
            d_model, config.d_hidden, config.experts, fp8=config.fp8, dtype=dtype, rngs=rngs
        )
        self.moe = make_moe(mlps, config, rngs)

    def __call__(
        self, x: jax.Array, mask: jax.Array | None
    ) -> tuple[jax.Array, list[jmoe.MoEStats]]:
        """Returns the new residual stream, and the statistics of each MoE layer."""
        normed = self.attention_norm(x)
        if isinstance(self.attention, jmoe.MoE):
            y, *stats = self.attention(normed, mask=mask)
        else:
            y, stats = self.attention(normed), []
        x += y
        y, mlp_stats = self.moe(self.moe_norm(x), mask=mask)
        return x + y, [*stats, mlp_stats]


class Transformer(nnx.Module):
    """Predicts each next byte. Parameters and the residual stream are float32 under any dtype."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        d_model, dtype = config.d_model, config.dtype
        self.embed = nnx.Embed(
            VOCAB_SIZE, d_model, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(d_model, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(
            d_model, VOCAB_SIZE, dtype=dtype, kernel_init=nnx.initializers.normal(0.02), rngs=rngs
        )

    def __call__(
        self, inputs: chex.Array, mask: chex.Array | None = None
    ) -> tuple[jax.Array, jmoe.MoEStats]:
        """Runs the model.

        Args:
            inputs: integers `[B, T]`.
            mask: bool `[B, T]`, False for padding, which must come last.

        Returns:
            float32 logits `[B, T, 256]`, and the MoE statistics, stacked on a leading axis.
        """
        chex.assert_rank(inputs, 2)
        x = self.embed(inputs)
        layer_stats = []
        for block in self.blocks:
            x, stats = block(x, mask)
            layer_stats += stats
        logits = self.head(self.norm(x)).astype(jnp.float32)
        return logits, jax.tree.map(lambda *leaves: jnp.stack(leaves), *layer_stats)
