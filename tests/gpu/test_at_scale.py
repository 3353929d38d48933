import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from benchmarks.sm_contention import hold_sms


def sample_normal(seed, *shape, scale=1.0):
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16)) * scale


@jax.jit
def compute_relative_errors(actual, expected):
    def compute_error(a, b):
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)

    return jnp.stack(jax.tree.leaves(jax.tree.map(compute_error, actual, expected)))


def make_mlp_inputs(tokens, d_model, d_hidden, experts, top_k, skew=0.0):
    rng = np.random.default_rng(0)
    popularity = np.arange(1.0, experts + 1) ** -skew
    ids = rng.choice(experts, (tokens, top_k), p=popularity / popularity.sum())
    ids[rng.random(ids.shape) < 0.05] = -1
    params = {
        "gate": sample_normal(1, experts, d_model, d_hidden, scale=d_model**-0.5),
        "up": sample_normal(2, experts, d_model, d_hidden, scale=d_model**-0.5),
        "down": sample_normal(3, experts, d_hidden, d_model, scale=d_hidden**-0.5),
    }
    x, dy = sample_normal(4, tokens, d_model), sample_normal(5, tokens, d_model)
    return ids, dy, (x, rng.random(ids.shape, np.float32), params)


@functools.partial(jax.jit, static_argnames=("implementation", "fused", "fp8"))
def run_both_passes(ids, dy, inputs, implementation, fused=True, fp8=False):
    def activation(z):  # A reshape keeps it out of the fused kernels.
        return jax.nn.silu(z) if fused else jax.nn.silu(z.ravel()).reshape(z.shape)

    def mlp(x, weights, params):
        options = {"activation": activation, "fp8": fp8, "implementation": implementation}
        return jmoe.expert_mlp(x, ids, weights, **params, **options)

    y, pullback = jax.vjp(mlp, *inputs)
    return y, pullback(dy)


@pytest.mark.parametrize(
    "sizes",
    [
        (8192, 1024, 512, 64, 8),
        (5001, 2880, 1408, 5, 3, 1.0),
        (3000, 1000, 320, 300, 2, 2.0),
        (1, 320, 1000, 16, 4),
    ],
)
def test_fusing_is_no_less_accurate(sizes):
    ids, *operands = make_mlp_inputs(*sizes)
    exact = run_both_passes(ids, *jax.tree.map(jnp.float32, operands), "xla")
    fused, unfused = (
        compute_relative_errors(run_both_passes(ids, *operands, "pallas", fused), exact)
        for fused in (True, False)
    )
    assert (unfused < 0.01).all(), unfused
    assert (fused < 0.01).all(), fused
    if len(ids) > 1000:  # Fewer tokens make the errors themselves noisy.
        assert (fused <= unfused).all(), (fused, unfused)


@pytest.mark.parametrize("sizes", [(8192, 1024, 512, 64, 8), (20000, 4352, 2240, 3, 2, 2.0)])
def test_fp8_is_close_to_float32(sizes):
    ids, *operands = make_mlp_inputs(*sizes)
    exact = run_both_passes(ids, *jax.tree.map(jnp.float32, operands), "xla")
    errors = compute_relative_errors(run_both_passes(ids, *operands, "pallas", fp8=True), exact)
    assert (errors < 0.08).all(), errors


def test_fp8_promotion_preserves_a_long_sum_of_one_sign():
    """Without accumulator promotion, the gradient of `down` would come out far too small."""
    ids, dy, (x, weights, params) = make_mlp_inputs(65536, 2048, 2048, 2, 1, skew=9.0)
    params["up"] = params["gate"]  # So the hidden values are positive.
    operands = jnp.ones_like(dy), (x, weights, params)
    fp8, exact = (run_both_passes(ids, *operands, "pallas", fp8=fp8)[1][2] for fp8 in (True, False))
    assert compute_relative_errors(fp8["down"], exact["down"]) < 0.05


@pytest.mark.parametrize(("fused", "fp8"), [(True, False), (False, False), (True, True)])
def test_results_are_bitwise_deterministic(fused, fp8):
    operands = jax.device_put(make_mlp_inputs(4096, 1024, 256, 32, 8))
    first = run_both_passes(*operands, "pallas", fused, fp8)
    for _ in range(100):
        assert not compute_relative_errors(
            run_both_passes(*operands, "pallas", fused, fp8), first
        ).any()


@pytest.mark.parametrize("fp8", [False, True])
def test_results_are_the_same_while_another_kernel_holds_sms(fp8):
    operands = jax.device_put(make_mlp_inputs(4096, 1024, 256, 32, 8))
    expected = jax.block_until_ready(run_both_passes(*operands, "pallas", True, fp8))
    with hold_sms(16):
        actual = jax.block_until_ready(run_both_passes(*operands, "pallas", True, fp8))
    assert not compute_relative_errors(actual, expected).any()


def test_only_pre_activations_are_saved():
    tokens, _, d_hidden, experts, top_k = sizes = 16384, 2048, 768, 128, 8

    def get_residuals():
        ids, _, inputs = make_mlp_inputs(*sizes)
        pullback = jax.vjp(lambda x, w, p: jmoe.expert_mlp(x, ids, w, **p), *inputs)[1]
        return [
            leaf
            for leaf in jax.tree.leaves(pullback)
            if all(leaf is not i for i in jax.tree.leaves(inputs))
        ]

    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.eval_shape(get_residuals))
    assert size < 1.01 * 4 * d_hidden * (tokens * top_k + 64 * experts)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_dispatch_and_combine_beyond_int32_offsets(dtype):
    tokens, top_k, width = 38000, 8, 7168
    ids = jnp.tile(jnp.arange(top_k), (tokens, 1))
    order, x = (
        jmoe.Permutation.from_indices(ids, top_k),
        sample_normal(0, tokens, width).astype(dtype),
    )
    rows = jmoe.permute(x, order, implementation="pallas")
    assert (rows[-99:].view(jnp.uint8) == x[-99:].view(jnp.uint8)).all()
    if dtype == jnp.bfloat16:
        weights = jnp.zeros(ids.shape).at[:, -1].set(2)
        y, pullback = jax.vjp(
            lambda *a: jmoe.unpermute(a[0], order, a[1], implementation="pallas"), rows, weights
        )
        d_rows, d_weights = pullback(x)
        assert (y == 2 * x).all()
        assert (d_rows[-99:] == 2 * x[-99:]).all()
        np.testing.assert_allclose(d_weights[:, -1], (x.astype(jnp.float32) ** 2).sum(1), rtol=1e-5)


def test_gemms_beyond_int32_offsets():
    tokens, top_k, width = 38000, 8, 7168
    ids = jnp.tile(jnp.arange(top_k), (tokens, 1))
    _, dy, (x, weights, params) = make_mlp_inputs(tokens, width, 64, top_k, top_k)
    y, (dx, *_) = run_both_passes(ids, dy, (x, weights, params), "pallas")
    y_end, (dx_end, *_) = run_both_passes(
        ids[-99:], dy[-99:], (x[-99:], weights[-99:], params), "xla"
    )
    assert (compute_relative_errors((y[-99:], dx[-99:]), (y_end, dx_end)) < 0.01).all()
    rows = jnp.tile(x, (top_k, 1))
    out = jmoe.grouped_matmul(rows, params["up"], jnp.full(top_k, tokens), implementation="pallas")
    assert compute_relative_errors(out[-99:], x[-99:] @ params["up"][-1]) < 0.01
