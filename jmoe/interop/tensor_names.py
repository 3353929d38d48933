"""The names and layouts under which checkpoints store the variables of an MoE block."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import numpy as np

# The values of `{block}`. Some families keep the block's tensors directly under the layer.
BLOCK_NAMES = ("mlp.", "block_sparse_moe.", "feed_forward.", "ffn.", "mixer.", "")
# Matches the layers of a language model, and not those of a vision tower or a draft model.
LAYER_PATTERN = (
    r"(?:(?:model|language_model|thinker|llm|backbone|transformer)\.)*(?:layers|blocks)\.(\d+)\."
)


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """The name and layout of the tensor that stores one variable of a layer.

    Attributes:
        key: the tensor's name after the layer's prefix, such as `"mlp.gate.weight"`. `{block}`
            stands for any common name of the block, such as `mlp.` or `ffn.`. With `{expert}`, each
            expert has its own tensor; otherwise the experts are stacked on the first axis.
        transposed: whether a matrix is `[out, in]`, as a `torch.nn.Linear`'s weight is.
        half: which of its outputs are this variable's, if it stores two variables.
        flattened: whether the expert axis is merged with the next one.
        row_count: if not None, the tensor has a leading axis of this size, and the variable is its
            first entry.
    """

    key: str
    transposed: bool = True
    half: Literal["first", "second", "even", "odd"] | None = None
    flattened: bool = False
    row_count: int | None = None

    @property
    def per_expert(self) -> bool:
        """Whether each expert has its own tensor."""
        return "{expert}" in self.key

    def get_stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The stored shape of one expert's weight of this shape, or of a weight outside them."""
        shape = shape if self.half is None else (*shape[:-1], 2 * shape[-1])
        return shape[::-1] if self.transposed and len(shape) == 2 else shape

    def get_view(self, tensor: np.ndarray) -> np.ndarray:
        """Returns a writable view in jmoe's layout, given an array of `get_stored_shape`."""
        tensor = tensor.T if self.transposed and tensor.ndim == 2 else tensor
        if self.half is None:
            return tensor
        middle = tensor.shape[-1] // 2
        halves: dict[str, slice] = {"first": slice(middle), "second": slice(middle, None)}
        halves |= {"even": slice(0, None, 2), "odd": slice(1, None, 2)}
        return tensor[..., halves[self.half]]


# For each variable's dotted path, the tensors that may store it. A string is a `TensorSpec`'s key.
TensorNames = dict[str, list[TensorSpec | str]]


def name_mlp(part: str, modules: Iterable[str]) -> TensorNames:
    """The names of an MLP that has a `torch.nn.Linear` for each projection, in any of `modules`."""
    projections = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3")}
    projections["down"] = ("down_proj", "w2")
    return {
        f"{part}.{projection}.{variable}": [
            f"{module}.{name}.{suffix}" for module in modules for name in names
        ]
        for projection, names in projections.items()
        for variable, suffix in (("kernel", "weight"), ("bias", "bias"))
    }


def name_fused_mlp(
    part: str,
    gate_up: str,
    down: str,
    *,
    variable: str = "kernel",
    transposed: bool = True,
    interleaved: bool = False,
) -> TensorNames:
    """The names of an MLP whose gate and up projections are one tensor."""
    gate = TensorSpec(gate_up, transposed, "even" if interleaved else "first")
    return {
        f"{part}.gate.{variable}": [gate],
        f"{part}.up.{variable}": [
            dataclasses.replace(gate, half="odd" if interleaved else "second")
        ],
        f"{part}.down.{variable}": [TensorSpec(down, transposed)],
    }


def merge_names(*tables: TensorNames) -> TensorNames:
    """Returns the alternatives of all `tables` for each variable, in order."""
    paths = dict.fromkeys(path for table in tables for path in table)
    return {path: [name for table in tables for name in table.get(path, [])] for path in paths}


def _in_block(*keys: str) -> list[TensorSpec | str]:
    return ["{block}" + key for key in keys]


# The names whose meaning is the same in all families that use them.
STANDARD_NAMES = merge_names(
    {
        "router.gate.kernel": _in_block(
            "gate.weight",
            "router.weight",
            "router.gate.weight",
            "router.layer.weight",
            "router.classifier.weight",
            "gate.wg.weight",
        ),
        "router.gate.bias": _in_block("router.bias", "router.classifier.bias"),
        "router.balancing_bias": _in_block(
            "gate.e_score_correction_bias",
            "router.e_score_correction_bias",
            "experts.e_score_correction_bias",
            "e_score_correction_bias",
            "gate.expert_bias",
            "expert_bias",
        ),
        "shared.output_gate.kernel": _in_block("shared_expert_gate.weight"),
    },
    name_mlp("experts", ["{block}experts.{expert}"]),
    name_fused_mlp("experts", "{block}experts.gate_up_proj", "{block}experts.down_proj"),
    name_fused_mlp("experts", "{block}input_linear.weight", "{block}output_linear.weight"),
    {"experts.up.kernel": _in_block("experts.up_proj")},
    name_mlp("shared", ["{block}shared_experts", "{block}shared_expert", "{block}shared_mlp"]),
    name_fused_mlp(
        "shared",
        "{block}shared_experts.gate_up_proj.weight",
        "{block}shared_experts.down_proj.weight",
    ),
    name_fused_mlp("shared", "shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"),
)
