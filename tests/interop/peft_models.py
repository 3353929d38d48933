"""Adds random PEFT adapters to tiny models, and records tests/reference/peft.

It needs torch, transformers and PEFT. Run it as `python -m tests.interop.peft_models`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
from safetensors.numpy import load_file, save_file

from jmoe.interop.checkpoint import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    WEIGHTS_FILE,
)
from tests.interop import transformers_models as models
from tests.interop.blocks import PEFT_RECORDINGS_DIRECTORY

FUSED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 7}}
RECORDED_CASES = {
    "granitemoe": FUSED,
    "gpt_oss": FUSED | PATTERNS | {"use_rslora": True},
    "qwen3_moe": {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    "llama4_text": FUSED,
}


def save_model(model_type, directory):
    """Returns the model with a random last MoE block, and that block's index."""
    model = models.make_model(model_type)
    layers = models.list_moe_layers(model)
    models.randomize_layer(layers[max(layers)])
    model.save_pretrained(directory)
    return model, max(layers)


def record_merged_block(adapted, index):
    return models.record_block(models.list_moe_layers(adapted.merge_and_unload())[index])


def save_adapter(model, index, options, directory):
    """Saves a random adapter, and returns the recording of the block with it."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn(parameter.shape) * 0.3).half().float()
    adapted.save_pretrained(directory)
    return record_merged_block(adapted, index)


def save_per_expert_adapter(model, index, source, directory):
    """Writes an adapter as PEFT did on transformers 4, and returns today's recording with it."""
    random, tensors = np.random.default_rng(0), {}
    for key, weight in load_file(source / WEIGHTS_FILE).items():
        if ".experts." in key:
            module = f"base_model.model.{key.removesuffix('.weight')}"
            for matrix, shape in ("A", (2, weight.shape[1])), ("B", (len(weight), 2)):
                values = random.normal(0, 0.3, shape).astype(np.float16)
                tensors[f"{module}.lora_{matrix}.weight"] = values.astype(np.float32)
    names = sorted({key.split(".")[-3] for key in tensors})
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=names).save_pretrained(directory)
    save_file(tensors, directory / ADAPTER_WEIGHTS_FILE)
    return record_merged_block(peft.PeftModel.from_pretrained(model, directory), index)


def record_case(model_type, options):
    with tempfile.TemporaryDirectory() as directory:
        source, adapter = Path(directory, "source"), Path(directory, "adapter")
        model, index = save_model(model_type, source)
        if options is None:
            case = save_per_expert_adapter(model, index, source, adapter)
        else:
            case = save_adapter(model, index, options, adapter)
        tensors = load_file(source / WEIGHTS_FILE) | load_file(adapter / ADAPTER_WEIGHTS_FILE)
        paths = source / CONFIG_FILE, adapter / ADAPTER_CONFIG_FILE
        configs = {path.name: json.loads(path.read_text()) for path in paths}
    arrays = {
        key: tensor.astype(np.float16)
        for key, tensor in tensors.items()
        if f".layers.{index}." in key and "attn" not in key and "norm" not in key
    }
    metadata = {name: json.dumps(config, separators=",:") for name, config in configs.items()}
    path = PEFT_RECORDINGS_DIRECTORY / f"{model_type}.safetensors"
    save_file(arrays | case, path, metadata | {"layer": str(index)})


if __name__ == "__main__":
    PEFT_RECORDINGS_DIRECTORY.mkdir(exist_ok=True)
    for name, lora_options in (RECORDED_CASES | {"mixtral": None}).items():
        record_case(name, lora_options)
