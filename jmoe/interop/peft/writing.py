"""Writes the adapters of layers as one PEFT adapter."""

import copy
import os
import shutil
from collections.abc import Mapping

import numpy as np

from jmoe.core.extras import import_extra
from jmoe.interop.checkpoint import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    Checkpoint,
    Source,
    create_directory,
    write_json,
)
from jmoe.interop.huggingface import check_layers, match_block
from jmoe.interop.peft import layouts
from jmoe.interop.peft.config import MODEL_PREFIX, make_adapter_config
from jmoe.interop.peft.layouts import Factors, FusedLayout
from jmoe.modules import LoRAExperts, MoE


def to_peft(
    layers: Mapping[int, MoE], source: Source, destination: Source, *, revision: str | None = None
) -> None:
    """Writes the adapters of the layers' `LoRAExperts`, in float32, for PEFT to load on `source`.

    It writes no other weight, such as a router that was trained. `to_huggingface` does.

    Args:
        layers: for each adapted block, its index and a layer such as `from_huggingface` makes.
        source: the base model's directory, or its name on the Hub.
        destination: a new or empty directory.
        revision: on the Hub, a branch, tag or commit.
    """
    check_layers(layers)
    if not layers:
        raise ValueError("layers is empty. Pass at least one layer, as in {0: moe}.")
    model = Checkpoint(source, revision)
    layout, model_type = layouts.get_fused_layout(model.config), model.config.get("model_type")
    if layout is None or model_type in layouts.UNLOADABLE_TYPES:
        raise ValueError(
            f"jmoe knows no layout that PEFT loads for the experts of model_type={model_type!r}. "
            "Write their merge() with to_huggingface."
        )
    tensors, targets = {}, {}
    for index, moe in layers.items():
        experts = _get_lora_experts(model, index, moe)
        module = f"{layouts.get_layers_path(model.config)}.{index}.{layout.module}"
        updates = _fuse_adapters(experts, layout)
        wrappers = layouts.get_wrapper_paths(module, list(updates))
        for name, factors in updates.items():
            alpha = experts.alpha * (factors.rank // experts.rank)
            targets[f"{module}.{name}"] = factors.rank, int(alpha) if alpha.is_integer() else alpha
            for matrix, tensor in zip("AB", layout.pack(factors), strict=True):
                key = f"{MODEL_PREFIX}{wrappers[name]}.lora_{matrix}.weight"
                tensors[key] = np.ascontiguousarray(tensor)
    model_name = model.source if model.on_hub else os.path.abspath(model.source)
    save_file = import_extra("safetensors.numpy", "hf").save_file
    with create_directory(destination) as directory:
        config, weights = directory / ADAPTER_CONFIG_FILE, directory / ADAPTER_WEIGHTS_FILE
        write_json(config, make_adapter_config(targets, model_name, revision))
        save_file(tensors, weights, {"format": "pt"})
        shutil.copymode(config, weights)  # safetensors ignores the umask, and uses mode 0600.


def _get_lora_experts(model: Checkpoint, index: int, moe: MoE) -> LoRAExperts:
    """Requires adapters on a layer that is otherwise the block of `model`."""
    if not isinstance(moe.experts, LoRAExperts):
        raise TypeError(
            f"layers[{index}] has {type(moe.experts).__name__}, but to_peft needs "
            "jmoe.LoRAExperts. Omit this layer, or write whole weights with to_huggingface."
        )
    unadapted = copy.copy(moe)
    unadapted.experts = moe.experts.base
    match_block(model, index, unadapted)
    return moe.experts


def _fuse_adapters(experts: LoRAExperts, layout: FusedLayout) -> dict[str, Factors]:
    """The update of each of transformers' parameters, by name."""
    factors = {
        name: Factors(
            np.asarray(adapter.lora_a[...], np.float32),
            np.asarray(adapter.lora_b[...], np.float32),
            experts.alpha / experts.rank,
        )
        for name, adapter in experts.get_adapters().items()
    }
    up_name, down_name = layouts.get_parameter_names("gate" in factors)
    up = layout.fuse(factors["gate"], factors["up"]) if "gate" in factors else factors["up"]
    return {up_name: up, down_name: factors["down"]}
