"""Unused experts and untaken branches reach no gradient, and no write to a variable is lost."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.modules.experts.base import RunOptions
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from tests import oracle
from tests.modules.layers import make_normal_initializer, make_tokens
from tests.parallel.meshes import make_test_mesh, needs_8_devices

B, T, D, E = 2, 6, 8, 4
# Expert 3 has no tokens, and expert 2 has none in sequence 0.
EXPERT_IDS = np.array([[0, 1, 0, 1, -1, 0], [2, 0, 2, 1, 1, 0]])[..., None]
WEIGHTS = np.full((B, T, 1), 0.5, np.float32)


class FunctionExpert(nnx.Module):
    def __init__(self, function, rngs):
        self.function = function
        self.matrix = nnx.Param(make_normal_initializer(0)(rngs(), (D, D), jnp.float32))

    def __call__(self, x, slots=None, *, shared):
        return self.function(x, self.matrix[...], shared)


def make_experts(experts_type, function):
    return experts_type(lambda rngs: FunctionExpert(function, rngs), E, rngs=nnx.Rngs(0))


def compute_gradients(function, *inputs):
    y, pullback = jax.vjp(function, *inputs)
    return y, pullback(jnp.cos(y))


def make_gradient_check(experts, function, capacity=None):
    """Returns a comparison with a loop that calls only the selected experts. The rest hold 0."""
    x, shared = make_tokens(shape=(B, T, D)), make_tokens(seed=1, shape=(D, D))

    @jax.jit
    def run_experts(expert_ids, *inputs):
        def run(matrices, x, shared):
            copy = nnx.clone(experts)
            copy.stack.matrix.set_value(matrices)
            if capacity is None:
                return copy(x, expert_ids, WEIGHTS, expert_args={"shared": shared})
            tokens = RoutedTokens.create(x, expert_ids, jnp.asarray(WEIGHTS))
            return copy.compute_outputs(tokens, {"shared": shared}, RunOptions(capacity, "device"))

        return compute_gradients(run, *inputs)

    def check(expert_ids, mesh=None):
        is_routed = expert_ids[..., 0] >= 0

        def run_loop(matrices, x, shared):
            selected = x[is_routed], matrices[expert_ids[is_routed, 0]]
            outputs = jax.lax.map(lambda pair: function(*pair, shared), selected)
            return jnp.zeros_like(x).at[is_routed].set(0.5 * outputs)

        has_tokens = np.isin(np.arange(E), expert_ids)[:, None, None]
        inputs = np.asarray(experts.stack.matrix[...]) * has_tokens, x, shared
        expected = oracle.evaluate(lambda *args: compute_gradients(run_loop, *args), *inputs)
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            actual = run_experts(expert_ids, *inputs)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))
        oracle.assert_close(actual, expected)

    return check


def normalize_weights(x, matrix, shared):
    return x @ (matrix / jnp.linalg.norm(matrix) * shared) @ shared


def normalize_weights_in_scan(x, matrix, shared):
    return jax.lax.scan(lambda h, _: (normalize_weights(h, matrix, shared), None), x, length=1)[0]


def branch_on_token(x, matrix, shared):
    """Each branch is NaN for the tokens that take another."""
    first = x.ravel()[0]
    branches = [
        lambda: jnp.sqrt(-first) * (x @ matrix),
        lambda: jnp.sqrt(first) * (x @ matrix @ shared),
        lambda: jnp.sqrt(-jnp.abs(x @ shared)),  # No token takes it.
    ]
    return jax.lax.switch((first > 0).astype(int), branches)


def branch_on_shared_weights(x, matrix, shared):
    hidden = x @ matrix
    return jax.lax.cond(hidden[0] > 0, lambda: jnp.sqrt(hidden[0]) * x @ shared, lambda: hidden)


def branch_in_nested_calls(x, matrix, shared):
    @jax.jit
    @jax.checkpoint
    def step(h, _):
        return jax.lax.cond(h.sum() > 0, lambda: h @ matrix, lambda: h @ shared), None

    return jax.lax.scan(step, x, length=2)[0]


def branch_on_shared_value(x, matrix, shared):
    shared = jax.lax.cond(shared[0, 0] > 0, jnp.sin, jnp.cos, shared)
    return jax.lax.cond(shared[0, 0] > 0, jnp.sin, jnp.cos, x @ matrix @ shared)


@pytest.mark.parametrize(
    ("experts_type", "function", "capacity"),
    [
        (jmoe.Experts, normalize_weights, None),
        (jmoe.Experts, normalize_weights_in_scan, None),
        (jmoe.Experts, normalize_weights, 5),
        (jmoe.SequenceExperts, normalize_weights, None),
    ],
    ids=["sorted rows", "blocks", "one block each", "sequences"],
)
def test_an_expert_with_no_tokens_has_zero_gradient(experts_type, function, capacity):
    check = make_gradient_check(make_experts(experts_type, function), function, capacity)
    check(EXPERT_IDS)
    check(np.full_like(EXPERT_IDS, -1))


@needs_8_devices
@pytest.mark.parametrize(
    ("experts_type", "function"),
    [
        (jmoe.Experts, normalize_weights),
        (jmoe.Experts, lambda x, m, s: branch_on_token(x, m / jnp.linalg.norm(m), s)),
        (jmoe.SequenceExperts, normalize_weights),
    ],
    ids=["sorted rows", "blocks", "sequences"],
)
def test_a_device_with_no_tokens_has_zero_gradient(experts_type, function):
    check = make_gradient_check(make_experts(experts_type, function), function)
    check(EXPERT_IDS, make_test_mesh(expert=4))


def test_a_sequence_with_no_tokens_for_an_expert_adds_no_gradient():
    def normalize_sum(rows, matrix, shared):
        total = rows.sum(0) @ matrix
        return rows * total / jnp.linalg.norm(total)

    def compute_loss(experts, x, expert_ids):
        return experts(x, expert_ids, WEIGHTS[: len(x)], expert_args={"shared": None}).sum()

    experts, x = make_experts(jmoe.SequenceExperts, normalize_sum), make_tokens(shape=(B, T, D))
    gradient = jax.jit(lambda *args: jax.grad(compute_loss)(experts, *args).stack.matrix[...])
    expected = gradient(x[:1], EXPERT_IDS[:1]) + gradient(x[1:], EXPERT_IDS[1:])
    assert np.isfinite(expected).all()
    oracle.assert_close(gradient(x, EXPERT_IDS), expected)


@pytest.mark.parametrize(
    "function",
    [branch_on_token, branch_on_shared_weights, branch_in_nested_calls, branch_on_shared_value],
)
def test_a_branch_has_the_gradients_of_a_loop_over_tokens(function):
    make_gradient_check(make_experts(jmoe.Experts, function), function)(EXPERT_IDS)


@pytest.mark.parametrize(
    ("experts_type", "function"),
    [
        (jmoe.Experts, branch_on_token),
        (jmoe.Experts, branch_on_shared_weights),
        (jmoe.Experts, branch_in_nested_calls),
        (jmoe.SequenceExperts, branch_on_token),
    ],
)
@pytest.mark.parametrize("device_count", [1, pytest.param(2, marks=needs_8_devices)])
def test_a_branch_does_not_copy_weights_for_each_row(experts_type, function, device_count):
    def compute_loss(experts, x, shared):
        expert_ids = np.zeros((*x.shape[:2], 1), np.int32)
        return experts(x, expert_ids, x[..., :1], expert_args={"shared": shared}).sum()

    # With one token in each sequence, a copy for each sequence is as large as one for each row.
    x, shared = make_tokens(shape=(256, 1, D)), make_tokens(shape=(D, D))
    experts = nnx.eval_shape(lambda: make_experts(experts_type, function))
    with jax.set_mesh(make_test_mesh(data=2)) if device_count > 1 else contextlib.nullcontext():
        program = jax.jit(jax.grad(compute_loss, (0, 1, 2))).lower(experts, x, shared).as_text()
    batch_shapes = re.findall(rf"tensor<([\dx]+)x{D}x{D}xf32>", program)
    assert max(math.prod(map(int, shape.split("x"))) for shape in batch_shapes) <= 4 * E


def test_a_branch_inside_a_callers_shard_map():
    def compute_loss(experts, x, shared, expert_ids):
        y = experts(x, expert_ids, x[..., :1], expert_args={"shared": shared})
        return jax.lax.psum(y.sum(), "data")

    in_specs = jax.P(), jax.P("data"), jax.P(), jax.P("data")
    loss = jax.shard_map(
        compute_loss, mesh=make_test_mesh(data=1), in_specs=in_specs, out_specs=jax.P()
    )
    inputs = make_tokens(shape=(B, T, D)), make_tokens(shape=(D, D)), EXPERT_IDS
    gradient = jax.eval_shape(
        jax.grad(loss, 2), make_experts(jmoe.Experts, branch_on_token), *inputs
    )
    assert gradient.shape == (D, D)


def test_a_python_scalar_in_expert_args_keeps_the_experts_dtype():
    experts = make_experts(jmoe.Experts, lambda x, _, shared: x * shared)
    run = jax.jit(lambda x, scale: experts(x, EXPERT_IDS, WEIGHTS, expert_args={"shared": scale}))
    assert run.eval_shape(make_tokens("bfloat16", shape=(B, T, D)), 0.5).dtype == jnp.bfloat16


def test_a_branch_may_use_random_keys():
    class RandomBranch(nnx.Module):
        def __init__(self, rngs):
            self.rngs = rngs

        def __call__(self, x):
            return jax.lax.cond(
                x[0] > 0, lambda k: jax.random.uniform(k, (1,)), lambda _: x, self.rngs()
            )

    experts, x = jmoe.Experts(RandomBranch, 2, rngs=nnx.Rngs(0)), np.float32([[1], [-2], [1]])
    y = nnx.jit(lambda experts: experts(x, np.zeros((3, 1), int), jnp.ones((3, 1))))(experts)
    assert y[1] == -2 and 0 < y[0] != y[2] < 1


class Stateful(nnx.Module):
    def __init__(self, body, rngs):
        self.body, self.scale = body, nnx.Param(jnp.ones((2, D)))
        self.offset, self.count = nnx.Param(jnp.ones((2, D))), nnx.BatchStat(jnp.ones((2, D)))

    def __call__(self, x, slots=None):
        return self.body(self, x)


def trace_stateful(experts_type, body):
    def run(x):
        experts = experts_type(lambda rngs: Stateful(body, rngs), E, rngs=nnx.Rngs(0))
        return experts(x, EXPERT_IDS, WEIGHTS)

    return jax.eval_shape(run, make_tokens(shape=(B, T, D)))


def read_state(module, x):
    return x * module.scale[...].sum()


def make_writer(compute_value):
    def write_state(module, x):
        module.scale.set_value(compute_value(module))
        return x

    return write_state


double_scale = make_writer(lambda module: 2 * module.scale[...])
WRITERS = {
    "computed": double_scale,
    "constant": make_writer(lambda module: 0.0),
    "another parameter": make_writer(lambda module: module.offset[...]),
    "in remat": nnx.remat(double_scale),
    "in one branch": lambda module, x: nnx.cond(x.sum() > 0, read_state, double_scale, module, x),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("experts_type", [jmoe.Experts, jmoe.SequenceExperts])
def test_a_write_to_a_parameter_is_an_error(experts_type, name):
    with pytest.raises(ValueError, match="An expert mutated its variable scale"):
        trace_stateful(experts_type, WRITERS[name])


@needs_8_devices
def test_a_write_to_a_parameter_is_an_error_on_a_mesh():
    with (
        jax.set_mesh(make_test_mesh(expert=2)),
        pytest.raises(ValueError, match="mutated its variable scale"),
    ):
        trace_stateful(jmoe.Experts, double_scale)


READERS = {
    "remat": nnx.remat(read_state),
    "jit": nnx.jit(read_state),
    "cond": lambda module, x: nnx.cond(x.sum() > 0, read_state, read_state, module, x),
    "vmap": lambda module, x: nnx.vmap(read_state, in_axes=(1, None))(module, x)[0],
    "scan": nnx.scan(read_state, in_axes=(1, nnx.Carry), out_axes=nnx.Carry),
    "fori_loop": lambda m, x: nnx.fori_loop(0, 2, lambda _, c: (c[0], read_state(*c)), (m, x))[1],
    "while_loop": lambda m, x: nnx.while_loop(
        lambda c: c[1].sum() < 0, lambda c: (c[0], read_state(*c)), (m, x)
    )[1],
    "clone": lambda module, x: double_scale(nnx.clone(module), x),
}


@pytest.mark.parametrize("name", READERS)
def test_a_transformation_that_writes_state_back_is_not_an_error(name):
    assert trace_stateful(jmoe.Experts, READERS[name]).shape == (B, T, D)
