"""The families whose scores are a softmax over the experts."""

from functools import partial
from typing import Any

import jax

from jmoe.interop.activations import get_activation
from jmoe.interop.config import ModelConfig
from jmoe.interop.families import layers, routers
from jmoe.interop.families.fields import (
    get_clamped_swiglu,
    get_epsilon,
    get_groups,
    get_jitter,
    get_normalize,
    get_scale,
    get_shared_constructor,
    get_shared_width,
    require_values,
)
from jmoe.interop.layer_spec import NUM_EXPERTS_FIELDS, TOP_K_FIELDS, LayerSpec
from jmoe.interop.tensor_names import (
    TensorNames,
    TensorSpec,
    merge_names,
    name_fused_mlp,
    name_mlp,
)
from jmoe.modules import (
    GatedMLPExperts,
    LinearGate,
    MLPExperts,
    MoE,
    NullExperts,
    SharedExperts,
)

_STACKED_EXPERTS = "experts", "{block}experts.gate_up_proj", "{block}experts.down_proj"
UNTRANSPOSED_EXPERTS = name_fused_mlp(*_STACKED_EXPERTS, transposed=False)


def describe_standard(
    config: ModelConfig, normalize: bool | None = None, **fields: Any
) -> LayerSpec:
    """`normalize` is the default of `norm_topk_prob`, or None if the weights always sum to 1."""
    normalize = normalize is None or get_normalize(config, normalize)
    return LayerSpec.from_config(config, normalize=normalize, **fields)


def describe_olmoe(config: ModelConfig) -> LayerSpec:
    return describe_standard(config, False, d_hidden=config.get_int("intermediate_size"))


def describe_granite(config: ModelConfig, **fields: Any) -> LayerSpec:
    return LayerSpec.from_config(config, d_hidden=config.get_int("intermediate_size"), **fields)


def describe_granite_shared(config: ModelConfig, default: int = 0) -> LayerSpec:
    d_shared = config.get_int("shared_intermediate_size", default=default, minimum=0)
    return describe_granite(config, d_shared=d_shared)


def describe_mixtral(config: ModelConfig, **fields: Any) -> LayerSpec:
    return describe_granite(config, jitter=get_jitter(config), **fields)


def describe_with_shared(config: ModelConfig, normalize: bool | None, **fields: Any) -> LayerSpec:
    d_shared = config.get_int("shared_expert_intermediate_size", minimum=0)
    return describe_standard(config, normalize, d_shared=d_shared, **fields)


def describe_qwen2(config: ModelConfig, normalize: bool | None) -> LayerSpec:
    return describe_with_shared(
        config, normalize, make_shared=partial(SharedExperts, output_gate=True)
    )


def describe_qwen3_vl(config: ModelConfig) -> LayerSpec:
    # The published experts are `[in, out]`. As in transformers, the shape decides.
    tensors = merge_names(name_fused_mlp(*_STACKED_EXPERTS), UNTRANSPOSED_EXPERTS)
    return LayerSpec.from_config(config, tensors=tensors)


def describe_aria(config: ModelConfig) -> LayerSpec:
    published = "experts", "mlp.experts.fc1.weight", "mlp.experts.fc2.weight"
    return describe_granite(
        config,
        activation=jax.nn.silu,
        d_shared=get_shared_width(config, 2, "intermediate_size"),
        shared_activation=get_activation(config),
        make_shared=get_shared_constructor(config),
        tensors=merge_names(name_fused_mlp(*published, transposed=False), UNTRANSPOSED_EXPERTS),
    )


def describe_cohere2(config: ModelConfig) -> LayerSpec:
    score = config.get_choice(
        "expert_selection_fn", options=["softmax", "sigmoid"], default="softmax"
    )
    d_shared = get_shared_width(config, 0, "intermediate_size")
    name, options = "shared_expert_combination_strategy", ["sum", "average"]
    is_mean = d_shared and config.get_choice(name, options=options, default="average") == "average"
    halve = partial(layers.PostprocessedMoE, make_output=partial(layers.Affine, factor=0.5))
    return describe_granite(
        config,
        score=score,
        normalize=score == "softmax" or get_normalize(config, True),
        d_shared=d_shared,
        make_layer=halve if is_mean else MoE,
    )


