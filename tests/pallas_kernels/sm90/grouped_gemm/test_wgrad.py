"""Split-K and FP8 accumulator promotion in wgrad."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.interface.quantization import E4M3
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm import wgrad
from pallas_kernels.sm90.grouped_gemm.wgrad_tiling import WgradTiling
from tests import oracle
from tests.pallas_kernels import interpreter
from tests.pallas_kernels.inputs import TOLERANCE, sample_normal


def test_split_k_with_promotion(run, monkeypatch):
    """Group 0's splits have intervals of 2, 2 and 1 K iterations. Group 1 has an empty split."""
    # One cluster, since the interpreter aliases the accumulators of different clusters.
    monkeypatch.setattr(interpreter, "SM_COUNT", 2)
    monkeypatch.setattr(wgrad, "FP8_PROMOTION_INTERVAL", 2)
    monkeypatch.setattr(WgradTiling, "split_k", 2)
    k_iterations, scales = np.int32([10, 1]), np.float32([0.25, 8])
    row_count = 128 * k_iterations.sum()
    tokens, b = (
        sample_normal(0, (99, 128)).astype(E4M3),
        sample_normal(1, (k_iterations.sum(), 64, 128)).astype(E4M3),
    )
    rows = np.random.default_rng(0).integers(0, 99, row_count, np.int32)

    def run_wgrad(tokens, rows, b):
        groups = GroupOffsets.from_sizes(jnp.asarray(128 * k_iterations), row_count)
        a, options = (
            Gathered(tokens, rows),
            {"scales": jnp.asarray(scales), "output_dtype": jnp.float16},
        )
        return wgrad.compute_wgrad("split_k", groups, a, [b], (128, 64), **options)[0]

    a = oracle.to_float64(tokens)[rows].reshape(-1, 128, 128)
    products = a.swapaxes(1, 2) @ oracle.to_float64(b).swapaxes(1, 2)
    expected = np.add.reduceat(products, [0, k_iterations[0]]) * scales[:, None, None]
    oracle.assert_close(run(run_wgrad, tokens, rows, b), expected, TOLERANCE[jnp.float16])
