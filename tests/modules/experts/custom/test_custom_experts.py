import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.layers import (
    B,
    D,
    E,
    T,
    UniformSampler,
    assert_matches_formula,
    compile_with_gradients,
    get_parameters,
    make_choices,
    make_normal_initializer,
    make_router,
    make_tokens,
    to_dense_weights,
)

WIDTH = 7


def make_linear(rngs, d_in=D, d_out=WIDTH):
    return nnx.Linear(
        d_in, d_out, use_bias=False, kernel_init=make_normal_initializer(0), rngs=rngs
    )


class ScaledExpert(nnx.Module):
    """Computes NaN on a zero token, and takes both `expert_args` and `token_args`."""

    def __init__(self, rngs):
        self.linear = make_linear(rngs)

    def __call__(self, token, *, scale, time):
        return jnp.tanh(self.linear(token / jnp.linalg.norm(token))) * scale * jnp.log(time)


def make_scaled_reference(ids):
    def compute_reference(parameters, x, weights, scale, time):
        x = jnp.where((ids >= 0).any(-1)[..., None], x, 1)
        normalized = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        all_outputs = jnp.tanh(
            jnp.einsum("btd,edo->bteo", normalized, parameters["stack"]["linear"]["kernel"])
        )
        combined = jnp.einsum("bte,bteo->bto", to_dense_weights(ids, weights), all_outputs)
        return combined * scale * jnp.log(time)[..., None]

    return compute_reference


@compile_with_gradients
def run_scaled(experts, x, weights, scale, time, ids):
    return experts(x, ids, weights, expert_args={"scale": scale}, token_args={"time": time})


@pytest.mark.parametrize("case", ["even", "skewed", "one expert", "no expert"])
def test_values_and_gradients_under_any_skew(case):
    ids, weights = make_choices(skew=0 if case == "even" else 1)
    ids = {"one expert": np.full_like(ids, 3), "no expert": np.full_like(ids, -1)}.get(case, ids)
    x = make_tokens()
    ids[0, 0], ids[-1, -1], x[0, 0], x[-1, -1] = -1, -1, np.nan, np.nan
    floats = x, weights, make_tokens(shape=WIDTH), 2 + np.abs(make_tokens(shape=(B, T)))
    experts, dy = jmoe.Experts(ScaledExpert, E, rngs=nnx.Rngs(0)), make_tokens(shape=(B, T, WIDTH))
    results = run_scaled(dy, experts, *floats, ids=ids)
    assert_matches_formula(make_scaled_reference(ids), results, dy, experts, *floats)


class GatedMLP(nnx.Module):
    def __init__(self, rngs):
        self.gate, self.up, self.down = (
            make_linear(rngs),
            make_linear(rngs),
            make_linear(rngs, WIDTH, D),
        )

    def __call__(self, token):
        return self.down(jax.nn.silu(self.gate(token)) * self.up(token))


class RowwiseMLP(GatedMLP):
    def __call__(self, rows, slots):
        return super().__call__(rows)


@pytest.mark.parametrize(
    ("experts_type", "expert", "options"),
    [
        (jmoe.Experts, GatedMLP, {"capacity": 4}),
        (
            jmoe.Experts,
            GatedMLP,
            {"capacity": 9, "capacity_scope": "device", "weight_inputs": True},
        ),
        (jmoe.SequenceExperts, RowwiseMLP, {"capacity": 4, "weight_inputs": True}),
    ],
)
def test_a_gated_mlp_equals_the_built_in_one(experts_type, expert, options):
    custom = jmoe.MoE(make_router(), experts_type(expert, E, rngs=nnx.Rngs(0)), **options)
    experts = nnx.eval_shape(lambda: jmoe.GatedMLPExperts(D, WIDTH, E, rngs=nnx.Rngs(0)))
    nnx.update(experts, nnx.state(custom.experts.stack))
    run = compile_with_gradients(lambda layer, x: layer(x)[0])
    x, dy = make_tokens(), make_tokens(seed=1)
    y, (gradients, dx) = run(dy, custom, x)
    gradients["experts"] = gradients["experts"]["stack"]
    oracle.assert_close(
        (y, (gradients, dx)), run(dy, jmoe.MoE(make_router(), experts, **options), x)
    )


