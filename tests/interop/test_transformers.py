"""Compares a tiny random model of every MoE family with transformers. It runs only when asked."""

import copy
import json
import os

import pytest

if not os.environ.get("JMOE_TRANSFORMERS"):
    pytest.skip(
        "Install torch and transformers, and set JMOE_TRANSFORMERS=1.", allow_module_level=True
    )

import transformers

from jmoe.interop import ModelConfig, from_huggingface, to_huggingface
from jmoe.interop.checkpoint import WEIGHTS_FILE
from jmoe.interop.families.registry import describe_layer
from jmoe.interop.families.table import FAMILIES, UNSUPPORTED_FAMILIES
from tests.interop import transformers_models as models
from tests.interop.blocks import assert_matches_recording

MODEL_TYPES = models.list_moe_model_types()
SUPPORTED_TYPES = [name for name in MODEL_TYPES if name not in UNSUPPORTED_FAMILIES]


def compare_with_transformers(model, directory):
    layers = models.list_moe_layers(model)
    # In these families the first MoE layer differs in kind from the last.
    differs = model.config.model_type in ("deepseek_v4", "zaya")
    cases = {}
    for index in [min(layers), max(layers)] if differs else [max(layers)]:
        models.randomize_layer(layers[index])
        cases[index] = models.record_block(layers[index])
    for is_original in (True, False):
        source, copy_directory = (directory / f"{name}_{is_original}" for name in ("in", "out"))
        model.save_pretrained(source, save_original_format=is_original)
        loaded = {index: from_huggingface(source, index) for index in cases}
        for index, case in cases.items():
            assert_matches_recording(loaded[index], case)
        to_huggingface(loaded, source, copy_directory)
        assert (copy_directory / WEIGHTS_FILE).read_bytes() == (source / WEIGHTS_FILE).read_bytes()


def test_every_family_is_loaded_or_listed():
    assert len(MODEL_TYPES) > 90
    assert not set(MODEL_TYPES) - FAMILIES.keys() - UNSUPPORTED_FAMILIES.keys()


@pytest.mark.parametrize("change_fields", [models.keep_options, models.change_options])
@pytest.mark.parametrize("model_type", SUPPORTED_TYPES)
def test_matches_transformers(model_type, change_fields, tmp_path):
    compare_with_transformers(models.make_model(model_type, change_fields), tmp_path)


@pytest.mark.parametrize(
    "model_type",
    ["cohere2_moe", "deepseek_v3", "granitemoehybrid", "hy_v3", "qwen2_moe", "step3p7"],
)
def test_shared_experts_of_width_zero(model_type, tmp_path):
    compare_with_transformers(models.make_model(model_type, models.remove_shared_experts), tmp_path)


@pytest.mark.parametrize("model_type", SUPPORTED_TYPES)
def test_a_missing_field_is_refused_or_has_the_default_of_transformers(model_type):
    config = models.make_config(model_type)
    values = json.loads(config.to_json_string(use_diff=False))
    default_config = transformers.CONFIG_MAPPING[model_type]()
    defaults = ModelConfig(json.loads(default_config.to_json_string(use_diff=False)), "", 0).values

    def describe(name, *value):
        changed = ModelConfig(copy.deepcopy(values), "config.json", models.LAYER_COUNT - 1)
        del changed.values[name]
        changed.values.update({name: value[0]} if value else {})
        try:
            return describe_layer(changed)
        except ValueError:
            return None

    for name in ModelConfig(values, "", 0).values.keys() & defaults.keys():
        if (actual := describe(name)) and (expected := describe(name, defaults[name])):
            assert repr(actual) == repr(expected), name
