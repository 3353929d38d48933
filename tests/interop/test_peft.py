"""Reads adapters that PEFT recorded, and writes them back."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jmoe
from jmoe.interop import from_huggingface, load_peft, to_huggingface, to_peft
from jmoe.interop.checkpoint import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    WEIGHTS_FILE,
)
from tests.interop.blocks import PEFT_RECORDINGS_DIRECTORY, assert_matches_recording
from tests.oracle import assert_close
from tests.parallel.meshes import make_test_mesh, needs_8_devices

CASE_NAMES = sorted(path.stem for path in PEFT_RECORDINGS_DIRECTORY.glob("*.safetensors"))
LAYER = 3


def save_case(directory, name, change_tensors=dict, **options):
    """Writes a recording's model and adapter to one directory, with other adapter `options`."""
    path = PEFT_RECORDINGS_DIRECTORY / f"{name}.safetensors"
    case, metadata = load_file(path), safe_open(path, "numpy").metadata()
    adapter = {key: case.pop(key) for key in list(case) if ".lora_" in key}
    weights = {key: value.astype(np.float32) for key, value in case.items() if "." in key}
    save_file(weights, directory / WEIGHTS_FILE)
    save_file(change_tensors(adapter), directory / ADAPTER_WEIGHTS_FILE)
    (directory / CONFIG_FILE).write_text(metadata[CONFIG_FILE])
    config = json.loads(metadata[ADAPTER_CONFIG_FILE]) | options
    (directory / ADAPTER_CONFIG_FILE).write_text(json.dumps(config))
    return case


def load_layer(source, adapter=None, **options):
    moe = from_huggingface(source, LAYER)
    load_peft({LAYER: moe}, source, adapter or source, **options)
    return moe


def get_updates(moe):
    scale = moe.experts.alpha / moe.experts.rank
    return {
        name: scale * np.asarray(adapter.lora_a[...]) @ np.asarray(adapter.lora_b[...])
        for name, adapter in moe.experts.get_adapters().items()
    }


@pytest.mark.parametrize("name", CASE_NAMES)
def test_matches_peft_and_writes_back(name, tmp_path):
    case = save_case(tmp_path, name)
    moe = load_layer(tmp_path)
    assert_matches_recording(moe, case)
    to_peft({LAYER: moe}, tmp_path, tmp_path / "copy")
    reloaded = load_layer(tmp_path, tmp_path / "copy")
    assert_close(get_updates(reloaded), get_updates(moe))
    if name == "granitemoe":  # The others' ranks or layouts change.
        actual, expected = (
            load_file(d / ADAPTER_WEIGHTS_FILE) for d in (tmp_path / "copy", tmp_path)
        )
        assert_close(actual, expected, 0)


def test_a_new_adapter_keeps_its_rank_alpha_and_bits(tmp_path):
    save_case(tmp_path, "gpt_oss")
    moe = from_huggingface(tmp_path, LAYER)
    moe.experts = jmoe.LoRAExperts(moe.experts, 2, alpha=0.7, rngs=nnx.Rngs(0))
    to_peft({LAYER: moe}, tmp_path, tmp_path / "copy")
    reloaded = load_layer(tmp_path, tmp_path / "copy")
    assert (reloaded.experts.rank, reloaded.experts.alpha) == (2, 0.7)
    assert_close(jax.tree.leaves(reloaded), jax.tree.leaves(moe), 0)


def test_per_expert_modules_may_be_missing_or_have_their_own_alpha(tmp_path):
    def remove_some(tensors):
        return {k: v for k, v in tensors.items() if ".w3." not in k and ".experts.5." not in k}

    save_case(tmp_path, "mixtral")
    expected = get_updates(load_layer(tmp_path))
    save_case(tmp_path, "mixtral", remove_some, alpha_pattern={r"experts\.1\.w2": 6})
    expected["up"] *= 0
    expected["gate"][5] = expected["down"][5] = 0
    expected["down"][1] *= 2
    assert_close(get_updates(load_layer(tmp_path)), expected)


@needs_8_devices
def test_adapters_load_sharded(tmp_path):
    save_case(tmp_path, "granitemoe")
    with jax.set_mesh(make_test_mesh(expert=4, tensor=2)):
        moe = load_layer(tmp_path)
    assert moe.experts.up.lora_b.addressable_shards[0].data.shape == (2, 2, 2)
    assert_close(get_updates(moe), get_updates(load_layer(tmp_path)), 0)


@pytest.mark.parametrize(
    "option",
    [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}, {"new_option": 1}],
    ids=str,
)
def test_other_variants_are_refused_by_name(option, tmp_path):
    save_case(tmp_path, "granitemoe", **option)
    with pytest.raises(ValueError, match=f"has {next(iter(option))}="):
        load_layer(tmp_path)


def test_no_tensor_is_skipped_unless_it_is_ignored(tmp_path):
    key = f"base_model.model.model.layers.{LAYER}.self_attn.q_proj.lora_A.weight"
    save_case(tmp_path, "granitemoe", lambda tensors: tensors | {key: np.ones(2, np.float32)})
    moe = from_huggingface(tmp_path, LAYER)
    with pytest.raises(ValueError, match=f"has the tensor {key}"):
        load_peft({LAYER: moe}, tmp_path, tmp_path)
    assert isinstance(moe.experts, jmoe.GatedMLPExperts)
    assert isinstance(load_layer(tmp_path, ignore="self_attn").experts, jmoe.LoRAExperts)
    with pytest.raises(ValueError, match=r"no adapters for the experts of layers \[0\]"):
        load_peft({0: moe}, tmp_path, tmp_path, ignore="self_attn")
    save_case(tmp_path, "granitemoe", r=4)
    with pytest.raises(ValueError, match=r"but adapter_config.json implies \(32, 4\)"):
        load_layer(tmp_path)


def test_writers_refuse_a_layer_that_they_cannot_represent(tmp_path):
    save_case(tmp_path, "granitemoe")
    moe, destination = load_layer(tmp_path), tmp_path / "copy"
    with pytest.raises(TypeError, match=r"merge\(\) first, or write them with to_peft"):
        to_huggingface({LAYER: moe}, tmp_path, destination)
    with pytest.raises(TypeError, match=r"to_peft needs jmoe\.LoRAExperts"):
        to_peft({LAYER: from_huggingface(tmp_path, LAYER)}, tmp_path, destination)
    with pytest.raises(FileExistsError):
        to_peft({LAYER: moe}, tmp_path, tmp_path)
    moe.router.top_k = 1
    with pytest.raises(ValueError, match=r"router\.top_k = 1"):
        to_peft({LAYER: moe}, tmp_path, destination)
    assert not destination.exists()
