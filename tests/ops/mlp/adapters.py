"""Inputs, calls and the reference formula for tests of the expert MLP with low-rank adapters."""

import jax
import jax.numpy as jnp

from jmoe.ops.mlp.api import run_mlp
from tests import oracle
from tests.pallas_kernels.inputs import sample_normal


def make_adapters(params, ranks, dtype=jnp.float32):
    """`ranks` maps projection names to ranks. Each update is about as large as its weight."""
    adapters = {}
    for seed, (name, rank) in enumerate(ranks.items(), 10):
        experts, d_in, d_out = params[name].shape
        adapters[f"{name}_lora_a"] = sample_normal(seed, (experts, d_in, rank), dtype, d_in**-0.5)
        adapters[f"{name}_lora_b"] = sample_normal(
            seed + 9, (experts, rank, d_out), dtype, rank**-0.5
        )
    return adapters


def zero_b_factors(adapters):
    return {name: array * name.endswith("_a") for name, array in adapters.items()}


def run_adapted_mlp(ids, x, weights, params, adapters, **options):
    defaults = dict(activation=jax.nn.silu, weight_inputs=False, fp8=False, implementation=None)
    operands = jnp.asarray(x), jnp.asarray(ids), jnp.asarray(weights), params | adapters
    return run_mlp(*operands, max_assignment_count=None, **defaults | options)


def run_merged_mlp(ids, x, weights, params, adapters, **options):
    """The oracle, on weights that include the adapters."""
    names = {name.partition("_")[0] for name in adapters}
    merged = {n: params[n] + adapters[f"{n}_lora_a"] @ adapters[f"{n}_lora_b"] for n in names}
    return oracle.expert_mlp(x, ids, weights, params | merged, **options)


def run_both_passes(mlp, trains_base, dy, x, weights, params, adapters):
    """Returns y, and the gradients of x, `weights`, and `adapters` with any trained `params`."""

    def call(x, weights, trained):
        return mlp(x, weights, trained[0] or params, trained[1])

    y, pullback = jax.vjp(call, x, weights, (params if trains_base else {}, adapters))
    return y, *pullback(dy)
