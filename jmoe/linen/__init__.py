"""The modules for Flax Linen models. Each part takes its NNX class's arguments except `rngs`."""

from jmoe import modules
from jmoe.linen.bridge import MoE, Standalone, update_balancing_bias
from jmoe.linen.parts import Part, make_part_factory

Router = make_part_factory(modules.Router)
ExpertChoiceRouter = make_part_factory(modules.ExpertChoiceRouter)
LinearGate = make_part_factory(modules.LinearGate)
CosineGate = make_part_factory(modules.CosineGate)
RouterNoise = make_part_factory(modules.RouterNoise)
MLPExperts = make_part_factory(modules.MLPExperts)
GatedMLPExperts = make_part_factory(modules.GatedMLPExperts)
FrozenExperts = make_part_factory(modules.FrozenExperts)
LoRAExperts = make_part_factory(modules.LoRAExperts)
AttentionExperts = make_part_factory(modules.AttentionExperts)
Experts = make_part_factory(modules.Experts)
SequenceExperts = make_part_factory(modules.SequenceExperts)
SharedExperts = make_part_factory(modules.SharedExperts)
ExpertLinear = make_part_factory(modules.ExpertLinear)
HashRouter = make_part_factory(modules.HashRouter)
IdentityExperts = make_part_factory(modules.IdentityExperts)
LatentProjection = make_part_factory(modules.LatentProjection)
NullExperts = make_part_factory(modules.NullExperts)
ReLURouter = make_part_factory(modules.ReLURouter)
TopPRouter = make_part_factory(modules.TopPRouter)

__all__ = [
    "AttentionExperts",
    "CosineGate",
    "ExpertChoiceRouter",
    "ExpertLinear",
    "Experts",
    "FrozenExperts",
    "GatedMLPExperts",
    "HashRouter",
    "IdentityExperts",
    "LatentProjection",
    "LinearGate",
    "LoRAExperts",
    "MLPExperts",
    "MoE",
    "NullExperts",
    "Part",
    "ReLURouter",
    "Router",
    "RouterNoise",
    "SequenceExperts",
    "SharedExperts",
    "Standalone",
    "TopPRouter",
    "make_part_factory",
    "update_balancing_bias",
]
