"""`jmoe.quantize_once`. Programs use the fused MLP's primitives, on whichever back end can run."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.extend import core
from jax.sharding import AxisType

import jmoe
from jmoe.core.backend import Backends
from jmoe.ops.mlp import fp8_emulation
from jmoe.ops.mlp.primitives import is_weight_quantization
from jmoe.ops.mlp.xla import ReferenceMLP
from tests.parallel.meshes import make_test_mesh, needs_8_devices

D, H, E, LAYER_COUNT = 8, 16, 4, 2
MICROBATCHES = np.random.default_rng(0).normal(size=(3, 4, 16, D)).astype(np.float32)
X = MICROBATCHES[0]


@pytest.fixture(autouse=True)
def fused_primitives(monkeypatch):
    """The reference ignores the quantized weights, so here it gives NaN unless they are current."""
    run_forward = ReferenceMLP.run_forward

    def run_checked(self, x, weights, parameters, *args, **kwargs):
        y, residuals = run_forward(self, x, weights, parameters, *args, **kwargs)
        if parameters.fp8_weights and parameters.fp8_weights.k_major:
            down = jax.lax.stop_gradient(parameters.down)
            expected = fp8_emulation.quantize_weights([down])[1][0].data
            y = jnp.where((parameters.fp8_weights.k_major[-1].data == expected).all(), y, jnp.nan)
        return y, residuals

    monkeypatch.setattr(Backends, "expect_pallas", lambda self, _, dtype: dtype == jnp.bfloat16)
    monkeypatch.setattr(ReferenceMLP, "run_forward", run_checked)


def build_layer(rngs, **options):
    experts = jmoe.MLPExperts(D, H, E, fp8=True, rngs=rngs)
    return jmoe.MoE(jmoe.Router(D, E, rngs=rngs), experts, **options)


def compute_layer_loss(layer, x):
    return jnp.square(layer(x)[0]).sum()


def count_quantizations(jaxpr):
    """Excludes the overflow loop, whose body is not a parameter that JAX can list."""
    inner = sum(map(count_quantizations, core.subjaxprs(jaxpr)))
    return inner + sum(map(is_weight_quantization, jaxpr.eqns))


def list_results(jaxpr):
    inner = [result for subjaxpr in core.subjaxprs(jaxpr) for result in list_results(subjaxpr)]
    return inner + [variable.aval for equation in jaxpr.eqns for variable in equation.outvars]


def is_stacked_weight(aval):
    return aval.dtype == jnp.float8_e4m3fn and aval.ndim == 4


def sum_gradients(loss, params, once):
    """Also returns the jaxpr of one microbatch's gradient."""
    loss, jaxprs = jmoe.quantize_once(loss, params, X) if once else loss, []

    def compute_gradients(x):
        jaxprs.append(jax.make_jaxpr(lambda: jax.grad(loss)(params, x))())
        return jax.tree.unflatten(jax.tree.structure(params), core.jaxpr_as_fun(jaxprs[0])())

    gradients = jax.lax.map(compute_gradients, MICROBATCHES)
    return jax.tree.map(lambda gradient: gradient.sum(0), gradients), jaxprs[0]


def assert_hoisted(loss, params):
    """Returns the step. It must quantize twice, the ups and down, and before the microbatches."""

    def run_step(params, once=True):
        gradients, microbatch_jaxpr = sum_gradients(loss, params, once)
        if once:  # A residual with an axis of layers would be a copy for each microbatch.
            assert count_quantizations(microbatch_jaxpr) == 0
            assert not any(map(is_stacked_weight, list_results(microbatch_jaxpr)))
        return gradients

    step = jax.jit(run_step, static_argnames="once")
    assert count_quantizations(step.trace(params).jaxpr) == 2
    return step


def build_stack(**options):
    keys = jax.random.split(jax.random.key(0), LAYER_COUNT)
    return jax.vmap(lambda key: build_layer(nnx.Rngs(key), **options))(keys)


def compute_stack_loss(stack, x, remat=False):
    block = (nnx.remat if remat else lambda f: f)(lambda x, layer: x + layer(x)[0])
    return jnp.square(nnx.scan(block, out_axes=nnx.Carry)(x, stack)).sum()


def test_scanned_and_checkpointed_nnx_layers():
    stack = jax.jit(build_stack)()
    step = assert_hoisted(functools.partial(compute_stack_loss, remat=True), stack)
    actual = jax.device_get(step(stack))
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(actual))
    jax.tree.map(np.testing.assert_array_equal, actual, step(stack, once=False))


def test_scanned_and_checkpointed_linen_layers():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            experts = jmoe.linen.MLPExperts(D, H, E, fp8=True)
            return x + jmoe.linen.MoE(jmoe.linen.Router(D, E), experts)(x)[0], None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model = nn.scan(nn.remat(Block), length=LAYER_COUNT, **options)()
    variables = jax.eval_shape(model.init, jax.random.key(0), X, None)
    assert_hoisted(lambda v, x: model.apply(v, x, None)[0].sum(), variables)


def test_weights_that_are_reused_are_quantized_and_stored_once():
    def compute_loss(params, x):
        def apply_mlp(x, _):
            for _ in range(2):
                x = jmoe.expert_mlp(x, jnp.zeros(x.shape, int), x, **params, fp8=True)
            return x, None

        return jax.lax.scan(apply_mlp, x, jnp.arange(7))[0].sum()

    params = {"up": jnp.ones((E, D, H)), "down": jnp.ones((E, H, D))}
    assert_hoisted(compute_loss, params)
    jaxpr = jax.make_jaxpr(lambda p: jmoe.quantize_once(compute_loss, p, X)(p, X))(params)
    assert "e4m3fn[4," in str(jaxpr) and "e4m3fn[7," not in str(jaxpr)