def describe_dbrx(config: ModelConfig) -> LayerSpec:
    name = "ffn_config.moe_normalize_expert_weights"
    if (norm_order := config.get_float(name, default=1, or_zero=True)) not in (0, 1):
        raise config.make_error(name, norm_order, "1 or null")
    return LayerSpec(
        d_model=config.get_int("d_model"),
        d_hidden=config.get_int("ffn_config.ffn_hidden_size"),
        num_experts=config.get_int("ffn_config.moe_num_experts"),
        top_k=config.get_int("ffn_config.moe_top_k"),
        activation=get_activation(config, "ffn_config.ffn_act_fn.name"),
        normalize=norm_order == 1,
        jitter=get_jitter(config, "ffn_config.moe_jitter_eps"),
        tensors={
            "experts.gate.kernel": [TensorSpec("ffn.experts.mlp.w1", flattened=True)],
            "experts.up.kernel": [TensorSpec("ffn.experts.mlp.v1", flattened=True)],
            "experts.down.kernel": [TensorSpec("ffn.experts.mlp.w2", False, flattened=True)],
        },
    )


def describe_deepseek_v2(config: ModelConfig) -> LayerSpec:
    require_values(config, scoring_func="softmax", norm_topk_prob=False)
    methods = ["greedy", "group_limited_greedy"]
    method = config.get_choice("topk_method", options=methods, default="greedy")
    return LayerSpec.from_config(
        config,
        normalize=False,
        scale=get_scale(config, 1.0),
        groups=None if method == "greedy" else get_groups(config, rated_by=1),
        d_shared=get_shared_width(config, 2),
        make_shared=get_shared_constructor(config),
    )


def describe_ernie(config: ModelConfig, **fields: Any) -> LayerSpec:
    names = [f"mlp.{gate}moe_statics.e_score_correction_bias" for gate in ("", "gate.")]
    fields.setdefault(
        "tensors", {"router.balancing_bias": [TensorSpec(n, row_count=1) for n in names]}
    )
    return LayerSpec.from_config(
        config,
        balancing_bias=True,
        d_shared=get_shared_width(config, 2),
        make_shared=get_shared_constructor(config, "use_bias"),
        **fields,
    )


def describe_ernie_vl(config: ModelConfig) -> LayerSpec:
    """The text tokens' experts. Those of the image tokens follow them, with their own router."""
    text, bias = "mlp.text_moe.", "moe_statics.e_score_correction_bias"
    tensors = name_fused_mlp("experts", f"{text}experts.gate_up_proj", f"{text}experts.down_proj")
    tensors["router.gate.kernel"] = [TensorSpec("mlp.gate.weight", False), f"{text}gate.weight"]
    tensors["router.balancing_bias"] = [
        TensorSpec(f"mlp.{bias}", row_count=2),
        TensorSpec(f"{text}gate.{bias}", row_count=1),
    ]
    return describe_ernie(
        config,
        d_hidden=config.get_int("moe_intermediate_size", index=0),
        num_experts=config.get_int(*NUM_EXPERTS_FIELDS, index=0),
        tensors=tensors,
        ignored_pattern=r"mlp\.(vision_moe\.|gate\.weight_1$|experts\.\d+\.\w+\.weight$)",
    )


def describe_gemma4(config: ModelConfig) -> LayerSpec:
    """The routed and the dense branch: from the residual stream to `post_feedforward_layernorm`."""
    if not config.get_bool("enable_moe_block", default=False):
        raise config.make_error("enable_moe_block", False, "true: the model is dense")
    epsilon, d_shared = get_epsilon(config, 1e-6), config.get_int("intermediate_size")
    if config.get_bool("use_double_wide_mlp", default=False):
        wide_layer_count = config.get_int("num_kv_shared_layers", default=0, minimum=0)
        d_shared *= (
            2 if config.layer >= config.get_int("num_hidden_layers") - wide_layer_count else 1
        )
    return LayerSpec.from_config(
        config,
        activation=get_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        d_shared=d_shared,
        d_latent=config.get_int("hidden_size"),
        make_gate=partial(routers.RMSNormGate, epsilon=epsilon),
        make_router=routers.ExpertScaleRouter,
        make_shared=partial(layers.NormalizedSharedExperts, epsilon=epsilon),
        make_latent=partial(layers.RMSNormPair, epsilon=epsilon),
        tensors=name_mlp("shared", ["mlp"])
        | {
            "router.gate.kernel": ["router.proj.weight"],
            "router.gate.scale": ["router.scale"],
            "router.expert_scale": ["router.per_expert_scale"],
            "latent.down.scale": ["pre_feedforward_layernorm_2.weight"],
            "latent.up.scale": ["post_feedforward_layernorm_2.weight"],
            "shared.input_norm.scale": ["pre_feedforward_layernorm.weight"],
            "shared.output_norm.scale": ["post_feedforward_layernorm_1.weight"],
        },
    )


