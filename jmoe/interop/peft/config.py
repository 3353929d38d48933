"""Reads and writes `adapter_config.json`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jmoe.core import validation
from jmoe.interop.checkpoint import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Checkpoint

MODEL_PREFIX = "base_model.model."  # A tensor's name is this and its path in the model.

# Options that are read, that only select modules or add tensors, or that do not affect inference.
_ACCEPTED_OPTIONS = """r lora_alpha rank_pattern alpha_pattern use_rslora target_parameters
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
    trainable_token_indices ensure_weight_tying peft_type init_lora_weights eva_config lora_dropout
    fan_in_fan_out task_type auto_mapping peft_version base_model_name_or_path revision
    inference_mode runtime_config megatron_core qalora_group_size"""
# The others, such as PiSSA, also change the base model's weights.
_ACCEPTED_INITIALIZERS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterCheckpoint(Checkpoint):
    """The files of an adapter."""

    config_file = ADAPTER_CONFIG_FILE
    weights_files = (ADAPTER_WEIGHTS_FILE,)


class AdapterConfig:
    """The options of a plain or rank-stabilized LoRA adapter. Any other variant raises."""

    def __init__(self, checkpoint: AdapterCheckpoint):
        self._values = values = checkpoint.config
        self._name = f"{checkpoint.source}/{ADAPTER_CONFIG_FILE}"
        unsupported = [k for k, v in values.items() if v and k not in _ACCEPTED_OPTIONS.split()]
        if values.get("peft_type") != "LORA":
            unsupported.insert(0, "peft_type")
        if values.get("init_lora_weights", True) not in _ACCEPTED_INITIALIZERS:
            unsupported.append("init_lora_weights")
        if unsupported:
            raise ValueError(
                f"{self._name} has {unsupported[0]}={values.get(unsupported[0])!r}, but jmoe reads "
                "only plain and rank-stabilized LoRA. Merge it with PEFT's merge_and_unload, and "
                "load the result with from_huggingface."
            )

    def targets_parameter(self, path: str) -> bool:
        """Whether `target_parameters` selects the parameter at `path` in the model."""
        targets = self._values.get("target_parameters") or ()
        return any(f".{path}".endswith(f".{target}") for target in targets)

    def get_rank(self, path: str) -> int:
        """The rank for the module or parameter at `path`."""
        rank = self._get_value("r", "rank_pattern", path)
        validation.check_size(f"r in {self._name}", rank)
        return rank

    def get_scale(self, path: str) -> float:
        """The factor of `lora_B @ lora_A` for the module or parameter at `path`."""
        alpha, rank = self._get_value("lora_alpha", "alpha_pattern", path), self.get_rank(path)
        validation.check_positive(**{f"lora_alpha in {self._name}": alpha})
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def _get_value(self, option: str, patterns_option: str, path: str) -> Any:
        for pattern, value in (self._values.get(patterns_option) or {}).items():
            if re.fullmatch(rf"(.*\.)?(?:{pattern})", path):
                return value
        return self._values.get(option, 8)  # PEFT's default for both.


def make_adapter_config(
    targets: Mapping[str, tuple[int, float]], model_name: str, revision: str | None
) -> dict[str, Any]:
    """Returns the config for `targets`, which gives the rank and alpha of each parameter's path."""
    rank, alpha = min(targets.values())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_name,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [],
        "target_parameters": list(targets),
        "rank_pattern": {re.escape(p): r for p, (r, _) in targets.items() if r != rank},
        "alpha_pattern": {re.escape(p): a for p, (_, a) in targets.items() if a != alpha},
    }
