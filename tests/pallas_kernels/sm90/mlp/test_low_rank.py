"""The fused kernels with low-rank adapters. `tests/gpu/test_adapters.py` has more cases."""

import functools

import jax
import jax.numpy as jnp

from tests import oracle
from tests.ops.mlp.adapters import make_adapters, run_adapted_mlp, run_both_passes, run_merged_mlp
from tests.pallas_kernels.inputs import TOLERANCE
from tests.pallas_kernels.sm90.mlp.test_fused_mlp import GATED, make_inputs

run_kernels = functools.partial(run_adapted_mlp, implementation="pallas")


def assert_matches_oracle(run, sizes, names, ranks, dtype, trains_base=False):
    """Expert 1 is empty, and token 0 has no expert and holds NaN."""
    ids, dy, (x, weights, params) = make_inputs(sizes, names, dtype)
    inputs = x, weights, params, make_adapters(params, ranks)
    actual, expected = (
        functools.partial(run_both_passes, functools.partial(mlp, ids), trains_base)
        for mlp in (run_kernels, run_merged_mlp)
    )
    y, dx, _, d_parameters = results = run(actual, dy, *inputs)
    # Each projection rounds one more intermediate result than it does with no adapter.
    tolerance = 2**0.5 * TOLERANCE[dtype]
    oracle.assert_close(results, oracle.evaluate(expected, dy.at[0].set(0), *inputs), tolerance)
    assert not any(z.any() for z in (y[0], dx[0], *(d[1] for d in jax.tree.leaves(d_parameters))))


def test_both_passes_match_the_oracle(run):
    """The gate's rank is too high for the skinny kernel, and the others' are not."""
    assert_matches_oracle(
        run, (9, 1, 3, 40, 64, 64), GATED, dict(gate=40, up=5, down=8), jnp.bfloat16
    )
