import jax
import numpy as np
import pytest

from jmoe.routing import ranking
from tests.ops.helpers import measure_temporary_bytes


@pytest.mark.parametrize("rank", [ranking._rank_by_sorting, ranking._rank_by_comparing])
@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (3, 5), (2, 2 * ranking.CHUNK_SIZE + 7)])
def test_each_platforms_method_matches_a_loop(rank, shape):
    ids = np.random.default_rng(0).integers(-1, 6, shape, np.int32)
    ranks, counts = jax.jit(rank, static_argnums=1)(ids, 7)
    assert ranks.tolist() == [
        [-1 if e < 0 else row[:i].count(e) for i, e in enumerate(row)] for row in ids.tolist()
    ]
    assert counts.tolist() == [[row.count(e) for e in range(7)] for row in ids.tolist()]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU keeps counts for each chunk.")
@pytest.mark.parametrize("function", [ranking.rank_assignments, ranking.count_per_expert])
@pytest.mark.parametrize(("shape", "experts"), [((2, 2**15), 4096), ((2**15, 2), 8)])
def test_memory_is_linear_in_the_assignment_count(function, shape, experts):
    ids = np.zeros(shape, np.int32)
    assert measure_temporary_bytes(lambda ids: function(ids, experts), ids) <= 16 * ids.nbytes
