"""The fused MLP's primitives under JAX's transformations, against the dense formula.

Hopper runs the kernels. Any other device lowers the same primitives to the reference MLP.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AxisType

import jmoe
from jmoe.core.backend import Backends
from tests import oracle
from tests.conftest import ON_HOPPER
from tests.ops.helpers import list_primitives, sample_normal
from tests.ops.transforms import TRANSFORMS, compose_vmap_and_grad, make_gradient, make_loss

T, K, E, D, H, B = 7, 2, 3, 8, 12, 4
SHAPES = {"up": (E, D, H), "gate": (E, D, H), "up_bias": (E, H), "down": (E, H, D)}
# The reference takes float32 too, which allows a tighter bound.
DTYPE, TOLERANCE = ("float16", 1e-2) if ON_HOPPER else ("float32", 2e-5)


@pytest.fixture(autouse=True)
def always_fuse(monkeypatch):
    if not ON_HOPPER:
        monkeypatch.setattr(Backends, "expect_pallas", lambda *_: True)


def make_inputs(*batch):
    rng = np.random.default_rng(0)
    params = {name: sample_normal(rng, *batch, *shape) / 3 for name, shape in SHAPES.items()}
    x, weights = sample_normal(rng, *batch, T, D), sample_normal(rng, *batch, T, K) / 2
    return rng.integers(-1, E, (*batch, T, K)), x, weights, params


def mlp(ids, x, weights, params, activation=jax.nn.silu):
    x, params = jax.tree.map(lambda array: array.astype(DTYPE), (x, params))
    return jmoe.expert_mlp(x, ids, weights, **params, activation=activation).astype(jnp.float32)


def run_dense_mlp(ids, x, weights, params, activation=jax.nn.silu):
    # Not at zero, where the oracle evaluates the assignments that have no expert.
    return oracle.expert_mlp(x, ids, weights, params, lambda z: activation(z + 1e-30))


def compute_expected(transform, ids, *floats):
    ids = ids.astype("int32")  # The same dtype with the oracle's 64 bits as without.
    return oracle.evaluate(functools.partial(transform(run_dense_mlp), ids), *floats)


def assert_matches_reference(transform, inputs):
    actual = jax.jit(transform(mlp))(*inputs)
    oracle.assert_close(actual, compute_expected(transform, *inputs), TOLERANCE)


def get_primitive_names(function, *args):
    return {name for name in list_primitives(function, *args) if name.startswith("jmoe")}


def test_calls_gradients_and_batches_of_tokens_are_fused():
    inputs, batched = make_inputs(), jax.vmap(mlp, (0, 0, 0, None))
    batch = *make_inputs(B)[:3], inputs[3]
    both_passes = {"jmoe__call_and_save", "jmoe__gradients"}
    assert (
        get_primitive_names(mlp, *inputs) == get_primitive_names(batched, *batch) == {"jmoe__call"}
    )
    assert (
        get_primitive_names(make_gradient(mlp), *inputs)
        == get_primitive_names(make_gradient(batched), *batch)
        == both_passes
    )


@pytest.mark.parametrize("transform", ["vmap", "jvp"])
def test_only_the_primitive_writes_residuals(transform):
    """A pullback that is returned from a transformation may later run on the kernels."""
    ids, x, weights, params = make_inputs()

    def make_pullback(x):
        return jax.vjp(lambda x: mlp(ids, x, weights, params), x)[1]

    def get_pullback(x):
        if transform == "jvp":
            return jax.jvp(make_pullback, (x,), (x,))[0]
        return jax.tree.map(lambda leaf: leaf[0], jax.vmap(make_pullback)(x[None]))

    def get_live_calls(function):
        jaxpr = jax.make_jaxpr(function)(x).jaxpr
        return str(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])

    assert "jmoe__call_and_save" in get_live_calls(get_pullback)
    gradients = jax.grad(lambda x: mlp(ids, x, weights, params).sum())
    inside = {
        "vmap": lambda x: jax.vmap(gradients)(x[None]),
        "jvp": lambda x: jax.jvp(gradients, (x,), (x,)),
    }
    assert "jmoe__call_and_save" not in get_live_calls(inside[transform])
    actual, expected = jax.jit(lambda x: (get_pullback(x)(x), make_pullback(x)(x)))(x)
    oracle.assert_close(actual, expected, TOLERANCE)


def test_gpt_oss_activation_is_fused():
    clamped = functools.partial(mlp, activation=jmoe.ClampedSwiGLU(limit=0.5))

    def dense(ids, x, weights, params):
        gate = jnp.minimum(x @ params["gate"], 0.5)
        up = jnp.clip(x @ params["up"] + params["up_bias"][:, None], -0.5, 0.5)
        every = ((up + 1) * gate * jax.nn.sigmoid(1.702 * gate)) @ params["down"]
        return jnp.einsum("tke,tk,eto->to", ids[..., None] == np.arange(E), weights, every)

    ids, *floats = inputs = make_inputs()
    assert get_primitive_names(clamped, *inputs) == {"jmoe__call"}
    expected = oracle.evaluate(functools.partial(make_gradient(dense), ids), *floats)
    oracle.assert_close(jax.jit(make_gradient(clamped))(*inputs), expected, TOLERANCE)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(name):
    assert_matches_reference(TRANSFORMS[name], make_inputs())


@pytest.mark.parametrize("trained", ["up", "down"])
def test_the_other_parameters_are_frozen(trained):
    def make_single_gradient(f):
        def run(ids, x, weights, params):
            loss = functools.partial(make_loss(f), ids, x, weights)
            return jax.grad(lambda value: loss(params | {trained: value}))(params[trained])

        return run

    assert_matches_reference(make_single_gradient, make_inputs())


@pytest.mark.parametrize("axes", [(0, 1, 0, None), (0, None, None, None), (None, None, None, 1)])
def test_vmap(axes):
    inputs = [
        jax.tree.map(lambda a, axis=axis: a[0] if axis is None else np.moveaxis(a, 0, axis), tree)
        for tree, axis in zip(make_inputs(B), axes, strict=True)
    ]
    assert_matches_reference(functools.partial(compose_vmap_and_grad, axes=axes), inputs)


@pytest.mark.parametrize("name", ["grad of checkpoint in scan", "jvp of grad"])
def test_shard_map_sums_the_gradients_of_shared_parameters(name):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    tokens = (array.reshape(mesh.size * T, -1) for array in make_inputs(mesh.size)[:3])
    inputs = *tokens, make_inputs()[3]
    sharded = jax.shard_map(mlp, mesh=mesh, in_specs=(*[P("data")] * 3, P()), out_specs=P("data"))
    actual = jax.jit(TRANSFORMS[name](sharded))(*inputs)
    oracle.assert_close(actual, compute_expected(TRANSFORMS[name], *inputs), TOLERANCE)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_under_a_global_mesh(axis_type):
    inputs = *make_inputs(jax.device_count())[:3], make_inputs()[3]

    def transform(f):
        return jax.vmap(functools.partial(f, activation=jax.nn.gelu), (0, 0, 0, None))

    sharded = jax.shard_map(transform(mlp), in_specs=(*[P("data")] * 3, P()), out_specs=P("data"))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (axis_type,))):
        actual = jax.jit(sharded)(*jax.device_put(inputs[:3], P("data")), inputs[3])
    oracle.assert_close(actual, compute_expected(transform, *inputs), TOLERANCE)


def make_value_and_gradient(f):
    return lambda *args: (f(*args), make_gradient(f)(*args))


def test_eager_calls():
    inputs = make_inputs()
    actual = make_value_and_gradient(mlp)(*inputs)
    oracle.assert_close(actual, compute_expected(make_value_and_gradient, *inputs), TOLERANCE)


@jax.custom_vjp
def straight_through(z):
    return jnp.tanh(z)


straight_through.defvjp(lambda z: (jnp.tanh(z), None), lambda _, cotangent: (cotangent,))


@pytest.mark.parametrize(
    ("activation", "is_fused"),
    [
        pytest.param(jax.nn.softmax, False, id="softmax"),
        pytest.param(lambda z: z * np.arange(H, dtype="f4") / H, False, id="closes over an array"),
        pytest.param(lambda z: lax.rev(z, [z.ndim - 1]), False, id="reverses"),
        pytest.param(lambda z: z * jnp.sqrt(abs(z)), False, id="no gradient at zero"),
        pytest.param(lambda z: jnp.log(jax.nn.sigmoid(z)), False, id="needs small sigmoids"),
        pytest.param(functools.partial(jax.nn.gelu, approximate=False), True, id="exact GELU"),
        pytest.param(jax.nn.sigmoid, True, id="not zero at zero"),
        pytest.param(straight_through, True, id="custom_vjp"),
    ],
)
def test_activations(activation, is_fused):
    def transform(f):
        return make_value_and_gradient(functools.partial(f, activation=activation))

    inputs = make_inputs()
    assert ("jmoe__call" in get_primitive_names(transform(mlp), *inputs)) == is_fused
    assert_matches_reference(transform, inputs)


def test_an_activation_with_a_learned_scalar():
    def transform(f):
        def run_with_slope(ids, x, weights, params):
            slope = params["up_bias"][0, 0]
            return f(ids, x, weights, params, lambda z: jnp.tanh(slope * z))

        return make_value_and_gradient(run_with_slope)

    assert_matches_reference(transform, make_inputs())


def test_activations_that_differ_in_a_constant_are_not_confused():
    inputs = make_inputs()
    for slope in (0.5, 2.0):

        def transform(f, slope=slope):
            return functools.partial(f, activation=lambda z: jnp.tanh(slope * z))

        oracle.assert_close(
            transform(mlp)(*inputs), compute_expected(transform, *inputs), TOLERANCE
        )
