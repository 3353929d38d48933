"""Which back end a call gets. Programs are lowered for CUDA, which needs no GPU."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jmoe
from jmoe.core import backend
from tests import oracle
from tests.ops.helpers import sample_normal


@pytest.fixture
def mock_gpus(monkeypatch):
    def set_capabilities(*capabilities):
        monkeypatch.setattr(backend, "_get_compute_capabilities", lambda: set(capabilities))

    return set_capabilities


def permute(x, implementation=None):
    order = jmoe.Permutation.from_indices(np.zeros((len(x), 2), int), 3)
    return jmoe.permute(x, order, implementation=implementation)


def matmul(x, implementation=None):
    kernels = jnp.ones((2, x.shape[1], 128), x.dtype)
    return jmoe.grouped_matmul(x, kernels, [3, 5], implementation=implementation)


def uses_pallas(function, dtype="bfloat16", width=128, platform="cuda", sharding=None, **options):
    x = jax.ShapeDtypeStruct((16, width), dtype, sharding=sharding)
    traced = jax.jit(lambda x: function(x, **options)).trace(x)
    return "mosaic_gpu" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("function", [permute, matmul])
def test_the_default_is_pallas_only_on_hopper(function, mock_gpus):
    mock_gpus("9.0")
    assert uses_pallas(function)
    assert not uses_pallas(function, platform="cpu")
    assert not uses_pallas(function, implementation="xla")
    for others in [(), ("8.0",), ("10.0",), ("8.0", "9.0")]:
        mock_gpus(*others)
        assert not uses_pallas(function)


def test_the_default_is_xla_for_operands_that_suit_it(mock_gpus):
    mock_gpus("9.0")
    assert not uses_pallas(matmul, "float32")
    assert not uses_pallas(permute, "complex64")
    assert not uses_pallas(permute, width=127)
    assert uses_pallas(permute, width=127, implementation="pallas")


def test_pallas_lowers_without_a_gpu_or_says_why_not(mock_gpus):
    mock_gpus()
    assert uses_pallas(matmul, implementation="pallas")
    with pytest.raises(ValueError, match="needs a Hopper GPU, but this call runs on cpu"):
        uses_pallas(matmul, platform="cpu", implementation="pallas")
    with pytest.raises(ValueError, match="takes bfloat16, float16 here, but got float32"):
        uses_pallas(matmul, "float32", implementation="pallas")
    mock_gpus("8.0")
    with pytest.raises(ValueError, match=r"this one has 8\.0"):
        uses_pallas(matmul, implementation="pallas")


def test_on_several_devices_pallas_needs_shard_map(mock_gpus):
    mock_gpus("9.0")
    mesh = AbstractMesh((2,), ("data",), (AxisType.Auto,))
    sharded = functools.partial(uses_pallas, sharding=NamedSharding(mesh, P("data")))
    assert not sharded(permute, implementation="xla")
    for function in permute, matmul:
        assert not sharded(function)
    with pytest.raises(ValueError, match=r"inside jax\.shard_map"):
        sharded(permute, implementation="pallas")
    assert sharded(jax.shard_map(permute, mesh=mesh, in_specs=P("data"), out_specs=P("data")))


def test_an_export_for_several_platforms_runs_anywhere(mock_gpus):
    mock_gpus("9.0")
    x = np.ones((8, 128), jnp.bfloat16)
    exported = jax.export.export(jax.jit(matmul), platforms=("cpu", "cuda"))(x)
    assert (exported.call(x) == 128).all()


def test_explicitly_sharded_rows_are_not_silently_gathered():
    mesh = AbstractMesh((2,), ("data",), (AxisType.Explicit,))
    with pytest.raises(ValueError, match=r"Explicit mesh axes\. Call them inside jax\.shard_map"):
        uses_pallas(permute, sharding=NamedSharding(mesh, P("data")))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The other tests run the real kernels.")
def test_pallas_runs_in_the_interpreter():
    from tests.pallas_kernels.interpreter import interpret

    rng = np.random.default_rng(0)
    ids, weights = rng.integers(-1, 2, (4, 2)), sample_normal(rng, 4, 2)
    x, kernels = (
        sample_normal(rng, 4, 128, dtype="bfloat16"),
        sample_normal(rng, 2, 128, 128, dtype="bfloat16"),
    )

    def block(x, weights, kernels, **options):
        order = jmoe.Permutation.from_indices(ids, 2)
        rows = jmoe.permute(x, order, **options)
        rows = jmoe.grouped_matmul(rows, kernels, order.group_sizes, **options)
        return jmoe.unpermute(rows, order, weights, **options)

    def run_both_passes(implementation):
        y, pullback = jax.vjp(
            functools.partial(block, implementation=implementation), x, weights, kernels
        )
        return y, pullback(y)

    expected = jax.jit(lambda: run_both_passes("xla"))()
    oracle.assert_close(interpret(lambda: run_both_passes("pallas")), expected, 1e-2)


def test_importing_the_functions_does_not_import_the_kernels():
    code = "import sys, jmoe; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
