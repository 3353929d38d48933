"""Builds tiny random models with transformers, and records what their MoE blocks compute."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"]
EXPERTS_CLASS = re.compile(r"^class \w*(Experts?|Mo[eE])\w*\(nn\.Module", re.MULTILINE)
LAYER_COUNT = 4

# By a pattern of a field's name. The values differ from each other and from the defaults, so that
# reading the wrong field changes the result.
FIELD_VALUES = {
    r"moe_(latent|hidden)_size|router_hidden_size": 10,
    r"(moe_intermediate|expert_ffn_hidden)_size": 6,
    r"(moe_)?shared?_(experts?_)?(intermediate_size|dim)": 14,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_hidden_size)|d_ff|expert_capacity": 4,
    r"(out_|text_)?hidden_size|d_model|embed_dim": 16,
    r"adapter_(in|out)_dim|adapter_input_size|projector_hidden_size": 16,
    r"(n_routed|num_local|num|moe_num)_experts": 8,
    r"zero_expert_num|num_experts_per_tok|top_k_experts|moe_(k|top_?k)": 3,
    r"(n|num|moe_num)_shared_experts": 2,
    r"n_group": 4,
    r"topk_group": 2,
    r"(moe_)?route[dr]?_scal(e|ing_factor)": 1.75,
    r"swiglu_limit|mlp_gate_softcap|moe_router_logit_softcapping": 0.9,
    r"swiglu_alpha|mlp_up_softcap|output_multiplier": 1.25,
    r"rms_norm_eps": 0.02,
    r"post_norm_eps": 0.03,
    r"(\w+_)?vocab_size\w*": 32,
    r"(pad|bos|eos)_token_id": 1,
    r"num_(hidden_)?layers|n_layers": LAYER_COUNT,
    r"depth|encoder_layers|num_decoder_layers": 1,
    r"(num_attention|num_key_value|num|n|mamba_n|kv_n|encoder_attention)_heads": 2,
    r"\w+_lora_rank": 8,
}
# What a config class needs to build a valid model, or one with an MoE block, at these sizes.
REQUIRED_VALUES = {
    "bailing_hybrid": {
        "expert_swiglu_limit_list": [0, 0, 0, 0.9],
        "share_expert_swiglu_limit_list": [0, 0, 0, 0.7],
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse"] * LAYER_COUNT},
    "dots3_note_text": {"swa_q_lora_rank": 8, "swa_kv_lora_rank": 8},
    "dots3_note_vision_encoder": {"num_hidden_layers": 42},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [6, 2],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]},
    },
    "gemma4_text": {"enable_moe_block": True},
    "hunyuan_v1_moe": {"head_dim": 8, "moe_topk": [1, 1, 1, 3]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv"] * LAYER_COUNT},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"swiglu_limits": [0, 0, 0, 0.9], "swiglu_limits_shared": [0, 0, 0, 0.7]},
    "zaya": {"num_experts_per_tok": 1},
}
# Multimodal models whose own source file has no experts.
WRAPPER_TYPES = ["kimi_k25"]
LAYER_NAME = re.compile(r"(?!.*(vis|vit|audio|decoder)).*\.(layers|blocks?)\.(\d+)")
# jmoe refuses the other value of `norm_topk_prob` in these, where transformers ignores it.
FIXED_NORMALIZATION = ("deepseek_v2", "deepseek_ocr2_text", "unlimited_ocr_text", "deepseek_v4")


def keep_options(config):
    return {}


def change_options(config):
    """Takes the other branch of each option. `norm_topk_prob` is set even where it is ignored."""
    names = {field.name for field in dataclasses.fields(config)}
    if "vision" in config.model_type or not any("expert" in name for name in names):
        return {}
    values = {
        "mlp_bias": True,
        "use_bias": True,
        "use_expert_bias": False,
        "topk_method": "group_limited_greedy",
        "expert_selection_fn": "sigmoid",
        "shared_expert_combination_strategy": "sum",
        "moe_normalize_expert_weights": None,
        "moe_latent_size": None,
        "scoring_func": "sigmoid" if config.model_type == "deepseek_v4" else "sqrtsoftplus",
        "hidden_act": "silu" if "qwen4" in config.model_type else "gelu",
        "router_jitter_noise": 0.3,
    }
    changes = {name: value for name, value in values.items() if name in names}
    if config.model_type == "switch_transformers":
        changes["router_bias"] = True
    if config.model_type not in FIXED_NORMALIZATION and "ffn_act_fn" not in names:
        changes["norm_topk_prob"] = not getattr(config, "norm_topk_prob", True)
    return changes


def remove_shared_experts(config):
    names = {field.name for field in dataclasses.fields(config)}
    counts = {"n_shared_experts", "num_shared_experts", "moe_num_shared_experts"}
    widths = {"shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"}
    return dict.fromkeys(names & (counts | widths), 0)


def list_moe_model_types():
    """Returns each `model_type` whose language model's source file defines experts."""
    class_names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if EXPERTS_CLASS.search(source := path.read_text()):
            class_names.update(re.findall(r"^class (\w+)", source, re.MULTILINE))
    model_types = [name for name, head in _list_heads().items() if head in class_names]
    return sorted(model_types + WRAPPER_TYPES)