def describe_gpt_oss(config: ModelConfig) -> LayerSpec:
    biases = "experts", "mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias"
    return describe_granite(
        config,
        activation=get_clamped_swiglu(config),
        make_gate=partial(LinearGate, use_bias=True),
        make_experts=partial(GatedMLPExperts, use_bias=True),
        tensors=name_fused_mlp(*_STACKED_EXPERTS, transposed=False, interleaved=True)
        | name_fused_mlp(*biases, variable="bias", interleaved=True),
    )


def describe_hunyuan(config: ModelConfig) -> LayerSpec:
    return describe_granite(
        config,
        num_experts=config.get_int(*NUM_EXPERTS_FIELDS, index=config.layer),
        top_k=config.get_int(*TOP_K_FIELDS, index=config.layer),
        d_shared=config.get_int("intermediate_size"),
    )


def describe_jetmoe(config: ModelConfig) -> LayerSpec:
    add_bias = partial(layers.Affine, use_bias=True)
    return describe_granite(
        config,
        activation=get_activation(config, "activation_function"),
        make_layer=partial(layers.PostprocessedMoE, make_output=add_bias),
        tensors={"output.bias": ["mlp.bias"]},
    )


def describe_longcat(config: ModelConfig) -> LayerSpec:
    require_values(config, router_bias=False)
    return LayerSpec.from_config(
        config,
        d_hidden=config.get_int("expert_ffn_hidden_size", "moe_intermediate_size"),
        normalize=False,
        scale=get_scale(config, 6.0),
        balancing_bias=True,
        num_extra_experts=config.get_int("zero_expert_num", default=256, minimum=0),
    )


def describe_mistral4(config: ModelConfig, normalize: bool | None) -> LayerSpec:
    scale, d_shared = get_scale(config, 1.0), get_shared_width(config, 1)
    return describe_standard(
        config, normalize, scale=scale, groups=get_groups(config), d_shared=d_shared
    )


def describe_phimoe(config: ModelConfig) -> LayerSpec:
    jitter = config.get_float("router_jitter_noise", default=0.01, or_zero=True)
    return describe_granite(
        config,
        top_k=2,  # transformers ignores num_experts_per_tok.
        jitter=get_jitter(config, "input_jitter_noise"),
        make_router=partial(routers.SparseMixerRouter, tolerance=2 * jitter),
    )


def describe_switch(config: ModelConfig) -> LayerSpec:
    return LayerSpec(
        d_model=config.get_int("d_model"),
        d_hidden=config.get_int("d_ff"),
        num_experts=config.get_int("num_experts"),
        top_k=1,
        activation=get_activation(config, "dense_act_fn", "relu"),
        normalize=False,
        jitter=config.get_float("router_jitter_noise", default=0.01, or_zero=True),
        capacity=config.get_int("expert_capacity"),
        make_gate=partial(LinearGate, use_bias=config.get_bool("router_bias", default=False)),
        make_experts=MLPExperts,
        tensors={
            "experts.up.kernel": ["mlp.experts.expert_{expert}.wi.weight"],
            "experts.down.kernel": ["mlp.experts.expert_{expert}.wo.weight"],
        },
        layer_pattern=r"encoder\.block\.(\d+)\.layer\.1\.",
    )


def describe_zaya(config: ModelConfig) -> LayerSpec:
    linears = {"down": "down_proj", "hidden1": "router_mlp.fc1", "hidden2": "router_mlp.fc2"}
    tensors: TensorNames = {
        f"router.gate.{name}.{variable}": [f"mlp.gate.{module}.{suffix}"]
        for name, module in (linears | {"output": "router_mlp.out_proj"}).items()
        for variable, suffix in (("kernel", "weight"), ("bias", "bias"))
    }
    tensors["router.gate.state_scale"] = ["mlp.gate.router_states_scale"]
    tensors["router.gate.norm_scale"] = ["mlp.gate.router_mlp.norm.weight"]
    tensors["router.balancing_bias"] = ["mlp.gate.balancing_biases"]
    return LayerSpec.from_config(
        config,
        normalize=False,
        balancing_bias=True,
        num_extra_experts=1,
        make_extra_experts=NullExperts,
        make_gate=partial(
            routers.MLPGate,
            d_hidden=config.get_int("router_hidden_size"),
            epsilon=get_epsilon(config, 1e-5),
            has_previous_state=config.layer > 0,
        ),
        tensors=tensors,
    )
