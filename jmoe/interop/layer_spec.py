"""The description of one model's MoE block, and the layer that computes it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, Self

from flax import nnx
from jax.typing import DTypeLike

from jmoe.interop.activations import get_activation
from jmoe.interop.config import ModelConfig
from jmoe.interop.tensor_names import LAYER_PATTERN, TensorNames
from jmoe.modules import (
    ExpertGroups,
    GatedMLPExperts,
    IdentityExperts,
    LatentProjection,
    LinearGate,
    MoE,
    Router,
    RouterNoise,
    SharedExperts,
)
from jmoe.ops.mlp.activations import Activation
from jmoe.ops.router.scores import Score

Constructor = Callable[..., Any]

# These vary with the family, and with the version of transformers that wrote the file.
NUM_EXPERTS_FIELDS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
TOP_K_FIELDS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
TOP_K_FIELDS += ("moe_k", "moe_topk", "moe_top_k")  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What one MoE block computes, and where a checkpoint stores its variables.

    Each `make_*` is called with the arguments of its default, so a `functools.partial` adds
    options, as in `make_gate=partial(jmoe.LinearGate, use_bias=True)`.

    Attributes:
        d_model: D.
        d_hidden: H.
        num_experts: E, without any extra experts.
        top_k: K.
        activation: the routed experts'.
        score: as in `Router`.
        normalize: whether a token's weights sum to 1 before `scale`, even if K = 1.
        scale: as in `Router`.
        groups: as in `Router`.
        balancing_bias: as in `Router`.
        jitter: as in `RouterNoise`.
        capacity: as in `MoE`.
        d_shared: the hidden width of all shared experts together, or 0 for none.
        shared_activation: by default, `activation`.
        d_latent: the routed experts' input width if the block has a latent projection, else 0.
        num_extra_experts: the number of experts that the router has beyond E.
        make_gate: builds the gate.
        make_router: builds the router.
        make_experts: builds the routed experts.
        make_shared: builds the shared experts.
        make_latent: builds the latent projection.
        make_extra_experts: builds the extra experts.
        make_layer: builds the layer.
        tensors: for a variable's dotted path, a list of `TensorSpec`s or their keys. The first
            that the checkpoint has is read, and otherwise one of the names that jmoe knows.
        layer_pattern: a regular expression for the prefix of a layer's tensors, whose one group is
            the layer's index.
        ignored_pattern: a regular expression for the start of the names, after that prefix, that
            the block may have without using them.
    """

    d_model: int
    d_hidden: int
    num_experts: int
    top_k: int
    activation: Activation
    score: Score = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: ExpertGroups | None = None
    balancing_bias: bool = False
    jitter: float = 0.0
    capacity: int | None = None
    d_shared: int = 0
    shared_activation: Activation | None = None
    d_latent: int = 0
    num_extra_experts: int = 0
    make_gate: Constructor = LinearGate
    make_router: Constructor = Router
    make_experts: Constructor = GatedMLPExperts
    make_shared: Constructor = SharedExperts
    make_latent: Constructor = LatentProjection
    make_extra_experts: Constructor = IdentityExperts
    make_layer: Constructor = MoE
    tensors: TensorNames = dataclasses.field(default_factory=dict)
    layer_pattern: str = LAYER_PATTERN
    ignored_pattern: str | None = None

    @classmethod
    def from_config(cls, config: ModelConfig, **fields: Any) -> Self:
        """Reads the sizes and the activation that `fields` omits from their usual config fields."""
        readers: dict[str, Callable[[], Any]] = {
            "d_model": functools.partial(config.get_int, "hidden_size"),
            "d_hidden": functools.partial(config.get_int, "moe_intermediate_size"),
            "num_experts": functools.partial(config.get_int, *NUM_EXPERTS_FIELDS),
            "top_k": functools.partial(config.get_int, *TOP_K_FIELDS),
            "activation": functools.partial(get_activation, config),
        }
        return cls(
            **{name: read() for name, read in readers.items() if name not in fields} | fields
        )


def build_abstract_layer(
    spec: LayerSpec, dtype: DTypeLike | None, rngs: nnx.Rngs, options: dict[str, Any]
) -> MoE:
    """Builds the layer that computes `spec`. Its weights are `ShapeDtypeStruct`s."""
    moe = nnx.eval_shape(lambda: _build_layer(spec, dtype, nnx.Rngs(0), options))
    for _, node in nnx.iter_graph(moe):
        if isinstance(node, nnx.RngStream):
            stream = rngs["dropout"].fork()
            node.key.set_value(stream.key[...])
            node.count.set_value(stream.count[...])
    return moe


def _build_layer(
    spec: LayerSpec, dtype: DTypeLike | None, rngs: nnx.Rngs, options: dict[str, Any]
) -> MoE:
    d_model, num_logits = spec.d_model, spec.num_experts + spec.num_extra_experts
    common = {"dtype": dtype, "rngs": rngs}
    normalize: Literal[False, "always"] = "always" if spec.normalize else False
    router = spec.make_router(
        d_model,
        num_logits,
        spec.top_k,
        gate=spec.make_gate(d_model, num_logits, **common),
        score=spec.score,
        normalize=normalize,
        scale=spec.scale,
        groups=spec.groups,
        balancing_bias=spec.balancing_bias,
        noise=RouterNoise(jitter=spec.jitter, rngs=rngs) if spec.jitter else None,
        rngs=rngs,
    )
    sizes = spec.d_latent or d_model, spec.d_hidden, spec.num_experts
    experts = spec.make_experts(*sizes, activation=spec.activation, **common)
    parts: dict[str, Any] = {} if "capacity_factor" in options else {"capacity": spec.capacity}
    if spec.d_shared:
        activation = spec.shared_activation or spec.activation
        parts["shared"] = spec.make_shared(d_model, spec.d_shared, activation=activation, **common)
    if spec.d_latent:
        parts["latent"] = spec.make_latent(d_model, spec.d_latent, **common)
    if spec.num_extra_experts:
        parts["extra_experts"] = spec.make_extra_experts(spec.num_extra_experts)
    return spec.make_layer(router, experts, **parts | options)
