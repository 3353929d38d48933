"""Times forward + backward of the layer on XLA's matmuls, with balanced and skewed routing."""

import argparse
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import baselines
from benchmarks.layer import CHECKED_TOKEN_COUNT, check_error, compute_reference
from benchmarks.shapes import parse_shape, sample_normal, sample_weights
from benchmarks.timing import time_interleaved

CASES = {  # name: (dtype, implementation)
    'implementation="xla"': (jnp.bfloat16, "xla"),
    "float32": (jnp.float32, None),
}
CONSTANT_FEATURE = 4.0  # The value of x[:, 0], which makes row 0 of the router a bias.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="qwen3")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    args = parser.parse_args()
    shape = parse_shape(args.shape)
    x, dy = (sample_normal(seed, shape.tokens, shape.d_model) for seed in range(2))
    x, weights = x.at[:, 0].set(CONSTANT_FEATURE), sample_weights(shape)
    routers = {
        name: weights.router.at[0].set(jnp.asarray(bias / CONSTANT_FEATURE, jnp.bfloat16))
        for name, bias in make_logit_biases(shape.experts).items()
    }
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds: wall (kernels).")
    for name, router in routers.items():
        print(f"{name}: {describe_loads(x, router, shape)}")

    balanced = weights._replace(router=routers["balanced"])
    calls = {
        "XLA capacity, balanced": baselines.build_xla_capacity(shape, balanced, x, dy).training
    }
    for case, (dtype, implementation) in CASES.items():
        layer = baselines.make_jmoe_layer(shape, implementation=implementation)
        step = jax.jit(functools.partial(baselines.run_both_passes, layer))
        cast_x, cast_weights, cast_dy = jax.tree.map(
            operator.methodcaller("astype", dtype), (x, weights, dy)
        )
        for routing, router in routers.items():
            routed = cast_weights._replace(router=router.astype(dtype))
            name, call = f"{case}, {routing}", functools.partial(step, cast_x, routed, cast_dy)
            tail = slice(-CHECKED_TOKEN_COUNT, None)
            expected = compute_reference(
                x[tail], dy[tail], weights._replace(router=router), shape.top_k
            )
            check_error(name, baselines.Passes(lambda call=call: call()[0], call), *expected)
            calls[name] = call
    for name, timing in time_interleaved(calls, round_count=3).items():
        print(f"{name:32} {timing.wall:7.2f} ({timing.gpu:.2f})")
        if args.kernels:
            print("   ", "; ".join(f"{ms:.3f} {k[:32]}" for k, ms in timing.kernels.items()))


def make_logit_biases(expert_count):
    """For logits of unit variance. At K/E = 1/16, a load is about proportional to exp(1.8 bias)."""
    rng = np.random.default_rng(0)
    return {
        "balanced": np.zeros(expert_count),
        "uneven": 0.15 * rng.normal(size=expert_count),
        "Zipf": rng.permutation(-np.log(np.arange(1, expert_count + 1)) / 1.8),
    }


def describe_loads(x, router, shape):
    expert_ids = jax.lax.top_k(
        jnp.matmul(x, router, preferred_element_type=jnp.float32), shape.top_k
    )[1]
    loads = np.bincount(np.ravel(expert_ids), minlength=shape.experts)
    loads = loads / loads.mean()
    return f"loads over their mean have maximum {loads.max():.2f} and deviation {loads.std():.2f}"


if __name__ == "__main__":
    main()
