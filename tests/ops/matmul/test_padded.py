"""The portable grouped matmul and MLP for a GPU. Every device can run their programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.core import backend
from jmoe.ops.matmul import api, padded
from jmoe.ops.matmul.padded_layout import PaddedLayout
from jmoe.ops.mlp.api import run_mlp
from tests import oracle
from tests.ops.helpers import TOLERANCES, sample_normal
from tests.ops.transforms import make_gradient, make_jvp

T, K, E, D, H = 140, 2, 4, 6, 10


@pytest.fixture(autouse=True)
def select_gpu_programs(monkeypatch):
    monkeypatch.setattr(api, "has_gpu", lambda: True)
    monkeypatch.setattr(padded, "has_hopper", lambda: True)
    monkeypatch.setattr(backend, "_targets_gpu", lambda _: True)


def sample_group_sizes(rng, group_count, row_count):
    """Yields balanced, random and extreme sizes. The last wastes the most of its blocks."""
    yield np.full(group_count, row_count // group_count)
    yield np.zeros(group_count, int)
    yield row_count * rng.permutation(np.arange(group_count) == 0)
    for concentration in (0.1, 0.3, 1, 3):
        probabilities = rng.dirichlet(np.full(group_count, concentration))
        yield rng.multinomial(row_count - rng.integers(9), probabilities)
    yield np.array([1] * (group_count - 1) + [row_count - group_count + 1])


@pytest.mark.parametrize(
    ("group_count", "row_count", "dtype"), [(19, 608, "float32"), (3, 250, "bfloat16")]
)
def test_any_group_sizes_match_the_oracle(group_count, row_count, dtype):
    """NaN in one group, in an empty group's kernel or in padding rows reaches no other group."""

    @jax.jit
    def multiply(rows, kernels, d_out, sizes):
        matmul = functools.partial(jmoe.grouped_matmul, group_sizes=sizes, implementation="xla")
        out, pullback = jax.vjp(matmul, rows, kernels)
        return out, *pullback(d_out)

    rng = np.random.default_rng(0)
    for sizes in sample_group_sizes(rng, group_count, row_count):
        rows, d_out = (sample_normal(rng, row_count, width, dtype=dtype) for width in (D, H))
        kernels = sample_normal(rng, group_count, D, H, dtype=dtype)
        rows[sizes.sum() :] = d_out[sizes.sum() :] = kernels[sizes == 0] = np.nan
        groups = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
        expected = [np.zeros(x.shape) for x in (d_out, rows, kernels)]
        for group, indices in enumerate(groups):
            lhs, rhs, kernel = map(np.float64, (rows[indices], d_out[indices], kernels[group]))
            expected[0][indices], expected[1][indices] = lhs @ kernel, rhs @ kernel.T
            expected[2][group] = lhs.T @ rhs
        actual = jax.device_get(multiply(rows, kernels, d_out, sizes))
        oracle.assert_close(
            [*actual[:2], *actual[2]], [*expected[:2], *expected[2]], TOLERANCES[dtype]
        )

        longest = sizes.argmax()
        rows[groups[longest]] = d_out[groups[longest]] = np.nan
        d_kernels = np.asarray(multiply(rows, kernels, d_out, sizes)[2])
        np.testing.assert_array_equal(*(np.delete(x, longest, 0) for x in (d_kernels, actual[2])))


def test_a_long_group_is_rounded_once():
    rows, kernels = np.ones((2048, 8), jnp.bfloat16), np.ones((64, 8, 8), jnp.bfloat16)
    rows[0] = 2**14  # Adding one tile of ones to this in bfloat16 would not change it.

    def compute_sum(kernels):
        return jmoe.grouped_matmul(rows, kernels, [2048] + [0] * 63, implementation="xla").sum()

    assert (np.asarray(jax.jit(jax.grad(compute_sum))(kernels))[0] == 2**14 + 2048).all()


@pytest.mark.parametrize(("group_count", "row_count"), [(1, 1), (7, 7), (128, 131072), (3, 10**9)])
def test_the_buffer_is_linear_in_the_row_count(group_count, row_count):
    layout = PaddedLayout(np.zeros(group_count, np.int32), row_count)
    assert row_count <= layout.row_count <= 1.25 * row_count + 40 * group_count


