"""Lowering starts to compile a program's kernels, so that XLA finds them in its cache."""

import concurrent.futures
import functools

import jax
import pytest
from jax._src import compilation_cache

import jmoe
from jmoe.core import precompile
from tests.pallas_kernels.compiler import (
    lower_for_h100,
    make_h100_devices,
    needs_compiler,
    wait_for_precompilation,
)

pytestmark = needs_compiler


def permute(x, expert_ids):
    return jmoe.permute(x, jmoe.Permutation.from_indices(expert_ids, 3), implementation="pallas")


def make_shapes(token_count):
    """A process compiles a kernel only once, so each test needs its own `token_count`."""
    return jax.ShapeDtypeStruct((token_count, 128), "f4"), jax.ShapeDtypeStruct(
        (token_count, 1), "i4"
    )


@pytest.fixture
def compilations(monkeypatch):
    wait_for_precompilation()
    monkeypatch.setattr(precompile, "get_cuda_devices", functools.partial(make_h100_devices, 1))
    monkeypatch.setattr(precompile, "_compilations", {})
    return precompile._compilations


def test_ptxas_runs_once_and_before_the_program_is_compiled(compilations, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setattr(compilation_cache, "is_cache_used", lambda _: False)  # A hit skips ptxas.
    lowered = lower_for_h100(permute, *make_shapes(211))
    [compilation] = compilations.values()
    compilation.result(timeout=300)
    assert "dispatch_mosaic_gpu_kernel" in "".join(capfd.readouterr())
    lowered.compile()
    assert "dispatch_mosaic_gpu_kernel" not in "".join(capfd.readouterr())


def test_an_export_compiles_nothing(compilations):
    check = jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")
    export = jax.export.export(jax.jit(permute), platforms=["cuda"], disabled_checks=[check])
    assert "mosaic_gpu_v2" in export(*make_shapes(223)).mlir_module()
    assert not compilations


def test_lowering_works_during_interpreter_shutdown(compilations, monkeypatch):
    """That is the state of a thread that outlives the main thread, or of an `atexit` function."""
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    assert "mosaic_gpu_v2" in lower_for_h100(permute, *make_shapes(227)).as_text()
    assert not compilations
