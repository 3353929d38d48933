"""The callbacks and sizes that specialize the mainloop for one kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from pallas_kernels.sm90.gemm.epilogue import DEFAULT_STAGING_SHAPE, Epilogue, OutputFragment
from pallas_kernels.sm90.gemm.epilogue_interleaver import EpilogueInterleaver
from pallas_kernels.sm90.gemm.pipeline import Stage
from pallas_kernels.sm90.gemm.tiling import WorkTile

type AcquireStage = Callable[[Array], Stage]


class Gathered(NamedTuple):
    """The operand `matrix[rows]`, gathered by the producer. Row index -1 gives zeros."""

    matrix: Array
    rows: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[0], self.matrix.shape[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmSpec:
    """One GEMM kernel. `inputs` and `outputs` below are the kernel's GMEM refs.

    Attributes:
        operand_dtype: the dtype of A and B.
        output_dtype: the dtype of `OutputFragment.values`.
        count_tiles: `(inputs)` returns the number of tiles.
        get_tile: `(inputs, tile_index)` returns that tile.
        load_tile: `(inputs, tile, acquire)` fills the stage `acquire(k)` for each K iteration in
            order. Its buffers are A `[CONSUMER_COUNT, MMA_M, tile_k]` and B
            `[b_count, tile_k, tile_n]`.
        producer_arrivals: the number of TMA loads and `commit_gathers` calls that fill a stage.
        make_epilogue: `(inputs, outputs, fragment)` runs the part of the epilogue that must precede
            the next tile's accumulator, and returns the rest.
        expected_k_iterations: those of a typical tile. It affects only performance.
        has_gathers: whether `cp.async` fills any buffer that a WGMMA reads.
        b_count: the number of B operands, such as gate and up. Their results are concatenated.
        a_m_major, b_k_major: whether a stage holds the transpose of that operand.
        staging_shape: the shape of `OutputFragment.staging`.
        load_scales: for FP8, `(inputs, tile, m_slice)` returns the factors of the accumulator.
        overlapped_work: `(inputs, outputs, interleaver, tile_index)` runs after each epilogue, with
            the current tile's index. After a cluster's last tile, that is out of bounds.
        promotion_interval: the K iterations between promotions of the accumulator, if a tile can
            have more. Tensor cores keep only about 14 bits of a sum of FP8 products.
    """

    name: str
    operand_dtype: Any
    output_dtype: Any
    count_tiles: Callable[[Any], Array]
    get_tile: Callable[[Any, Array], WorkTile]
    load_tile: Callable[[Any, WorkTile, AcquireStage], None]
    producer_arrivals: int
    make_epilogue: Callable[[Any, Any, OutputFragment], Epilogue]
    expected_k_iterations: int
    tile_n: int
    has_gathers: bool
    b_count: int = 1
    a_m_major: bool = False
    b_k_major: bool = False
    staging_shape: tuple[int, int, int] = DEFAULT_STAGING_SHAPE
    load_scales: Callable[[Any, WorkTile, Array], list[Array]]
    overlapped_work: Callable[[Any, Any, EpilogueInterleaver, Array], None] | None = None
    promotion_interval: int | None = None


def count_overlappable_iterations(k_iterations: int, promotion_interval: int | None) -> int:
    """Other work can be interleaved only with the K iterations before the first promotion."""
    return min(k_iterations, promotion_interval or k_iterations)
