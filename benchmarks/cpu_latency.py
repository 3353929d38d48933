"""Times calls on few tokens on a CPU, compiled and eager, and prints Markdown tables."""

import argparse
import functools
import importlib.util
import time

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.cpu import format_shape, print_table
from benchmarks.features import INTERFACES, Feature, fill_randomly, make_abstract_array
from benchmarks.shapes import Shape

ROUND_COUNT = 4  # The calls are interleaved, since a shared machine's speed drifts
EAGER_ROUND_COUNT = 40
BURST_LENGTH = 3
DECODING_SHAPE = Shape(tokens=1, d_model=1024, d_hidden=512, experts=32, top_k=8)
EAGER_SHAPE = Shape(tokens=64, d_model=64, d_hidden=128, experts=8, top_k=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["decoding", "eager"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4], help="in decoding")
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 32, 128], help="in decoding")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if args.only != "eager":
        benchmark_decoding(args.tokens, args.experts)
    if args.only != "decoding":
        benchmark_eager_calls(EAGER_SHAPE)


def benchmark_decoding(token_counts, expert_counts):
    builders = {name: functools.partial(build_jax_call, b) for name, b in INTERFACES.items()}
    if importlib.util.find_spec("transformers"):
        for name in ("eager", "grouped_mm"):
            builders[f"transformers, {name}"] = functools.partial(build_transformers_call, name)
    columns = {name: {} for name in builders}
    for experts in expert_counts:
        shape = DECODING_SHAPE._replace(experts=experts)
        layers = {name: build(shape) for name, build in builders.items()}
        for tokens in token_counts:
            x = fill_randomly(make_abstract_array(1, tokens, shape.d_model, dtype=jnp.bfloat16))
            times = measure_milliseconds({name: bind(x) for name, bind in layers.items()})
            for name, milliseconds in times.items():
                columns[name][f"T={tokens}, E={experts}"] = f"{milliseconds:.1f}"
    caption = "D={1}, H={2}, K={4}. Forward in bfloat16, in milliseconds.".format(*DECODING_SHAPE)
    print_table(caption, "Shape", columns)


def build_jax_call(build, shape):
    """Returns a function that binds x, giving the call to time."""
    layer, parameters = build(shape, Feature(param_dtype=jnp.bfloat16))
    compiled = jax.jit(layer)
    return lambda x: lambda: compiled(parameters, x)


def build_transformers_call(implementation, shape):
    """As `build_jax_call`, for Granite's block."""
    import torch
    from transformers.models.granitemoe import modeling_granitemoe as granite

    config = granite.GraniteMoeConfig(
        hidden_size=shape.d_model,
        intermediate_size=shape.d_hidden,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        experts_implementation=implementation,
    )
    block = granite.GraniteMoeMoE(config).bfloat16().requires_grad_(False)
    for parameter in block.parameters():  # The experts are equal, but each has its own memory.
        parameter.copy_(torch.randn(parameter.shape[-2:]) * shape.d_model**-0.5)
    return lambda x: functools.partial(block, torch.tensor(x.tolist(), dtype=torch.bfloat16))


def benchmark_eager_calls(shape):
    first_times, calls = {}, {}
    x = fill_randomly(make_abstract_array(shape.tokens, shape.d_model))
    for name, build in INTERFACES.items():
        layer, parameters = build(shape, Feature())
        jax.block_until_ready(layer(parameters, jnp.ones((1, shape.d_model))))
        jit = nnx.jit if name == "NNX" else jax.jit
        calls[name, "eager"] = functools.partial(layer, parameters, x)
        calls[name, "compiled"] = functools.partial(jit(layer), parameters, x)
        first_times[name] = measure_call(calls[name, "eager"])
    times = measure_milliseconds(calls, EAGER_ROUND_COUNT)
    columns = {
        "First eager call": {name: f"{first_times[name]:.0f}" for name in INTERFACES},
        "Later eager calls": {name: f"{times[name, 'eager']:.2f}" for name in INTERFACES},
        "Compiled": {name: f"{times[name, 'compiled']:.2f}" for name in INTERFACES},
        "Later calls over `nnx.jit`'s": {
            name: f"{times[name, 'eager'] / times['NNX', 'compiled']:.2f}x" for name in INTERFACES
        },
    }
    print_table(f"{format_shape(shape)}. Forward, in milliseconds.", "Interface", columns)


def measure_call(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return 1e3 * (time.perf_counter() - start)


def measure_milliseconds(calls, round_count=ROUND_COUNT):
    """The fastest run of each call."""
    rounds = [
        {name: min(measure_call(call) for _ in range(BURST_LENGTH)) for name, call in calls.items()}
        for _ in range(round_count)
    ]
    return {name: min(times[name] for times in rounds) for name in calls}


if __name__ == "__main__":
    main()