@needs_8_devices
def test_each_device_gets_its_own_quantized_weights():
    @jax.jit
    def compute_loss():
        stack = build_stack(strategy="gather_tokens")
        return jmoe.quantize_once(compute_stack_loss, stack, X)(stack, X)

    with jax.set_mesh(make_test_mesh(data=2, expert=2, tensor=2)):
        assert compute_loss() > 0


@needs_8_devices
def test_chunks_and_overflow_rounds_share_one_quantization():
    strategy = jmoe.Strategy("exchange_tokens", chunks=2, slack=0.5)
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, data=2, expert=2)):
        assert_hoisted(compute_stack_loss, jax.eval_shape(lambda: build_stack(strategy=strategy)))


def test_stale_weights_are_rejected():
    @jax.jit
    def run_steps(layer):
        loss = jmoe.quantize_once(compute_layer_loss, layer, X)
        with pytest.raises(ValueError, match="close over params"):
            jax.lax.scan(lambda layer, x: (layer, loss(layer, x)), layer, MICROBATCHES)
        nnx.grad(loss)(layer, X)
        layer.experts.up.kernel[...] *= 2
        with pytest.raises(ValueError, match=r"up.*kernel.* could be stale"):
            nnx.grad(loss)(layer, X)

    run_steps.trace(nnx.eval_shape(lambda: build_layer(nnx.Rngs(0))))


def test_eager_steps_update_state_and_compile_once():
    class Model(nnx.Module):
        def __init__(self):
            self.weight, self.call_count = nnx.Param(jnp.ones(())), nnx.Variable(jnp.zeros(()))

    def compute_loss(model, x, power):
        trace_count.append(1)
        model.call_count[...] += 1
        return model.weight * x**power

    model, trace_count, x = Model(), [], jnp.float32(3)
    for step in range(2):
        loss = jmoe.quantize_once(compute_loss, model, x, 2)
        assert [nnx.grad(loss)(model, x, 2).weight[...] for _ in range(2)] == [9, 9]
        model.weight[...] += step
    assert model.call_count[...] == 4 and len(trace_count) == 1


def shard_replicated(function):
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Auto,))
    return nnx.shard_map(function, mesh=mesh, in_specs=(jax.P(), jax.P()), out_specs=jax.P())


@pytest.mark.parametrize("transform", [nnx.jit, shard_replicated])
def test_weights_that_a_transformation_returns_are_unchanged(transform):
    def compute_loss(stack, x):
        return compute_stack_loss(stack, x, remat=True) + transform(compute_stack_loss)(stack, x)

    @jax.jit
    def run_step(stack):
        loss = jmoe.quantize_once(compute_loss, stack, X)
        assert count_quantizations(jax.make_jaxpr(lambda: loss(stack, X))()) == 0
        return loss(stack, X) + loss(stack, X)

    run_step.trace(jax.eval_shape(build_stack))


def test_variables_that_a_scan_swaps_are_updated():
    def swap(_, pair):
        carry = pair.first[...], pair.second[...]
        carry, _ = jax.lax.scan(lambda carry, _: (carry[::-1], None), carry, length=2)
        pair.second[...], pair.first[...] = carry

    pair = nnx.Dict(first=nnx.Variable(jnp.zeros(())), second=nnx.Variable(jnp.ones(())))
    jmoe.quantize_once(swap, {}, pair)({}, pair)
    assert (pair.first[...], pair.second[...]) == (1, 0)


def test_replaced_arrays_and_variables_are_updated():
    def increment(_, counters):
        counters.array += 1
        counters.variable = nnx.Variable(counters.variable[...] + 2)

    counters = nnx.Dict(array=jnp.zeros(()), variable=nnx.Variable(jnp.zeros(())))
    function = jmoe.quantize_once(increment, {}, counters)
    for _ in range(2):
        function({}, counters)
    assert (counters.array, counters.variable[...]) == (2, 4)


def test_closures_are_released():
    def multiply(weight, x):
        return jmoe.quantize_once(lambda weight: weight @ x, weight)(weight)

    with jax.checking_leaks():
        jax.make_jaxpr(multiply)(jnp.ones(2), jnp.ones(2))
    x = jnp.arange(2.0)
    multiply(jnp.ones(2), x)
    reference = weakref.ref(x)
    del x
    for _ in range(8):
        jmoe.quantize_once(lambda _: None, {})
    gc.collect()
    assert reference() is None


def test_bad_input_is_named():
    params, x = {"weight": jnp.ones(2)}, jnp.ones(2)
    loss = jmoe.quantize_once(lambda params, x, scale: params["weight"] @ x * scale, params, x, 2)
    with pytest.raises(TypeError, match="value that is not an array"):
        loss(params, x, 3)
    with pytest.raises(TypeError, match=r"float32\[3\].*one shape"):
        loss(params, jnp.ones(3), 2)
    with pytest.raises(TypeError, match="NumPy array"):
        jmoe.quantize_once(jnp.sum, np.ones(2))
    with pytest.raises(ValueError, match="adds or changes an attribute"):
        jmoe.quantize_once(lambda module: setattr(module, "new", 1), nnx.Dict())
