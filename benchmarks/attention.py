"""Times attention experts beside the same layer in PyTorch, and checks the results of both."""

import argparse
import os
import random
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks import baselines, gpu_lock
from benchmarks.shapes import sample_normal
from benchmarks.timing import time_interleaved

MAX_ERROR = 0.02


class Shape(NamedTuple):
    batch: int
    length: int
    d_model: int
    heads: int
    experts: int
    top_k: int
    causal: bool = True
    documents: int = 1  # in each sequence
    skewed: bool = False  # If so, K experts get every token.


SHAPES = {
    "attn-vision": Shape(32, 2048, 320, 5, 8, 2, causal=False),
    "attn-base": Shape(8, 2048, 1024, 8, 8, 2),
    "attn-long": Shape(2, 16384, 2048, 16, 32, 2),
    "attn-packed": Shape(2, 16384, 2048, 16, 32, 2, documents=8),
    "attn-skewed": Shape(8, 2048, 1024, 8, 8, 2, skewed=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(SHAPES), help="names, or random seeds")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile at once")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if len(args.cases) == 1:
        compare_layers(args.cases[0], args.kernels)
        return
    options = ["--kernels"] * args.kernels
    if failed := gpu_lock.run_cases_in_parallel(__spec__.name, options, args.cases, args.jobs):
        sys.exit(f"Failed: {failed}")


def sample_shape(seed):
    choose = random.Random(seed).choice
    length, heads = choose([197, 577, 1000, 4096, 9000]), choose([4, 6, 8, 12])
    batch, d_model = max(1, choose([8192, 32768]) // length), heads * choose([32, 64, 96, 128])
    routing = choose([4, 16, 64]), choose([1, 2, 4])
    return Shape(batch, length, d_model, heads, *routing, choose([True, False]), choose([1, 1, 5]))


def sample_inputs(shape):
    """Returns the weights (router, query, key, value and out), x, dy and the documents."""
    batch, length, d_model, _, experts, *_ = shape
    sizes = (d_model, experts), *[(experts, d_model, d_model)] * 4
    weights = [sample_normal(10 + i, *size, scale=d_model**-0.5) for i, size in enumerate(sizes)]
    x, dy = (sample_normal(seed, batch, length, d_model) for seed in range(2))
    if shape.skewed:
        x, weights[0] = x.at[..., 0].set(4), weights[0].at[0, : shape.top_k].set(3)
    documents = jnp.arange(length) * shape.documents // length
    return weights, x, dy, jnp.broadcast_to(documents, (batch, length))


def make_layer(shape, weights):
    def build():
        _, _, d_model, heads, experts, top_k, causal, *_ = shape
        options = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        # The PyTorch layer normalizes one choice too, which jmoe's default does not.
        router = jmoe.Router(d_model, experts, top_k, normalize="always", **options)
        return jmoe.MoE(router, jmoe.AttentionExperts(d_model, heads, experts, causal, **options))

    layer = nnx.eval_shape(build)
    experts = layer.experts
    linears = layer.router.gate, experts.query, experts.key, experts.value, experts.out
    for linear, kernel in zip(linears, weights, strict=True):
        linear.kernel = nnx.Param(kernel)
    return layer


def compare_layers(case, list_kernels):
    from benchmarks.attention_torch import TorchLayer

    gpu_lock.acquire_shared_gpu_lock()
    shape = SHAPES.get(case) or sample_shape(int(case))
    weights, x, dy, documents = sample_inputs(shape)

    def apply(x, weights):
        # The barrier keeps XLA from sorting constant documents at compile time.
        segment_ids = jax.lax.optimization_barrier(documents) if shape.documents > 1 else None
        return make_layer(shape, weights)(x, segment_ids=segment_ids)[0]

    passes = {"jmoe": baselines.make_jax_passes(apply, weights, x, dy)}
    baselines.compile_in_parallel(passes["jmoe"][:2])
    training = passes["jmoe"].training
    memory = training.func.lower(*training.args).compile().memory_analysis().temp_size_in_bytes
    expert_ids = jax.jit(lambda x, w: make_layer(shape, w).router(x).expert_ids)(x, weights)
    peer = TorchLayer(shape, weights, x, dy, documents)
    passes["PyTorch"] = peer.make_passes()

    gpu_lock.acquire_gpu_lock()
    choices = {"jmoe": expert_ids, "PyTorch": peer.route()[1]}
    errors = {name: peer.measure_errors(passes[name], choices[name]) for name in passes}
    calls = {(name, i): passes[name][i] for name in passes for i in range(2)}
    timings = time_interleaved(calls, round_count=3)
    print(f"{case}: {tuple(shape)}, {memory / 2**30:.2f} GiB of temporaries in jmoe")
    for name in passes:
        forward, both = timings[name, 0], timings[name, 1]
        print(
            f"  {name:8} forward {forward.best:7.3f} ms  with backward {both.best:7.3f} ms  "
            f"{timings['PyTorch', 1].best / both.best:.2f}x  error {max(errors[name]):.4f}"
        )
    if list_kernels:
        kernels = list(timings["jmoe", 1].kernels.items())[:16]
        print("   ", "; ".join(f"{ms:.3f} {name[:28]}" for name, ms in kernels))
    if not all(error < MAX_ERROR for values in errors.values() for error in values):
        raise RuntimeError(f"{case}: the errors of y, y in training and dx are {errors}")


if __name__ == "__main__":
    main()
