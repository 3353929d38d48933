"""Exchanges adapters with PEFT on tiny random models. It runs only when asked."""

import os
import warnings

import numpy as np
import pytest

if not os.environ.get("JMOE_TRANSFORMERS"):
    pytest.skip(
        "Install torch, transformers and peft, and set JMOE_TRANSFORMERS=1.",
        allow_module_level=True,
    )

import peft
import torch
import transformers
from flax import nnx

import jmoe
from jmoe.interop import from_huggingface, load_peft, to_peft
from jmoe.interop.families.table import UNSUPPORTED_FAMILIES
from jmoe.interop.peft.layouts import UNLOADABLE_TYPES
from tests.interop import peft_models
from tests.interop import transformers_models as models
from tests.interop.blocks import assert_matches_recording

MODEL_TYPES = [name for name in models.list_moe_model_types() if name not in UNSUPPORTED_FAMILIES]
MAIN_TYPES = ["granitemoe", "qwen3_moe", "olmoe", "mixtral", "gpt_oss"]


def make_adapted_layer(source, index):
    moe, random = from_huggingface(source, index), np.random.default_rng(0)
    moe.experts = jmoe.LoRAExperts(moe.experts, 2, alpha=3, rngs=nnx.Rngs(0))
    for adapter in moe.experts.get_adapters().values():
        adapter.lora_b[...] = np.float32(random.normal(0, 0.3, adapter.lora_b.shape))
    return moe


def assert_loads(source, index, adapter, case):
    moe = from_huggingface(source, index)
    load_peft({index: moe}, source, adapter)
    assert_matches_recording(moe, case)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_peft_loads_what_is_written(model_type, tmp_path):
    source, adapter = tmp_path / "source", tmp_path / "adapter"
    model, index = peft_models.save_model(model_type, source)
    if isinstance(from_huggingface(source, index).experts, jmoe.Experts):
        pytest.skip("LoRAExperts cannot wrap this family's experts.")
    moe = make_adapted_layer(source, index)
    if model_type in ("dbrx", "jetmoe", "switch_transformers", *UNLOADABLE_TYPES):
        with pytest.raises(ValueError, match="knows no layout that PEFT loads"):
            to_peft({index: moe}, source, adapter)
        return
    to_peft({index: moe}, source, adapter)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(model, adapter)
    assert_matches_recording(moe, peft_models.record_merged_block(adapted, index))


@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_transformers_loads_the_adapter_directory(model_type, tmp_path):
    source, adapter = tmp_path / "source", tmp_path / "adapter"
    _, index = peft_models.save_model(model_type, source)
    moe = make_adapted_layer(source, index)
    to_peft({index: moe}, source, adapter)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        adapter, dtype=torch.float32, experts_implementation="eager"
    )
    assert_matches_recording(moe, models.record_block(models.list_moe_layers(model)[index]))


@pytest.mark.parametrize(
    "options",
    [
        peft_models.FUSED,
        peft_models.FUSED | peft_models.PATTERNS | {"use_rslora": True},
        peft_models.FUSED | {"target_parameters": ["gate_up_proj"]},
        peft_models.FUSED | {"target_parameters": ["down_proj"]},
    ],
    ids=["plain", "patterns", "gate_up", "down"],
)
@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_a_fused_adapter_loads(model_type, options, tmp_path):
    source, adapter = tmp_path / "source", tmp_path / "adapter"
    model, index = peft_models.save_model(model_type, source)
    assert_loads(source, index, adapter, peft_models.save_adapter(model, index, options, adapter))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "olmoe", "mixtral"])
def test_an_adapter_with_a_module_for_each_expert_loads(model_type, tmp_path):
    source, adapter = tmp_path / "source", tmp_path / "adapter"
    model, index = peft_models.save_model(model_type, source)
    case = peft_models.save_per_expert_adapter(model, index, source, adapter)
    assert_loads(source, index, adapter, case)
