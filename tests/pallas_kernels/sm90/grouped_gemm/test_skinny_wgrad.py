"""The gradients of a weight with few rows, with split-K and several blocks of columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.grouped_gemm import skinny_wgrad
from pallas_kernels.sm90.grouped_gemm.skinny_wgrad import NarrowOperand, SkinnyTiling
from tests import oracle
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.compiler import compile_without_spills, needs_compiler
from tests.pallas_kernels.inputs import TOLERANCE, sample_normal


def compute_gradients(sizes, tokens, rows, low_rank_rows, row_weights, weights):
    groups = GroupOffsets.from_sizes(sizes, len(rows))
    narrow = NarrowOperand(low_rank_rows, 8, weights.shape[1], row_weights)
    wide = Gathered(tokens, rows)
    return skinny_wgrad.compute_dgrad_and_wgrad("skinny", groups, wide, narrow, weights)


def test_splits_and_blocks_are_summed(run, monkeypatch):
    """Group 0's splits have 2 and 1 rows of tiles, and the last block ends out of bounds."""
    monkeypatch.setattr(SkinnyTiling, "split_k", 2)
    sizes, row_count, rng = np.int32([192, 64]), 320, np.random.default_rng(0)
    is_unused = np.arange(row_count)[:, None] >= sizes.sum()
    rows, row_weights = rng.integers(0, 9, row_count, np.int32), rng.random(row_count, np.float32)
    tokens, weights = sample_normal(0, (9, 192)), sample_normal(1, (2, 16, 192))
    matrix = sample_normal(2, (row_count, 64), nan_where=is_unused)
    dgrad, wgrad = run(compute_gradients, sizes, tokens, rows, matrix, row_weights, weights)

    wides, narrows = (
        np.split(array, np.cumsum(sizes))[:-1]
        for array in (
            oracle.to_float64(tokens)[rows],
            oracle.to_float64(matrix)[:, 8:24] * row_weights[:, None],
        )
    )
    expected = (
        np.concatenate([x @ w.T for x, w in zip(wides, oracle.to_float64(weights), strict=True)]),
        np.stack([u.T @ x for u, x in zip(narrows, wides, strict=True)]),
    )
    oracle.assert_close((dgrad[: sizes.sum()], wgrad), expected, TOLERANCE[jnp.bfloat16])


@needs_compiler
@pytest.mark.skipif(ON_HOPPER, reason="The kernels run here instead.")
def test_the_largest_accumulators_do_not_spill(capfd):
    shapes = [(128,), (999, 2048), (8192,), (8192, 64), (8192,), (128, 16, 2048)]
    dtypes = ["int32", "bfloat16", "int32", "bfloat16", "float32", "bfloat16"]
    operands = map(jax.ShapeDtypeStruct, shapes, dtypes)
    assert compile_without_spills(compute_gradients, *operands, capfd=capfd) == {"skinny"}
