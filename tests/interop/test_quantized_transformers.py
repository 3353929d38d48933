"""Loads the checkpoints of `FrozenExperts` with transformers. It runs only when asked."""

import os

import numpy as np
import pytest

if not os.environ.get("JMOE_TRANSFORMERS"):
    pytest.skip(
        "Install torch, transformers and compressed-tensors, and set JMOE_TRANSFORMERS=1.",
        allow_module_level=True,
    )

import torch
import transformers

import jmoe
from jmoe.interop import from_huggingface, to_huggingface


def write_checkpoints(model_type, weight_format, tmp_path):
    """Writes one quantized model to the directories `packed` and `dense`."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2, "vocab_size": 16, "head_dim": 8}
    model_class = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    source = tmp_path / "source"
    model_class.from_config(config).bfloat16().save_pretrained(source)

    # With compressed-tensors, transformers requires that every MoE layer is quantized.
    indices = [1] if weight_format in ("fp8", "block_fp8", "mxfp4") else [0, 1]
    layers = {index: from_huggingface(source, index) for index in indices}
    for moe in layers.values():
        moe.experts = jmoe.FrozenExperts(moe.experts, format=weight_format)
    to_huggingface(layers, source, tmp_path / "packed")
    for moe in layers.values():
        moe.experts = moe.experts.dequantize()
    to_huggingface(layers, source, tmp_path / "dense")


def compute_logits(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    return model(torch.arange(8)[None]).logits.detach().float().numpy()


@pytest.mark.parametrize(
    ("model_type", "weight_format"),
    [
        *(("qwen3_moe", name) for name in ("fp8", "block_fp8", "mxfp4", "int4")),
        ("mixtral", "block_fp8"),
        ("mixtral", "int4"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_transformers_computes_with_the_quantized_values(model_type, weight_format, tmp_path):
    write_checkpoints(model_type, weight_format, tmp_path)
    np.testing.assert_array_equal(
        compute_logits(tmp_path / "packed"), compute_logits(tmp_path / "dense")
    )


@pytest.mark.parametrize("weight_format", ["nvfp4", jmoe.WeightFormat("int4", symmetric=False)])
def test_transformers_raises_for_the_formats_that_it_cannot_load(weight_format, tmp_path):
    write_checkpoints("qwen3_moe", weight_format, tmp_path)
    with pytest.raises(RuntimeError, match="report"):
        compute_logits(tmp_path / "packed")
