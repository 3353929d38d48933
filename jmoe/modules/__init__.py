"""The Flax NNX modules: a router, experts, and the layer that joins them."""

from jmoe.modules.common.parameter_sharding import shard_experts
from jmoe.modules.experts.attention import AttentionExperts
from jmoe.modules.experts.custom.sequence_experts import SequenceExperts, Slots
from jmoe.modules.experts.custom.token_experts import Experts
from jmoe.modules.experts.extra import IdentityExperts, NullExperts
from jmoe.modules.experts.kv_cache import KVCache
from jmoe.modules.experts.latent import LatentProjection
from jmoe.modules.experts.linear import ExpertLinear
from jmoe.modules.experts.lora import LoRAExperts
from jmoe.modules.experts.mlp import GatedMLPExperts, MLPExperts
from jmoe.modules.experts.quantized_mlp import FrozenExperts
from jmoe.modules.experts.shared import SharedExperts
from jmoe.modules.microbatches import quantize_once
from jmoe.modules.moe import MoE
from jmoe.modules.routers.balancing_bias import BalancingBias, update_balancing_bias
from jmoe.modules.routers.expert_choice import ExpertChoiceRouter
from jmoe.modules.routers.expert_groups import ExpertGroups
from jmoe.modules.routers.gates import CosineGate, LinearGate
from jmoe.modules.routers.hashing import HashRouter
from jmoe.modules.routers.noise import RouterNoise
from jmoe.modules.routers.top_k import Router
from jmoe.modules.routers.variable_k import ReLURouter, TopPRouter
from jmoe.modules.selection import select_experts
from jmoe.modules.stats import MoEStats

__all__ = [
    "AttentionExperts",
    "BalancingBias",
    "CosineGate",
    "ExpertChoiceRouter",
    "ExpertGroups",
    "ExpertLinear",
    "Experts",
    "FrozenExperts",
    "GatedMLPExperts",
    "HashRouter",
    "IdentityExperts",
    "KVCache",
    "LatentProjection",
    "LinearGate",
    "LoRAExperts",
    "MLPExperts",
    "MoE",
    "MoEStats",
    "NullExperts",
    "ReLURouter",
    "Router",
    "RouterNoise",
    "SequenceExperts",
    "SharedExperts",
    "Slots",
    "TopPRouter",
    "quantize_once",
    "select_experts",
    "shard_experts",
    "update_balancing_bias",
]
