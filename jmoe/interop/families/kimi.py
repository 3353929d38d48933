"""Kimi Linear's block, and Kimi K3's, whose text model has the same `model_type`."""

from functools import partial
from typing import Any

from flax import nnx

from jmoe.interop.activations import ACTIVATIONS, SoftCappedSwiGLU
from jmoe.interop.config import ModelConfig
from jmoe.interop.families.fields import get_epsilon, require_values
from jmoe.interop.families.sigmoid import describe_deepseek
from jmoe.interop.layer_spec import LayerSpec
from jmoe.modules import LatentProjection


class OutputNormProjection(LatentProjection):
    """Kimi K3's projection, with an RMSNorm before `up`."""

    def __init__(self, d_model: int, d_latent: int, *, epsilon: float, **options: Any):
        super().__init__(d_model, d_latent, **options)
        self.up = nnx.Sequential(nnx.RMSNorm(d_latent, epsilon=epsilon, **options), self.up)  # type: ignore[assignment, has-type]


def describe_kimi_linear(config: ModelConfig) -> LayerSpec:
    """transformers has no Kimi K3, so its fields are read as the model's own code reads them."""
    require_values(config, moe_router_activation_func="sigmoid")
    fields: dict[str, Any] = {}
    if config.get_choice("hidden_act", options=[*ACTIVATIONS, "situ"], default="silu") == "situ":
        limits = (config.get_float(f"activation_situ_{name}") for name in ("beta", "linear_beta"))
        fields["activation"] = SoftCappedSwiGLU(*limits)
    if config.get_bool("latent_moe_use_norm", default=False):
        fields["make_latent"] = partial(OutputNormProjection, epsilon=get_epsilon(config, 1e-5))
    down, norm, up = (
        [f"{{block}}routed_expert_{name}.weight"] for name in ("down_proj", "norm", "up_proj")
    )
    return describe_deepseek(
        config,
        2.446,
        d_latent=config.get_int("routed_expert_hidden_size", default=0, minimum=0),
        tensors={
            "latent.down.kernel": down,
            "latent.up.kernel": up,
            "latent.up.layers.0.scale": norm,
            "latent.up.layers.1.kernel": up,
        },
        **fields,
    )
