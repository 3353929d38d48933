"""Times the most loaded rank of expert parallelism on one GPU, and models the links.

A case is a routing, `balanced` or `zipf` or `zipf-shuffled`, and then any options of `Strategy`, as
in `zipf,redundant_experts=2`. The case `one-device` runs a balanced rank's rows with no dispatcher.
Zipf gives expert i a weight of 1 / i, so its most loaded experts share a rank unless shuffled.
With `--held-sms`, each pass is timed again while another kernel holds that many SMs, as NCCL does.
"""

import argparse
import ast
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from benchmarks import gpu_lock, loopback, sm_contention
from benchmarks.shapes import parse_shape, sample_normal
from benchmarks.timing import Timing, time_interleaved
from jmoe.parallel.dispatcher.buffer_sizes import BufferSizeModel
from jmoe.parallel.dispatcher.cursor import DispatchCursor
from jmoe.parallel.dispatcher.expert_placement import ExpertPlacement

DEFAULT_CASES = ["one-device"] + [
    routing + options
    for routing in ("balanced", "zipf", "zipf-shuffled")
    for options in ("", ",redundant_experts=2")
]


def sample_expert_ids(routing, shape):
    """`[T, K]` distinct experts for each token, by Gumbel top-k."""
    random = np.random.default_rng(0)
    zipf = -np.log(np.arange(1, shape.experts + 1))
    logits = {"balanced": 0, "zipf": zipf, "zipf-shuffled": random.permutation(zipf)}[routing]
    scores = logits + random.gumbel(size=(shape.tokens, shape.experts))
    return np.argsort(-scores)[:, : shape.top_k].astype(np.int32)


def compute_rank_loads(expert_ids, shape, rank_count, strategy):
    """Each rank's rows as a multiple of the mean, and the number of overflow rounds."""
    slot_count = strategy.redundant_experts
    if slot_count:
        counts = rank_count * np.bincount(expert_ids.ravel(), minlength=shape.experts)
        group_size = min(strategy.devices_per_host or rank_count, rank_count)
        expert_ids = jax.jit(
            lambda counts: ExpertPlacement.create(counts, group_size, slot_count).assign_replicas(
                expert_ids
            )
        )(counts.reshape(rank_count, -1))
    destinations = np.asarray(expert_ids) // (shape.experts // rank_count + slot_count)
    model = BufferSizeModel(
        shape.tokens, shape.top_k, shape.experts, rank_count, rank_count, slot_count > 0
    )
    plan = model.plan_all_to_all(strategy.slack, strategy.chunks)
    cursor, round_count = DispatchCursor.create(destinations, rank_count, ()), 0
    advance = jax.jit(DispatchCursor.advance, static_argnums=1)
    while cursor.is_unfinished():
        _, cursor = advance(
            cursor, plan.regular if round_count < strategy.chunks else plan.overflow
        )
        round_count += 1
    rows = np.bincount(np.ravel(destinations), minlength=rank_count)
    return rows / rows.mean(), max(0, round_count - strategy.chunks)


