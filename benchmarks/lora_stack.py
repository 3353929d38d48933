"""A LoRA training step through a stack of GPT-OSS's MoE layers, with random MXFP4 experts.

Each layer is an RMS norm, a router, the experts and a residual connection. There is no attention.
The layers are scanned and rematerialized, and AdamW trains the float32 adapters.
"""

import functools
import math
import os
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jmoe
from benchmarks.shapes import sample_normal

E2M1_RMS = 2.93  # of uniformly random codes
TIMED_STEPS = 3
OPTIMIZER = optax.adamw(1e-4)


def time_training_step(shape, layer_count, rank):
    # The weights fill most of the GPU, and one preallocated pool does not fragment.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.96")
    graph, adapters, frozen = make_stack(shape, layer_count, rank)
    state = adapters, jax.jit(OPTIMIZER.init)(adapters)
    x, target = (sample_normal(seed, shape.tokens, shape.d_model) for seed in range(2))
    step = run_training_step.lower(graph, state, frozen, x, target).compile()
    losses, seconds = [], []
    for _ in range(1 + TIMED_STEPS):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, frozen, x, target))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"The loss must decrease, but its values are {losses}.")
    device, best = jax.devices()[0], min(seconds[1:])
    sizes = {
        "frozen weights": count_bytes(frozen),
        "adapters and optimizer": count_bytes(state),
        "temporary": step.memory_analysis().temp_size_in_bytes,
        "peak": (device.memory_stats() or {}).get("peak_bytes_in_use", math.nan),
    }
    print(f"{device.device_kind}, JAX {jax.__version__}. {layer_count} x {shape}, rank {rank}")
    print(f"step {best * 1e3:.1f} ms, {shape.tokens / best:.0f} tokens/s, losses {losses}")
    print("GiB:", ", ".join(f"{name} {size / 2**30:.2f}" for name, size in sizes.items()))


def count_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def make_layer(shape, rank):
    _, d_model, d_hidden, expert_count, top_k = shape
    rngs = nnx.Rngs(0)
    options = {"param_dtype": jnp.bfloat16, "rngs": rngs}
    experts = jmoe.GatedMLPExperts(
        d_model, d_hidden, expert_count, activation=jmoe.ClampedSwiGLU(), use_bias=True, **options
    )
    return jmoe.MoE(
        jmoe.Router(d_model, expert_count, top_k, **options),
        jmoe.LoRAExperts(jmoe.FrozenExperts(experts, format="mxfp4"), rank, rngs=rngs),
    )


def make_stack(shape, layer_count, rank):
    """Returns a layer's graph, and the stacked adapters and other variables of all layers."""
    layer = nnx.eval_shape(lambda: make_layer(shape, rank))
    graph, *states = nnx.split(layer, nnx.LoRAParam, ...)
    seeds = iter(range(len(jax.tree.leaves(states))))

    def sample_stack(path, leaf):
        name = jax.tree_util.keystr(path)
        if "lora_b" in name:
            return jnp.zeros((layer_count, *leaf.shape), leaf.dtype)
        d_in = shape.d_hidden if "down" in name else shape.d_model
        return sample_layers(next(seeds), layer_count, leaf.shape, leaf.dtype, d_in**-0.5)

    return graph, *jax.tree.map_with_path(sample_stack, states)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def sample_layers(seed, layer_count, shape, dtype, rms):
    """Values of about this `rms`, generated layer by layer into the stacked array."""

    def sample_layer(key):
        if dtype == jnp.uint8:  # Two E2M1 codes.
            return jax.random.bits(key, shape, dtype)
        if dtype == jnp.float8_e8m0fnu:  # Their scales, as biased exponents.
            exponent = 127 + math.floor(math.log2(rms / E2M1_RMS))
            exponents = exponent + (jax.random.bits(key, shape, jnp.uint8) & 1)
            return jax.lax.bitcast_convert_type(exponents, dtype)
        return (rms * jax.random.normal(key, shape)).astype(dtype)

    return jax.lax.map(sample_layer, jax.random.split(jax.random.key(seed), layer_count))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def run_training_step(graph, state, frozen, x, target):
    """`state` is the adapters and their optimizer's state. Returns the next one, and the loss."""

    @jax.checkpoint
    def apply_layer(x, variables):
        mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        normalized = (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype)
        return x + nnx.merge(graph, *variables)(normalized)[0], None

    def compute_loss(adapters):
        y, _ = jax.lax.scan(apply_layer, x, (adapters, frozen))
        return jnp.square(y.astype(jnp.float32) - target).mean()

    adapters, optimizer_state = state
    loss, gradients = jax.value_and_grad(compute_loss)(adapters)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, adapters)
    return (optax.apply_updates(adapters, updates), optimizer_state), loss
