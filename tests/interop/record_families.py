"""Records tests/reference/families, with one case for each distinct behaviour or layout.

It needs torch and transformers. Run it as `python -m tests.interop.record_families`.
"""

import json
import tempfile

import numpy as np
from safetensors.numpy import load_file, save_file

from jmoe.interop import ModelConfig, from_huggingface
from jmoe.interop.checkpoint import WEIGHTS_FILE, Checkpoint
from jmoe.interop.families.registry import describe_layer
from jmoe.interop.tensors import BlockTensors
from tests.interop import transformers_models as models
from tests.interop.blocks import RECORDINGS_DIRECTORY

PUBLISHED_LAYOUT = """aria dbrx deepseek_v2 deepseek_v4 ergo ernie4_5_vl_moe gemma4 inkling2_text
    inkling_mm_model jetmoe kolibri1 llama4 muse_spark nemotron_h qwen3_vl_moe step3p7 zaya"""
FUSED_LAYOUT = """axk1 cohere2_moe granitemoehybrid laguna longcat_flash minimax_m3_vl phimoe
    qwen3_5_moe"""
CHANGED_FIELDS = {
    "deepseek_v2": models.change_options,
    "phimoe": models.change_options,
    "qwen3_5_moe": models.remove_shared_experts,
}


def record_case(model_type, is_original):
    model = models.make_model(model_type, CHANGED_FIELDS.get(model_type, models.keep_options))
    layers = models.list_moe_layers(model)
    index = min(layers) if model_type == "deepseek_v4" else max(layers)  # Its first layers hash.
    models.randomize_layer(layers[index])
    case = models.record_block(layers[index])
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory, save_original_format=is_original)
        checkpoint, tensors = Checkpoint(directory), load_file(f"{directory}/{WEIGHTS_FILE}")
        block = BlockTensors(
            checkpoint, describe_layer(ModelConfig(checkpoint.config, "", index)), index
        )
        weights = block.find_weights(from_huggingface(directory, index))
    keys = {key for weight in weights.values() for key in weight.keys}
    prefix = min(keys).partition(f".{index}.")[0] + f".{index}."
    keys |= {key for key in tensors if key.startswith(prefix) and "shared_expert" in key}
    arrays = {key: tensors[key] for key in keys} | {name: case.pop(name) for name in ("x", "dy")}
    arrays = {k: v.astype(np.float16) if v.dtype.kind == "f" else v for k, v in arrays.items()}
    config = {k: v for k, v in checkpoint.config.items() if "vision" not in k and "audio" not in k}
    metadata = {"config": json.dumps(config, separators=",:"), "layer": str(index)}
    save_file(arrays | case, RECORDINGS_DIRECTORY / f"{model_type}.safetensors", metadata)


if __name__ == "__main__":
    RECORDINGS_DIRECTORY.mkdir(exist_ok=True)
    for name in PUBLISHED_LAYOUT.split() + FUSED_LAYOUT.split():
        record_case(name, is_original=name in PUBLISHED_LAYOUT.split())
