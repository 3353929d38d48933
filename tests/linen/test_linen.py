import dataclasses
import inspect

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import jmoe
from jmoe import linen
from tests import oracle
from tests.ops.helpers import sample_normal
from tests.parallel.layers import FULL_ALL_GATHER
from tests.parallel.meshes import make_test_mesh, needs_8_devices

D, H, E, KEY = 6, 10, 4, jax.random.key(0)
X = sample_normal(np.random.default_rng(0), 2, 8, D)
MASK = np.arange(8) < np.array([[8], [5]])


def make_layer(router=None, experts=None, **options):
    experts = experts or linen.GatedMLPExperts(D, H, E)
    return linen.MoE(linen.Router(D, E, **router or {}), experts, **options)


def make_random_variables(model, *args, **kwargs):
    rng, shapes = np.random.default_rng(1), jax.eval_shape(model.init, KEY, *args, **kwargs)
    return jax.tree.map(lambda leaf: sample_normal(rng, *leaf.shape) / 2, shapes)


def test_is_the_nnx_layer():
    model = make_layer(shared=linen.SharedExperts(D, H), capacity=3)
    (y, _), variables = jax.jit(model.init_with_output)(KEY, X, mask=MASK)
    assert list(variables) == ["params"]

    def apply_nnx_layer(params):
        rngs = nnx.Rngs(0)
        parts = jmoe.Router(D, E, rngs=rngs), jmoe.GatedMLPExperts(D, H, E, rngs=rngs)
        layer = jmoe.MoE(*parts, shared=jmoe.SharedExperts(D, H, rngs=rngs), capacity=3)
        nnx.update(layer, params)
        return layer(X, mask=MASK)[0]

    def compute_results(function):
        out, pullback = jax.vjp(function, variables["params"])
        return out, pullback(X)

    expected = jax.jit(lambda: compute_results(apply_nnx_layer))()
    actual = jax.jit(
        lambda: compute_results(lambda p: model.apply({"params": p}, X, mask=MASK)[0])
    )()
    oracle.assert_close((y, actual), (expected[0], expected))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        y, stats = make_layer({"balancing_bias": True}, logical_axes=True, name="moe")(x)
        return x + y, stats


def test_scan_remat_and_logical_axes():
    model = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0, "balancing": 0},
        split_rngs={"params": True},
        length=2,
        metadata_params={nn.PARTITION_NAME: "layers"},
    )()
    variables = jax.jit(model.init)(KEY, X, None)
    specs = nn.get_partition_spec(variables)["params"]["moe"]
    assert specs["experts"]["down"]["kernel"] == jax.P("layers", "expert", "mlp", "embed")
    unboxed = nn.unbox(variables)
    assert not np.allclose(*unboxed["params"]["moe"]["experts"]["up"]["kernel"])

    def compute_scanned_loss(variables):
        y, stats = model.apply(variables, X, None)
        return (y * X).sum(), stats

    def compute_looped_loss(variables, y=X):
        for layer in range(2):
            y, _ = Block().apply(jax.tree.map(lambda leaf, i=layer: leaf[i], variables), y)
        return (y * X).sum()

    gradients, stats = jax.jit(jax.grad(compute_scanned_loss, has_aux=True))(variables)
    oracle.assert_close(nn.unbox(gradients), jax.jit(jax.grad(compute_looped_loss))(unboxed))
    [bias] = jax.tree.leaves(linen.update_balancing_bias(unboxed["balancing"], stats.counts, 1.0))
    np.testing.assert_array_equal(bias, np.sign(8 - stats.counts))


@needs_8_devices
@pytest.mark.parametrize(
    ("axis_type", "rules"), [(AxisType.Auto, [("expert", "expert")]), (AxisType.Explicit, [])]
)
def test_on_a_mesh(axis_type, rules):
    model = make_layer(shared=nn.Dense(D), logical_axes=True, strategy=FULL_ALL_GATHER)
    variables = make_random_variables(model, X)
    expected = jax.jit(model.apply)(variables, X, mask=MASK)
    mesh = make_test_mesh(axis_type, data=2, expert=E)
    with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
        initialized = nn.unbox(jax.jit(model.init)(KEY, X))
        actual = jax.jit(model.apply)(variables, X, mask=MASK)
    assert initialized["params"]["experts"]["up"]["kernel"].sharding.spec[0] == "expert"
    oracle.assert_close(actual, expected)
    assert "kernel" in variables["params"]["shared"] and not np.asarray(actual[0])[~MASK].any()


