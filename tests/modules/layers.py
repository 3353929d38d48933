"""Builds small layers for the tests, and computes their expected results with the oracle."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from tests import oracle

B, T, D, H, E = 3, 13, 16, 24, 5
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


def make_layer(experts_type=jmoe.GatedMLPExperts, router=None, experts=None, seed=0, **options):
    rngs = nnx.Rngs(seed)
    initializers = {"kernel_init": make_normal_initializer(seed), "rngs": rngs}
    return jmoe.MoE(
        jmoe.Router(D, E, **initializers | (router or {})),
        experts_type(D, H, E, **initializers | (experts or {})),
        **options,
    )


def make_normal_initializer(seed):
    """Indexes a NumPy table by the key, which compiles much faster than `jax.random.normal`."""
    table = np.random.default_rng(seed).normal(0, 0.3, 4096).astype(np.float32)

    def init(key, shape, dtype):
        xp = jnp if isinstance(key, jax.core.Tracer) else np  # Eager JAX compiles each operation.
        offsets = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
        indices = (xp.asarray(jax.random.key_data(key))[0] + offsets) % len(table)
        return jnp.asarray(xp.asarray(table)[indices].astype(dtype))

    return init


def make_tokens(dtype="float32", seed=0, shape=(B, T, D)):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def get_parameters(layer_or_gradients):
    return nnx.to_pure_dict(nnx.state(layer_or_gradients, nnx.Param))


def make_reference_layer(layer, x, mask):
    """Returns the oracle's `formula(parameters, x) -> (y, balance, z)`, counts and drop count."""
    k, normalize = layer.router.top_k, layer.router.normalize
    logits = oracle.to_float64(x) @ oracle.to_float64(layer.router.gate.kernel[...])
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    group_count = 1 if layer.capacity_scope == "device" else len(x)
    slot_options = {
        name: getattr(layer, name) for name in ("capacity_factor", "capacity", "priority")
    }
    routings = [
        oracle.top_k_routing(scores, k, mask=valid, **slot_options)
        for scores, valid in zip(
            probabilities.reshape(group_count, -1, E), mask.reshape(group_count, -1), strict=True
        )
    ]
    ids = np.concatenate([routing.expert_ids for routing in routings])
    kept = np.concatenate([routing.kept for routing in routings])

    def formula(parameters, x):
        tokens = x.reshape(-1, D)
        weights, *losses = oracle.compute_router_outputs(
            tokens,
            parameters["router"]["gate"]["kernel"],
            ids,
            normalize == "always" or (normalize and k > 1),
        )
        experts = {
            name if kind == "kernel" else f"{name}_bias": value
            for name, projection in parameters["experts"].items()
            for kind, value in projection.items()
        }
        kept_ids = np.where(kept, ids, -1)
        y = oracle.expert_mlp(
            tokens, kept_ids, weights, experts, layer.experts.activation, layer.weight_inputs
        )
        return y.reshape(*x.shape[:-1], -1), *losses

    counts = sum(routing.counts for routing in routings)
    return formula, counts, counts.sum() - kept.sum()


def make_router(num_experts=E, top_k=2, seed=0, **options):
    options = {"kernel_init": make_normal_initializer(seed), "rngs": nnx.Rngs(seed)} | options
    return jmoe.Router(D, num_experts, top_k, **options)


def make_choices(skew, shape=(B, T), top_k=2, num_experts=E, seed=0):
    """Distinct ids and their weights. A skew of 0 is uniform; a large one selects the last K."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(*shape, num_experts)) + skew * np.arange(num_experts)
    ids = np.argsort(-scores)[..., :top_k].astype(np.int32)
    return ids, rng.uniform(0.2, 1, ids.shape).astype(np.float32)


def to_dense_weights(ids, weights, num_experts=E):
    """`[..., T, E]`, each expert's weight for each token."""
    return jnp.sum((ids[..., None] == np.arange(num_experts)) * weights[..., None], axis=-2)


def compile_with_gradients(function):
    """Jits `function` and its VJP as `(dy, module, *floats, **options) -> y, gradients`."""

    @jax.jit
    def run(dy, module, *floats, **options):
        y, pullback = jax.vjp(lambda *args: function(*args, **options), module, *floats)
        module_gradient, *input_gradients = pullback(dy)
        return y, (get_parameters(module_gradient), *input_gradients)

    return run


def assert_matches_formula(formula, results, dy, module, *floats, tolerance=1e-5):
    """Compares `y, gradients` with those of `formula(parameters, *floats)` in float64."""

    def compute_expected(dy, *args):
        y, pullback = jax.vjp(formula, *args)
        return y, pullback(dy)

    oracle.assert_close(
        results, oracle.evaluate(compute_expected, dy, get_parameters(module), *floats), tolerance
    )


class UniformSampler(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x, slots=None):
        return jnp.stack([self.rngs.dropout.uniform(x.shape[:-1]) for _ in range(2)], axis=-1)
