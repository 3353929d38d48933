"""`sequence_args` give a sequence expert its own sequence's context, and no other's."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests import oracle
from tests.modules.layers import make_normal_initializer, make_tokens
from tests.parallel.meshes import make_test_mesh, needs_8_devices

B, T, D, E, CONTEXT_LENGTH = 6, 8, 4, 4, 3
X, CONTEXT = make_tokens(shape=(B, T, D)), make_tokens(seed=1, shape=(B, CONTEXT_LENGTH, D))
INIT = make_normal_initializer(0)


class CrossAttention(nnx.Module):
    def __init__(self, rngs):
        self.kernel = nnx.Param(INIT(rngs.params(), (D, D), jnp.float32))

    def __call__(self, rows, slots, *, context):
        return jax.nn.softmax(rows @ self.kernel @ context.T) @ context


def compute_dense_outputs(kernels, x, context, weights):
    """Every expert on every token, summed with `weights [B, T, E]`."""
    attention = jax.nn.softmax(jnp.einsum("btd,edf,bsf->btes", x, kernels, context))
    return jnp.einsum("bte,btes,bsd->btd", weights, attention, context)


@nnx.jit(static_argnums=0)
def build_layer(kind):
    rngs = nnx.Rngs(0)
    experts = jmoe.SequenceExperts(CrossAttention, E, rngs=rngs)
    if kind == "expert choice":
        return jmoe.MoE(jmoe.ExpertChoiceRouter(D, E, kernel_init=INIT, rngs=rngs), experts)
    router = jmoe.Router(D, E, kernel_init=INIT, rngs=rngs)
    return jmoe.MoE(router, experts, capacity=2 if kind == "capacity" else None)


@pytest.mark.parametrize(
    ("kind", "mesh", "strategy"),
    [
        ("dropless", None, None),
        *(
            pytest.param(*case, marks=needs_8_devices)
            for case in [
                ("capacity", {"data": 2, "sequence": 2, "expert": 2}, "exchange_tokens"),
                ("expert choice", {"expert": 4}, jmoe.Strategy("gather_tokens", chunks=2)),
            ]
        ),
    ],
)
def test_outputs_and_gradients_equal_the_dense_oracle(kind, mesh, strategy):
    """Sequence 1 is all padding, and its tokens and context are NaN."""
    mask = np.arange(T) < np.array([T, 0, 1, T, 5, T])[:, None]
    x, context, dy = X.copy(), CONTEXT.copy(), make_tokens(seed=2, shape=X.shape)
    x[1] = context[1] = np.nan

    @nnx.jit
    def compute_results(layer, x, context):
        def apply_layer(experts, context):
            copy = jmoe.MoE(layer.router, experts, capacity=layer.capacity, strategy=strategy)
            return copy(x, mask=mask, sequence_args={"context": context})[0]

        y, pullback = jax.vjp(apply_layer, layer.experts, context)
        d_experts, d_context = pullback(y * 0 + dy)
        return y, d_experts.stack.kernel[...], d_context

    with (
        jax.set_mesh(make_test_mesh(AxisType.Explicit, **mesh))
        if mesh
        else contextlib.nullcontext()
    ):
        actual = compute_results(build_layer(kind), x, context)

    layer = build_layer(kind)
    choices = nnx.jit(lambda router: router(X, mask=mask))(layer.router)
    is_chosen = np.asarray(choices.expert_ids)[..., None] == np.arange(E)
    weights = (is_chosen * np.asarray(choices.weights)[..., None]).sum(-2)
    if kind == "capacity":
        weights *= is_chosen.any(-2).cumsum(1) <= layer.capacity
    inputs = layer.experts.stack.kernel[...], X, CONTEXT, weights
    d_kernels, _, d_context, _ = oracle.compute_gradients(compute_dense_outputs, dy, *inputs)
    oracle.assert_close(
        actual, (oracle.evaluate(compute_dense_outputs, *inputs), d_kernels, d_context)
    )


def test_nan_in_one_context_reaches_no_other_sequence():
    """Each sequence uses one expert, so the other experts run on another sequence's inputs."""
    experts = build_layer("dropless").experts
    expert_ids = np.broadcast_to(np.array([0, 1, 0, 1, 2, 0])[:, None, None], (B, T, 1))

    @jax.jit
    def compute_results(context):
        y, pullback = jax.vjp(
            lambda x, c: experts(x, expert_ids, np.ones((B, T, 1)), sequence_args={"context": c}),
            X,
            context,
        )
        return y, *pullback(jnp.ones_like(y))

    context = CONTEXT.copy()
    context[-1] = np.nan
    for actual, expected in zip(compute_results(context), compute_results(CONTEXT), strict=True):
        assert np.isnan(actual[-1]).all() and np.isfinite(expected).all()
        np.testing.assert_array_equal(np.asarray(actual)[:-1], np.asarray(expected)[:-1])