def test_noise_follows_the_dropout_key():
    model = make_layer({"noise": linen.RouterNoise(std=1.0)})
    variables = make_random_variables(model, X)
    noisy = jax.jit(lambda seed: model.apply(variables, X, rngs={"dropout": jax.random.key(seed)}))
    assert np.array_equal(noisy(0)[0], noisy(0)[0]) and not np.allclose(noisy(0)[0], noisy(1)[0])
    noiseless = jax.jit(lambda: model.apply(variables, X, deterministic=True))()
    oracle.assert_close(noiseless, jax.jit(make_layer().apply)(variables, X))
    with pytest.raises(flax.errors.InvalidRngError, match="dropout"):
        model.apply(variables, X)


class Expert(nn.Module):
    @nn.compact
    def __call__(self, token, *, time, train):
        init = nn.with_logical_partitioning(nn.initializers.normal(), ("embed", "out"))
        y = nn.Dense(3, use_bias=False, kernel_init=init)(token) * time
        return nn.Dropout(0.5, deterministic=not train)(y)


def test_linen_module_as_an_expert():
    model = make_layer({"top_k": E}, linen.Experts(Expert(), E), logical_axes=True)

    def call(method, first, train=False, **kwargs):
        args = {"token_args": {"time": X[..., 0]}, "expert_args": {"train": train}}
        return jax.jit(lambda first: method(first, X, **args, **kwargs))(first)

    variables = call(model.init, KEY)
    kernel = variables["params"]["experts"]["stack"]["Dense_0"]["kernel"]
    assert kernel.names == ("expert", "embed", "out") and not np.allclose(*kernel.value[:2])
    scores = jax.nn.softmax(X @ nn.unbox(variables)["params"]["router"]["gate"]["kernel"])
    expected = np.einsum("bte,btd,edo->bto", scores, X, kernel.value) * X[..., :1]
    oracle.assert_close(call(model.apply, variables)[0], expected)
    assert not np.allclose(call(model.apply, variables, True, rngs={"dropout": KEY})[0], expected)


def test_linen_module_as_a_sequence_expert():
    class Mixer(nn.Module):
        @nn.compact
        def __call__(self, rows, slots):
            return nn.Dense(3)(slots.attention_mask() @ rows)

    model = make_layer(experts=linen.SequenceExperts(Mixer(), E))
    (y, _), variables = jax.eval_shape(model.init_with_output, KEY, X)
    assert y.shape == (2, 8, 3)
    assert variables["params"]["experts"]["stack"]["Dense_0"]["kernel"].shape == (E, D, 3)


def test_decoding():
    model = make_layer(experts=linen.AttentionExperts(D, 2, E))
    variables = make_random_variables(model, X)

    @jax.jit
    def apply_and_decode(variables):
        layer = model.bind(variables)
        return layer(X)[0], layer.decode_step(X, layer.init_cache((2,), 8))[0]

    oracle.assert_close(*apply_and_decode(variables))


def test_standalone_parts():
    class Projected(nn.Module):
        @nn.compact
        def __call__(self, x):
            choices = linen.Standalone(linen.Router(D, E, top_k=E), name="router")(x)
            return linen.Standalone(linen.ExpertLinear(D, 3, E), name="linear")(x, choices)

    params = make_random_variables(Projected(), X)["params"]
    scores = jax.nn.softmax(X @ params["router"]["gate"]["kernel"])
    expected = np.einsum("bte,btd,edo->bto", scores, X, params["linear"]["kernel"])
    oracle.assert_close(jax.jit(Projected().apply)({"params": params}, X), expected)


def test_takes_every_option_of_the_nnx_layer():
    assert inspect.signature(jmoe.MoE.__init__).parameters.keys() - {"self"} <= {
        field.name for field in dataclasses.fields(linen.MoE)
    }


def test_bad_input():
    with pytest.raises(ValueError, match=r"experts.down.kernel has shape \(4, 10, 6\)"):
        make_layer(experts=linen.GatedMLPExperts(D, 7, E)).apply(
            make_random_variables(make_layer(), X), X
        )
    with pytest.raises(TypeError, match="but rngs"):
        linen.Router(D, E, rngs=nnx.Rngs(0))
    boxed = nn.with_logical_partitioning(nn.initializers.normal(), ("a", "b", "c", "d"))
    for model, message in [
        (make_layer(experts=linen.MLPExperts(D, H, E, kernel_init=boxed)), "names the axes"),
        (make_layer(logical_axes={"experts.w": ("a",)}), "names 'experts.w'"),
        (make_layer({"gate": nn.Dense(E)}), "gate= cannot be a Linen module"),
        (make_layer({"gate": jmoe.LinearGate(D, E, rngs=nnx.Rngs(0))}), "gate= got the NNX module"),
        (make_layer(shared=nnx.BatchNorm(D, rngs=nnx.Rngs(0))), "shared= got the NNX module"),
        (make_layer(experts=nn.Dense(3)), r"jmoe\.linen\.Experts"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(model.init, KEY, jnp.asarray(X))
