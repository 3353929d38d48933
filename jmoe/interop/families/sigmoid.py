"""The families that score each expert independently, most with a sigmoid."""

import dataclasses
from functools import partial
from typing import Any

import jax
from flax import nnx

from jmoe.interop.activations import ClampedGLU, SoftCappedSwiGLU, get_activation, squared_relu
from jmoe.interop.config import ModelConfig
from jmoe.interop.families import layers, routers
from jmoe.interop.families.fields import (
    get_clamped_swiglu,
    get_epsilon,
    get_groups,
    get_normalize,
    get_scale,
    get_shared_constructor,
    get_shared_width,
    require_values,
)
from jmoe.interop.families.softmax import (
    UNTRANSPOSED_EXPERTS,
    describe_granite,
    describe_with_shared,
)
from jmoe.interop.layer_spec import LayerSpec
from jmoe.interop.tensor_names import (
    TensorSpec,
    merge_names,
    name_fused_mlp,
    name_mlp,
)
from jmoe.modules import (
    HashRouter,
    LatentProjection,
    MLPExperts,
    MoE,
)
from jmoe.ops.mlp.activations import Activation

SIGMOID_WITH_BIAS: dict[str, Any] = {"score": "sigmoid", "balancing_bias": True}
_SCORES = {"sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_INKLING_TENSORS = merge_names(
    {"router.balancing_bias": ["mlp.gate.bias"]},
    name_fused_mlp("experts", "mlp.experts.w13_weight", "mlp.experts.w2_weight", interleaved=True),
)


def describe_deepseek(
    config: ModelConfig,
    scale: float = 1.0,
    groups: tuple[int, int] = (1, 1),
    normalize: bool = True,
    shared_count: int = 1,
    **fields: Any,
) -> LayerSpec:
    """DeepSeek-V3's block. The named arguments are the defaults of the config's fields."""
    if "d_shared" not in fields:
        fields["d_shared"] = get_shared_width(config, shared_count)
    return LayerSpec.from_config(
        config,
        normalize=get_normalize(config, normalize),
        scale=get_scale(config, scale),
        groups=get_groups(config, groups),
        **SIGMOID_WITH_BIAS | fields,
    )


def describe_deepseek_v3(config: ModelConfig) -> LayerSpec:
    require_values(config, scoring_func="sigmoid", topk_method="noaux_tc")
    return describe_deepseek(config, 2.5, (8, 4))


def describe_deepseek_v4(config: ModelConfig) -> LayerSpec:
    require_values(config, norm_topk_prob=True)
    hash_layer_count = config.get_int("num_hash_layers", default=3, minimum=0)
    default = "hash_moe" if config.layer < hash_layer_count else "moe"
    layer_type = config.get_choice(
        "mlp_layer_types", options=["hash_moe", "moe"], default=default, index=config.layer
    )
    score = config.get_choice("scoring_func", options=_SCORES, default="sqrtsoftplus")
    spec = LayerSpec.from_config(
        config,
        activation=ClampedGLU(
            get_activation(config), config.get_float("swiglu_limit", default=10.0)
        ),
        score=_SCORES[score],
        scale=get_scale(config, 1.5),
        balancing_bias=layer_type == "moe",
        d_shared=config.get_int("moe_intermediate_size"),
        make_shared=get_shared_constructor(config),
        tensors={
            "router.balancing_bias": ["{block}gate.bias"],
            "router.table": [TensorSpec("{block}gate.tid2eid", transposed=False)],
        },
    )
    if layer_type == "moe":
        return spec
    make_router = partial(HashRouter, vocab_size=config.get_int("vocab_size"))
    return dataclasses.replace(spec, make_router=make_router)


def describe_afmoe(config: ModelConfig) -> LayerSpec:
    scale, d_shared = get_scale(config, 1.0, "route_scale"), get_shared_width(config, 2)
    return LayerSpec.from_config(config, scale=scale, d_shared=d_shared, **SIGMOID_WITH_BIAS)


def describe_axk1(config: ModelConfig) -> LayerSpec:
    make_norm = partial(nnx.RMSNorm, epsilon=get_epsilon(config, 1e-6))
    make_layer = partial(layers.PostprocessedMoE, make_output=make_norm)
    tensors = {"output.scale": ["mlp.post_mlp_layernorm.weight", "post_mlp_layernorm.weight"]}
    return describe_deepseek(config, 2.5, (8, 4), make_layer=make_layer, tensors=tensors)


def _get_layer_limits(config: ModelConfig, activation: Activation) -> dict[str, Activation]:
    """The routed and the shared activation, each clamped if its list has a limit for the layer."""

    def clamp(*names: str) -> Activation:
        limit = config.get_float(*names, default=0, or_zero=True, index=config.layer)
        return ClampedGLU(activation, limit, clamp_output=True) if limit else activation

    return {
        "activation": clamp("swiglu_limits", "expert_swiglu_limit_list"),
        "shared_activation": clamp("swiglu_limits_shared", "share_expert_swiglu_limit_list"),
    }


