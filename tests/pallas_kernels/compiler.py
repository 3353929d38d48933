"""Compiles programs for H100s on a machine that need not have one."""

import concurrent.futures
import importlib.util
import os
import re

import jax
import pytest
from jax._src import compilation_cache
from jax.experimental import topologies

from jmoe.core import precompile

H100 = """platform_name: "CUDA" gpu_device_info {
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_core: 233472 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448 l2_cache_size: 52428800
  device_memory_size: 85000000000 memory_bandwidth: 3352320000000
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES } }"""

needs_compiler = pytest.mark.skipif(
    not (os.environ.get("JMOE_REQUIRE_KERNEL_CHECKS") or importlib.util.find_spec("jax_plugins")),
    reason="Needs JAX's CUDA plugin and nvidia-cuda-nvcc.",
)


def make_h100_devices(count):
    """Devices to compile for. Nothing can run on them."""
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology=shape).devices


def lower_for_h100(function, *shapes):
    replicated = jax.NamedSharding(jax.sharding.Mesh(make_h100_devices(1), ("device",)), jax.P())
    return jax.jit(function, in_shardings=replicated).lower(*shapes)


def wait_for_precompilation():
    """On a GPU, threads may still be compiling an earlier test's kernels, and print ptxas's log."""
    concurrent.futures.wait(precompile._compilations.values())


def compile_without_spills(function, *shapes, capfd):
    """Returns the names of the kernels, none of which may spill or serialize its WGMMAs.

    A process compiles a kernel only once, so each case needs different sizes.
    """
    wait_for_precompilation()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precompile, "get_cuda_devices", list)
        patch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
        patch.setattr(compilation_cache, "is_cache_used", lambda _: False)  # A hit skips ptxas.
        lower_for_h100(function, *shapes).compile()
    report = "".join(capfd.readouterr())
    assert "Performance Loss" not in report, report
    kernels = re.findall(
        r"properties for (\w+)_mosaic_gpu_kernel\s.* (\d+) bytes spill stores", report
    )
    assert not any(int(spilled) for _, spilled in kernels), kernels
    return {name for name, _ in kernels}
