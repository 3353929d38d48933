"""Times the layer on a CPU, forward and backward together, and prints Markdown tables."""

import argparse
import collections
import concurrent.futures
import os
import statistics
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.features import (
    FEATURES,
    INTERFACES,
    Feature,
    build_dense_mlp,
    build_nnx_layer,
    fill_randomly,
    make_abstract_array,
)
from benchmarks.shapes import Shape, parse_shape

COMPILE_POOL = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
ROUND_COUNT = 4  # The steps are interleaved, since a shared machine's speed drifts
BURST_SECONDS = 0.3
SEQUENCE_LENGTH = 256
SCALING_SHAPE = Shape(tokens=4096, d_model=256, d_hidden=512, experts=8, top_k=2)
# Each expert's unnormalized fraction of the assignments, as a function of the expert indices.
SKEWS = {
    "Zipf": lambda experts: 1 / (1 + experts),
    "Half the experts empty": lambda experts: experts % 2,
    "One expert takes all": lambda experts: experts == 0,
}


class Step(NamedTuple):
    """A forward and backward pass, and its arguments."""

    program: concurrent.futures.Future[jax.stages.Compiled]
    arguments: tuple[Any, ...]

    def __call__(self):
        jax.block_until_ready(self.program.result()(*self.arguments))

    @property
    def activation_bytes(self):
        return self.program.result().memory_analysis().temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="for the features; by default, two random ones")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--scale-from", type=parse_shape, default=SCALING_SHAPE, help="a shape")
    parser.add_argument("--only", choices=["scaling", "features"])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(f"{os.cpu_count()} cores, JAX {jax.__version__}.")
    if args.only != "features":
        benchmark_scaling(args.scale_from, clock)
    if args.only != "scaling":
        for shape in map(parse_shape, args.shapes) if args.shapes else sample_shapes(args.seed):
            benchmark_features(shape, clock)


def sample_shapes(seed):
    """A small shape and a large one."""
    sample = np.random.default_rng(seed).integers
    for sequences, widths in [((1, 3), (48, 160)), ((16, 25), (160, 400))]:
        sizes = (
            SEQUENCE_LENGTH * sample(*sequences),
            *sample(*widths, 2),
            4 * sample(2, 9),
            sample(2, 5),
        )
        yield Shape(*map(int, sizes))


def benchmark_scaling(base, clock):
    kinds = "built-in", "custom", "attention"
    columns = {f"{kind.capitalize()} experts": measure_scaling(base, kind, clock) for kind in kinds}
    print_table(f"{format_shape(base)}. Ratios are to the first row.", "Case", columns)


def measure_scaling(base, kind, clock):
    def make_step(shape, *expert_ids):
        return compile_step(shape, *build_nnx_layer(shape, Feature(experts=kind)), *expert_ids)

    many_experts, many_tokens = base._replace(experts=64), base._replace(tokens=10 * base.tokens)
    steps = {
        "As above": make_step(base),
        "E=64": make_step(many_experts),
        "Ten times the tokens": make_step(many_tokens),
    }
    balanced = make_step(base, sample_expert_ids(base, np.ones_like))
    steps["Balanced ids, replayed"] = balanced
    for name, get_frequencies in SKEWS.items():
        arguments = *balanced.arguments[:-1], sample_expert_ids(base, get_frequencies)
        steps[name] = balanced._replace(arguments=arguments)
    column = compare_steps(steps, "As above", clock)
    growth = steps["Ten times the tokens"].activation_bytes / steps["As above"].activation_bytes
    return column | {"Ten times the tokens: memory": f"{growth:.2f}x"}


def sample_expert_ids(shape, get_frequencies):
    weights = get_frequencies(np.arange(shape.experts)).astype(float)
    size = shape.tokens // SEQUENCE_LENGTH, SEQUENCE_LENGTH, shape.top_k
    ids = np.random.default_rng(0).choice(shape.experts, size, p=weights / weights.sum())
    return jnp.asarray(ids)


def benchmark_features(shape, clock):
    steps = {}
    for name, feature in FEATURES.items():
        for interface, build in INTERFACES.items():
            if built := build(shape, feature):
                steps[name, interface] = compile_step(shape, *built)
    steps["A dense MLP on T·K rows", "Functions"] = compile_step(shape, *build_dense_mlp(shape))
    columns = collections.defaultdict(dict)
    for (name, interface), cell in compare_steps(steps, ("Plain", "NNX"), clock).items():
        columns[interface][name] = cell
    print_table(f"{format_shape(shape)}. Ratios are to the plain NNX layer.", "Layer", columns)


def compile_step(shape, layer, parameters, *rest):
    def step(parameters, x, *rest):
        y, vjp_function = jax.vjp(lambda parameters, x: layer(parameters, x, *rest), parameters, x)
        return vjp_function(y)

    length = min(shape.tokens, SEQUENCE_LENGTH)
    arguments = (
        parameters,
        fill_randomly(make_abstract_array(shape.tokens // length, length, shape.d_model)),
    )
    lowered = jax.jit(step).lower(*arguments, *rest)
    return Step(COMPILE_POOL.submit(lowered.compile), (*arguments, *rest))


def measure_milliseconds(step, clock):
    """The median of a burst. Its first run is excluded: it frees the previous step's memory."""
    step()
    times = []
    while sum(times) < BURST_SECONDS:
        start = clock()
        step()
        times.append(clock() - start)
    return 1e3 * statistics.median(times)


def compare_steps(steps, base, clock):
    """Table cells: the time of `steps[base]`, and each other step's as a multiple of it."""
    concurrent.futures.wait({step.program for step in steps.values()})
    rounds = [
        [measure_milliseconds(step, clock) for step in steps.values()] for _ in range(ROUND_COUNT)
    ]
    times = dict(zip(steps, np.min(rounds, axis=0), strict=True))
    ratios = {name: f"{ms / times[base]:.2f}x" for name, ms in times.items()}
    return ratios | {base: f"{times[base]:.1f} ms"}


def format_shape(shape):
    return "T={}, D={}, H={}, E={}, K={}".format(*shape)


def print_table(caption, row_heading, columns):
    """`columns` maps each heading to its cells, by the names of their rows."""
    print(
        f"\n{caption}\n\n| {row_heading} | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|"
    )
    for row in max(columns.values(), key=len) | next(iter(columns.values())):
        print(f"| {row} | {' | '.join(c.get(row, '') for c in columns.values())} |", flush=True)


if __name__ == "__main__":
    main()