def describe_bailing(config: ModelConfig) -> LayerSpec:
    activations: dict[str, Any] = _get_layer_limits(config, get_activation(config))
    return describe_deepseek(config, 2.5, (8, 4), **activations)


def describe_dots3(config: ModelConfig) -> LayerSpec:
    names = "shared_experts_intermediate_size", "moe_shared_expert_intermediate_size"
    return describe_deepseek(config, d_shared=get_shared_width(config, 1, *names))


def describe_ergo(config: ModelConfig) -> LayerSpec:
    make_mlp = partial(layers.MLP, epsilon=get_epsilon(config, 1e-12))

    def name(published: str, converted: str) -> list[TensorSpec | str]:
        return [TensorSpec(f"feed_forward.{published}", transposed=False), f"mlp.{converted}"]

    return LayerSpec.from_config(
        config,
        activation=squared_relu,
        scale=get_scale(config, 8**0.5, "moe_routed_scaling_factor"),
        d_shared=config.get_int("shared_intermediate_size"),
        make_experts=partial(layers.stack_experts, make_mlp),
        make_shared=make_mlp,
        tensors={
            "router.gate.kernel": name("gate_kernel", "gate.linear.weight"),
            "router.balancing_bias": ["feed_forward.router_bias"],
            "experts.norm.scale": name(
                "expert_output_norm.scale", "experts.post_expert_norm.weight"
            ),
            "shared.up.kernel": name("shared_up_proj", "shared_experts.up_proj.weight"),
            "shared.down.kernel": name("shared_down_proj", "shared_experts.down_proj.weight"),
            "shared.norm.scale": name(
                "shared_expert_output_norm.scale", "shared_experts.norm.weight"
            ),
        }
        | {
            f"experts.{projection}.kernel": [
                TensorSpec(f"{module}.{projection}_proj", transposed=False)
                for module in ("feed_forward", "mlp.experts")
            ]
            for projection in ("up", "down")
        },
        **SIGMOID_WITH_BIAS,
    )


def describe_glm5_next(config: ModelConfig) -> LayerSpec:
    limit = config.get_float("swiglu_limit", default=10.0)
    shared = ClampedGLU(get_activation(config), limit)
    return describe_deepseek(
        config, 2.5, activation=ClampedGLU(jax.nn.silu, limit), shared_activation=shared
    )


def describe_hy_v3(config: ModelConfig) -> LayerSpec:
    return LayerSpec.from_config(
        config,
        scale=get_scale(config, 2.826, "router_scaling_factor"),
        d_shared=get_shared_width(config, 1) or config.get_int("intermediate_size"),
        make_shared=get_shared_constructor(config),
        **SIGMOID_WITH_BIAS,
    )


def describe_hy_v4(config: ModelConfig) -> LayerSpec:
    return describe_deepseek(
        config,
        2.827,
        activation=ClampedGLU(jax.nn.silu, config.get_float("swiglu_limit", default=10.0)),
        shared_activation=get_activation(config),
        tensors={"shared.gate.kernel": ["mlp.shared_experts.linear_gate.weight"]},
    )


def describe_inkling(config: ModelConfig) -> LayerSpec:
    require_values(config, shared_expert_sink=True)
    is_published = config.values.get("dense_intermediate_size") is not None
    spec = LayerSpec.from_config(
        config,
        d_hidden=config.get_int("intermediate_size" if is_published else "moe_intermediate_size"),
        scale=get_scale(config, 8.0, "route_scale"),
        num_extra_experts=config.get_int("n_shared_experts", default=2),
        **SIGMOID_WITH_BIAS,
    )
    shared = "mlp.shared_experts."
    published = "extra_experts", f"{shared}shared_w13_weight", f"{shared}shared_w2_weight"
    sizes = {"d_model": spec.d_model, "d_hidden": spec.d_hidden}
    return dataclasses.replace(
        spec,
        make_router=partial(routers.SharedSinkRouter, num_shared=spec.num_extra_experts),
        make_extra_experts=partial(
            layers.WeightedSharedExperts, activation=spec.activation, **sizes
        ),
        tensors=merge_names(
            _INKLING_TENSORS,
            name_fused_mlp(*published, interleaved=True),
            {f"extra_experts.{p}.kernel": [f"{shared}{p}_proj"] for p in ("gate", "up", "down")},
            {"router.global_scale": ["mlp.gate.global_scale"]},
        ),
    )