def trace_passes(shape, rank_count, strategy, implementation=None):
    """The programs of one rank's forward pass, and of its forward and backward passes."""
    experts = nnx.eval_shape(
        lambda: jmoe.GatedMLPExperts(*shape[1:4], param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(experts)
    state = jax.tree.map(lambda a: a.update(shape=(a.shape[0] // rank_count, *a.shape[1:])), state)

    def forward(expert_ids, weights, state, x):
        with jmoe.token_axes(loopback.AXIS):
            experts = nnx.merge(graph, state)
            return experts(x, expert_ids, weights, strategy=strategy, implementation=implementation)

    def training(expert_ids, weights, state, x, dy):
        y, pullback = jax.vjp(functools.partial(forward, expert_ids), weights, state, x)
        y, dy = jax.lax.optimization_barrier((y, dy))  # In a model, dy depends on y.
        return y, pullback(dy)

    x = jax.ShapeDtypeStruct((shape.tokens, shape.d_model), jnp.bfloat16)
    routing = [jax.ShapeDtypeStruct((shape.tokens, shape.top_k), t) for t in ("int32", "float32")]
    return {
        "forward": loopback.trace_rank(forward, rank_count, *routing, state, x),
        "with backward": loopback.trace_rank(training, rank_count, *routing, state, x, x),
    }


def compile_case(case, shape, rank_count, layer_count=1):
    """Returns the routing, its `compute_rank_loads`, and the traced and the compiled passes."""
    routing, *options = case.split(",")
    options = {name: ast.literal_eval(value) for name, value in (o.split("=") for o in options)}
    strategy = jmoe.Strategy("exchange_tokens", **options)
    expert_ids = sample_expert_ids(routing.replace("one-device", "balanced"), shape)
    loads, round_count = compute_rank_loads(expert_ids, shape, rank_count, strategy)
    if routing == "one-device":
        shape, rank_count = shape._replace(experts=shape.experts // rank_count), 1
        expert_ids, loads, strategy = expert_ids % shape.experts, np.ones(1), None
    traced = trace_passes(shape, rank_count, strategy)
    rank, device = int(loads.argmax()), jax.devices()[0]
    compiled = {
        name: loopback.compile_rank(program, rank, rank_count, device, layer_count)
        for name, program in traced.items()
    }
    return expert_ids, (loads, round_count), traced, compiled


def bind_inputs(expert_ids, traced, compiled):
    """A call without arguments for each pass, on random inputs."""
    weights = np.full(expert_ids.shape, 1 / expert_ids.shape[1], np.float32)
    inputs = [expert_ids, weights]
    for seed, aval in enumerate(traced["with backward"].input_types[len(inputs) :]):
        inputs.append(
            sample_normal(seed, *aval.shape, scale=aval.shape[1] ** -0.5 if aval.ndim == 3 else 1.0)
        )
    inputs = jax.block_until_ready(
        jax.device_put(inputs, compiled["forward"].input_shardings[0][0])
    )
    return {
        name: functools.partial(program, *inputs[: len(traced[name].input_types)])
        for name, program in compiled.items()
    }


def benchmark_case(case, shape, rank_count, bandwidth, held_sm_count, layer_count):
    expert_ids, (loads, round_count), traced, compiled = compile_case(
        case, shape, rank_count, layer_count
    )
    calls = bind_inputs(expert_ids, traced, compiled)
    contended = {f"{name}, SMs held": call for name, call in calls.items() if held_sm_count}
    hold_sms = functools.partial(sm_contention.hold_sms, held_sm_count)

    gpu_lock.acquire_gpu_lock()
    timings = time_interleaved(calls | contended, 3, contexts=dict.fromkeys(contended, hold_sms))
    timings = {name: divide_timing(timing, layer_count) for name, timing in timings.items()}
    print(f"{case}: {loads.max():.2f} times the mean rows, {round_count} overflow rounds")
    for name in calls:
        timing = timings[name]
        sent_bytes = loopback.count_sent_bytes(traced[name].jaxpr, round_count)
        temporary_bytes = compiled[name].memory_analysis().temp_size_in_bytes
        print(
            f"  {name:13} measured {timing.wall:7.3f} ms (kernels {timing.gpu:.3f}), temporary "
            f"{temporary_bytes / 2**20:.0f} MiB, sends {sent_bytes / 2**20:.0f} MiB, "
            f"modelled {timing.wall + sent_bytes / bandwidth / 1e6:.3f} ms"
        )
        print_kernels(timing)
        if held := timings.get(f"{name}, SMs held"):
            ratio = held.wall / timing.wall
            print(f"  {held_sm_count} SMs held: {held.wall:.3f} ms, or {ratio:.2f} times as long")
            print_kernels(held)


def divide_timing(timing, layer_count):
    kernels = {name: ms / layer_count for name, ms in timing.kernels.items()}
    return Timing(timing.wall / layer_count, kernels)


def print_kernels(timing):
    kernels = (item for item in timing.kernels.items() if item[0] != sm_contention.KERNEL_NAME)
    print("   ", "; ".join(f"{ms:.3f} {name[:32]}" for name, ms in kernels), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--shape", default="qwen3", help="T is the tokens on each rank")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument(
        "--bandwidth", type=float, default=450, help="GB/s that a rank sends, with no overlap"
    )
    parser.add_argument("--held-sms", type=int, default=0, help="SMs that another kernel holds")
    parser.add_argument(
        "--layers", type=int, default=1, help="layers in one program, which share its launch"
    )
    parser.add_argument("--jobs", type=int, default=8, help="cases that compile at once")
    args = parser.parse_args()
    if len(args.cases) == 1:
        gpu_lock.acquire_shared_gpu_lock()
        shape = parse_shape(args.shape)
        benchmark_case(args.cases[0], shape, args.ranks, args.bandwidth, args.held_sms, args.layers)
        return
    print(f"{args.shape} on {args.ranks} ranks, modelled at {args.bandwidth} GB/s", flush=True)
    names = "shape", "ranks", "bandwidth", "held_sms", "layers"
    options = [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in names]
    if failed := gpu_lock.run_cases_in_parallel(__spec__.name, options, args.cases, args.jobs):
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
