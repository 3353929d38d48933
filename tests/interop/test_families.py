"""Loads recorded blocks of the families, and checks the registry and the errors of bad configs."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jmoe
from jmoe.interop import LayerSpec, TensorSpec, from_huggingface, register_family, to_huggingface
from jmoe.interop.checkpoint import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from jmoe.interop.config import ModelConfig
from jmoe.interop.families import registry
from jmoe.interop.families.table import FAMILIES, UNSUPPORTED_FAMILIES
from tests.interop.blocks import RECORDINGS_DIRECTORY, assert_matches_recording

CASE_NAMES = sorted(path.stem for path in RECORDINGS_DIRECTORY.glob("*.safetensors"))


def save_case(directory, name, change_tensors=dict, **fields):
    """Writes a recording as a checkpoint, with other config `fields`. Returns it and its layer."""
    path = RECORDINGS_DIRECTORY / f"{name}.safetensors"
    case, metadata = load_file(path), safe_open(path, "numpy").metadata()
    tensors = {
        key: value.astype(np.float32) if value.dtype == np.float16 else value
        for key, value in case.items()
        if "." in key
    }
    config = json.loads(metadata["config"])
    config.get("text_config", config).update(fields)
    directory.mkdir(exist_ok=True)
    (directory / CONFIG_FILE).write_text(json.dumps(config))
    save_file(change_tensors(tensors), directory / WEIGHTS_FILE)
    return case, int(metadata["layer"])


def zero_tensors(tensors):
    return {key: np.zeros_like(value) for key, value in tensors.items()}


@pytest.mark.parametrize("name", CASE_NAMES)
def test_matches_transformers_and_writes_back(name, tmp_path):
    case, layer = save_case(tmp_path / "source", name)
    moe = from_huggingface(tmp_path / "source", layer)
    assert_matches_recording(moe, case)
    save_case(tmp_path / "zeros", name, zero_tensors)
    to_huggingface({layer: moe}, tmp_path / "zeros", tmp_path / "copy")
    actual, expected = (load_file(tmp_path / part / WEIGHTS_FILE) for part in ("copy", "source"))
    for key, value in expected.items():
        if "moe_statics" in key:  # Its second row is the image tokens'.
            value[1:] = 0
        if name != "qwen3_5_moe" or "shared_expert_gate" not in key:  # It gates no expert.
            np.testing.assert_array_equal(actual[key], value, key, strict=True)


def test_experts_of_qwen3_vl_load_in_either_orientation(tmp_path):
    def transpose(tensors):
        return {key: v.mT.copy() if v.ndim == 3 else v for key, v in tensors.items()}

    case, layer = save_case(tmp_path, "qwen3_vl_moe", transpose)
    assert_matches_recording(from_huggingface(tmp_path, layer), case)


def test_kimi_k3_matches_its_formula(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"gate.weight": (2, 8), "gate.e_score_correction_bias": (2,)}
    shapes |= {"routed_expert_down_proj.weight": (4, 8), "routed_expert_up_proj.weight": (8, 4)}
    shapes["routed_expert_norm.weight"] = (4,)
    mlps = [[f"experts.{expert}.{name}.weight" for name in ("w1", "w3", "w2")] for expert in (0, 1)]
    mlps.append([f"shared_experts.{name}_proj.weight" for name in ("gate", "up", "down")])
    for names, width in zip(mlps, (4, 4, 8), strict=True):
        shapes |= dict(zip(names, [(6, width), (6, width), (width, 6)], strict=True))
    tensors = {key: random.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    prefix = "language_model.model.layers.1.block_sparse_moe."
    save_file({prefix + key: value for key, value in tensors.items()}, tmp_path / WEIGHTS_FILE)
    config = {"model_type": "kimi_linear", "hidden_size": 8, "moe_intermediate_size": 6}
    config |= {"num_experts": 2, "num_experts_per_token": 2, "num_shared_experts": 1}
    config |= {"hidden_act": "situ", "activation_situ_beta": 2, "activation_situ_linear_beta": 3}
    config |= {"routed_expert_hidden_size": 4, "latent_moe_use_norm": True, "rms_norm_eps": 0.5}
    config["routed_scaling_factor"] = 1.0
    (tmp_path / CONFIG_FILE).write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": config})
    )

    def apply_mlp(names, x):
        gate, up = (x @ tensors[name].T for name in names[:2])
        hidden = 2 * np.tanh(gate / 2) / (1 + np.exp(-gate)) * 3 * np.tanh(up / 3)
        return hidden @ tensors[names[2]].T

    x = random.normal(size=(5, 8))
    scores = 1 / (1 + np.exp(-x @ tensors["gate.weight"].T))
    latent = x @ tensors["routed_expert_down_proj.weight"].T
    y = sum(scores[:, [e]] * apply_mlp(mlps[e], latent) for e in (0, 1)) / scores.sum(1)[:, None]
    y *= tensors["routed_expert_norm.weight"] / np.sqrt(np.mean(y**2, 1, keepdims=True) + 0.5)
    expected = y @ tensors["routed_expert_up_proj.weight"].T + apply_mlp(mlps[2], x)
    actual, _ = from_huggingface(tmp_path, 1)(x.astype(np.float32))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_shared_experts_that_the_config_denies_are_refused(tmp_path):
    _, layer = save_case(tmp_path, "granitemoehybrid", shared_intermediate_size=0)
    with pytest.raises(ValueError, match=r"shared_mlp\.input_linear\.weight, which"):
        from_huggingface(tmp_path, layer)


def test_writing_refuses_another_kind_of_router(tmp_path):
    _, layer = save_case(tmp_path, "phimoe")
    moe = from_huggingface(tmp_path, layer)
    moe.router = jmoe.Router(16, 8, gate=moe.router.gate, normalize="always")
    with pytest.raises(ValueError, match="Router, but the checkpoint has SparseMixerRouter"):
        to_huggingface({layer: moe}, tmp_path, tmp_path / "copy")


def test_register_family(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(FAMILIES))

    def rename_router(tensors):
        return {
            key.replace("gate.weight", "chooser"): v.T.copy() if "gate.weight" in key else v
            for key, v in tensors.items()
        }

    def describe(config):
        gate = TensorSpec("mlp.chooser", transposed=False)
        return LayerSpec.from_config(config, tensors={"router.gate.kernel": [gate]})

    register_family("mine", describe)
    register_family("also_mine", "mine")
    case, layer = save_case(tmp_path, "qwen3_vl_moe", rename_router, model_type="also_mine")
    assert_matches_recording(from_huggingface(tmp_path, layer), case)
    with pytest.raises(ValueError, match="family must be one of"):
        register_family("mine", "llama")
    register_family("also_mine", lambda config: None)
    with pytest.raises(TypeError, match=r"must return a jmoe\.interop\.LayerSpec"):
        from_huggingface(tmp_path, layer)


def test_a_family_of_the_outer_config_precedes_a_built_in_text_model(monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(FAMILIES))
    register_family("mine", lambda config: LayerSpec.from_config(config, scale=7.0))
    values = {"model_type": "qwen3_moe", "hidden_size": 4, "moe_intermediate_size": 4}
    values |= {"num_experts": 2, "num_experts_per_tok": 1}
    config = ModelConfig({"model_type": "mine", "text_config": values}, CONFIG_FILE, 0)
    assert registry.describe_layer(config).scale == 7


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("axk1", {"norm_topk_prob": "false"}, 'has norm_topk_prob="false", but jmoe needs true'),
        ("axk1", {"hidden_size": "16"}, 'has hidden_size="16"'),
        ("axk1", {"hidden_size": None}, "lacks a value for hidden_size"),
        ("axk1", {"num_experts_per_tok": True}, "has num_experts_per_tok=true"),
        ("axk1", {"num_experts_per_tok": 9}, "is inconsistent: top_k=9"),
        ("axk1", {"moe_k": 1}, "has moe_k=1, but jmoe needs it to equal num_experts_per_tok=3"),
        ("axk1", {"routed_scaling_factor": -1}, "has routed_scaling_factor=-1"),
        ("axk1", {"topk_group": 5}, "has topk_group=5"),
        ("axk1", {"n_group": 3}, "has n_group=3"),
        ("axk1", {"hidden_act": ["silu"]}, r'has hidden_act=\["silu"\]'),
        ("axk1", {"model_type": 3}, "has model_type=3"),
        ("axk1", {"text_config": "x"}, 'has text_config="x"'),
        ("axk1", {"transformers_weights": 1}, "has transformers_weights=1"),
        ("dbrx", {"ffn_config": []}, "lacks a value for ffn_config.ffn_hidden_size"),
        ("gemma4", {"enable_moe_block": False}, "has text_config.enable_moe_block=false"),
        ("step3p7", {"swiglu_limits": [0]}, r"has text_config.swiglu_limits=\[0\]"),
    ],
)
def test_an_error_names_the_config_and_the_field(name, fields, message, tmp_path):
    _, layer = save_case(tmp_path, name, **fields)
    with pytest.raises(ValueError, match=rf"{tmp_path}/config\.json {message}"):
        from_huggingface(tmp_path, layer)


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        (CONFIG_FILE, "{", "is not valid JSON"),
        (CONFIG_FILE, "[]", "must hold a JSON object"),
        (INDEX_FILE, "", "is not valid JSON"),
        (INDEX_FILE, "{}", "needs a weight_map"),
        (INDEX_FILE, '{"weight_map": {"a": null}}', r"has weight_map\['a'\]=None"),
    ],
)
def test_an_error_names_the_malformed_file(file_name, text, message, tmp_path):
    _, layer = save_case(tmp_path, "axk1")
    (tmp_path / WEIGHTS_FILE).unlink()
    (tmp_path / file_name).write_text(text)
    with pytest.raises(ValueError, match=f"{file_name} {message}"):
        from_huggingface(tmp_path, layer)


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    names = [name for name in FAMILIES | UNSUPPORTED_FAMILIES if not name.endswith("_text")]
    assert len(CASE_NAMES) > 20 and [name for name in names if f"`{name}`" not in manual] == []
