"""Measures FP8 experts' errors against float32, with outliers and non-smooth activations."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from benchmarks.shapes import sample_normal

TOKENS, WIDTH, EXPERTS, TOP_K = 2048, 256, 4, 2
CASES = {  # name: (activation, whether it is gated, the scale of 4 outlier channels of x)
    "SwiGLU": (jax.nn.silu, True, 1),
    "SwiGLU, x100": (jax.nn.silu, True, 100),
    "SwiGLU, x1000": (jax.nn.silu, True, 1000),
    "ReLU": (jax.nn.relu, False, 1),
    "Clamped SwiGLU": (jmoe.ClampedSwiGLU(), True, 1),
    "Clamped SwiGLU, x30": (jmoe.ClampedSwiGLU(), True, 30),
    "Clamped SwiGLU, x1000": (jmoe.ClampedSwiGLU(), True, 1000),
}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Case | Output | Input gradient | Worst kernel gradient | Against the rounded layer |")
    for name, case in CASES.items():
        print(f"| {name} |", *(f"{error:.1%} |" for error in measure_errors(*case)))


def measure_errors(activation, gated, outlier_scale):
    names = ["gate", "up"] if gated else ["up"]
    shape, scale = (EXPERTS, WIDTH, WIDTH), WIDTH**-0.5
    kernels = {
        name: sample_normal(i, *shape, scale=scale) for i, name in enumerate([*names, "down"])
    }
    x = sample_normal(3, TOKENS, WIDTH).at[:, :4].multiply(outlier_scale)
    run = functools.partial(run_forward_and_backward, activation=activation)
    actual = run(x, kernels, fp8=True)
    y, dx, d_kernels = jax.tree.map(compute_relative_error, actual, run(x, kernels, fp8=False))
    rounded = run(
        round_to_fp8(x), kernels | {n: round_to_fp8(kernels[n]) for n in names}, fp8=False
    )
    gradients = jax.tree.leaves(jax.tree.map(compute_relative_error, actual[1:], rounded[1:]))
    return y, dx, max(d_kernels.values()), max(gradients)


@jax.jit(static_argnames=("activation", "fp8"))
def run_forward_and_backward(x, kernels, activation, fp8):
    ids = np.random.default_rng(0).integers(EXPERTS, size=(TOKENS, TOP_K))

    def mlp(x, kernels):
        weights = jnp.full(ids.shape, 1 / TOP_K)
        return jmoe.expert_mlp(x, ids, weights, **kernels, activation=activation, fp8=fp8)

    with jax.default_matmul_precision("highest"):
        y, vjp_function = jax.vjp(mlp, *jax.tree.map(jnp.float32, (x, kernels)))
        return y, *vjp_function(jnp.float32(sample_normal(4, *y.shape)))


def round_to_fp8(matrix):
    return jmoe.quantize(matrix).dequantize(jnp.float32)


def compute_relative_error(actual, expected):
    return float(jnp.linalg.norm((actual - expected).ravel()) / jnp.linalg.norm(expected.ravel()))


if __name__ == "__main__":
    main()