def normalize_rows(hidden):
    """An activation that gives NaN for a padding row, as does its derivative."""
    return hidden / jnp.sqrt(jnp.sum(hidden**2, -1, keepdims=True))


def apply_mlp(ids, x, weights, parameters):
    options = {"weight_inputs": False, "fp8": False, "max_assignment_count": None}
    return run_mlp(
        x, ids, weights, parameters, activation=normalize_rows, implementation="xla", **options
    )


def apply_dense_mlp(ids, x, weights, parameters):
    kernels = {name: parameters[name] for name in ("up", "down")}
    if "down_lora_a" in parameters:
        kernels["down"] += parameters["down_lora_a"] @ parameters["down_lora_b"]
    hidden = x @ kernels["up"]
    is_gated = "gate" in parameters
    hidden = normalize_rows(x @ parameters["gate"]) * hidden if is_gated else normalize_rows(hidden)
    outputs = hidden @ kernels["down"]
    return jnp.einsum("tk,tke,etd->td", weights, ids[..., None] == np.arange(E), outputs)


def make_mlp_inputs(*batch, **extra_shapes):
    """Expert 1 overflows into the other buckets, and expert 2 is empty."""
    rng = np.random.default_rng(0)
    ids = rng.choice([-1, 0, 1, 3], (*batch, T, K), p=[0.05, 0.1, 0.75, 0.1])
    shapes = {"up": (E, D, H), "down": (E, H, D)} | extra_shapes
    parameters = {name: sample_normal(rng, *shape) for name, shape in shapes.items()}
    return ids, sample_normal(rng, *batch, T, D), sample_normal(rng, *batch, T, K), parameters


def test_an_mlp_stays_in_the_padded_layout_and_ignores_an_empty_expert():
    ids, *floats = inputs = make_mlp_inputs(
        gate=(E, D, H), down_lora_a=(E, H, 2), down_lora_b=(E, 2, D)
    )
    expected = oracle.evaluate(functools.partial(make_gradient(apply_dense_mlp), ids), *floats)
    for parameter in floats[-1].values():
        parameter[2] = np.nan
    oracle.assert_close(jax.jit(make_gradient(apply_mlp))(*inputs), expected, 2e-5)
    assert str(jax.make_jaxpr(apply_mlp)(*inputs)).count("packed_row_count") == 5


@pytest.mark.parametrize("is_batched", [False, True])
def test_forward_mode_and_vmap_of_a_gradient(is_batched):
    def transform(f):
        gradient = make_gradient(f)
        return jax.vmap(gradient, (0, 0, 0, None)) if is_batched else make_jvp(gradient)

    ids, *floats = inputs = make_mlp_inputs(*[2] * is_batched)
    expected = oracle.evaluate(functools.partial(transform(apply_dense_mlp), ids), *floats)
    oracle.assert_close(jax.jit(transform(apply_mlp))(*inputs), expected, 1e-4)


@pytest.mark.parametrize(("d_model", "d_hidden"), [(0, H), (D, 0)])
def test_a_width_may_be_zero(d_model, d_hidden):
    ids, x, weights, _ = make_mlp_inputs()
    parameters = {"up": np.ones((E, d_model, d_hidden)), "down": np.ones((E, d_hidden, D))}

    def compute_sum(parameters):
        return jmoe.expert_mlp(x[:, :d_model], ids, weights, **parameters).sum()

    results = jax.jit(jax.value_and_grad(compute_sum))(parameters)
    assert not any(map(np.any, jax.tree.leaves(jax.device_get(results))))


def test_a_float32_gradient_has_a_layout_constraint_unless_it_is_exported():
    @jax.jit
    @jax.grad
    def compute_gradient(kernels, rows):
        return jmoe.grouped_matmul(rows, kernels, [T, 0, 0, 0], implementation="xla").sum()

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((E, D, H), (T, D))]
    assert "LayoutConstraint" in compute_gradient.lower(*shapes).as_text()
    assert "LayoutConstraint" not in jax.export.export(compute_gradient)(*shapes).mlir_module()
