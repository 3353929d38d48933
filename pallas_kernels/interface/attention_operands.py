"""The operands of variable-length attention."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import DTypeLike

HEAD_DIM_ALIGNMENT = 8  # TMA strides are multiples of 16 bytes.
MAX_HEAD_DIM = 256


class Segments(NamedTuple):
    """A partition of all R rows into consecutive segments. Attention stays within a segment.

    Attributes:
        sizes: int32 `[S]`, which sum to R. Any may be zero.
        is_padding: bool `[S]`. Such a segment may hold anything, and its results are zero.
    """

    sizes: Array
    is_padding: Array


@dataclasses.dataclass(frozen=True)
class Window:
    """Row i attends to the rows from i - `left` to i + `right`. None means no limit."""

    left: int | None
    right: int | None

    def transpose(self) -> "Window":
        """The window of the queries that attend to a key."""
        return Window(self.right, self.left)


class QKV[T](NamedTuple):
    """A value for each of the queries, the keys and the values."""

    query: T
    key: T
    value: T


class ProjectionInputs(NamedTuple):
    """What attention experts compute their queries, keys and values from."""

    x: Array  # [T, D]
    weights: QKV[Array]  # each [E, D, heads * head_dim]
    biases: QKV[Array] | None  # each [E, heads * head_dim]


class RowLayout(NamedTuple):
    """The assignments of attention experts, sorted by expert, sequence, document and time."""

    pair_rows: Array  # [T, K], or -1
    row_pairs: Array  # [R], or -1
    group_sizes: Array  # [E]
    segments: Segments
    positions: Array  # [R]


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """The static options of attention.

    Attributes:
        window: the rows that a query attends to.
        head_dim: the width of a head before any padding, which scales the logits.
        rope_base: the base of the rotary embeddings that the projections apply, or None.
    """

    window: Window
    head_dim: int
    rope_base: float | None = None

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5


def compute_rope_frequencies(head_dim: int, base: float, dtype: DTypeLike) -> np.ndarray:
    """`[head_dim / 2]`, in radians per position."""
    half = head_dim // 2
    return (base ** (-np.arange(half) / half)).astype(dtype)
