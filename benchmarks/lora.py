"""Times LoRA on all three projections of frozen experts, without the router, and checks results.

The backward pass gives the gradients of x, the routing weights and the adapters. With `--layers`,
it instead times a training step through a stack of MXFP4 layers; see `benchmarks.lora_stack`.
"""

import argparse
import functools
import importlib
import importlib.util
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from benchmarks import baselines, lora_stack
from benchmarks.shapes import parse_shape, sample_normal
from benchmarks.timing import time_interleaved
from jmoe.ops.common.weight_formats import FORMAT_NAMES

MAX_ERROR = 0.02


class Trained(NamedTuple):
    """The operands that get gradients."""

    x: jax.Array
    weights: jax.Array
    adapters: dict[str, tuple[jax.Array, jax.Array]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", help="default: qwen3, or gptoss120b with --layers")
    parser.add_argument("--rank", type=int, help="default: 16, or 8 with --layers")
    parser.add_argument("--format", choices=FORMAT_NAMES, help="of the base; default: bfloat16")
    parser.add_argument("--layers", type=int, help="train this many layers; GPT-OSS-120B has 36")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    args = parser.parse_args()
    if args.layers:
        if args.format not in (None, "mxfp4"):
            parser.error(f"--layers generates mxfp4 weights, but --format is {args.format}")
        shape = parse_shape(args.shape or "gptoss120b")
        lora_stack.time_training_step(shape, args.layers, args.rank or 8)
        return
    names = [name for name in args.only if name != "PyTorch" or importlib.util.find_spec("torch")]
    shape = parse_shape(args.shape or "qwen3")
    compare_implementations(shape, args.rank or 16, args.format, names, args.kernels)


def compare_implementations(shape, rank, weight_format, names, list_kernels):
    trained, base, expert_ids, dy = make_inputs(shape, rank, weight_format)
    passes = {name: build_passes(name, trained, base, expert_ids, dy) for name in names}
    calls = {(name, i): passes[name][i] for name in names for i in range(2)}
    baselines.compile_in_parallel(calls.values())
    expected = compute_reference(trained, base, expert_ids, dy)
    errors = {name: check_error(name, passes[name], expected) for name in names}
    timings = time_interleaved(calls)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds (wall, kernels).")
    print(f"{shape}, rank {rank}, {weight_format or 'bfloat16'} weights")
    for name in names:
        pass_timings = timings[name, 0], timings[name, 1]
        forward, training = (f"{t.best:7.3f} ({t.wall:.3f}, {t.gpu:.3f})" for t in pass_timings)
        print(f"{name:11} forward {forward}  with backward {training}  {errors[name]}")
        if list_kernels:
            kernels = pass_timings[1].kernels.items()
            print("   ", "; ".join(f"{ms:.3f} {kernel[:32]}" for kernel, ms in kernels))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def make_inputs(shape, rank, weight_format):
    """Returns `Trained`, the base experts, the expert ids and dy."""
    tokens, d_model, d_hidden, experts, top_k = shape
    rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))
    base = jmoe.GatedMLPExperts(d_model, d_hidden, experts, param_dtype=jnp.bfloat16, rngs=rngs)
    adapters = {}
    for seed, (name, projection) in enumerate(base.get_projections().items()):
        _, d_in, d_out = projection.kernel.shape
        a = sample_normal(10 + seed, experts, d_in, rank, scale=d_in**-0.5)
        adapters[name] = a, sample_normal(20 + seed, experts, rank, d_out, scale=0.5 * rank**-0.5)
    x, dy = (sample_normal(seed, tokens, d_model) for seed in range(2))
    logits, expert_ids = jax.lax.top_k(jax.random.normal(rngs(), (tokens, experts)), top_k)
    base = jmoe.FrozenExperts(base, format=weight_format) if weight_format else base
    return Trained(x, jax.nn.softmax(logits), adapters), base, expert_ids, dy


