"""Layers under scan, remat, the user's shard_map and other transformations."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import dispatch
from jax.sharding import AxisType

import jmoe
from jmoe.modules.stats import collect_stats
from tests.modules.layers import make_tokens
from tests.oracle import assert_close
from tests.parallel.layers import (
    FULL_ALL_TO_ALL,
    INIT,
    D,
    E,
    H,
    build_layer,
    compute_loss,
    compute_results,
    make_inputs,
    make_layer,
)
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices

GATE = {"kernel_init": INIT["kernel_init"]}
OVERFLOWING_ALL_TO_ALL = jmoe.Strategy("exchange_tokens", slack=0.9)  # Overflows with few tokens.


@nnx.jit
def run_deepseek_step(microbatches):
    """Builds two scanned layers, and takes one step of SGD on accumulated gradients."""

    @nnx.vmap
    def make_stack(key):
        rngs, groups = nnx.Rngs(key), jmoe.ExpertGroups(4, keep=2, rated_by=2)
        options = dict(score="sigmoid", scale=2.5, groups=groups, balancing_bias=True)
        router = jmoe.Router(
            D, E, 3, **options, balance_loss=jmoe.losses.per_sequence, **GATE, rngs=rngs
        )
        experts = jmoe.GatedMLPExperts(D, H, E, **INIT, rngs=rngs)
        shared = jmoe.SharedExperts(D, H, **INIT, rngs=rngs)
        return jmoe.MoE(router, experts, shared=shared, strategy=OVERFLOWING_ALL_TO_ALL)

    @nnx.scan
    @nnx.remat
    def apply_block(x, layer):
        y, stats = layer(jnp.tanh(x))
        return x + y, stats

    def compute_model_loss(model, x):
        x, stats = apply_block(x, model)
        return jnp.sin(x).mean() + 0.1 * stats.balance_loss.sum(), stats.counts

    @nnx.scan(in_axes=(nnx.Carry, None, 0))
    def accumulate(total, model, x):
        gradients, counts = nnx.grad(compute_model_loss, has_aux=True)(model, x)
        return jax.tree.map(jnp.add, total, gradients), counts

    model = make_stack(jax.random.split(jax.random.key(0)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    zeros = jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param))
    gradients, counts = accumulate(zeros, model, microbatches)
    optimizer.update(model, gradients)
    jmoe.update_balancing_bias(model, counts.sum(axis=0))
    return nnx.to_pure_dict(nnx.state(model)), gradients, counts


def test_a_deepseek_step_with_scan_remat_and_accumulation():
    microbatches = make_tokens(shape=(2, 4, 16, D))
    microbatches[1] += 3 * make_tokens(seed=1, shape=D)  # Skewed, so that it overflows.
    expected = run_deepseek_step(microbatches)
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, data=2, expert=4)):
        actual = run_deepseek_step(jax.device_put(microbatches, jax.P(None, "data", "expert")))
    assert_close(actual, expected, 2e-5)
    state, _, counts = actual
    assert state["experts"]["up"]["kernel"].addressable_data(0).shape == (2, 2, D // 2, H)
    loads = np.sum(counts, axis=0)
    bias_updates = 1e-3 * np.sign(loads.mean(axis=1, keepdims=True) - loads)
    np.testing.assert_allclose(state["router"]["balancing_bias"], bias_updates)


@pytest.mark.parametrize(
    ("kind", "manual", "shards_weights", "token_axes", "check_vma", "axis_type"),
    [
        ("mlp", ("data", "expert"), True, ("data", "expert"), True, AxisType.Auto),
        ("mlp", ("data",), False, ("data",), False, AxisType.Explicit),
        ("mlp", ("data",), True, ("data",), True, AxisType.Auto),
        ("two experts", ("data", "expert"), True, ("data",), True, AxisType.Auto),
    ],
)
def test_inside_the_users_shard_map(kind, manual, shards_weights, token_axes, check_vma, axis_type):
    inputs = make_inputs((4, 8), skewed=False)
    expected = compute_results(build_layer(kind), *inputs)[:2]

    def get_original_spec(array):
        names = [name if name in manual else None for name in array.sharding.spec]
        return jax.P(*names) if shards_weights else jax.P()

    def apply_on_device(parameters, x, arguments, mask, others):
        layer = nnx.merge(graph, parameters, others)
        return compute_loss(
            layer,
            x,
            arguments,
            mask,
            OVERFLOWING_ALL_TO_ALL if "expert" in token_axes else FULL_ALL_TO_ALL,
        )[1]

    def compute_sharded_loss(parameters, x, arguments, mask, others):
        y, stats = jax.shard_map(
            apply_on_device,
            in_specs=specs,
            out_specs=(tokens, jax.P()),
            axis_names=set(manual),
            check_vma=check_vma,
        )(parameters, x, arguments, mask, others)
        return jnp.sin(y + 1).sum() + stats.balance_loss + stats.z_loss, (y, stats)

    with jax.set_mesh(make_test_mesh(axis_type, data=2, expert=2)):
        graph, parameters, others = nnx.split(build_layer(kind), nnx.Param, ...)
        tokens, (first, last) = (
            jax.P(token_axes),
            jax.tree.map(get_original_spec, (parameters, others)),
        )
        specs = first, tokens, {"scale": jax.P(), "time": tokens}, tokens, last
        operands = parameters, *inputs, others
        if axis_type == AxisType.Explicit:
            operands = jax.device_put(operands, specs)
        actual = jax.jit(jax.grad(compute_sharded_loss, (0, 1, 2), has_aux=True))(*operands)
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("replication_source", ["types", "token_axes", "values"])
def test_in_the_users_shard_map_only_replicas_of_a_token_draw_the_same_noise(replication_source):
    specs = dict(in_specs=jax.P("data"), out_specs=jax.P("data", "expert"))

    @jax.jit
    @jax.shard_map(**specs, check_vma=replication_source == "types")
    def sample_noise(logits):
        with (
            jmoe.token_axes("data")
            if replication_source == "token_axes"
            else contextlib.nullcontext()
        ):
            return jmoe.RouterNoise(std=1.0, rngs=nnx.Rngs(0)).on_logits(logits)

    logits = np.arange(4.0)[:, None] * (replication_source == "values")
    with jax.set_mesh(make_test_mesh(data=4, expert=2)):
        noise = (np.asarray(sample_noise(logits)) - logits).round(4)
    assert len(np.unique(noise)) == 4 and (noise[:, 0] == noise[:, 1]).all()


def test_replicas_are_not_counted_twice_without_check_vma():
    @jax.jit(static_argnums=(2, 3))
    def get_statistic(x, mask, field, declared=()):
        @jax.shard_map(in_specs=jax.P(("data", "expert")), out_specs=jax.P(), check_vma=False)
        def apply_on_device(x, mask):
            with jmoe.token_axes(*declared) if declared else contextlib.nullcontext():
                choices = jmoe.Router(D, E, gate=lambda x: 0 * x[..., :E])(x, mask=mask)
                return getattr(collect_stats(x, choices, choices.expert_ids), field)

        return apply_on_device(x, mask)

    x, mask = make_tokens(shape=(4, 3, D)), np.ones((4, 3), bool)
    replicas = x[[0, 0, 1, 1]]
    with jax.set_mesh(make_test_mesh(data=2, expert=2)):
        assert get_statistic(x, mask, "num_tokens") == 12
        assert get_statistic(replicas, np.tri(4, 3, dtype=bool), "num_tokens") == 9
        assert get_statistic(replicas, ~mask, "num_tokens") == 0
        assert get_statistic(replicas, mask, "num_tokens", ("data",)) == 6
        assert get_statistic(replicas, mask, "balance_loss") == pytest.approx(1)
        with pytest.raises(Exception, match=r"token_axes\('data'\) if these are replicas"):
            get_statistic(replicas, mask, "num_tokens").block_until_ready()
    dispatch.runtime_tokens.clear()  # Or the next `jax.effects_barrier` would raise it again.


@pytest.mark.parametrize(
    ("kind", "sizes", "weights", "message"),
    [
        ("attention", dict(sequence=2), jax.P(), "needs full sequences"),
        ("mlp", dict(data=2), jax.P("data"), "Pass it replicated, or with its original sharding"),
        ("mlp", dict(ep=2), jax.P("ep"), "inside jmoe.mesh_axes"),
    ],
)
def test_an_invalid_shard_map_is_rejected(kind, sizes, weights, message):
    layer = build_layer(kind)
    run = jax.shard_map(
        lambda router, experts, x: jmoe.MoE(router, experts)(x)[0],
        in_specs=(jax.P(), weights, jax.P(None, *sizes)),
        out_specs=jax.P(None, *sizes),
    )
    with jax.set_mesh(make_test_mesh(**sizes)), pytest.raises(ValueError, match=message):
        jax.eval_shape(run, layer.router, layer.experts, make_tokens(shape=(2, 4, D)))


def test_forward_mode_and_second_derivatives_through_overflow_rounds():
    @jax.jit
    def compute_derivatives(x):
        rngs = nnx.Rngs(0)
        experts = jmoe.MLPExperts(D, H, E, activation=jnp.sin, **INIT, rngs=rngs)
        ids, weights = np.zeros((*x.shape[:-1], 1), int), np.ones((*x.shape[:-1], 1))

        def compute_tangent(x):
            return jax.jvp(
                lambda x: experts(x, ids, weights, strategy=OVERFLOWING_ALL_TO_ALL).sum(),
                (x,),
                (x,),
            )[1]

        return jax.value_and_grad(compute_tangent)(x)

    x = make_tokens(shape=(2, 4, D))
    expected = compute_derivatives(x)
    with jax.set_mesh(make_test_mesh(expert=2)):
        assert_close(compute_derivatives(x), expected)


def test_a_router_and_its_losses_work_alone_under_explicit_axes():
    @jax.jit
    def compute_losses(x):
        choices = jmoe.Router(D, E, **GATE, rngs=nnx.Rngs(0))(x).unbiased()
        return jmoe.losses.per_sequence(choices), jmoe.losses.first_choice(choices)

    x = make_tokens(shape=(2, 4, D))
    expected = compute_losses(x)
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, data=2, expert=4)):
        assert_close(compute_losses(jax.device_put(x, jax.P("data", "expert"))), expected)


def test_decoding_on_a_mesh_equals_the_full_pass():
    x = make_tokens(shape=(2, 5, D))
    expected, _ = nnx.jit(jmoe.MoE.__call__)(build_layer("attention"), x)

    @nnx.jit
    def decode(layer, x):
        def step(cache, token):
            y, cache = layer.decode_step(token[:, None], cache)
            return cache, y[:, 0]

        return jax.lax.scan(step, layer.init_cache((2,), 5), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    with jax.set_mesh(make_test_mesh(AxisType.Explicit, data=2, expert=4)):
        assert_close(decode(build_layer("attention"), jax.device_put(x, jax.P("data"))), expected)


@pytest.mark.parametrize(("data", "expert"), [(1, 1), (1, 4), (2, 2)])
def test_uneven_devices_give_the_gradients_of_their_real_tokens_alone(data, expert):
    x, mask = make_tokens(shape=(4, 8, D)), np.arange(8) < np.array([[8], [3], [0], [5]])
    weights, expected = run_linear_experts(x[mask], None)
    with jax.set_mesh(jmoe.make_mesh(data=data, expert=expert)):
        actual = run_linear_experts(x, mask)
    np.testing.assert_array_equal(actual[0], weights)
    assert len(np.unique(weights, axis=0)) == E
    assert_close(actual[1], expected)


@jax.jit
def run_linear_experts(x, mask):
    """Builds a layer, and returns its experts' kernels, its gradients and its statistics."""
    rngs = nnx.Rngs(0)
    experts = jmoe.Experts(lambda rngs: nnx.Linear(D, 3, **INIT, rngs=rngs), E, rngs=rngs)
    layer = jmoe.MoE(jmoe.Router(D, E, **GATE, rngs=rngs), experts, strategy=FULL_ALL_TO_ALL)

    def compute_model_loss(layer):
        y, stats = layer(x, mask=mask)
        return jnp.sum(y**2) + stats.balance_loss + stats.z_loss, stats

    return experts.stack.kernel[...], nnx.grad(compute_model_loss, has_aux=True)(layer)


def test_the_balance_loss_is_that_of_the_whole_batch():
    """Each device alone would report 1.8. This is also a call outside `jax.jit`."""
    router = jmoe.Router(2, 2, top_k=1, gate=jnp.log)
    with jax.set_mesh(make_test_mesh(expert=2)):
        experts = jmoe.Experts(lambda rngs: nnx.Dropout(0.5, rngs=rngs), 2, rngs=nnx.Rngs(0))
        layer = functools.partial(jmoe.MoE(router, experts), np.array([[[0.9, 0.1]], [[0.1, 0.9]]]))
        layer()
        _, stats = layer()
    assert float(stats.balance_loss) == pytest.approx(1.0)
    assert experts.stack.rngs.count[...] == 2


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (1,), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("kind", ["mlp", "attention"])
def test_any_token_axes(kind, shape):
    x = make_tokens(shape=(*shape, D))
    with jax.set_mesh(jmoe.make_mesh(E)):
        y, stats = jax.eval_shape(lambda: make_layer(kind)(x))
    assert y.shape == x.shape and stats.counts.shape == (E,)
