import numpy as np
import pytest

from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.routing import sort
from tests.conftest import ON_HOPPER

LARGE = [(230, 3, 130), (512, 8, 2048), (16384, 8, 128), (70001, 5, 2048)] if ON_HOPPER else []


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "alignment", "tile_m", "allows_one_kernel"),
    [
        (1, 1, 1, 64, 256, True),
        (50, 3, 3, 16, 16, True),
        (50, 3, 3, 64, 48, False),
        *[(*sizes, *tiling, True) for sizes in LARGE for tiling in [(64, 256), (16, 144)]],
    ],
)
def test_sort(run, monkeypatch, tokens, top_k, experts, alignment, tile_m, allows_one_kernel):
    if not allows_one_kernel:
        monkeypatch.setattr(sort, "MAX_ONE_KERNEL_ASSIGNMENTS", 0)
    rng = np.random.default_rng(0)
    ids = np.minimum(rng.integers(-1, 2 * experts, (tokens, top_k), np.int32), experts - 1)
    row_count = (ids.size // alignment + experts + 1) * alignment
    out_of_range = np.where(ids < 0, rng.choice(np.int32([-1, -7, experts, 2**30]), ids.shape), ids)
    result = run(
        lambda ids: sort.sort_assignments(ids, experts, row_count, alignment, tile_m), out_of_range
    )

    counts = np.bincount(ids[ids >= 0], minlength=experts)
    padding = -counts % alignment
    assignments = np.argsort(ids.ravel(), stable=True)[(ids < 0).sum() :]
    rows = np.arange(len(assignments)) + np.repeat(padding.cumsum() - padding, counts)
    pair_rows, row_pairs = np.full(ids.size, -1), np.full(row_count, -1)
    pair_rows[assignments], row_pairs[rows] = rows, assignments
    np.testing.assert_array_equal(result.pair_rows, pair_rows.reshape(ids.shape))
    np.testing.assert_array_equal(result.row_pairs, row_pairs)
    np.testing.assert_array_equal(result.row_tokens, row_pairs // top_k)
    groups = GroupOffsets.from_sizes(np.int32(counts + padding), row_count, tile_m)
    np.testing.assert_array_equal(result.groups[:2], groups[:2])
    np.testing.assert_array_equal(result.groups.max_group_size, groups.max_group_size)
    tiles = int(groups.tile_offsets[-1])
    np.testing.assert_array_equal(result.groups.tile_groups[:tiles], groups.tile_groups[:tiles])
