"""The fused expert parameters of transformers, and how PEFT stores an adapter for one.

These names are those of a loaded model, which often differ from its checkpoint's.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jmoe.interop.families.table import FAMILIES


class Factors(NamedTuple):
    """An update `scale * a @ b` for each expert, with `a [E, I, R]` and `b [E, R, O]`."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-1]


@dataclasses.dataclass(frozen=True)
class FusedLayout:
    """Describes the module that holds a layer's experts.

    Attributes:
        module: its path within the transformer block.
        is_interleaved: whether the outputs of `gate_up_proj` alternate between gate and up.
        is_swapped: whether PEFT takes a parameter's inputs for its outputs.
    """

    module: str = "mlp.experts"
    is_interleaved: bool = False
    is_swapped: bool = False

    def get_tensor_shapes(
        self, shape: tuple[int, int, int], rank: int
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of `lora_A` and `lora_B` for kernels `[E, I, O]`."""
        num_experts, d_in, d_out = shape
        d_in, d_out = (d_out, d_in) if self.is_swapped else (d_in, d_out)
        return (num_experts * rank, d_in), (d_out, rank * num_experts)

    def pack(self, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
        """Returns `lora_A [E * R, I]` and `lora_B [O, R * E]`."""
        a, b = (factors.b.mT, factors.a.mT) if self.is_swapped else factors[:2]
        return a.mT.reshape(-1, a.shape[1]), b.T.reshape(b.shape[2], -1)

    def unpack(self, lora_a: np.ndarray, lora_b: np.ndarray, rank: int, scale: float) -> Factors:
        """The inverse of `pack`."""
        a, b = lora_a.reshape(-1, rank, lora_a.shape[1]).mT, lora_b.reshape(len(lora_b), rank, -1).T
        return Factors(b.mT, a.mT, scale) if self.is_swapped else Factors(a, b, scale)

    def fuse(self, gate: Factors, up: Factors) -> Factors:
        """One update for both. Unless they share `a`, it has twice the rank, in diagonal blocks."""
        if np.array_equal(gate.a, up.a):
            a, halves = gate.a, [gate.b, up.b]
        else:
            a, zeros = np.concatenate([gate.a, up.a], -1), np.zeros_like(up.b)
            halves = [np.concatenate([gate.b, zeros], 1), np.concatenate([zeros, up.b], 1)]
        b = np.stack(halves, -1 if self.is_interleaved else -2)
        return Factors(a, b.reshape(*b.shape[:2], -1), up.scale)

    def split(self, fused: Factors, down_rank: int | None) -> tuple[Factors, Factors]:
        """The inverse of `fuse`. A new adapter's zeros are blocks only at twice `down_rank`."""
        a, b, scale = fused
        gate_b, up_b = (b[..., ::2], b[..., 1::2]) if self.is_interleaved else np.split(b, 2, -1)
        rank = down_rank or 0
        if fused.rank == 2 * rank and not (gate_b[:, rank:].any() or up_b[:, :rank].any()):
            gate = Factors(a[..., :rank], gate_b[:, :rank], scale)
            return gate, Factors(a[..., rank:], up_b[:, rank:], scale)
        return Factors(a, gate_b, scale), Factors(a, up_b, scale)


_GRANITE_TYPES = "granitemoe granitemoe_swa granitemoehybrid granitemoeshared"
# The families that differ from the default. None is for experts that are not fused in one module.
_TABLE: dict[str, FusedLayout | None] = {
    "dbrx jetmoe switch_transformers": None,
    "ernie4_5_vl_moe ernie4_5_vl_moe_text": FusedLayout("mlp.text_moe.experts"),
    "gemma4 gemma4_text": FusedLayout("experts"),
    "gpt_oss": FusedLayout(is_interleaved=True),
    _GRANITE_TYPES: FusedLayout("block_sparse_moe.experts"),
    "jamba lfm2_moe": FusedLayout("feed_forward.experts"),
    "llama4 llama4_text": FusedLayout("feed_forward.experts", is_swapped=True),
    "nemotron_h": FusedLayout("mixer.experts"),
}
_LAYOUTS = {name: layout for names, layout in _TABLE.items() for name in names.split()}
# PEFT 0.22 renames these families' tensors twice, and so loads none of them, with only a warning.
UNLOADABLE_TYPES = ("deepseek_ocr2", "mistral_large4", "unlimited_ocr")
_MULTIMODAL_LAYERS = {
    "llama4": "language_model.model.layers",
    "qwen3_omni_moe": "thinker.model.language_model.layers",
}


def get_fused_layout(config: Mapping[str, Any]) -> FusedLayout | None:
    """The layout for a model's `config.json`, or None if it is not known to have one."""
    model_type = config.get("model_type", "")
    return _LAYOUTS.get(model_type, FusedLayout() if model_type in FAMILIES else None)


def get_layers_path(config: Mapping[str, Any]) -> str:
    """The path of the transformer blocks, in the model class that saved `config`."""
    default = "model.language_model.layers" if "text_config" in config else "model.layers"
    return _MULTIMODAL_LAYERS.get(config["model_type"], default)


def get_parameter_names(is_gated: bool) -> tuple[str, str]:
    """The module's two parameters, in the order of their definition."""
    return "gate_up_proj" if is_gated else "up_proj", "down_proj"


def get_wrapper_paths(module_path: str, parameter_names: list[str]) -> dict[str, str]:
    """Each targeted parameter's wrapper. PEFT nests them, with the last one outermost."""
    return {
        name: module_path + ".base_layer" * depth
        for depth, name in enumerate(reversed(parameter_names))
    }
