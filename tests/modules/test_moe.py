import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.layers import (
    TOLERANCES,
    B,
    D,
    E,
    H,
    T,
    get_parameters,
    make_layer,
    make_normal_initializer,
    make_reference_layer,
    make_tokens,
)

BIASES = {"use_bias": True, "bias_init": make_normal_initializer(1)}
PLAIN = {"experts_type": jmoe.MLPExperts}
CASES = {
    "default": {},
    "top 1": {"router": {"top_k": 1}, **PLAIN},
    "every expert, unnormalized": {"router": {"top_k": E, "normalize": False}, "capacity": 4},
    "biases and output width": {
        "experts": {"d_out": 8, "activation": jax.nn.gelu, **BIASES},
        "capacity_factor": 0.7,
        "priority": "choice",
    },
    "weighted inputs": {
        "experts": {"activation": jax.nn.sigmoid, **BIASES},
        "weight_inputs": True,
        "capacity_factor": 0.5,
        "priority": "score",
        "capacity_scope": "device",
        **PLAIN,
    },
}

call_layer = jax.jit(
    lambda layer, x, **options: layer(x, **options),
    static_argnames=("top_k", "capacity_factor", "capacity"),
)


@jax.jit
def run_both_passes(layer, x, mask, cotangents):
    def compute_outputs(layer, x):
        y, stats = layer(x, mask=mask)
        return (y, stats.balance_loss, stats.z_loss), stats

    values, pullback, stats = jax.vjp(compute_outputs, layer, x, has_aux=True)
    layer_gradient, x_gradient = pullback(cotangents)
    return values, (get_parameters(layer_gradient), x_gradient), stats


def check_against_the_oracle(layer, dtype, padded):
    x = make_tokens(dtype)
    mask = np.random.default_rng(0).random((B, T)) < (0.8 if padded else 1)
    formula, counts, dropped = make_reference_layer(layer, x, mask)
    x[~mask] = np.nan
    expected = oracle.evaluate(formula, get_parameters(layer), x)
    cotangents = make_tokens(dtype, 1, expected[0].shape), np.float32(7), np.float32(3)

    values, gradients, stats = run_both_passes(layer, x, mask if padded else None, cotangents)

    assert [value.dtype for value in values] == [dtype, "float32", "float32"]
    oracle.assert_close(values[0], expected[0], TOLERANCES[dtype])
    oracle.assert_close(values[1:], expected[1:])
    expected_gradients = oracle.compute_gradients(formula, cotangents, get_parameters(layer), x)
    oracle.assert_close(gradients, expected_gradients, TOLERANCES[dtype])
    np.testing.assert_array_equal(stats.counts, counts)
    assert (stats.dropped, stats.num_tokens) == (dropped, mask.sum())
    assert (dropped > 0) == bool(layer.capacity or layer.capacity_factor)
    assert not np.asarray(values[0])[~mask].any()
    assert not np.asarray(gradients[1])[~mask].any()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("optimized_compilation")
def test_float32_matches_the_oracle(case):
    check_against_the_oracle(make_layer(**CASES[case]), "float32", padded=case != "default")


@pytest.mark.parametrize(
    ("case", "dtype", "param_dtype"),
    [
        ("default", "bfloat16", "bfloat16"),
        ("biases and output width", "bfloat16", "float32"),
        ("weighted inputs", "float16", "float16"),
    ],
)
@pytest.mark.usefixtures("optimized_compilation")
def test_16_bits_match_the_oracle(case, dtype, param_dtype, implementation):
    dtypes = {"dtype": dtype, "param_dtype": param_dtype}
    parts = {part: CASES[case].get(part, {}) | dtypes for part in ("router", "experts")}
    layer = make_layer(**CASES[case] | parts, implementation=implementation)
    check_against_the_oracle(layer, dtype, padded=True)


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_router_learns_without_auxiliary_losses(top_k):
    layer, x, mask = make_layer(router={"top_k": top_k}), make_tokens(), np.ones((B, T), bool)
    cotangents = make_tokens(seed=1), np.float32(0), np.float32(0)
    _, (gradients, _), _ = run_both_passes(layer, x, None, cotangents)
    expected, _ = oracle.compute_gradients(
        make_reference_layer(layer, x, mask)[0], cotangents, get_parameters(layer), x
    )
    assert np.abs(gradients["router"]["gate"]["kernel"]).min() > 0
    oracle.assert_close(gradients, expected)


