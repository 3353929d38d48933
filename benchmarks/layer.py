"""Times jmoe's layer against the baselines that are installed, and checks their results."""

import argparse
import importlib.util
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import baselines
from benchmarks.shapes import TRAINING_SHAPES, parse_shape, sample_normal, sample_weights
from benchmarks.sonic import build_sonic_moe
from benchmarks.timing import time_interleaved

IMPLEMENTATIONS = {  # name: (the package it needs, its builder)
    "cuBLAS": ("jax", baselines.build_cublas_ceiling),
    "jmoe": ("jmoe", baselines.build_jmoe),
    "jmoe FP8": ("jmoe", baselines.build_jmoe_fp8),
    "jmoe FP8 once": ("jmoe", baselines.build_jmoe_fp8_once),
    "SonicMoE": ("sonicmoe", build_sonic_moe),
    "XLA": ("jax", baselines.build_xla_capacity),
    "tokamax": ("tokamax", baselines.build_tokamax),
}
CHECKED_TOKEN_COUNT = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(TRAINING_SHAPES))
    parser.add_argument("--only", nargs="+", choices=IMPLEMENTATIONS, default=list(IMPLEMENTATIONS))
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    parser.add_argument("--json", type=pathlib.Path, help="also write the times here")
    args = parser.parse_args()
    names = [name for name in args.only if importlib.util.find_spec(IMPLEMENTATIONS[name][0])]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds (wall, kernels).")
    results = {}
    for shape in args.shapes:
        results[shape] = compare_layers(shape, names, args.kernels)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


def compare_layers(shape_name, names, list_kernels):
    """Prints a line for each implementation, and returns its forward and training times."""
    shape = parse_shape(shape_name)
    weights = sample_weights(shape)
    x, dy = (sample_normal(seed, shape.tokens, shape.d_model) for seed in range(2))
    passes = {name: IMPLEMENTATIONS[name][1](shape, weights, x, dy) for name in names}
    calls = {(name, i): passes[name][i] for name in names for i in range(2)}
    baselines.compile_in_parallel(calls.values())
    expected = compute_reference(
        x[-CHECKED_TOKEN_COUNT:], dy[-CHECKED_TOKEN_COUNT:], weights, shape.top_k
    )
    errors = {name: check_error(name, passes[name], *expected) for name in names}
    timings = time_interleaved(calls)
    for name in names:
        pass_timings = timings[name, 0], timings[name, 1]
        forward, training = (f"{t.best:7.3f} ({t.wall:.3f}, {t.gpu:.3f})" for t in pass_timings)
        print(
            f"{shape_name:10} {name:13} forward {forward}  with backward {training}  {errors[name]}"
        )
        if list_kernels:
            print(
                "   ", "; ".join(f"{ms:.3f} {k[:32]}" for k, ms in pass_timings[1].kernels.items())
            )
    return {name: [timings[name, i].best for i in range(2)] for name in names}


@jax.jit(static_argnums=3, compiler_options=baselines.CUBLAS)
def compute_reference(x, dy, weights, top_k):
    """y and dx from every expert on every token, which is affordable for a few tokens."""
    router, gate, up, down = (w.astype(jnp.float32) for w in weights)

    def layer(x):
        logits = x @ router
        chosen = logits >= jax.lax.top_k(logits, top_k)[0][:, -1:]
        outputs = (jax.nn.silu(x @ gate) * (x @ up)) @ down
        return jnp.einsum("te,etd->td", jax.nn.softmax(logits, where=chosen), outputs)

    with jax.default_matmul_precision("highest"):
        y, vjp_function = jax.vjp(layer, x.astype(jnp.float32))
        return y, *vjp_function(dy.astype(jnp.float32))


def check_error(name, passes, y, dx):
    """The median token's relative error. A router in bfloat16 routes a few tokens differently."""
    if passes.max_error is None:
        return ""
    results = passes.forward(), *passes.training()[:2]
    checked_rows = [
        np.float32(jnp.from_dlpack(result)[-CHECKED_TOKEN_COUNT:]) for result in results
    ]
    errors = [
        np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))
        for actual, expected in zip(checked_rows, map(np.float32, (y, y, dx)), strict=True)
    ]
    if not all(error < passes.max_error for error in errors):
        raise RuntimeError(f"{name}: the errors of y, y in training and dx are {errors}")
    return f"error {errors[0]:.4f}, dx {errors[2]:.4f}"


if __name__ == "__main__":
    main()
