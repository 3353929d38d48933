"""Reads the config fields that several families have."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flax import nnx

from jmoe.interop.config import ModelConfig
from jmoe.interop.layer_spec import NUM_EXPERTS_FIELDS
from jmoe.modules import (
    ExpertGroups,
    SharedExperts,
)
from jmoe.ops.mlp.activations import Activation, ClampedSwiGLU


def get_normalize(config: ModelConfig, default: bool) -> bool:
    return config.get_bool("norm_topk_prob", "moe_renormalize", default=default)


def get_scale(config: ModelConfig, default: float, name: str = "routed_scaling_factor") -> float:
    return config.get_float(name, default=default)


def get_epsilon(config: ModelConfig, default: float) -> float:
    return config.get_float("rms_norm_eps", default=default)


def get_jitter(config: ModelConfig, name: str = "router_jitter_noise") -> float:
    return config.get_float(name, default=0.0, or_zero=True)


def get_groups(
    config: ModelConfig, defaults: tuple[int, int] = (1, 1), rated_by: int = 2
) -> ExpertGroups | None:
    num_groups = config.get_int("n_group", "num_expert_group", default=defaults[0], minimum=0)
    if num_groups <= 1:
        return None
    if (keep := config.get_int("topk_group", default=defaults[1])) > num_groups:
        raise config.make_error("topk_group", keep, f"at most n_group={num_groups}")
    num_experts = config.get_int(*NUM_EXPERTS_FIELDS)
    if num_experts % num_groups or num_experts // num_groups < rated_by:
        expected = f"equal groups of at least {rated_by} of the {num_experts} experts"
        raise config.make_error("n_group", num_groups, expected)
    return ExpertGroups(num_groups, keep, rated_by)


def get_shared_width(config: ModelConfig, default_count: int, *width_names: str) -> int:
    names = "n_shared_experts", "num_shared_experts", "moe_num_shared_experts"
    count = config.get_int(*names, default=default_count, minimum=0)
    return count * config.get_int(*width_names or ["moe_intermediate_size"], minimum=0, index=0)


def get_shared_constructor(
    config: ModelConfig, name: str = "mlp_bias"
) -> Callable[..., nnx.Module]:
    return partial(SharedExperts, use_bias=config.get_bool(name, default=False))


def get_clamped_swiglu(config: ModelConfig) -> Activation:
    limit = config.get_float("swiglu_limit", default=7.0)
    return ClampedSwiGLU(limit, config.get_float("swiglu_alpha", default=1.702))


def require_values(config: ModelConfig, **expected: Any) -> None:
    """Refuses values that transformers ignores, and that the model's own code may not."""
    for name, value in expected.items():
        config.get_choice(name, options=[value], default=value)
