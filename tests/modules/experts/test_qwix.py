"""A qwix rule that matches routed experts raises, unless they implement it."""

import jax
import pytest
from flax import linen as nn
from flax import nnx

import jmoe
from tests.modules.layers import make_tokens
from tests.parallel.meshes import make_test_mesh, needs_8_devices

qwix = pytest.importorskip("qwix")
pytestmark = pytest.mark.filterwarnings(r"ignore::DeprecationWarning:qwix\..*")

D, H, E, X = 8, 16, 4, make_tokens(shape=(6, 8))
INT8 = {"weight_qtype": "int8", "act_qtype": "int8"}
SKIP_EXPERTS = qwix.QuantizationRule(module_path="moe/experts.*")


class Model(nnx.Module):
    def __init__(self, wrap):
        rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(D, D, rngs=rngs)
        experts = wrap(jmoe, jmoe.MLPExperts(D, H, E, rngs=rngs), rngs=rngs)
        self.moe = jmoe.MoE(jmoe.Router(D, E, rngs=rngs), experts)

    def __call__(self, x):
        return self.moe(self.dense(x))[0]


class LinenModel(nn.Module):
    experts: jmoe.linen.Part
    shared: jmoe.linen.Part | None = None

    @nn.compact
    def __call__(self, x):
        moe = jmoe.linen.MoE(jmoe.linen.Router(D, E), self.experts, self.shared, name="moe")
        return moe(nn.Dense(D)(x))[0]


def keep_experts(library, experts, **rngs):
    return experts


def add_adapters(library, experts, **rngs):
    return library.LoRAExperts(experts, 2, **rngs)


def freeze_experts(library, experts, **rngs):
    return library.FrozenExperts(experts, format="block_fp8")


def trace_nnx(provider, wrap=keep_experts):
    """Returns the text of the model's variables."""
    model = nnx.eval_shape(lambda: qwix.quantize_model(Model(wrap), provider, X, rngs=nnx.Rngs(0)))
    return str(nnx.to_pure_dict(nnx.state(model)))


def trace_linen(provider, wrap=keep_experts, shared=None):
    model = LinenModel(wrap(jmoe.linen, jmoe.linen.MLPExperts(D, H, E)), shared)
    return str(jax.eval_shape(qwix.quantize_model(model, provider).init, jax.random.key(0), X))


def make_lora_provider(*earlier_rules, module_path=".*", **options):
    rule = qwix.LoraRule(module_path=module_path, rank=2, alpha=2.0, **options)
    return qwix.LoraProvider([*earlier_rules, rule])


@pytest.mark.parametrize("trace", [trace_nnx, trace_linen])
def test_a_lora_rule_needs_lora_experts(trace):
    for module_path in ".*", ".*experts", ".*/up":
        with pytest.raises(ValueError, match=r"'moe/experts'.*jmoe.LoRAExperts\(experts, rank=2"):
            trace(make_lora_provider(module_path=module_path))
    with pytest.raises(ValueError, match=r"jmoe\.FrozenExperts"):
        trace(make_lora_provider(weight_qtype="int8"), add_adapters)
    assert "kernel_lora_a" in trace(make_lora_provider(), add_adapters)
    assert "kernel_lora_a" in trace(make_lora_provider(SKIP_EXPERTS))


@pytest.mark.parametrize("trace", [trace_nnx, trace_linen])
def test_a_quantization_rule_needs_quantized_experts(trace):
    rule = qwix.QuantizationRule(**INT8)
    for provider in qwix.PtqProvider([rule]), qwix.QtProvider([qwix.QtRule(**INT8)]):
        with pytest.raises(ValueError, match=r"jmoe\.FrozenExperts"):
            trace(provider)
    assert "qvalue" in trace(qwix.PtqProvider([rule]), freeze_experts)


def test_linen_rules_for_the_layer_or_its_shared_part_raise():
    with pytest.raises(ValueError, match=r"jmoe\.LoRAExperts"):
        trace_linen(make_lora_provider(module_path="moe"))
    with pytest.raises(ValueError, match="matches shared="):
        trace_linen(make_lora_provider(), add_adapters, jmoe.linen.SharedExperts(D, H))


@needs_8_devices
def test_a_cached_program_hides_no_rule():
    with jax.set_mesh(make_test_mesh(expert=2)):
        trace_nnx(make_lora_provider(SKIP_EXPERTS))
        with pytest.raises(ValueError, match=r"jmoe\.LoRAExperts"):
            trace_nnx(make_lora_provider())


def test_qwix_changes_no_matmul_of_skipped_experts():
    """qwix sees a Linen expert without its path, so the later rule would match it."""
    rules = [qwix.QtRule(module_path="experts.*"), qwix.QtRule(**INT8)]
    router = jmoe.linen.Router(D, E, gate=lambda x: x[..., :E])
    layer = jmoe.linen.MoE(router, jmoe.linen.Experts(nn.Dense(D), E))
    model = qwix.quantize_model(layer, qwix.QtProvider(rules))
    program = str(jax.make_jaxpr(model.init_with_output)(jax.random.key(0), X))
    assert "dot_general" in program and "i8[" not in program