class ContextMean(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, rows, slots, *, context):
        return self.dropout(rows) + context["values"].mean()


@pytest.mark.parametrize("batch_shape", [(), (2, 3), (0,)])
def test_no_array_has_a_context_for_each_token(batch_shape):
    def apply_experts(x, values):
        experts = jmoe.SequenceExperts(ContextMean, E, rngs=nnx.Rngs(0))
        arguments = {"context": {"values": values}}
        return experts(x, x[..., :1].astype(int), x[..., :1], sequence_args=arguments)

    x, values = np.zeros((*batch_shape, 53, D)), np.zeros((*batch_shape, 1009))
    jaxpr = jax.make_jaxpr(apply_experts)(x, values)
    assert jaxpr.out_avals[0].shape == x.shape
    assert not re.search(r"\[[\d,]*53,[\d,]*1009\]", str(jaxpr))


class LinenCrossAttention(nn.Module):
    @nn.compact
    def __call__(self, rows, slots, *, context):
        keys = nn.Dense(D, use_bias=False, kernel_init=INIT)(context)
        return jax.nn.softmax(rows @ keys.T) @ context


def test_a_linen_expert_gets_its_context():
    model = jmoe.linen.Standalone(jmoe.linen.SequenceExperts(LinenCrossAttention(), E))
    weights, arguments = make_tokens(seed=3, shape=(B, T, E)), {"context": CONTEXT}
    inputs = X, np.broadcast_to(np.arange(E), weights.shape), weights
    y, variables = jax.jit(lambda k: model.init_with_output(k, *inputs, sequence_args=arguments))(
        jax.random.key(0)
    )
    kernels = np.swapaxes(np.asarray(*jax.tree.leaves(variables)), 1, 2)
    oracle.assert_close(y, oracle.evaluate(compute_dense_outputs, kernels, X, CONTEXT, weights))


@pytest.mark.parametrize(
    ("make_experts", "arguments", "message"),
    [
        (lambda: jmoe.linen.MLPExperts(D, D, E), {}, "Only jmoe.SequenceExperts"),
        (lambda: jmoe.linen.AttentionExperts(D, 1, E), {}, "Only jmoe.SequenceExperts"),
        (lambda: jmoe.linen.Experts(nn.Dense(D), E), {}, "Only jmoe.SequenceExperts"),
        (None, {"sequence_args": {"context": CONTEXT[1:]}}, r"start with x's batch axes \(6,\)"),
        (None, {"token_args": {"context": X}}, "in both token_args and sequence_args"),
        (None, {"expert_args": {"context": 1}}, "in both expert_args and sequence_args"),
        (None, {"sequence_args": CONTEXT}, "must be a dict"),
    ],
)
def test_invalid_sequence_args_raise(make_experts, arguments, message):
    arguments = {"sequence_args": {"context": CONTEXT}} | arguments
    layer = build_layer("dropless")
    if make_experts:
        model = jmoe.linen.MoE(jmoe.linen.Router(D, E), make_experts())
        layer = functools.partial(model.init, jax.random.key(0))
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda x: layer(x, **arguments), X)