def test_empty_experts_get_exactly_zero_gradient():
    layer, x = make_layer(), np.abs(make_tokens())
    layer.router.gate.kernel[...] = np.tile(np.float32([0, 0.2, 0, 0.1, 0]), (D, 1))
    cotangents = make_tokens(seed=1), np.float32(1), np.float32(1)
    _, (gradients, _), stats = run_both_passes(layer, x, None, cotangents)
    assert stats.counts.tolist() == [0, B * T, 0, B * T, 0]
    for gradient in jax.tree.leaves(jax.device_get(gradients["experts"])):
        assert gradient.any(axis=(1, 2)).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("shape", [(0, D), (0, T, D), (B, T, D)])
def test_a_batch_with_only_padding_gives_zeros(shape):
    layer = make_layer(capacity_factor=1.0, priority="score")
    x, mask = np.full(shape, np.nan, np.float32), np.zeros(shape[:-1], bool)
    cotangents = np.ones_like(x), np.float32(1), np.float32(1)
    results = run_both_passes(layer, x, mask, cotangents)
    assert results[0][0].shape == shape
    assert not any(leaf.any() for leaf in jax.tree.leaves(jax.device_get(results)))


def test_an_output_is_independent_of_other_sequences_and_later_tokens():
    layer, x = make_layer(capacity=2), make_tokens()
    changed = make_tokens(seed=1)
    changed[1, :6] = x[1, :6]
    (y, stats), (changed_y, _) = call_layer(layer, x), call_layer(layer, changed)
    assert stats.dropped > 0
    oracle.assert_close(changed_y[1, :6], y[1, :6], 1e-6)


def test_a_calls_options_apply_to_that_call_only():
    layer, x = make_layer(capacity=2), make_tokens()

    @jax.jit
    def collect_stats(layer):
        overrides = [{}, {"top_k": 3, "capacity_factor": 0.5}, {"capacity_factor": math.inf}, {}]
        return [layer(x, **options)[1] for options in overrides]

    before, overridden, unlimited, after = collect_stats(layer)
    equivalent_layer = make_layer(router={"top_k": 3}, capacity_factor=0.5)
    _, counts, dropped = make_reference_layer(equivalent_layer, x, np.ones((B, T), bool))
    assert (overridden.counts.tolist(), overridden.dropped) == (counts.tolist(), dropped)
    assert unlimited.dropped == 0 < before.dropped
    oracle.assert_close(after, before, 0)


def compute_output(layer, x):
    return layer(x)[0]


