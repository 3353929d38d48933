"""Custom experts that match the MLP pattern run on the fused kernels, and others do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.core.backend import Backends
from tests.conftest import ON_HOPPER
from tests.modules.layers import make_normal_initializer
from tests.ops.helpers import list_primitives, sample_normal
from tests.oracle import assert_close
from tests.parallel.meshes import make_test_mesh, needs_8_devices

T, D, H, E, K = 24, 16, 24, 4, 2


@pytest.fixture(autouse=True)
def mock_kernel_availability(monkeypatch):
    """The fused primitives then run on their XLA fallback."""

    def expect_pallas(backends, implementation, dtype):
        return implementation != "xla" and dtype in backends.pallas_dtypes

    if not ON_HOPPER:
        monkeypatch.setattr(Backends, "expect_pallas", expect_pallas)


class FunctionExpert(nnx.Module):
    def __init__(self, body, rngs, use_bias, dtype):
        init = {
            "kernel_init": make_normal_initializer(0),
            "bias_init": make_normal_initializer(1),
            "rngs": rngs,
        }
        self.a, self.b, self.out = (
            nnx.Linear(*sizes, use_bias=use_bias, dtype=dtype, **init)
            for sizes in ((D, H), (D, H), (H, D))
        )
        self.body, self.dropout = body, nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, token, **args):
        return self.body(self, token, **args)


def make_layer(body, use_bias=False, dtype=jnp.float16, **options):
    rngs = nnx.Rngs(0)
    experts = jmoe.Experts(lambda r: FunctionExpert(body, r, use_bias, dtype), E, rngs=rngs)
    return jmoe.MoE(jmoe.Router(D, E, K, rngs=rngs), experts, **options)


def is_fused(layer, **call):
    def apply(x):
        return nnx.clone(layer)(x, **call)[0]

    return "jmoe__call" in list_primitives(apply, np.ones((T, D), np.float32))


@nnx.jit
def compute_output_and_gradients(layer, x, dy):
    def compute_loss(layer, x):
        y = layer(x)[0]
        return jnp.sum(y * dy), y

    return nnx.grad(compute_loss, argnums=(0, 1), has_aux=True)(layer, x)


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 2,))


def apply_swiglu(m, x):
    return m.out(jax.nn.silu(m.a(x)) * m.b(x))


def apply_swapped_geglu(m, x):
    return m.out(m.a(x) * jax.nn.gelu(m.b(x)))


def apply_custom_vjp(m, x):
    return m.out(halve_gradient(jnp.tanh(m.b(x))))


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (apply_swiglu, {"capacity": 9}),
        (apply_swapped_geglu, {"use_bias": True}),
        (apply_custom_vjp, {"use_bias": True}),
    ],
)
def test_an_mlp_is_fused_to_the_same_result(body, options):
    x, dy = sample_normal(np.random.default_rng(0), 2, T, D)
    fused, exact = make_layer(body, **options), make_layer(body, dtype=None, **options)
    assert is_fused(fused)
    assert not is_fused(exact)
    assert_close(
        compute_output_and_gradients(fused, x, dy), compute_output_and_gradients(exact, x, dy), 5e-3
    )


@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.relu,
        jax.nn.elu,
        lambda z: jax.nn.gelu(z, approximate=False),
        lambda z: jax.nn.relu(z) ** 2,
    ],
)
def test_common_activations_are_fused(activation):
    assert is_fused(make_layer(lambda m, x: m.out(activation(m.a(x)))))


def test_an_activation_with_no_gradient_still_runs_forward():
    @jax.custom_vjp
    def apply_forward_only(z):
        return jnp.tanh(z)

    def raise_in_backward(*_):
        raise NotImplementedError

    apply_forward_only.defvjp(lambda z: (apply_forward_only(z), None), raise_in_backward)
    assert not is_fused(make_layer(lambda m, x: m.out(apply_forward_only(m.a(x)))))


@needs_8_devices
def test_a_second_derivative_inside_a_shard_map():
    def compute_hvp(dtype, x):
        graph, state = nnx.split(make_layer(apply_swapped_geglu, dtype=dtype))
        specs = {"in_specs": (jax.P(), jax.P("user_axis")), "out_specs": jax.P("user_axis")}
        mesh = make_test_mesh(jax.sharding.AxisType.Auto, user_axis=2)
        layer = jax.shard_map(lambda s, x: nnx.merge(graph, s)(x)[0], mesh=mesh, **specs)
        gradient = jax.grad(lambda x: layer(state, x).astype(jnp.float32).sum())
        return jax.grad(lambda z: (gradient(z) * x).sum())(x)

    x, run = sample_normal(np.random.default_rng(0), T, D), jax.jit(compute_hvp, static_argnums=0)
    assert_close(run(jnp.float16, x), run(None, x), 5e-3)


@needs_8_devices
def test_an_mlp_is_fused_on_a_mesh():
    x, dy = sample_normal(np.random.default_rng(0), 2, T, D)
    expected = compute_output_and_gradients(make_layer(apply_swiglu, dtype=None), x, dy)
    with jax.set_mesh(make_test_mesh(jax.sharding.AxisType.Auto, data=2, expert=4)):
        layer = make_layer(apply_swiglu, strategy=jmoe.Strategy("exchange_tokens", slack=8))
        assert is_fused(layer)
        assert_close(compute_output_and_gradients(layer, x, dy), expected, 5e-3)


def round_to_fp8(x):
    return x.astype(jnp.float8_e4m3fn).astype(jnp.float16)


def apply_with_print(m, x):
    jax.debug.print("called")
    return apply_swiglu(m, x)


NON_MATCHING_EXPERTS = {
    "residual": lambda m, x: apply_swiglu(m, x) + x.astype(jnp.float16),
    "scaled output": lambda m, x: 2 * apply_swiglu(m, x),
    "scaled input": lambda m, x: apply_swiglu(m, 2 * x),
    "rounded input": lambda m, x: apply_swiglu(m, round_to_fp8(x)),
    "rounded weights": lambda m, x: m.a(x) @ round_to_fp8(m.out.kernel[...]),
    "transposed weights": lambda m, x: m.a(x) @ m.b.kernel[...].astype(jnp.float16).T,
    "three projections": lambda m, x: m.out(m.a(x) * m.b(x) * m.a(x)),
    "mixed units": lambda m, x: m.out(jax.nn.softmax(m.a(x))),
    "learned activation": lambda m, x: m.out(m.a(x) * m.b.kernel[0].astype(jnp.float16)),
    "dropout": lambda m, x: m.out(m.dropout(m.a(x))),
    "side effect": apply_with_print,
}


@pytest.mark.parametrize("name", NON_MATCHING_EXPERTS)
def test_a_non_matching_expert_is_not_fused(name):
    assert not is_fused(make_layer(NON_MATCHING_EXPERTS[name]))


@pytest.mark.parametrize(
    "call", [{"expert_args": {"s": np.float16(2)}}, {"token_args": {"s": np.ones(T, np.float16)}}]
)
def test_an_argument_that_reaches_the_activation_prevents_fusing(call):
    call = jax.tree.map(jnp.asarray, call)
    layer = make_layer(lambda m, x, s: m.out(m.a(x) * s))
    assert not is_fused(layer, **call)
