"""Evaluates a trained model: held-out loss, expert loads and a text sample."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jmoe.train.config import Config
from jmoe.train.data import Batch, get_host_shard, iterate_evaluation_batches, make_global_batch
from jmoe.train.model import Transformer

TEMPERATURE = 0.7


def evaluate_model(
    model: Transformer, text: np.ndarray, config: Config
) -> tuple[float, np.ndarray]:
    """Returns the loss on `text` in nats per byte, and the expert load fractions `[layers, E]`."""
    batches = iterate_evaluation_batches(text, config.batch_size, config.seq_len)
    totals = [
        jax.device_get(_sum_losses_and_counts(model, make_global_batch(get_host_shard(batch))))
        for batch in batches
    ]
    losses, counts = zip(*totals, strict=True)
    loads = np.sum(counts, axis=0)
    return float(np.sum(losses)) / (len(text) - 1), loads / loads.sum(axis=-1, keepdims=True)


@nnx.jit(out_shardings=jax.P())
def _sum_losses_and_counts(model: Transformer, batch: Batch) -> tuple[jax.Array, jax.Array]:
    logits, stats = model(batch.inputs, batch.mask)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    return losses.sum(where=batch.mask), stats.counts


def sample_text(model: Transformer, text: np.ndarray, config: Config) -> str:
    """Returns `config.sample_bytes` of new text, prompted by the end of `text`."""
    if config.sample_bytes == 0:
        return ""
    window = jnp.asarray(text[-config.seq_len :], jnp.int32)
    keys = jax.random.split(jax.random.key(config.seed), config.sample_bytes)
    return bytes(_generate_bytes(model, window, keys).tolist()).decode(errors="replace")


@nnx.jit(out_shardings=jax.P())
def _generate_bytes(model: Transformer, window: jax.Array, keys: jax.Array) -> jax.Array:
    def append_byte(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, _ = model(window[None])
        byte = jax.random.categorical(key, logits[0, -1] / TEMPERATURE)
        return jnp.append(window[1:], byte), byte

    return jax.lax.scan(append_byte, window, keys)[1]
