"""The operands of the router's kernels, for every back end."""

import dataclasses
from typing import Literal, NamedTuple

from jax import Array

ScoreName = Literal["softmax", "sigmoid", "sqrt_softplus"]
Normalization = Literal["chosen", "all"] | None  # The experts whose scores sum to 1.


class RouterParameters(NamedTuple):
    """Experts are ranked by `x @ weight + bias`, or by its scores plus `balancing_bias`."""

    weight: Array  # [D, E]
    bias: Array | None  # [E]
    balancing_bias: Array | None  # [E]


@dataclasses.dataclass(frozen=True)
class RouterConfig:
    """The static options of the fused router."""

    top_k: int
    score: ScoreName
    normalization: Normalization
    scale: float


def get_score_normalization(score: object) -> Normalization:
    """The normalization that is part of the definition of `score`."""
    return "all" if score == "softmax" else None
