"""Mixture-of-Experts for JAX: Flax modules and plain functions, on Pallas GPU kernels."""

from jmoe import losses
from jmoe.choices import Choices
from jmoe.modules import (
    BalancingBias,
    CosineGate,
    ExpertGroups,
    GatedMLPExperts,
    LinearGate,
    MLPExperts,
    MoE,
    MoEStats,
    Router,
    RouterNoise,
    SharedExperts,
    update_balancing_bias,
)
from jmoe.ops import (
    ClampedSwiGLU,
    GatedActivation,
    Implementation,
    Quantized,
    decode,
    encode,
    expert_mlp,
    grouped_matmul,
    move_in_fp8,
    permute,
    quantize,
    sort_chunks,
    unpermute,
)
from jmoe.parallel import Strategy, exchange, exchange_back, make_mesh, mesh_axes, pad_batch
from jmoe.permutation import Permutation
from jmoe.routing import Routing, route, top_k_routing
from jmoe.row_map import RowMap

__version__ = "0.1.0"

__all__ = [
    "BalancingBias",
    "Choices",
    "ClampedSwiGLU",
    "CosineGate",
    "ExpertGroups",
    "GatedActivation",
    "GatedMLPExperts",
    "Implementation",
    "LinearGate",
    "MLPExperts",
    "MoE",
    "MoEStats",
    "Permutation",
    "Quantized",
    "Router",
    "RouterNoise",
    "Routing",
    "RowMap",
    "SharedExperts",
    "Strategy",
    "decode",
    "encode",
    "exchange",
    "exchange_back",
    "expert_mlp",
    "grouped_matmul",
    "losses",
    "make_mesh",
    "mesh_axes",
    "move_in_fp8",
    "pad_batch",
    "permute",
    "quantize",
    "route",
    "sort_chunks",
    "top_k_routing",
    "unpermute",
    "update_balancing_bias",
]
