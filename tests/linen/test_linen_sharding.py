"""Linen models that are sharded by logical rules and `jax.jit`'s shardings."""

import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax import P
from jax.sharding import AxisType

from jmoe import linen
from tests.modules.layers import make_tokens
from tests.oracle import assert_close
from tests.parallel.layers import FULL_ALL_TO_ALL
from tests.parallel.meshes import make_test_mesh, needs_8_devices
from tests.parallel.programs import parse_collectives
from tests.parallel.transformer import VOCABULARY_SIZE, Transformer, get_shardings

pytestmark = needs_8_devices

D, H, E, KEY = 16, 48, 8, jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(8, 6))
X = make_tokens(shape=(8, 4, D))
MODEL = Transformer(D, H, E, (("strategy", FULL_ALL_TO_ALL),))
RULES = (("batch", ("fsdp", "ep")), ("expert", "ep"), ("embed", "fsdp"))


@functools.cache
def compute_reference():
    variables = jax.jit(MODEL.init)(KEY, TOKENS)
    return variables, jax.jit(jax.grad(MODEL.apply))(variables, TOKENS)


@pytest.mark.parametrize(
    ("fsdp", "ep", "is_mesh_set"), [(2, 4, False), (2, 4, True), (8, 1, False)]
)
def test_a_transformer_gives_the_one_device_gradients(fsdp, ep, is_mesh_set):
    expected_variables, expected = compute_reference()
    mesh = make_test_mesh(fsdp=fsdp, ep=ep)
    with jax.set_mesh(mesh if is_mesh_set else None), nn.logical_axis_rules(RULES):
        _, shardings = get_shardings(MODEL, TOKENS, mesh, RULES)
        variables = jax.jit(MODEL.init, out_shardings=shardings[0])(KEY, TOKENS)
        step = jax.jit(jax.grad(MODEL.apply), in_shardings=shardings, out_shardings=shardings[0])
        compiled = step.lower(variables, TOKENS).compile()
        gradients = compiled(variables, TOKENS)
    assert_close(nn.unbox((variables, gradients)), nn.unbox((expected_variables, expected)), 5e-5)

    # The layer's own collectives. Each is in the scan's body, so the sizes are one layer's.
    layer_collectives = [c for c in parse_collectives(compiled) if "moe" in c.operation_name]
    sizes = {
        c.kind: [d.result_bytes for d in layer_collectives if d.kind == c.kind]
        for c in layer_collectives
    }
    local_kernel_bytes = E // ep * D * H * 4
    assert set(sizes.pop("all-gather")) == {local_kernel_bytes}
    assert sum(sizes.pop("reduce-scatter")) == 3 * local_kernel_bytes // fsdp
    assert max(sizes.pop("all-reduce")) < local_kernel_bytes  # The router, and statistics.
    assert set(sizes) == ({"all-to-all"} if ep > 1 else set())
    assert max(c.result_bytes for c in parse_collectives(compiled)) <= 3 * local_kernel_bytes


def make_layer(experts=None, **options):
    experts = experts or linen.MLPExperts(D, H, E)
    return linen.MoE(linen.Router(D, E), experts, strategy=FULL_ALL_TO_ALL, **options)


@pytest.mark.parametrize(
    ("axis_type", "logical_axes", "is_unboxed"),
    [
        (AxisType.Auto, True, False),
        (AxisType.Auto, True, True),
        (AxisType.Auto, False, True),
        (AxisType.Explicit, True, False),
    ],
)
def test_logical_rules_decide_the_expert_axis(axis_type, logical_axes, is_unboxed):
    layer, rules = make_layer(logical_axes=logical_axes), [("expert", "expert"), ("embed", "fsdp")]
    variables = jax.eval_shape(layer.init, KEY, X)
    variables = nn.unbox(variables) if is_unboxed else variables
    with jax.set_mesh(make_test_mesh(axis_type, fsdp=8, expert=1)), nn.logical_axis_rules(rules):
        text = jax.jit(layer.apply).lower(variables, X).as_text()
    assert "all_gather" in text and "all_to_all" not in text


def test_init_follows_logical_rules_under_explicit_axes():
    layer, rules = make_layer(logical_axes=True), [("expert", "b"), ("mlp", "a")]
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, a=2, b=4)), nn.logical_axis_rules(rules):
        kernel = jax.eval_shape(layer.init, KEY, X)["params"]["experts"]["down"]["kernel"]
    assert kernel.value.sharding.spec == P("b", "a", None)


class Expert(nn.Module):
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, token):
        hidden = nn.Dense(H, use_bias=False, kernel_init=self.kernel_init)(token)
        return nn.with_logical_constraint(hidden, ("mlp",))


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize("is_logical", [False, True])
def test_a_boxed_initializer_names_one_experts_axes(is_logical, is_custom):
    init = nn.initializers.normal()
    if is_logical:
        init, names = nn.with_logical_partitioning(init, (None, "mlp")), ("expert", None, "mlp")
    else:
        init, names = nn.with_partitioning(init, (None, "tp")), ("ep", None, "tp")
    custom, built_in = linen.Experts(Expert(init), E), linen.MLPExperts(D, H, E, kernel_init=init)
    layer = make_layer(custom if is_custom else built_in)
    rules = [("expert", "ep"), ("mlp", "tp")]
    with jax.set_mesh(make_test_mesh(ep=4, tp=2)), nn.logical_axis_rules(rules):
        experts = jax.jit(layer.init)(KEY, X)["params"]["experts"]
    kernel = (experts["stack"]["Dense_0"] if is_custom else experts["up"])["kernel"]
    assert kernel.names == names and isinstance(kernel, nn.LogicallyPartitioned) == is_logical
    assert kernel.value.addressable_data(0).shape == (2, D, H // 2)


def test_a_linen_expert_with_arguments_is_initialized_under_explicit_axes():
    class ScaledExpert(nn.Module):
        @nn.compact
        def __call__(self, token, scale):
            return nn.Dense(H)(token) * scale

    layer = make_layer(linen.Experts(ScaledExpert(), E))
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, expert=8)):
        x = jax.device_put(X, P("expert"))
        variables = jax.eval_shape(layer.init, KEY, x, expert_args={"scale": x.sum()})
    assert variables["params"]["experts"]["stack"]["Dense_0"]["kernel"].sharding.spec[0] == "expert"


def test_logical_rules_leave_a_gate_with_a_scalar_parameter_replicated():
    router = linen.Router(D, E, gate=linen.CosineGate(D, E, d_projection=8))
    layer = linen.MoE(router, linen.MLPExperts(D, H, E), logical_axes=True)
    with (
        jax.set_mesh(make_test_mesh(AxisType.Explicit, x=8)),
        nn.logical_axis_rules([("expert", "x")]),
    ):
        gate = jax.jit(layer.init)(KEY, X)["params"]["router"]["gate"]
    assert all(leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves(gate))
