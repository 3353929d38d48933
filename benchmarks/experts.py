"""Times batched dispatch and combine, and custom experts, with backward."""

import argparse
import concurrent.futures
import functools
import time

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks import baselines
from benchmarks.shapes import Shape, parse_shape, sample_normal, sample_weights
from benchmarks.timing import time_interleaved

DISPATCH = 32, Shape(tokens=2048, d_model=320, d_hidden=0, experts=8, top_k=2)
CAPACITY_FACTOR = 1.25
BFLOAT16 = {"param_dtype": jnp.bfloat16}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["small", "qwen3"], help="of custom experts")
    parser.add_argument("--only", nargs="+", choices=["dispatch", "custom"])
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds (wall, kernels).")
    builders = {
        "dispatch": lambda: {"dispatch": make_dispatch_calls(*DISPATCH)},
        "custom": lambda: {
            shape: make_custom_expert_calls(parse_shape(shape)) for shape in args.shapes
        },
    }
    with concurrent.futures.ThreadPoolExecutor() as pool:
        parts = pool.map(lambda name: builders[name](), args.only or builders)
        groups = {title: calls for part in parts for title, calls in part.items()}
        results = {
            (title, name): pool.submit(lambda call: jax.block_until_ready(call()[:2]), call)
            for title, calls in groups.items()
            for name, call in calls.items()
        }
    for title, calls in groups.items():
        print_report(
            title, calls, {name: results[title, name].result() for name in calls}, args.kernels
        )
    if "dispatch" in groups:
        seconds = (
            f"B={batch}: {measure_compile_seconds(batch, DISPATCH[1]):.2f} s" for batch in (2, 64)
        )
        print("Compiling batched dispatch and combine takes", ", ".join(seconds))


def print_report(title, calls, results, list_kernels):
    """Compares times with the first call's, and y and dx with those of the one marked `*`."""
    timings = time_interleaved(calls, round_count=3)
    first = next(iter(timings.values()))
    [expected] = [result for name, result in results.items() if name.endswith("*")]
    for name, t in timings.items():
        errors = " ".join(f"{e:.4f}" for e in map(compute_median_error, results[name], expected))
        print(
            f"{title:10} {name:26} {t.best:7.3f} ({t.wall:.3f}, {t.gpu:.3f})  "
            f"{t.best / first.best:5.2f}x  y, dx differ from * by {errors}"
        )
        if list_kernels:
            print("   ", "; ".join(f"{ms:.3f} {k[:32]}" for k, ms in t.kernels.items()))


@jax.jit
def compute_median_error(actual, expected):
    """The median of the tokens' relative errors, or NaN if any is NaN."""
    actual, expected = (a.reshape(-1, a.shape[-1]).astype(jnp.float32) for a in (actual, expected))
    scale = jnp.maximum(jnp.linalg.norm(expected, axis=1), 1e-9)
    return jnp.median(jnp.linalg.norm(actual - expected, axis=1) / scale)


def dispatch_and_combine(x, scores, top_k):
    routing = jmoe.top_k_routing(scores, top_k, capacity_factor=CAPACITY_FACTOR)
    buffer = jax.lax.optimization_barrier(jmoe.encode(x, routing))  # Where experts would run.
    return jmoe.decode(buffer, routing)


def make_dispatch_calls(batch, shape):
    """Routing, `encode` and `decode` for a batch, and for the same tokens as one sequence."""
    x, dy = (sample_normal(seed, batch, shape.tokens, shape.d_model) for seed in range(2))
    scores = jax.nn.softmax(
        sample_normal(2, batch, shape.tokens, shape.experts).astype(jnp.float32)
    )

    def make_call(x, scores, dy):
        return baselines.make_jax_passes(
            lambda *a: dispatch_and_combine(*a, shape.top_k), scores, x, dy
        ).training

    flat = (jax.lax.collapse(array, 0, 2) for array in (x, scores, dy))
    return {"flattened *": make_call(*flat), "batched": make_call(x, scores, dy)}


def measure_compile_seconds(batch, shape):
    x = jax.ShapeDtypeStruct((batch, shape.tokens, shape.d_model), jnp.bfloat16)
    scores = jax.ShapeDtypeStruct((batch, shape.tokens, shape.experts), jnp.float32)
    step = jax.value_and_grad(
        lambda *a: dispatch_and_combine(*a, shape.top_k).sum(), argnums=(0, 1)
    )
    start = time.perf_counter()
    jax.jit(step).lower(x, scores).compile()
    return time.perf_counter() - start


class GatedMLP(nnx.Module):
    def __init__(self, d_model, d_hidden, rngs):
        self.opaque = False
        options = {"use_bias": False, **BFLOAT16, "rngs": rngs}
        self.gate = nnx.Linear(d_model, d_hidden, **options)
        self.up = nnx.Linear(d_model, d_hidden, **options)
        self.down = nnx.Linear(d_hidden, d_model, **options)

    def __call__(self, token):
        if self.opaque:  # Hides the MLP from jmoe's pattern matcher, at no run-time cost.
            token = jax.lax.optimization_barrier(token)
        return self.down(jax.nn.silu(self.gate(token)) * self.up(token))


def make_custom_expert_calls(shape):
    """A gated MLP in `jmoe.Experts`, against the XLA baseline with the same capacity."""
    tokens, d_model, d_hidden, num_experts, top_k = shape
    weights = sample_weights(shape)
    x, dy = (sample_normal(seed, tokens, d_model) for seed in range(2))
    capacity = 8 * -(-int(CAPACITY_FACTOR * tokens * top_k / num_experts) // 8)

    def build():
        rngs = nnx.Rngs(0)
        experts = jmoe.Experts(lambda r: GatedMLP(d_model, d_hidden, r), num_experts, rngs=rngs)
        return jmoe.MoE(jmoe.Router(d_model, num_experts, top_k, **BFLOAT16, rngs=rngs), experts)

    layer = nnx.eval_shape(build)
    stack = layer.experts.stack
    linears = layer.router.gate, stack.gate, stack.up, stack.down
    for linear, kernel in zip(linears, weights, strict=True):
        linear.kernel = nnx.Param(kernel)
    opaque = nnx.clone(layer)
    opaque.experts.stack.opaque = True
    collapsed = nnx.clone(opaque)  # Its scores all tie, so every token picks the same K experts.
    collapsed.router.gate.kernel = nnx.Param(jnp.zeros_like(weights.router))
    unfused = make_training_call(opaque, x, dy)
    return {
        "XLA baseline, cuBLAS *": baselines.build_xla_capacity(shape, weights, x, dy).training,
        "custom": make_training_call(layer, x, dy, capacity=capacity),
        "custom dropless": make_training_call(layer, x, dy),
        "custom dropless, unfused": unfused,
        "collapsed, another model": functools.partial(unfused.func, x, collapsed, dy),
    }


def make_training_call(layer, x, dy, **call):
    return baselines.make_jax_passes(lambda x, f: f(x, **call)[0], layer, x, dy).training


if __name__ == "__main__":
    main()
