"""Times each phase of the first compilation of a layer's forward and backward passes.

Run it in a new process, with no persistent compilation cache. CPU seconds include all threads and
ptxas, so they exceed wall seconds where compilation is concurrent.
"""

import argparse
import contextlib
import os
import time

import jax
import jax.numpy as jnp

from benchmarks import baselines
from benchmarks.shapes import parse_shape, sample_weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="qwen3")
    shape = parse_shape(parser.parse_args().shape)
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {os.cpu_count()} cores.")
    x = jax.ShapeDtypeStruct((shape.tokens, shape.d_model), jnp.bfloat16)
    step = baselines.build_jmoe(shape, jax.eval_shape(lambda: sample_weights(shape)), x, x).training
    print("| Phase | Wall seconds | CPU seconds |\n|---|---|---|")
    with time_phase("Total"):
        with time_phase("Tracing"):
            traced = step.func.trace(*step.args)
        with time_phase("Lowering"):
            lowered = traced.lower()
        with time_phase("Compilation"):
            lowered.compile()


@contextlib.contextmanager
def time_phase(name):
    wall_start, cpu_start = time.perf_counter(), get_cpu_seconds()
    yield
    print(
        f"| {name} | {time.perf_counter() - wall_start:.1f} | {get_cpu_seconds() - cpu_start:.1f} |"
    )


def get_cpu_seconds():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


if __name__ == "__main__":
    main()
