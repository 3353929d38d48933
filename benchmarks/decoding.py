"""Times the layer's forward pass for few tokens, in each weight format, and checks its results.

A case is `SHAPE:FORMAT`. The format `humming` is the baseline: see `humming_gemms`. Each call gets
other tokens, so that its experts' weights are not left in L2 by the previous one.
"""

import argparse
import concurrent.futures
import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from benchmarks import gpu_lock
from benchmarks.baselines import CUBLAS
from benchmarks.humming_gemms import BATCH_COUNT, build_humming_calls
from benchmarks.shapes import parse_shape
from benchmarks.timing import time_interleaved

FORMATS = "bfloat16", "fp8", "block_fp8", "mxfp4", "int4", "nvfp4", "humming"
CHECKED_TOKEN_COUNT = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_cases = [f"{shape}:{name}" for shape in ("qwen3", "gptoss") for name in FORMATS]
    parser.add_argument("cases", nargs="*", default=default_cases, help="a shape's T is ignored")
    parser.add_argument("--tokens", default="1,8,64,4096", help="the values of T")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile at once")
    args = parser.parse_args()
    if invalid := [case for case in args.cases if case.partition(":")[2] not in FORMATS]:
        parser.error(f"{invalid} must be SHAPE:FORMAT, with a format of {FORMATS}.")
    if len(args.cases) == 1:
        run_case(args.cases[0], sorted(map(int, args.tokens.split(","))), args.kernels)
        return
    options = ["--tokens", args.tokens, *["--kernels"] * args.kernels]
    failed = gpu_lock.run_cases_in_parallel("benchmarks.decoding", options, args.cases, args.jobs)
    sys.exit(f"Failed: {failed}" if failed else 0)


def run_case(case, token_counts, list_kernels):
    shape_name, weight_format = case.split(":")
    shape, is_gpt_oss = parse_shape(shape_name), shape_name == "gptoss"
    gpu_lock.acquire_shared_gpu_lock()
    device = jax.devices()[0].device_kind
    if weight_format == "humming":
        calls, errors = build_humming_calls(shape, token_counts, is_gpt_oss)
        notes = {count: f"error {error:.4f}" for count, error in errors.items()}
        gpu_lock.acquire_gpu_lock()
    else:
        build = functools.partial(build_layer, shape, weight_format, is_gpt_oss)
        calls, notes = build_jmoe_calls(
            build, token_counts, 0.08 if weight_format == "fp8" else 0.01
        )
    for count, timing in time_interleaved(calls, 3, 0.05).items():
        line = f"{case:17} T={count:<5} {timing.gpu * 1e3:7.1f} us on {device}; {notes[count]}"
        kernels = (f"{ms * 1e3:.1f} {name[:32]}" for name, ms in timing.kernels.items())
        print(line + ("\n    " + "; ".join(kernels)) * list_kernels, flush=True)


def build_layer(shape, weight_format, is_gpt_oss, key):
    """GPT-OSS has biases, in its router too, and a clamped activation."""
    _, d_model, d_hidden, num_experts, top_k = shape
    initializer = nnx.initializers.variance_scaling(1, "fan_in", "normal")
    options = dict(use_bias=is_gpt_oss, param_dtype=jnp.bfloat16, kernel_init=initializer)
    rngs = nnx.Rngs(key)
    gate = jmoe.LinearGate(d_model, num_experts, **options, rngs=rngs)
    if is_gpt_oss:
        options |= dict(activation=jmoe.ClampedSwiGLU(), bias_init=nnx.initializers.normal(0.1))
    experts = jmoe.GatedMLPExperts(d_model, d_hidden, num_experts, **options, rngs=rngs)
    if weight_format != "bfloat16":
        experts = jmoe.FrozenExperts(experts, format=weight_format)
    return jmoe.MoE(jmoe.Router(d_model, num_experts, top_k, gate=gate), experts)


def build_jmoe_calls(build, token_counts, max_error):
    """Compiles, takes the GPU, and maps each T to a call and to a report on its result."""
    key = jax.random.key(0, impl="rbg")
    graph, state = nnx.split(nnx.eval_shape(build, key))
    d_model, max_count = nnx.merge(graph, state).router.d_model, token_counts[-1]
    x = np.random.default_rng(0).standard_normal((max(max_count, 4096), d_model), np.float32)
    x = x.astype(jnp.bfloat16)
    forward = jax.jit(lambda state, x: nnx.merge(graph, state)(x)[0])
    reference = jax.jit(lambda state, x: compute_reference(nnx.merge(graph, state), x))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(jax.jit(lambda key: nnx.state(build(key))).lower(key).compile),
            pool.submit(reference.lower(state, x[:CHECKED_TOKEN_COUNT]).compile, CUBLAS),
            *(pool.submit(forward.lower(state, x[:count]).compile) for count in token_counts),
        ]
    initialize, reference, *programs = (future.result() for future in futures)

    gpu_lock.acquire_gpu_lock()
    state, calls, notes = initialize(key), {}, {}
    expected = np.asarray(reference(state, x[:CHECKED_TOKEN_COUNT]))
    largest_batch = np.asarray(programs[-1](state, x[:max_count]))
    for count, program in zip(token_counts, programs, strict=True):
        starts = range(0, len(x) - count + 1, count)[:BATCH_COUNT]
        batches = [jax.device_put(x[start : start + count]) for start in starts]
        y = np.concatenate([np.asarray(program(state, batch)) for batch in batches])
        error = np.linalg.norm(np.float32(y[: len(expected)]) - expected) / np.linalg.norm(expected)
        if not error < max_error:
            raise RuntimeError(f"The relative error at T={count} is {error}.")
        differs = (y[:max_count] != largest_batch[: len(y)]).any(axis=1)
        notes[count] = (
            f"error {error:.4f}; {differs.sum()} of {len(differs)} tokens differ from T={max_count}"
        )
        calls[count] = functools.partial(_run_next, program, state, itertools.cycle(batches))
    return calls, notes


def _run_next(program, state, batches):
    return program(state, next(batches))


@jax.default_matmul_precision("highest")
def compute_reference(layer, x):
    """Every expert on every token in float32, with dequantized weights."""
    experts, x = layer.experts, x.astype(jnp.float32)
    if isinstance(experts, jmoe.FrozenExperts):
        experts = experts.dequantize(jnp.float32)

    def apply_linear(linear, rows):
        outputs = rows @ linear.kernel[...].astype(jnp.float32)
        return outputs if linear.bias is None else outputs + linear.bias[...][..., None, :]

    logits = apply_linear(layer.router.gate, x)
    chosen = logits >= jax.lax.top_k(logits, layer.router.top_k)[0][:, -1:]
    gate, up, activation = (
        *(apply_linear(p, x) for p in (experts.gate, experts.up)),
        experts.activation,
    )
    is_gated = isinstance(activation, jmoe.GatedActivation)
    outputs = apply_linear(
        experts.down, activation(gate, up) if is_gated else activation(gate) * up
    )
    return jnp.einsum("te,etd->td", jax.nn.softmax(logits, where=chosen), outputs)


if __name__ == "__main__":
    main()