def _list_heads():
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    return {name: head for mapping in mappings for name, head in mapping.items()}


def _shrink_config(default, change_fields):
    """Builds a config like `default`, but tiny. Lists with a value per layer are derived again."""
    arguments = {}
    for field in dataclasses.fields(default):
        value = default.__dict__.get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[field.name] = _shrink_config(value, change_fields)
        elif patterns := [p for p in FIELD_VALUES if re.fullmatch(p, field.name)]:
            arguments[field.name] = FIELD_VALUES[patterns[0]]
    arguments |= REQUIRED_VALUES.get(default.model_type, {})
    return type(default)(**arguments | change_fields(default))


def make_config(model_type, change_fields=keep_options):
    """Builds a tiny config. `change_fields` gets the default of each nested config."""
    return _shrink_config(transformers.CONFIG_MAPPING[model_type](), change_fields)


def make_model(*arguments):
    """Builds a model in evaluation mode, given the arguments of `make_config`."""
    torch.manual_seed(0)
    model = getattr(transformers, _list_heads()[arguments[0]])(make_config(*arguments))
    model.set_experts_implementation("eager")  # The default needs rows of a multiple of 16 bytes.
    return model.eval()


def list_moe_layers(model):
    """Returns the text model's transformer blocks that have an MoE block, by index."""
    return {
        int(match[3]): layer
        for name, layer in model.named_modules()
        if (match := LAYER_NAME.fullmatch(name)) and _find_block(layer) is not None
    }


def _find_block(layer):
    """The outermost module that holds the experts. JetMoE's attention has experts too."""
    for name, module in layer.named_modules():
        children = {child for child, _ in module.named_children()}
        if "attention" not in name and children & {"experts", "text_moe", "router"}:
            return module
    return None


def randomize_layer(layer):
    """Replaces every tensor, since many start at 0 or 1. The values are exact in float16."""
    for name, tensor in layer.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.randint(0, 8, tensor.shape))
        elif tensor.is_floating_point():
            is_selection_bias = re.search(r"(correction|expert)_bias|balancing", name)
            tensor.copy_((torch.randn(tensor.shape) * (0.05 if is_selection_bias else 0.4)).half())


def record_block(layer):
    """Returns the block's random inputs, its output, and the gradient of x."""
    x = torch.randn(2, 7, 16).half().float().requires_grad_()
    block, router_args = _find_block(layer), {}
    if block is layer:  # Gemma 4.
        _, weights, ids = layer.router(x.flatten(0, 1))
        routed = layer.experts(layer.pre_feedforward_layernorm_2(x).flatten(0, 1), ids, weights)
        dense = layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(x)))
        y = dense + layer.post_feedforward_layernorm_2(routed).view(x.shape)
    else:
        if getattr(block, "is_hash", False):
            router_args["token_ids"] = torch.randint(0, 32, x.shape[:-1])
        if getattr(getattr(block, "gate", None), "use_eda", False):
            router_args["previous_state"] = torch.randn(*x.shape[:-1], 10)
        y = block(x, *router_args.values())
        y = (y[0] if isinstance(y, tuple) else y).view(x.shape)
        if getattr(layer, "shared_mlp", None) is not None:  # Granite.
            y = y + layer.shared_mlp(x)
    dy = torch.randn(y.shape).half().float()
    [grad_x] = torch.autograd.grad(y, x, dy)
    case = {"x": x, "y": y, "dy": dy, "grad_x": grad_x} | router_args
    return {name: np.array(tensor.detach().numpy()) for name, tensor in case.items()}
