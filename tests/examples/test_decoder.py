"""The example's decoder, against what transformers computes on tiny random checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from decoder import MODEL_TYPES, load_config, load_decoder
from tests.examples.checkpoints import copy_checkpoint, get_checkpoint, load_expected


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_match_transformers(model_type):
    model, expected = load_decoder(get_checkpoint(model_type), "float32"), load_expected(model_type)
    compute_logits = jax.jit(lambda model, ids: model.compute_logits(model(ids).hidden_states))
    logits = compute_logits(model, expected["token_ids"])
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-5)


def test_quantized_experts_compute_in_bfloat16():
    model = load_decoder(get_checkpoint("olmoe"), format="mxfp4")
    assert [block.moe.experts.format for block in model.layers] == ["mxfp4"] * 2
    output = jax.eval_shape(model, jnp.zeros((1, 3), int), model.init_caches(1, 4))
    assert output.hidden_states.dtype == output.caches[1].keys.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("model_type", "updates", "message"),
    [
        ("olmoe", {"model_type": "mixtral"}, "model_type='mixtral'.*granitemoe, qwen3_moe, olmoe"),
        ("olmoe", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "'linear'"),
        ("qwen3_moe", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type='yarn'"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, "sliding_window=4"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("granitemoe", {"attention_bias": True}, "attention_bias=True"),
    ],
)
def test_an_unsupported_config_is_rejected(model_type, updates, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_config(str(copy_checkpoint(model_type, tmp_path, **updates)))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "lacks the tensor model.layers.0.self_attn.k_proj.weight"),
        (np.zeros((8, 16), np.int8), r"k_proj.weight is I8 \[8, 16\].*unquantized"),
        (np.zeros((16, 8), np.float32), r"k_proj.weight is F32 \[16, 8\].*shape \[8, 16\]"),
    ],
)
def test_an_invalid_dense_tensor_is_rejected(tensor, message, tmp_path):
    path = copy_checkpoint("granitemoe", tmp_path) / "model.safetensors"
    tensors = load_file(path) | {"model.layers.0.self_attn.k_proj.weight": tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(ValueError, match=message):
        load_decoder(str(path.parent))
