"""Eager calls run as cached programs, and behave as if they ran operation by operation."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests.ops.helpers import sample_normal

X = sample_normal(np.random.default_rng(0), 5, 8)


@contextlib.contextmanager
def record_compilations():
    """Yields a list with an entry for each program that is lowered, whatever the disk cache has."""
    names = []

    def record(event, _, fun_name=None, **__):
        if event.endswith("jaxpr_to_mlir_module_duration") and fun_name != "jit(precompile_kernel)":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def fill_module(build):
    """Builds a module without compiling its initializers."""
    rng = np.random.default_rng(0)

    def fill_leaf(leaf):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        return jnp.asarray(rng.uniform(-1, 1, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(fill_leaf, nnx.eval_shape(lambda: build(nnx.Rngs(0))))


def make_layer(**options):
    return fill_module(
        lambda rngs: jmoe.MoE(
            jmoe.Router(8, 4, rngs=rngs),
            jmoe.GatedMLPExperts(8, 8, 4, **options, rngs=rngs),
            shared=jmoe.SharedExperts(8, 8, rngs=rngs),
        )
    )


def test_a_layer_compiles_once_and_reads_its_current_state():
    layer = make_layer()
    with record_compilations() as names:
        y, _ = layer(X)
        layer.experts.down.kernel.set_value(jnp.asarray(np.zeros((4, 8, 8), np.float32)))
        shared_only, _ = layer(X)
        np.testing.assert_array_equal(make_layer()(X)[0], y)
    assert names.count("jit(_run_program)") == 1
    np.testing.assert_allclose(shared_only, layer.shared(X), rtol=1e-5)
    assert not np.allclose(shared_only, y)


def test_a_new_shape_costs_one_compilation_for_each_call():
    layer, kernels = make_layer(), np.ones((4, 8, 8), np.float32)
    x = np.concatenate([X, X])[:7]
    with record_compilations() as names:
        for _ in range(2):
            layer(x)
            routing = jmoe.top_k_routing(np.abs(x[:, :4]), 2, capacity=3)
            jmoe.decode(jmoe.encode(x, routing), routing)
            jmoe.expert_mlp(x, routing.expert_ids, routing.weights, up=kernels, down=kernels)
    assert len(names) == 5


def test_changed_attributes_and_options_take_effect():
    router = fill_module(lambda rngs: jmoe.Router(8, 4, top_k=2, rngs=rngs))
    assert router(X).weights.shape == (5, 2)
    router.top_k = 1
    assert router(X).weights.shape == (5, 1)
    router.top_k = True  # Equal to 1, and so to the previous cache key if that had no types.
    with pytest.raises(TypeError, match="top_k must be a Python int"):
        router(X)


def test_rng_streams_advance_and_the_balancing_bias_is_read():
    router = fill_module(
        lambda rngs: jmoe.Router(
            8, 4, 1, balancing_bias=True, noise=jmoe.RouterNoise(std=1.0, rngs=rngs), rngs=rngs
        )
    )
    copy = nnx.clone(router)
    first, second = router(X), router(X)
    assert not np.array_equal(first.noisy_logits, second.noisy_logits)
    call_jitted = nnx.jit(lambda router: router(X).noisy_logits)
    for actual in (first, second):
        np.testing.assert_allclose(actual.noisy_logits, call_jitted(copy), atol=1e-6)
    router.balancing_bias.set_value(jnp.asarray(np.float32([0, 0, 9, 0])))
    assert np.all(np.asarray(router(X).expert_ids) == 2)
    router.eval()
    choices = router(X)
    np.testing.assert_array_equal(choices.noisy_logits, choices.logits)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.tree_util.Partial])
def test_user_code_runs_at_every_call_on_concrete_values(wrap):
    maxima = []

    def activation(hidden):
        maxima.append(float(hidden.max()))
        return hidden * len(maxima)

    layer = make_layer()
    layer.shared, layer.experts.activation = None, wrap(activation)
    first, second = layer(X)[0], layer(X)[0]
    assert len(maxima) == 2
    np.testing.assert_allclose(second, 2 * np.asarray(first), rtol=1e-5)


def test_checks_of_values_raise_after_a_valid_call():
    scores, sizes = np.abs(X[:2, :2]), np.array([2, 3])
    jmoe.top_k_routing(scores, 2)
    with pytest.raises(ValueError, match="some are negative"):
        jmoe.top_k_routing(-scores, 2)
    jmoe.sort_chunks(X, sizes, np.array([1, 0]))
    with pytest.raises(ValueError, match="must name each chunk"):
        jmoe.sort_chunks(X, sizes, np.array([1, 1]))


def test_disable_jit_and_transformations_bypass_the_cache():
    choices = fill_module(lambda rngs: jmoe.Router(8, 4, top_k=2, rngs=rngs))(X)
    with record_compilations() as names, jax.disable_jit():
        jmoe.losses.z_loss(choices)
    assert "jit(_run_program)" not in names
    assert "_run_program" not in str(jax.make_jaxpr(lambda: jmoe.losses.z_loss(choices))())


def test_linen_calls_share_a_program_and_no_variables():
    layer = make_layer()
    module = jmoe.linen.MoE(
        jmoe.linen.Router(8, 4),
        jmoe.linen.GatedMLPExperts(8, 8, 4),
        shared=jmoe.linen.SharedExperts(8, 8),
    )
    params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    zeros = jax.tree.map(np.zeros_like, params)
    outputs = [module.apply({"params": params}, X)[0]]
    with record_compilations() as names:
        outputs += [module.apply({"params": p}, X)[0] for p in (zeros, params)]
    assert "jit(_run_program)" not in names
    np.testing.assert_allclose(outputs[0], layer(X)[0], rtol=1e-5)
    assert not np.any(np.asarray(outputs[1]))
    np.testing.assert_array_equal(outputs[2], outputs[0])
