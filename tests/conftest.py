"""Fixtures and settings for every test."""

import gc
import os
from pathlib import Path

import jax
import pytest

from jmoe.core import eager
from tests.compiling import FAST_COMPILE_OPTIONS, use_cpu_compile_options

# Pallas's interpreter blocks one of XLA's threads for each warpgroup, and deadlocks with too few.
os.environ["PJRT_NPROC"] = "16"
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Only profiles read source locations.

ON_HOPPER = getattr(jax.devices()[0], "compute_capability", "").startswith("9.")
MEMORY_MAPS = Path("/proc/self/maps")
MAX_MEMORY_MAPS = 30_000  # Linux allows a process 65530 by default.


def pytest_configure(config):
    """All workers and later runs share one compilation cache. `--cache-clear` empties it."""
    if hasattr(config, "cache") and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    """Tracing allocates many objects, and each collection would traverse all imported modules."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=["xla", "pallas"] if ON_HOPPER else ["xla"])
def implementation(request):
    """Each back end that this machine can run. Pallas matmuls need bfloat16 or float16."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def fast_compilation():
    with use_cpu_compile_options(FAST_COMPILE_OPTIONS):
        yield


@pytest.fixture
def optimized_compilation():
    """XLA's default options, for the oracle tests that check the machine code that users get."""
    with use_cpu_compile_options({}):
        yield


@pytest.fixture
def monkeypatch(monkeypatch):
    """The cached programs of eager calls must not ignore a patch, or outlive it."""
    eager._run_program.clear_cache()
    yield monkeypatch
    eager._run_program.clear_cache()


@pytest.fixture(autouse=True)
def bounded_memory_maps():
    """On JAX 0.11, each cached CPU program holds up to hundreds of memory maps."""
    yield
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def exact_float32_matmuls():
    """GPUs round float32 matmuls to TF32 by default, which would hide errors of that size."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield
