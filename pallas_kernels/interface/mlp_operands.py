"""The operands of the fused expert MLP, for every back end."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.interface.group_offsets import GroupOffsets
from pallas_kernels.interface.quantization import Quantized

type Weight = Any  # An array, `WeightOnlyKernels`, or `Quantized` with a scale for each expert.
type Residuals = Any  # A pytree that only the back end that produced it can interpret.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightOnlyKernels:
    """Stands for kernels `[E, K, N]` whose matmul leaves its other operand unquantized.

    Attributes:
        stored: their transposes, `[E, N, K]`.
        alignment: N counts as zero-padded to a multiple of this. Static.
    """

    stored: Quantized
    alignment: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int]:
        num_experts, d_out, d_in = self.stored.shape
        return num_experts, d_in, d_out + -d_out % self.alignment


class Adapter(NamedTuple):
    """A low-rank adapter (LoRA), which adds `(rows @ a) @ b` to a projection of `rows`."""

    a: Array  # [E, in, rank]
    b: Array  # [E, rank, out]


class Adapters(NamedTuple):
    """The adapter of each projection in `MLPParameters`, or None for one that has none."""

    ups: tuple[Adapter | None, ...]
    down: Adapter | None


class FP8Weights(NamedTuple):
    """Each of the `ups`, then `down`, quantized. Last axes are zero-padded to multiples of 128."""

    row_major: list[Quantized]  # For dgrad: [E, in, out], with a scale for each row.
    k_major: list[Quantized]  # For fprop: [E, out, in], with one for each expert. `out` is padded.


class MLPParameters(NamedTuple):
    """The hidden values are the activation of `x @ up + bias` for each of the `ups`."""

    ups: tuple[Weight, ...]  # [E, D, H]. If quantized, they have the same scales.
    biases: tuple[Array | None, ...]  # [E, H]
    down: Weight  # [E, H, O]
    adapters: Adapters | None = None  # None if no projection has one
    fp8_weights: FP8Weights | None = None  # For FP8 kernels. Gradients go to `ups` and `down`.

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.down, Quantized)

    @property
    def is_weight_only(self) -> bool:
        return isinstance(self.down, WeightOnlyKernels)

    def dequantize_weights(self, dtype: DTypeLike) -> "MLPParameters":
        if not self.is_quantized:
            return self
        ups = tuple(up.dequantize(dtype) for up in self.ups)
        return self._replace(ups=ups, down=self.down.dequantize(dtype))

    def get_adapters(self) -> Adapters:
        return self.adapters or Adapters((None,) * len(self.ups), None)


class GradientRequest(NamedTuple):
    """Which of the `MLPParameters` a backward pass must differentiate."""

    weights: bool
    biases: bool
    adapters: bool

    def select(self, parameters: MLPParameters) -> MLPParameters:
        """`parameters`, or their gradients, without the leaves that are not requested."""
        ups, down = (parameters.ups, parameters.down) if self.weights else ((), None)
        biases = parameters.biases if self.biases else ()
        return MLPParameters(ups, biases, down, parameters.adapters if self.adapters else None)


class AssignmentMap(NamedTuple):
    """The token-expert assignments sorted by expert, with one buffer row for each."""

    groups: GroupOffsets
    pair_rows: Array  # [T, K], each assignment's row, or -1
    row_pairs: Array  # [R], each row's flat assignment index, or -1 for padding

    @property
    def row_tokens(self) -> Array:
        """`[R]`, with -1 for padding."""
        return self.row_pairs // self.pair_rows.shape[1]

    def gather_to_rows(self, per_assignment: Array) -> Array:
        """`[T, K]` to `[R]`, with 0 for padding."""
        return gather_or_zero(per_assignment.ravel(), self.row_pairs)

    def gather_from_rows(self, per_row: Array) -> Array:
        """`[R]` to `[T, K]`, with 0 for an assignment with no row."""
        return gather_or_zero(per_row, self.pair_rows)


def gather_or_zero(values: Array, indices: Array) -> Array:
    """`values[indices]`, with 0 for the index -1."""
    return jnp.where(indices >= 0, values[jnp.maximum(indices, 0)], 0)
