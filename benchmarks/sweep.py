"""Times the layer on shapes, routings and features that it was not tuned for."""

import argparse
import functools
import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from benchmarks import baselines, gpu_lock
from benchmarks.features import FEATURES, INTERFACES, Feature, build_nnx_layer
from benchmarks.shapes import SHAPES, Shape, sample_normal, sample_weights
from benchmarks.timing import time_interleaved

BASE = Shape(tokens=16384, d_model=2048, d_hidden=768, experts=32, top_k=4)
WIDTHS = [320, 512, 768, 1000, 1024, 1408, 1536, 2048, 2880, 4096]
BYTES_PER_MILLISECOND = 3e9
PLAIN = Feature(param_dtype=jnp.bfloat16)
VARIANTS = {
    **{
        name: ("NNX", feature if feature.dtype else feature._replace(param_dtype=jnp.bfloat16))
        for name, feature in FEATURES.items()
        if feature.experts == "built-in"  # `benchmarks.experts` has the others.
    },
    "float16": ("NNX", Feature(param_dtype=jnp.float16)),
    "float32": ("NNX", Feature()),
    "Linen": ("Linen", PLAIN),
    "Functions": ("Functions", PLAIN),
}


def sample_shape(seed):
    """512 to 8192 rows per expert, in some tens of GiB at most."""
    rng = np.random.default_rng(seed)
    experts = int(2 ** rng.uniform(2, 9))
    top_k = min(int(2 ** rng.uniform(0, 4.1)), experts)
    while True:
        rows = int(experts * 2 ** rng.uniform(9, 13))
        d_model, d_hidden = rng.choice(WIDTHS, 2).tolist()
        if experts * d_model * d_hidden < 2.5e8 and rows * (d_model + 2 * d_hidden) < 6e8:
            return Shape(-(-rows // top_k), d_model, d_hidden, experts, top_k)


def make_operands(shape):
    return sample_weights(shape), *(
        sample_normal(seed, shape.tokens, shape.d_model) for seed in range(2)
    )


def benchmark_baselines(shape):
    builders = {
        "jmoe": baselines.build_jmoe,
        "XLA": baselines.build_xla_capacity,
        "cuBLAS": baselines.build_cublas_ceiling,
    }
    shared = make_operands(shape)
    times = time_calls({name: build(shape, *shared).training for name, build in builders.items()})
    jmoe_time = times["jmoe"].best
    print_row(
        "x".join(map(str, shape)),
        jmoe_time,
        *(jmoe_time / times[name].best for name in ("XLA", "cuBLAS")),
    )


def benchmark_skew():
    """The fused MLP on given expert ids, which may repeat within a token."""
    weights, x, dy = make_operands(BASE)
    ranks = np.arange(1.0, BASE.experts + 1)
    distributions = {
        "balanced": ranks > 0,
        "Zipf": np.random.default_rng(0).permutation(1 / ranks),
        "half the experts empty": ranks % 2,
        "K experts take all": ranks <= BASE.top_k,
        "one expert takes all": ranks == 1,
    }

    @jax.jit
    def training(ids, x, dy, kernels):
        def mlp(x, scores, kernels):
            return jmoe.expert_mlp(x, ids, scores, **kernels)

        y, vjp_function = jax.vjp(mlp, x, jnp.full(ids.shape, 0.5), kernels)
        return y, vjp_function(dy)

    def make_call(frequencies):
        size, p = (BASE.tokens, BASE.top_k), frequencies / frequencies.sum()
        ids = jnp.asarray(np.random.default_rng(0).choice(BASE.experts, size, p=p))
        kernels = {name: getattr(weights, name) for name in ("gate", "up", "down")}
        return functools.partial(training, ids, x, dy, kernels)

    # Routings draw different power, and a short burst would inherit the previous one's clock.
    calls = {name: make_call(frequencies) for name, frequencies in distributions.items()}
    print_ratios(time_calls(calls, burst_seconds=0.3))


def benchmark_feature(name):
    def make_training_call(name):
        interface, options = VARIANTS[name]
        layer, parameters = INTERFACES[interface](BASE, options)
        x, dy = (a.astype(options.dtype or options.param_dtype) for a in make_operands(BASE)[1:])
        return baselines.make_jax_passes(lambda x, p: layer(p, x), parameters, x, dy).training

    print_ratios(time_calls({name: make_training_call(name) for name in ("Plain", name)}))


def benchmark_decoding(shape):
    """Compares with the time to read the chosen experts' weights at 3 TB/s."""
    weights, forward = sample_weights(shape), jax.jit(baselines.make_jmoe_layer(shape))
    # New tokens at each call, or the cache could keep some of their experts' weights.
    batches = [sample_normal(seed, shape.tokens, shape.d_model) for seed in range(8)]
    forward(batches[0], weights).block_until_ready()
    batch_iterator = itertools.cycle(batches)
    [timing] = time_calls({"": lambda: forward(next(batch_iterator), weights)}).values()
    ids = np.argsort(-np.float32(batches) @ np.float32(weights.router))[..., : shape.top_k]
    chosen = np.mean([len(np.unique(batch)) for batch in ids])
    read_time = chosen * 6 * shape.d_model * shape.d_hidden / BYTES_PER_MILLISECOND
    print_row(
        f"decoding {'x'.join(map(str, shape))}", timing.best, read_time, 1.2 * read_time + 0.03
    )


def benchmark_serving(shape):
    """Forward only."""
    x = sample_normal(0, shape.tokens, shape.d_model)
    layers = {
        "bfloat16": build_nnx_layer(shape, PLAIN)[1],
        "FP8": build_nnx_layer(shape, PLAIN._replace(fp8=True))[1],
    }
    layers["Frozen"] = jmoe.MoE(layers["FP8"].router, jmoe.FrozenExperts(layers["FP8"].experts))
    forward = jax.jit(lambda layer, x: layer(x)[0])
    print_ratios(time_calls({name: functools.partial(forward, f, x) for name, f in layers.items()}))


def benchmark_token_scaling():
    """Time at 1 and 10 times 8192 tokens. Memory also at 100 times, which is only compiled."""
    shapes = [BASE._replace(tokens=8192 * 10**i) for i in range(3)]
    calls = {s: baselines.build_jmoe(s, *make_operands(s)).training for s in shapes[:2]}
    types = jax.eval_shape(functools.partial(make_operands, shapes[2]))
    programs = map(
        compile_call, [*calls.values(), baselines.build_jmoe(shapes[2], *types).training]
    )
    sizes = [program.memory_analysis().temp_size_in_bytes / 2**30 for program in programs]
    base_timing, scaled_timing = time_calls(calls).values()
    print_row("ten times the tokens: time", scaled_timing.best / base_timing.best)
    print_row("temporary GiB at each size", *sizes)


def benchmark_compilation(depth):
    """Seconds to trace and compile both passes through `depth` layers."""
    gpu_lock.acquire_gpu_lock()
    layer, (weights, x, dy) = baselines.make_jmoe_layer(BASE), make_operands(BASE)

    def model(x, layers):
        return functools.reduce(lambda x, weights: x + layer(x, weights), layers, x)

    start = time.perf_counter()
    compile_call(baselines.make_jax_passes(model, [weights] * depth, x, dy).training)
    print_row(f"seconds to compile {depth} layers", time.perf_counter() - start)


def compile_call(call):
    return call.func.lower(*call.args).compile()


def time_calls(calls, burst_seconds=0.02):
    baselines.compile_in_parallel(calls.values())
    gpu_lock.acquire_gpu_lock()
    timings = time_interleaved(calls, round_count=3, burst_seconds=burst_seconds)
    for name, timing in timings.items() if ARGS.kernels else ():
        print("   ", name, "; ".join(f"{ms:.3f} {k[:24]}" for k, ms in timing.kernels.items()))
    return timings


def print_ratios(timings):
    first = next(iter(timings.values()))
    for name, timing in timings.items():
        print_row(name, timing.best, timing.best / first.best)


def print_row(name, *figures):
    print(f"| {name} |", *(f"{figure:.3f} |" for figure in figures), flush=True)


def _make_slug(name):
    return name.lower().replace(",", "").replace(" ", "-")


CASES = {
    **{f"compile-{n}": functools.partial(benchmark_compilation, n) for n in (1, 24)},
    **{f"random-{i}": functools.partial(benchmark_baselines, sample_shape(i)) for i in range(20)},
    "skew": benchmark_skew,
    "small": functools.partial(benchmark_baselines, SHAPES["small"]),
    **{
        f"decoding-{name}-{tokens}": functools.partial(
            benchmark_decoding, SHAPES[name]._replace(tokens=tokens)
        )
        for name, counts in {"qwen3": (1, 16, 256), "mixtral": (1, 256)}.items()
        for tokens in counts
    },
    **{
        _make_slug(name): functools.partial(benchmark_feature, name)
        for name in VARIANTS
        if name != "Plain"
    },
    **{
        f"serving-{name}": functools.partial(benchmark_serving, SHAPES[name])
        for name in ("olmoe", "decode")
    },
    "ten-times": benchmark_token_scaling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    parser.add_argument("--jobs", type=int, default=8, help="cases that compile at once")
    ARGS = parser.parse_args()
    if unknown := set(ARGS.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    if len(ARGS.cases) == 1:
        gpu_lock.acquire_shared_gpu_lock()
        CASES[ARGS.cases[0]]()
    else:
        options, cases = ["--kernels"] * ARGS.kernels, ARGS.cases or list(CASES)
        if failed := gpu_lock.run_cases_in_parallel("benchmarks.sweep", options, cases, ARGS.jobs):
            sys.exit(f"Failed: {' '.join(failed)}")