def describe_inkling2(config: ModelConfig) -> LayerSpec:
    gate_limit = config.get_float("mlp_gate_softcap", default=4.0)
    return LayerSpec.from_config(
        config,
        d_hidden=config.get_int("moe_intermediate_size", "intermediate_size"),
        activation=SoftCappedSwiGLU(gate_limit, config.get_float("mlp_up_softcap", default=25.0)),
        score=_SCORES[config.get_choice("scoring_func", options=_SCORES, default="sigmoid")],
        scale=config.get_float("route_scale", "routed_scaling_factor", default=8.0),
        balancing_bias=True,
        tensors=_INKLING_TENSORS,
    )


def describe_kolibri(config: ModelConfig) -> LayerSpec:
    tensors = {"router.balancing_bias": ["moe.router.expert_bias"]}
    fields = SIGMOID_WITH_BIAS | {"make_router": routers.LogitBiasRouter, "tensors": tensors}
    return describe_with_shared(config, False, **fields)


def describe_laguna(config: ModelConfig) -> LayerSpec:
    require_values(config, moe_apply_router_weight_on_input=False)
    limit = config.get_float("moe_router_logit_softcapping", default=0, or_zero=True)
    return describe_with_shared(
        config,
        None,
        scale=get_scale(config, 1.0, "moe_routed_scaling_factor"),
        make_gate=partial(routers.ScaledGate, limit=limit),
        **SIGMOID_WITH_BIAS,
    )


def describe_lfm2(config: ModelConfig) -> LayerSpec:
    return LayerSpec.from_config(
        config,
        activation=jax.nn.silu,
        score="sigmoid",
        normalize=get_normalize(config, True),
        scale=get_scale(config, 1.0),
        balancing_bias=config.get_bool("use_expert_bias", default=True),
    )


def describe_llama4(config: ModelConfig) -> LayerSpec:
    return describe_granite(
        config,
        score="sigmoid",
        normalize=False,
        d_shared=config.get_int("intermediate_size"),
        make_layer=partial(MoE, weight_inputs=True),
        tensors=UNTRANSPOSED_EXPERTS,
    )


def describe_minimax_m3(config: ModelConfig) -> LayerSpec:
    return describe_granite(
        config,
        activation=get_clamped_swiglu(config),
        scale=get_scale(config, 2.0),
        d_shared=config.get_int("shared_intermediate_size", minimum=0),
        **SIGMOID_WITH_BIAS,
    )


def describe_muse_spark(config: ModelConfig) -> LayerSpec:
    factor = config.get_float("output_multiplier", default=0.1767766952966369)
    expert_epsilon = config.get_float("post_norm_eps", default=1e-8)
    return LayerSpec.from_config(
        config,
        scale=get_scale(config, 1.0),
        d_latent=config.get_int("moe_hidden_size"),
        make_gate=partial(routers.ScaledGate, factor=factor),
        make_experts=partial(layers.stack_experts, layers.ScaledNormExpert, epsilon=expert_epsilon),
        make_latent=partial(layers.NormalizedLatentProjection, epsilon=get_epsilon(config, 1e-5)),
        make_layer=layers.SharedScaleMoE,
        tensors={
            "latent.down.layers.0.kernel": ["mlp.pre_expert_proj.weight"],
            "latent.down.layers.1.scale": ["mlp.pre_expert_norm.weight"],
            "latent.up.kernel": ["mlp.post_expert_proj.weight"],
            "latent.expert_scale": ["mlp.experts.post_expert_norm.weight"],
        },
        **SIGMOID_WITH_BIAS,
    )


def describe_nemotron_h(config: ModelConfig) -> LayerSpec:
    use_bias = config.get_bool("mlp_bias", default=False)
    d_shared = config.get_int("moe_shared_expert_intermediate_size", minimum=0)
    return describe_deepseek(
        config,
        activation=get_activation(config, "mlp_hidden_act", "relu2"),
        d_shared=d_shared or config.get_int("intermediate_size"),
        d_latent=config.get_int("moe_latent_size", default=0, minimum=0),
        make_experts=MLPExperts,
        make_shared=partial(layers.MLP, use_bias=use_bias),
        make_latent=partial(LatentProjection, use_bias=use_bias),
        tensors={
            f"latent.{name}.{variable}": [f"mixer.{module}_latent_proj.{suffix}"]
            for name, module in (("down", "fc1"), ("up", "fc2"))
            for variable, suffix in (("kernel", "weight"), ("bias", "bias"))
        },
    )


def describe_step(config: ModelConfig) -> LayerSpec:
    return LayerSpec.from_config(
        config,
        scale=get_scale(config, 1.0, "moe_router_scaling_factor"),
        d_shared=config.get_int("share_expert_dim", "share_expert_dims", minimum=0),
        make_shared=get_shared_constructor(config),
        tensors=name_mlp("experts", ["moe"])
        | name_mlp("shared", ["share_expert"])
        | {"router.gate.kernel": ["moe.gate.weight"], "router.balancing_bias": ["moe.router_bias"]},
        **SIGMOID_WITH_BIAS | _get_layer_limits(config, jax.nn.silu),
    )