def get_dense_kernels(base):
    if isinstance(base, jmoe.FrozenExperts):
        weights = base.get_quantized_weights()
        return {name: weight.dequantize(jnp.bfloat16).mT for name, weight in weights.items()}
    return {name: projection.kernel[...] for name, projection in base.get_projections().items()}


def run_lora_experts(trained, base, expert_ids):
    rank = trained.adapters["up"][0].shape[-1]
    experts = jmoe.LoRAExperts(base, rank, rngs=nnx.Rngs(0))  # Its initial values are dead code.
    for name, adapter in experts.get_adapters().items():
        adapter.lora_a, adapter.lora_b = map(nnx.LoRAParam, trained.adapters[name])
    return experts(trained.x, expert_ids, trained.weights)


def run_merged_experts(trained, base, expert_ids):
    kernels = get_dense_kernels(base)
    merged = {name: kernels[name] + a @ b for name, (a, b) in trained.adapters.items()}
    return jmoe.expert_mlp(trained.x, expert_ids, trained.weights, **merged)


def run_base_experts(trained, base, expert_ids):
    return base(trained.x, expert_ids, trained.weights)


def run_dense_experts(trained, base, expert_ids):
    """The reference: every expert on every token, one expert at a time, in float32."""
    x, weights, adapters = jax.tree.map(lambda array: array.astype(jnp.float32), trained)

    @jax.checkpoint
    def run_expert(expert, kernels, factors):
        merged = {name: kernels[name] + a @ b for name, (a, b) in factors.items()}
        output = (jax.nn.silu(x @ merged["gate"]) * (x @ merged["up"])) @ merged["down"]
        return output * jnp.where(expert_ids == expert, weights, 0).sum(1, keepdims=True)

    operands = jnp.arange(base.num_experts), get_dense_kernels(base), adapters
    y, _ = jax.lax.scan(lambda y, xs: (y + run_expert(*xs), None), jnp.zeros_like(x), operands)
    return y.astype(trained.x.dtype)


JAX_FUNCTIONS = {"jmoe": run_lora_experts, "merged": run_merged_experts, "base": run_base_experts}
NAMES = [*JAX_FUNCTIONS, "PyTorch"]


@functools.partial(jax.jit, static_argnums=0)
def run_both_passes(function, trained, base, expert_ids, dy):
    """Returns y, and the leaves of the gradient of `trained`."""
    y, pullback = jax.vjp(lambda trained: function(trained, base, expert_ids), trained)
    return y, *jax.tree.leaves(pullback(dy))


@functools.partial(jax.jit, compiler_options=baselines.CUBLAS)
def compute_reference(*operands):
    return run_both_passes(run_dense_experts, *operands)


def build_passes(name, trained, base, expert_ids, dy):
    if name == "PyTorch":
        operands = trained, jax.jit(get_dense_kernels)(base), expert_ids, dy
        return importlib.import_module("benchmarks.lora_torch").build_passes(*operands)
    if name == "base":
        trained = trained._replace(adapters={})
    function, operands = JAX_FUNCTIONS[name], (trained, base, expert_ids)
    return baselines.Passes(
        functools.partial(jax.jit(function), *operands),
        functools.partial(run_both_passes, function, *operands, dy),
        None if name == "base" else MAX_ERROR,
    )


def check_error(name, passes, expected):
    """The largest relative error among y and the gradients."""
    if passes.max_error is None:
        return "(no adapters)"
    results = map(jnp.from_dlpack, (passes.forward(), *passes.training()))
    errors = list(map(compute_relative_error, results, (expected[0], *expected)))
    if not np.max(errors) < passes.max_error:
        raise RuntimeError(f"{name}: the errors of y and the gradients are {np.float32(errors)}")
    return f"error {np.max(errors):.4f}"


@jax.jit
def compute_relative_error(actual, expected):
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)


if __name__ == "__main__":
    main()