def test_forward_mode_and_second_derivatives():
    (ids, weights), x = make_choices(skew=1), make_tokens()
    experts = jmoe.Experts(GatedMLP, E, rngs=nnx.Rngs(0))

    def compute_reference(parameters, x):
        kernels = {name: part["kernel"] for name, part in parameters["stack"].items()}
        return oracle.expert_mlp(
            x.reshape(-1, D), ids.reshape(-1, 2), weights.reshape(-1, 2), kernels
        )

    def compute_hvp(function, *args):
        return jax.jvp(jax.grad(lambda *a: jnp.sum(function(*a) ** 2), (0, 1)), args, args)[1]

    actual = jax.jit(lambda *a: compute_hvp(lambda e, x: e(x, ids, weights), *a))(experts, x)
    expected = oracle.evaluate(
        lambda *a: compute_hvp(compute_reference, *a), get_parameters(experts), x
    )
    oracle.assert_close((get_parameters(actual[0]), actual[1]), expected)


def test_tokens_with_several_axes():
    experts = jmoe.Experts(lambda rngs: make_linear(rngs, 8), E, rngs=nnx.Rngs(0))
    layer, x = jmoe.MoE(make_router(), experts, token_ndim=2), make_tokens(shape=(B, T, 2, 8))
    y, choices = jax.jit(lambda layer: (layer(x)[0], layer.router(x.reshape(B, T, D))))(layer)
    weights = to_dense_weights(choices.expert_ids, choices.weights)
    oracle.assert_close(y, np.einsum("bte,btid,edo->btio", weights, x, experts.stack.kernel[...]))


def test_experts_have_distinct_initial_values():
    kernels = np.asarray(jmoe.Experts(make_linear, E, rngs=nnx.Rngs(0)).stack.kernel[...])
    assert len({kernel.tobytes() for kernel in kernels}) == E


class LinearExpert(nnx.Module):
    def __init__(self, rngs):
        self.linear = make_linear(rngs)

    def __call__(self, token):
        return self.linear(token)


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_an_expert_may_transform_its_own_call(transform):
    class Transformed(LinearExpert):
        __call__ = transform(LinearExpert.__call__)

    def compute_reference(parameters, x):
        kernels = parameters["stack"]["linear"]["kernel"]
        return jnp.einsum("bte,btd,edo->bto", to_dense_weights(ids, weights), x, kernels)

    (ids, weights), x, dy = make_choices(1), make_tokens(), make_tokens(shape=(B, T, WIDTH))
    experts = jmoe.Experts(Transformed, E, rngs=nnx.Rngs(0))
    run = compile_with_gradients(lambda experts, x: experts(x, ids, weights))
    assert_matches_formula(compute_reference, run(dy, experts, x), dy, experts, x)


class MeanPool(nnx.Module):
    """Averages the rows that each row attends to, and divides by the number of valid rows."""

    def __init__(self, rngs):
        self.linear = make_linear(rngs)

    def __call__(self, rows, slots, *, time):
        visible = slots.attention_mask()
        pooled = visible @ (self.linear(rows) * time[:, None]) / visible.sum(1, keepdims=True)
        return pooled / slots.valid.sum() + slots.positions[:, None]


def test_sequence_experts_attend_within_one_document():
    (ids, weights), x, time = make_choices(skew=1.5), make_tokens(), make_tokens(shape=(B, T))
    ids[1], ids[0, 3], x[1], x[0, 3] = -1, -1, np.nan, np.nan
    documents = np.arange(T) // np.array([[5], [T], [4]])
    positions = np.arange(T) % 5
    is_assigned = (ids[..., None] == np.arange(E)).any(-2).transpose(0, 2, 1)  # [B, E, T]
    assert not is_assigned[0].any(-1).all()  # An expert is empty.
    visible = (
        np.tril(documents[:, None, :, None] == documents[:, None, None]) & is_assigned[:, :, None]
    )

    def compute_reference(parameters, x, weights, time):
        x = jnp.where(is_assigned.any(1)[..., None], x, 0)
        rows = jnp.einsum("btd,edo,bt->beto", x, parameters["stack"]["linear"]["kernel"], time)
        sizes = visible.sum(-1, keepdims=True) * is_assigned.sum(-1)[..., None, None]
        all_outputs = visible @ rows / np.maximum(sizes, 1) + positions[:, None]
        return jnp.einsum("bte,beto->bto", to_dense_weights(ids, weights), all_outputs)

    @compile_with_gradients
    def run(experts, x, weights, time):
        labels = {"segment_ids": documents, "positions": positions}
        return experts(x, ids, weights, token_args={"time": time}, **labels)

    experts, dy = (
        jmoe.SequenceExperts(MeanPool, E, rngs=nnx.Rngs(0)),
        make_tokens(shape=(B, T, WIDTH)),
    )
    assert_matches_formula(
        compute_reference, run(dy, experts, x, weights, time), dy, experts, x, weights, time
    )