TRANSFORMS = {
    "vmap": jax.vmap(compute_output, in_axes=(None, 0)),
    "scan": lambda layer, x: jax.lax.map(lambda sequence: compute_output(layer, sequence), x),
    "checkpoint": jax.checkpoint(compute_output),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_gradients_under_transforms(name, implementation):
    dtype = "float32" if implementation == "xla" else "float16"
    experts = {"dtype": dtype}
    layer = make_layer(experts=experts, capacity=4, implementation=implementation)
    x, cotangent = make_tokens(), make_tokens(dtype, seed=1)
    formula, _, _ = make_reference_layer(layer, x, np.ones((B, T), bool))
    gradients = jax.jit(lambda *args: jax.vjp(TRANSFORMS[name], *args)[1](cotangent))(layer, x)
    expected = oracle.compute_gradients(formula, (cotangent, 0, 0), get_parameters(layer), x)
    oracle.assert_close((get_parameters(gradients[0]), gradients[1]), expected, TOLERANCES[dtype])


def test_forward_mode_and_second_derivatives():
    layer, x = make_layer(implementation="xla"), make_tokens()
    tangent, x_tangent = make_layer(implementation="xla", seed=1), make_tokens(seed=1)
    formula, _, _ = make_reference_layer(layer, x, np.ones((B, T), bool))

    def compute_derivatives(function, *args):
        value_and_grad = jax.value_and_grad(lambda *a: jnp.sum(function(*a) ** 2), argnums=1)
        return jax.jvp(value_and_grad, args[:2], args[2:])[1]

    actual = jax.jit(lambda *a: compute_derivatives(compute_output, *a))(
        layer, x, tangent, x_tangent
    )
    expected = oracle.evaluate(
        lambda *a: compute_derivatives(lambda *b: formula(*b)[0], *a),
        *(get_parameters(layer), x, get_parameters(tangent), x_tangent),
    )
    oracle.assert_close(actual, expected)


def test_the_default_layer_computes_neither_slots_nor_unused_statistics():
    def lower_to_text(layer):
        return jax.jit(compute_output).lower(layer, make_tokens()).as_text()

    dropless, limited = (
        lower_to_text(make_layer(implementation="xla")),
        lower_to_text(make_layer(capacity=2)),
    )
    exponentials = [line for line in dropless.splitlines() if "stablehlo.exponential" in line]
    assert exponentials
    assert not any(f"<{B}x{T}x{E}xf32>" in line for line in exponentials)
    assert f"<{B}x{T * 2}xi32>" in limited  # Each sequence's flattened assignments.
    assert f"<{B}x{T * 2}xi32>" not in dropless


@pytest.mark.parametrize("capacity_factor", [None, 1.25])
def test_memory_is_proportional_to_the_routed_rows_at_mixtral_size(capacity_factor):
    tokens, d_model, d_hidden, num_experts = 98304, 4096, 14336, 8

    def step(x):
        rngs = nnx.Rngs(0)
        layer = jmoe.MoE(
            jmoe.Router(d_model, num_experts, rngs=rngs),
            jmoe.GatedMLPExperts(d_model, d_hidden, num_experts, rngs=rngs),
            capacity_factor=capacity_factor,
            implementation="xla",
        )
        return jax.grad(lambda *args: compute_output(*args).sum(), argnums=(0, 1))(layer, x)

    text = jax.jit(step).lower(jax.ShapeDtypeStruct((tokens, d_model), np.float32)).as_text()
    shapes = {tuple(map(int, dims.split("x"))) for dims in re.findall(r"<([\dx]+)x[a-z]", text)}
    assert 2 * tokens * d_hidden <= max(map(math.prod, shapes)) < 3 * tokens * d_hidden


def make_abstract_experts(d_model, num_experts):
    return nnx.eval_shape(lambda: jmoe.MLPExperts(d_model, H, num_experts, rngs=nnx.Rngs(0)))


X = make_tokens()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda layer: layer(X[..., 1:]), "x must have shape .* d_model=16"),
        (lambda layer: layer(X[0, 0]), r"x must have shape \[..., T, D\]"),
        (lambda layer: layer(X.astype(int)), "x must be floating point"),
        (lambda layer: layer(X, mask=np.ones(T, bool)), r"mask must have shape \(3, 13\)"),
        (lambda layer: layer(X, top_k=0), "top_k must be at least 1"),
        (lambda layer: layer(X, top_k=6), "top_k=6 is above the number of experts"),
        (lambda layer: layer(X, capacity=0), "capacity must be at least 1"),
        (lambda layer: layer(X, capacity_factor=0), "capacity_factor must be above 0"),
        (lambda layer: layer(jnp.zeros((2**15, 2**15, D))), "x needs 2147483648 rows"),
        (lambda layer: jmoe.MoE(layer.experts, layer.router), "router must be a jmoe.Router"),
        (lambda layer: jmoe.MoE(layer.router, jax.nn.relu), "experts must be jmoe.MLPExperts"),
        (lambda layer: jmoe.MoE(layer.router, make_abstract_experts(D, 4)), "same num_experts"),
        (lambda layer: jmoe.MoE(layer.router, make_abstract_experts(8, E)), "same d_model"),
        (lambda _: make_layer(capacity=2, capacity_factor=1.0), "not both"),
        (lambda _: make_layer(priority="time"), "priority must be one of"),
        (lambda _: make_layer(capacity_scope="batch"), "capacity_scope must be one of"),
        (lambda _: make_layer(implementation="cuda"), "implementation must be"),
        (lambda _: make_layer(router={"top_k": 6}), "top_k=6 is above the number of experts"),
        (lambda _: make_layer(router={"normalize": "yes"}), "normalize must be one of"),
        (lambda _: make_layer(router={"param_dtype": int}), "param_dtype must be floating point"),
        (lambda _: make_layer(experts={"dtype": jnp.int8}), "dtype must be floating point"),
        (lambda _: make_layer(experts={"d_out": 0}), "d_out must be at least 1"),
        (lambda _: make_layer(experts={"activation": "gelu"}), "activation must be a function"),
    ],
)
def test_bad_input(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: invalid_call(make_layer()))


def test_a_named_implementation_runs_or_raises():
    with pytest.raises(ValueError, match='implementation="pallas"'):
        call_layer(make_layer(implementation="pallas"), X)  # No device has a float32 Pallas matmul.
