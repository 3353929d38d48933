"""The operands and the static options of one mixed-input kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M
from pallas_kernels.sm90.mixed_input.epilogue import OutputBlock
from pallas_kernels.sm90.mixed_input.weight_tiles import WeightTiles

type GetTile = Callable[[], WorkTile]  # A consumer has no registers to keep the tile in.
type RunEpilogue = Callable[[Any, Any, list[OutputBlock]], None]


class Term(NamedTuple):
    """`rows [R or T, K]` times each of one or two `weights`. K is padded to a multiple of 64."""

    rows: Array
    weights: tuple[Any, ...]

    def get_weight(self, accumulator: int) -> Any:
        return self.weights[accumulator % len(self.weights)]


class MixedInputs(NamedTuple):
    """The operands of a kernel, which sums `terms` and then `low_rank`.

    Attributes:
        row_pairs: `[1, R]`, if the terms' rows are tokens, and have to be gathered.
        low_rank: a term whose weights are 16-bit `[E, N, rank]`, in the accumulators' row order.
    """

    groups: GroupOffsets
    row_pairs: Array | None
    terms: Sequence[Term]
    low_rank: Term | None
    epilogue_inputs: Any


class WorkTile(NamedTuple):
    group: Array
    row: Array
    end_row: Array  # of the group
    feature: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedGemm:
    """A kernel that calls `run_epilogue(epilogue_inputs, outputs, blocks)` on its result.

    Each consumer has two accumulators of `MMA_M` features: adjacent ones of one weight, or the same
    ones of two, such as gate and up.
    """

    name: str
    tiles: WeightTiles
    run_epilogue: RunEpilogue
    width: int  # N
    weight_count: int
    top_k: int
    tile_m: int
    tile_k: int
    consumer_count: int = 2
    ctas_per_sm: int = 1

    @property
    def tile_n(self) -> int:
        return self.consumer_count * 2 * MMA_M // self.weight_count

    @property
    def n_tiles(self) -> int:
        return pl.cdiv(self.width, self.tile_n)

    def get_feature(self, tile: WorkTile, consumer: Array | int, accumulator: int) -> Array:
        offset = accumulator * MMA_M if self.weight_count == 1 else 0
        return tile.feature + consumer * (2 * MMA_M // self.weight_count) + offset