class FunctionModule(nnx.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)


def call_layer(experts_type, make_expert, x=None, **arguments):
    layer = jmoe.MoE(make_router(), experts_type(make_expert, E, rngs=nnx.Rngs(0)))
    return layer(make_tokens() if x is None else x, **arguments)


@pytest.mark.parametrize("shape", [(0, D), (0, T, D), (B, 0, D)])
@pytest.mark.parametrize("experts_type", [jmoe.Experts, jmoe.SequenceExperts])
def test_an_empty_batch(experts_type, shape):
    y, _ = jax.eval_shape(lambda: call_layer(experts_type, UniformSampler, jnp.zeros(shape)))
    assert y.shape == (*shape[:-1], 2)


def make_function_expert(function):
    return lambda rngs: FunctionModule(lambda x, *_: function(x))


def make_built_in(make_expert, num_experts, rngs):
    return jmoe.MLPExperts(D, WIDTH, num_experts, rngs=rngs)


def make_with_external_rng(experts_type):
    return lambda _, num_experts, rngs: experts_type(
        make_function_expert(lambda x: rngs()), num_experts, rngs=rngs
    )


def make_with_external_initializer(_, num_experts, rngs):
    return jmoe.Experts(lambda _: make_linear(rngs), num_experts, rngs=rngs)


TIMES = {"time": np.ones((B, T))}


@pytest.mark.parametrize(
    ("experts_type", "make_expert", "arguments", "message"),
    [
        (jmoe.Experts, RowwiseMLP, {}, r"calls expert\(token\), .* argument: 'slots'"),
        (jmoe.SequenceExperts, GatedMLP, {}, r"calls expert\(rows, slots\), which GatedMLP"),
        (jmoe.Experts, GatedMLP, {"token_args": TIMES}, r"expert\(token, time=...\)"),
        (jmoe.Experts, ScaledExpert, {"token_args": TIMES}, "argument: 'scale'"),
        (jmoe.Experts, ScaledExpert, {"token_args": TIMES, "expert_args": TIMES}, "in both"),
        (jmoe.Experts, ScaledExpert, {"token_args": {"time": 1.0}}, r"\['time'\] must start with"),
        (jmoe.Experts, ScaledExpert, {"expert_args": (1.0,)}, "expert_args must be a dict"),
        (
            jmoe.Experts,
            make_function_expert(lambda x: x[None]),
            {},
            r"must return one: shape \[O\]",
        ),
        (jmoe.Experts, make_function_expert(jnp.sum), {}, r"It returned shape \(\)"),
        (jmoe.Experts, make_function_expert(lambda x: (x, x)), {}, "one floating-point array"),
        (
            jmoe.Experts,
            make_function_expert(lambda x: (x, "aux")),
            {},
            r"got \('float32\[16\]', 'aux'\)",
        ),
        (
            jmoe.Experts,
            make_function_expert(jnp.argsort),
            {},
            "one floating-point array, got int32",
        ),
        (jmoe.SequenceExperts, make_function_expert(lambda x: x[1:]), {}, r"shape \[13, O\]"),
        (jmoe.Experts, lambda rngs: nnx.BatchNorm(D, rngs=rngs), {}, "mutated its variable mean"),
        (jmoe.Experts, FunctionModule(abs), {}, "make_expert must be a function of rngs"),
        (jmoe.Experts, lambda: FunctionModule(abs), {}, "make_expert must be a function of rngs"),
        (jmoe.Experts, lambda rngs: abs, {}, "must return an nnx.Module"),
        (make_with_external_rng(jmoe.Experts), None, {}, "does not own"),
        (make_with_external_rng(jmoe.SequenceExperts), None, {}, "does not own"),
        (make_with_external_initializer, None, {}, "does not own"),
        (
            lambda *args, rngs: jmoe.Experts(*args, rngs=rngs()),
            ScaledExpert,
            {},
            "must be an nnx.Rngs",
        ),
        (make_built_in, None, {"token_args": TIMES}, "Built-in experts take no"),
        (make_built_in, None, {"segment_ids": np.ones((B, 1), int)}, "segment_ids must have shape"),
        (make_built_in, None, {"positions": np.ones(T)}, "positions must hold integers"),
    ],
)
def test_bad_input(experts_type, make_expert, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: call_layer(experts_type, make_expert, **arguments))
