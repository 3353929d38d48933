"""A small layer for each kind of expert, and a comparison with its run on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from tests.modules.layers import make_normal_initializer, make_tokens

D, H, E = 12, 20, 8
INIT = {"kernel_init": make_normal_initializer(0), "bias_init": make_normal_initializer(1)}


class Adapter(nnx.Module):
    """Has dropout, both kinds of argument, another output width and a weight too small to shard."""

    def __init__(self, rngs):
        self.linear = nnx.Linear(D, 5, **INIT, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, token, scale, time, name):
        return getattr(jnp, name)(self.linear(self.dropout(token)) * scale + time)


class Recurrent(nnx.Module):
    """Its `scan` starts from a constant, which a `shard_map` with `check_vma` would refuse."""

    def __init__(self, rngs):
        self.linear = nnx.Linear(D, D, **INIT, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, rows, slots):
        inputs = self.dropout(self.linear(rows)) + jnp.sin(slots.positions)[:, None]
        return jax.lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, jnp.zeros(D), inputs)[1]


def make_layer(kind):
    rngs = nnx.Rngs(0)
    gate = {"kernel_init": INIT["kernel_init"], "rngs": rngs}
    experts = 2 if kind == "two experts" else E
    router = functools.partial(jmoe.Router, D, experts, **gate)
    mlp = functools.partial(jmoe.GatedMLPExperts, D, H, experts, use_bias=True, **INIT, rngs=rngs)
    match kind:
        case "mlp":
            return jmoe.MoE(router(top_k=3), mlp())
        case "two experts":
            return jmoe.MoE(router(top_k=1), jmoe.Experts(Adapter, 2, rngs=rngs))
        case "custom":
            noise = jmoe.RouterNoise(std=0.1, jitter=0.1, rngs=rngs)
            noisy = router(noise=noise, balance_loss=jmoe.losses.load_importance)
            return jmoe.MoE(noisy, jmoe.Experts(Adapter, E, rngs=rngs), capacity_factor=2)
        case "sequence":
            return jmoe.MoE(router(), jmoe.SequenceExperts(Recurrent, E, rngs=rngs), capacity=2)
        case "attention":
            heads = jmoe.AttentionExperts(D, 2, E, rope_base=100, **INIT, rngs=rngs)
            return jmoe.MoE(router(balance_loss=jmoe.losses.per_sequence), heads)
        case "expert choice":
            shared = jmoe.SharedExperts(D, H, **INIT, rngs=rngs)
            return jmoe.MoE(jmoe.ExpertChoiceRouter(D, E, **gate), mlp(), shared=shared)


build_layer = nnx.jit(make_layer, static_argnums=0)

# Buffers that fit any routing, so that there are no overflow rounds to trace and compile.
FULL_ALL_TO_ALL = jmoe.Strategy("exchange_tokens", slack=8)
FULL_ALL_GATHER = jmoe.Strategy("gather_tokens", slack=8)


def make_inputs(shape, skewed):
    """Skewed tokens all choose the same experts. Sequences have 0 to T unmasked tokens."""
    batch, length = shape
    x = make_tokens(shape=(*shape, D))
    if skewed:
        x = x / 30 + make_tokens(seed=1, shape=D)
    mask = np.arange(length) < np.resize([length, 3, 0, length - 1], batch)[:, None]
    arguments = {"scale": np.float32(0.7), "time": make_tokens(seed=2, shape=shape)}
    return np.where(mask[..., None], x, np.nan), arguments, mask


def compute_loss(layer, x, arguments, mask, strategy=None):
    """Returns a loss that uses every output, and the outputs."""
    options = {"segment_ids": jnp.arange(x.shape[1]) // 9, "mask": mask, "strategy": strategy}
    if isinstance(layer.experts, jmoe.Experts):
        options["expert_args"] = {"scale": arguments["scale"], "name": "tanh"}
        options["token_args"] = {"time": arguments["time"]}
    y, stats = layer(x, **options)
    return jnp.sin(y + 1).sum() + stats.balance_loss + stats.z_loss, (y, stats)


@nnx.jit(static_argnames="strategy")
def compute_results(layer, x, arguments, mask, strategy=None):
    """The gradients, the outputs, and the RNG counts after the call."""
    gradients, outputs = nnx.grad(compute_loss, argnums=(0, 1, 2), has_aux=True)(
        layer, x, arguments, mask, strategy
    )
    return gradients, outputs, nnx.to_pure_dict(nnx.state(layer, nnx.RngCount))
