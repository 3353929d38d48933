import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.interface.quantization import E4M3
from pallas_kernels.sm90.gemm.gemm_spec import Gathered
from pallas_kernels.sm90.gemm.tile_scheduler import QUEUE_DEPTH
from pallas_kernels.sm90.grouped_gemm import wgrad_tiling
from pallas_kernels.sm90.grouped_gemm.fused_combine import FusedCombine
from pallas_kernels.sm90.grouped_gemm.wgrad import compute_wgrad
from pallas_kernels.sm90.instructions.memory import get_tile_k
from tests import oracle
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.inputs import TOLERANCE, mark_extended, sample_normal


@pytest.mark.parametrize(
    ("k_iterations", "m", "tile_factor", "dtype"),
    [
        ([14, 0, 16], 64, 1, jnp.bfloat16),
        ([1, 0, 29], 448, 2, jnp.bfloat16),
        mark_extended([0, 1, 0], 64, 1, jnp.bfloat16),  # empty tiles have most of the tokens
        mark_extended([30], 64, 1, jnp.bfloat16),  # a cluster has no tile
        mark_extended([24, 0, 6], 128, 2, E4M3),  # a tile has a second promotion interval
    ],
)
def test_combine_inside_wgrad(run, monkeypatch, k_iterations, m, tile_factor, dtype):
    """Some tiles have no K iterations, and some have out-of-bounds M slices."""
    monkeypatch.setattr(wgrad_tiling, "get_cluster_count", lambda: 4)
    monkeypatch.setattr(wgrad_tiling.WgradTiling, "split_k", 1)
    tile_k = get_tile_k(dtype)
    sizes, row_count = np.int32(k_iterations) * tile_k, 30 * tile_k
    a, b = sample_normal(0, (row_count, m), dtype), sample_normal(1, (row_count, tile_k), dtype)
    groups = GroupOffsets.from_sizes(jnp.asarray(sizes), row_count)
    tiling = wgrad_tiling.WgradTiling(len(sizes), row_count, m, tile_k, 1, tile_k)
    pair_rows = np.random.default_rng(0).permutation(np.arange(-1, 56, dtype=np.int32))
    combine = FusedCombine(sample_normal(2, (56, 128)), pair_rows.reshape(19, 3))
    assert tiling.count_tiles(groups.max_group_size) == tile_factor * tiling.tile_count

    def run_wgrad(groups, a, b, combine):
        assert combine.can_overlap(tiling, tiling.expected_k_iterations)
        options = {"output_dtype": jnp.bfloat16, "fused_combine": combine}
        if dtype == E4M3:
            b, options["scales"] = b.reshape(-1, tile_k, tile_k).mT, jnp.ones(len(sizes))
        rows = Gathered(a, jnp.arange(row_count))
        return compute_wgrad("wgrad", groups, rows, [b], (m, tile_k), **options)

    gradients, y = run(run_wgrad, groups, a, b, combine)
    by_group = (np.split(oracle.to_float64(matrix), sizes.cumsum())[:-1] for matrix in (a, b))
    expected = np.stack([x.T @ y for x, y in zip(*by_group, strict=True)]), oracle.combine(*combine)
    oracle.assert_close((gradients, y), expected, TOLERANCE[jnp.bfloat16])


@pytest.mark.extended
@pytest.mark.skipif(ON_HOPPER, reason="tests/gpu holds SMs with a second kernel instead.")
def test_a_cluster_that_starts_late_has_no_work_of_its_own(monkeypatch):
    from tests.pallas_kernels import interpreter

    def schedule_cluster_zero_only(counter, scheduler, tile_count):
        is_late = jax.lax.axis_index("cluster") > 0
        scheduler.queue[tile_count % QUEUE_DEPTH] = jnp.where(is_late, 1000, tile_count)

    monkeypatch.setattr(interpreter, "schedule_round_robin", schedule_cluster_zero_only)
    a, b, rows = (sample_normal(seed, (768, 128)) for seed in range(3))
    groups = GroupOffsets.from_sizes(jnp.array([256, 448]), len(a))
    combine = FusedCombine(rows, np.arange(-1, 13, dtype=np.int32).reshape(7, 2))

    def run_wgrad(groups, a, b, combine):
        assert combine.can_overlap(wgrad_tiling.WgradTiling(2, 768, 128, 128, 1, 64), 5)
        rows = Gathered(a, jnp.arange(len(a)))
        return compute_wgrad("wgrad", groups, rows, [b], (128, 128), fused_combine=combine)

    actual = interpreter.interpret(run_wgrad, groups, a, b, combine)
    a, b = oracle.to_float64(a), oracle.to_float64(b)
    gradients = np.stack([a[group].T @ b[group] for group in (slice(256), slice(256, 704))])
    expected = [gradients, oracle.combine(*combine)]
    oracle.assert_close(actual, expected, TOLERANCE[jnp.bfloat16])
