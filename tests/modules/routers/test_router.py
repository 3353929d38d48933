import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.modules.stats import collect_stats
from tests import oracle
from tests.modules.layers import D, E, T, make_tokens


def make_router(kernel, top_k=1, **options):
    kernel = np.asarray(kernel)

    def init(key, shape, dtype):
        return jnp.asarray(kernel, dtype)

    return jmoe.Router(*kernel.shape, top_k, kernel_init=init, rngs=nnx.Rngs(0), **options)


@jax.jit
def run_router(router, x):
    return router(x)


@jax.jit
def compute_stats(router, x):
    choices = router(x)
    return collect_stats(choices.logits, choices, choices.expert_ids)


@pytest.mark.parametrize(
    ("x", "kernel", "param_dtype"),
    [
        (np.array([[1]], jnp.bfloat16), [[1, 1.003]], "float32"),
        (np.array([[1]], jnp.bfloat16), [[1, 1 + 2**-22]], "float32"),
        (np.array([[1, 0.003]], jnp.bfloat16), [[1, 1], [0, 1]], "bfloat16"),
        (np.array([[1, 1.0003]], np.float32), [[1, 0], [0, 1]], "bfloat16"),
    ],
)
def test_near_ties_are_resolved_in_a_bfloat16_layer(x, kernel, param_dtype):
    choices = run_router(make_router(kernel, dtype=jnp.bfloat16, param_dtype=param_dtype), x)
    assert choices.logits.dtype == choices.weights.dtype == jnp.float32
    assert choices.expert_ids.tolist() == [[1]]


def test_exact_ties_select_the_lower_index():
    router = make_router([[1, 2, 2, 1, 2, 1]], top_k=4)
    assert run_router(router, np.ones((1, 1), jnp.bfloat16)).expert_ids.tolist() == [[1, 2, 4, 0]]


def test_choices_come_from_logits_whose_probabilities_underflow():
    router = make_router([[0, -300, -200]], top_k=2)
    assert run_router(router, np.ones((1, 1))).expert_ids.tolist() == [[0, 2]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_kernel_is_not_rounded(dtype):
    x = make_tokens(dtype)
    for scale in (1e-4, 1, 100):
        kernel = scale * make_tokens(seed=1, shape=(D, E))
        expected = oracle.to_float64(x) @ oracle.to_float64(kernel)
        oracle.assert_close(run_router(make_router(kernel), x).logits, expected, 3e-7)


@pytest.mark.parametrize("param_dtype", ["bfloat16", "float32"])
def test_bfloat16_tokens_use_only_bfloat16_matmuls(param_dtype):
    router = make_router(np.ones((D, E)), top_k=2, param_dtype=param_dtype)
    step = jax.value_and_grad(lambda router, x: router(x).weights[:, 0].sum(), argnums=(0, 1))
    traced = jax.jit(step).trace(router, make_tokens("bfloat16", shape=(T, D)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert len(matmuls) == 3
    assert all(line.split("->")[0].count("xbf16>") == 2 for line in matmuls)
    assert f"<{T}x{D}xf32>" not in text
    assert "scatter" not in text


def test_forward_mode_in_bfloat16():
    x, kernel = make_tokens("bfloat16"), make_tokens(seed=1, shape=(D, E))
    args = make_router(kernel), x
    _, tangent = jax.jit(lambda args: jax.jvp(lambda r, x: r(x).logits, args, args))(args)
    oracle.assert_close(tangent, 2 * oracle.to_float64(x) @ kernel, 1e-2)


@pytest.mark.parametrize(("normalize", "weight"), [(True, 0.75), (False, 0.75), ("always", 1)])
def test_the_weight_of_a_single_choice(normalize, weight):
    router = make_router(np.log([[1, 3]]), normalize=normalize)
    np.testing.assert_allclose(run_router(router, np.ones((1, 1))).weights, [[weight]], rtol=1e-6)


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_uniform_router_has_a_balance_loss_of_one(top_k):
    stats = compute_stats(make_router(np.zeros((D, E)), top_k), make_tokens())
    np.testing.assert_allclose([stats.balance_loss, stats.z_loss], [1, np.log(E) ** 2], rtol=1e-6)


def test_the_balance_loss_covers_the_whole_batch():
    x = np.log([[[0.9, 0.1]], [[0.1, 0.9]]])  # Alone, either sequence would score 1.8.
    np.testing.assert_allclose(compute_stats(make_router(np.eye(2)), x).balance_loss, 1, rtol=1e-6)
