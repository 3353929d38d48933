"""Helpers for the tests of the functional API."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# Bounds on relative error: a few roundings of each dtype.
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}


def sample_normal(rng, *shape, dtype="float32"):
    return rng.normal(size=shape).astype(jnp.dtype(dtype))


def skip_unless_matmul_runs(implementation, dtype):
    if implementation == "pallas" and dtype == "float32":
        pytest.skip("The Pallas matmul takes 16-bit floats.")


def compute_value_and_gradients(function, cotangent, *args):
    """`function(*args)` and the gradient for each argument, from one compiled program."""

    def run(cotangent, *args):
        value, pullback = jax.vjp(function, *args)
        return value, pullback(cotangent)

    return jax.device_get(jax.jit(run)(cotangent, *args))


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def list_primitives(function, *args):
    """The names of the primitives that `function` calls, at any depth, with duplicates."""

    def iterate_names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from iterate_names(inner)

    return list(iterate_names(jax.make_jaxpr(function)(*args).jaxpr))


def measure_temporary_bytes(function, *args):
    """On the CPU, since a GPU adds 32 MiB of workspace for cuBLAS whatever the sizes."""
    on_cpu = jax.device_put(args, jax.devices("cpu")[0])
    return jax.jit(function).lower(*on_cpu).compile().memory_analysis().temp_size_in_bytes
