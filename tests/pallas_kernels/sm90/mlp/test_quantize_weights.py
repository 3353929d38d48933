"""The kernel that quantizes and transposes weights in one pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmoe.ops.mlp import fp8_emulation
from pallas_kernels.sm90.mlp import quantize_weights
from tests.pallas_kernels import interpreter
from tests.pallas_kernels.inputs import sample_normal


@pytest.mark.extended
def test_one_pass_equals_the_emulation(run, monkeypatch):
    """Rows differ in scale, so that some underflow in the transpose."""
    monkeypatch.setattr(quantize_weights, "MIN_FUSED_TOTAL_SIZE", 0)
    # The interpreter has no semaphores, so tests/gpu/test_fp8_weights.py checks the ordering.
    monkeypatch.setattr(interpreter, "DETECT_RACES", False)
    row_scales = np.logspace(-6, 0, 256).reshape(2, 128, 1)
    weights = [
        (np.float32(sample_normal(seed, (2, 128, 384))) * row_scales).astype(jnp.bfloat16)
        for seed in range(2)
    ]
    actual = run(quantize_weights.quantize_weights, weights)
    expected = jax.jit(fp8_emulation.quantize_weights)(weights)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
