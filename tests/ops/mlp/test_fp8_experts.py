"""FP8 experts: on the kernels where there is a Hopper GPU, and emulated everywhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from pallas_kernels.interface.quantization import compute_scale
from tests import oracle
from tests.ops.helpers import sample_normal

T, K, E, D, H = 512, 2, 4, 256, 256
TOLERANCE = 0.08


def make_inputs():
    rng = np.random.default_rng(0)
    shapes = {"gate": (E, D, H), "up": (E, D, H), "down": (E, H, D)}
    params = {name: sample_normal(rng, *shape) / 16 for name, shape in shapes.items()}
    ids = rng.integers(-1, E, (T, K))
    return ids, sample_normal(rng, T, D), sample_normal(rng, T, D), sample_normal(rng, T, K), params


@functools.partial(jax.jit, static_argnames=("implementation", "activation"))
def run_both_passes(ids, dy, x, weights, params, implementation, activation=jax.nn.silu):
    def mlp(x, weights, params):
        options = {"activation": activation, "fp8": True, "implementation": implementation}
        return jmoe.expert_mlp(x, ids, weights, **params, **options)

    y, pullback = jax.vjp(mlp, x, weights, params)
    return y, pullback(dy)


def add_outlier_channels(dy, x, params):
    """A few channels are 100 times the rest, in x and in dy."""
    factor = np.where(np.arange(D) % 16 == 0, 100, 1).astype(np.float32)
    return dy * factor[::-1], x * factor / 25, params


def add_outlier_units(dy, x, params):
    factor = np.where(np.arange(H) % 16 == 0, 100, 1).astype(np.float32)
    return dy, x, params | {"up": params["up"] * factor, "down": params["down"] / factor[:, None]}


def scale_tokens_unevenly(dy, x, params):
    """Each token's dx must keep its precision, however large its neighbors' are."""
    return dy * np.logspace(-20, 0, T, dtype=np.float32)[:, None], x, params


CASES = {
    "plain": lambda *operands: operands,
    "outlier channels": add_outlier_channels,
    "outlier units": add_outlier_units,
    "tiny gradients": lambda dy, x, params: (dy * 1e-25, x, params),
    "uneven tokens": scale_tokens_unevenly,
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("optimized_compilation")
def test_both_passes_are_close_to_exact(case, implementation):
    ids, dy, x, weights, params = make_inputs()
    dy, x, params = CASES[case](dy, x, params)
    y, gradients = run_both_passes(ids, dy, x, weights, params, implementation)

    def compute_reference(x, weights, params):
        return oracle.expert_mlp(x, ids, weights, params)

    exact_y = oracle.evaluate(compute_reference, x, weights, params)
    exact = oracle.compute_gradients(compute_reference, dy, x, weights, params)
    assert y.dtype == np.float32 and oracle.compute_relative_error(y, exact_y) > 0.03
    oracle.assert_close((y, gradients), (exact_y, exact), TOLERANCE)
    oracle.assert_close(gradients[0][:64], exact[0][:64], TOLERANCE)


@pytest.mark.parametrize(("activation", "factor"), [(jax.nn.relu, 1), (jax.nn.silu, 1000)])
@pytest.mark.usefixtures("optimized_compilation")
def test_non_differentiable_points_match_the_rounded_layer(activation, factor, implementation):
    """Rounding flips the sign of some pre-activations. With huge ones, SiLU acts as ReLU."""
    ids, dy, x, weights, params = make_inputs()
    x[:, :4] *= factor
    y, gradients = run_both_passes(ids, dy, x, weights, params, implementation, activation)

    def compute_reference(x, weights, params):
        return oracle.expert_mlp(x, ids, weights, params, activation)

    def round_rows(matrix):
        return np.asarray(jmoe.quantize(matrix.astype(jnp.bfloat16)).dequantize(np.float32))

    params |= {name: round_rows(params[name]) for name in ("gate", "up")}
    exact_y = oracle.evaluate(compute_reference, round_rows(x), weights, params)
    exact = oracle.compute_gradients(compute_reference, dy, round_rows(x), weights, params)
    oracle.assert_close((y, gradients), (exact_y, exact), 0.06)


@pytest.mark.usefixtures("optimized_compilation")
def test_zero_weights_still_learn(implementation):
    ids, dy, x, weights, params = make_inputs()
    params["down"] *= 0
    y, (dx, _, d_params) = run_both_passes(ids, dy, x, weights, params, implementation)
    exact = oracle.compute_gradients(lambda p: oracle.expert_mlp(x, ids, weights, p), dy, params)[0]
    assert not y.any() and not dx.any()
    oracle.assert_close(d_params["down"], exact["down"], TOLERANCE)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.usefixtures("optimized_compilation")
def test_a_non_finite_input_affects_only_its_token(bad, implementation):
    ids, dy, x, weights, params = make_inputs()
    ids[0], x[0, 0] = 0, bad
    y, (dx, _, d_params) = run_both_passes(ids, dy, x, weights, params, implementation)
    assert np.isnan(y[0]).all() and np.isnan(d_params["up"][0]).any()
    assert all(np.isfinite(rest[1:]).all() for rest in (y, dx, *d_params.values()))


@pytest.mark.usefixtures("optimized_compilation")
def test_a_scale_is_the_least_power_of_two_that_fits():
    amax = np.float32([448, 449, 224, 1, 3e38, 0, np.inf])
    expected = [1, 2, 0.5, 2.0**-8, 2.0**120, 2.0**-126, np.nan]
    np.testing.assert_array_equal(compute_scale(amax), np.float32(expected))


@pytest.mark.parametrize(
    ("kind", "dtype"), [(jmoe.MLPExperts, np.float16), (jmoe.GatedMLPExperts, None)]
)
def test_frozen_experts_equal_the_original(kind, dtype, implementation):
    ids, dy, x, weights, _ = make_inputs()
    bias = {"use_bias": True, "bias_init": nnx.initializers.normal(1.0)}
    experts = kind(D, 72, E, fp8=True, **bias, dtype=dtype, rngs=nnx.Rngs(0))
    frozen = jmoe.FrozenExperts(experts)

    @jax.jit
    def call(experts):
        run = functools.partial(experts, implementation=implementation)
        return run(x, ids, weights), jax.grad(lambda x: (run(x, ids, weights) * dy).sum())(x)

    (y, dx), (expected_y, expected_dx) = call(frozen), call(experts)
    np.testing.assert_array_equal(y, expected_y)
    oracle.assert_close(dx, expected_dx, 0.02)
    assert not nnx.state(frozen, nnx.Param)
    assert all(kernel.dtype == jnp.float8_e4m3fn for kernel in frozen.kernels.values())


def test_stacked_layers_freeze_each_on_its_own():
    @jax.jit
    def quantize_in_both_orders(keys):
        stack = nnx.vmap(lambda key: jmoe.MLPExperts(2, 4, 2, rngs=nnx.Rngs(key)))(keys)
        stack.up.kernel[...] *= jnp.float32([1, 64])[:, None, None]
        return nnx.state(jmoe.FrozenExperts(stack)), nnx.state(jax.vmap(jmoe.FrozenExperts)(stack))

    jax.tree.map(
        np.testing.assert_array_equal,
        *quantize_in_both_orders(jax.random.split(jax.random.key(0), 3)),
    )


def make_small_experts():
    ones = nnx.initializers.ones
    return jmoe.MLPExperts(4, 4, 1, use_bias=True, fp8=True, kernel_init=ones, rngs=nnx.Rngs(0))


def compute_loss(experts, x):
    return jnp.square(experts(x, jnp.zeros((1, 1), int), jnp.ones((1, 1)))).sum()


def test_frozen_experts_get_no_gradient_and_print_no_values():
    @jax.jit
    def compute_gradients():
        return jax.grad(compute_loss)(jmoe.FrozenExperts(make_small_experts()), jnp.ones((1, 4)))

    with jax.numpy_dtype_promotion("strict"):
        frozen = compute_gradients()
    assert not any(np.float32(leaf).any() for leaf in jax.tree.leaves(frozen))
    assert "[[" not in str(frozen)


def test_a_second_derivative_is_refused():
    def compute_slope(x):
        return jax.grad(compute_loss, 1)(make_small_experts(), x).sum()

    with pytest.raises(TypeError, match="no second derivatives"):
        jax.eval_shape(jax.grad(compute_slope), jnp.ones((1, 4)))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"such as layer\.experts; got Router"):
        jmoe.FrozenExperts(jmoe.Router(4, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="fp8"):
        jmoe.MLPExperts(4, 4, 2, fp8="e4m3", rngs=nnx.Rngs(0))
