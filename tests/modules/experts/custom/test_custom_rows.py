"""Custom experts on sorted rows, with grouped matmuls, and on padded blocks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import jmoe
from jmoe.modules.experts.custom import padded_vmap as blocks
from tests import oracle
from tests.modules.layers import (
    B,
    D,
    E,
    T,
    assert_matches_formula,
    compile_with_gradients,
    make_choices,
    make_normal_initializer,
    make_tokens,
    to_dense_weights,
)
from tests.ops.helpers import compute_value_and_gradients


class FunctionExpert(nnx.Module):
    """An expert whose body is `function(token, matrix, vector, shared)`."""

    def __init__(self, function, rngs, dtype=jnp.float32):
        self.function = function
        self.matrix = nnx.Param(make_normal_initializer(0)(rngs(), (D, D), dtype))
        self.vector = nnx.Param(make_normal_initializer(1)(rngs(), (D,), dtype))

    def __call__(self, token, shared=None):
        return self.function(token, self.matrix[...], self.vector[...], shared)


def make_experts(function, num_experts=E, dtype=jnp.float32):
    return jmoe.Experts(lambda r: FunctionExpert(function, r, dtype), num_experts, rngs=nnx.Rngs(0))


def normalize(x):
    return x / jnp.linalg.norm(x)


def apply_contractions(x, matrix, vector, shared):
    grid = x.reshape(2, 4, 2)
    left = jnp.tensordot(matrix.reshape(2, 4, 8, 4), grid, ((3, 0), (1, 2)))[:2, :4]
    right = jnp.tensordot(grid, matrix.reshape(8, 4, 8), (1, 1))[..., :2, :2]
    return left.ravel() + right.ravel() + x @ vector + jnp.outer(vector, x)[1]


def normalize_between_matmuls(x, matrix, vector, shared):
    hidden = normalize(normalize(x) @ matrix) * vector
    return normalize(hidden @ shared + shared[0]) * (vector @ shared)


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 2,))


def apply_nested_calls(x, matrix, vector, shared):
    layer = jax.jit(lambda x, matrix: (jnp.tanh(x @ matrix), matrix.T))
    hidden = jax.checkpoint(lambda x, matrix: layer(*layer(x, matrix))[0])(x, matrix)
    return jax.lax.scan(lambda h, _: (halve_gradient(h * vector), None), hidden, length=2)[0]


def apply_matrix_in_scan(x, matrix, vector, shared):
    return (
        jax.lax.scan(lambda h, _: (jnp.tanh(h @ matrix), None), normalize(x), length=2)[0] @ shared
    )


def apply_with_ref(x, matrix, vector, shared):
    scratch = jax.new_ref(x @ matrix)
    scratch[0] = vector @ shared[0]
    return scratch[...]


def list_grouped_matmuls(experts, x, ids, **options):
    """The result type and precision of each grouped matmul in the traced call."""
    jaxpr = jax.make_jaxpr(lambda x: experts(x, ids, np.ones(ids.shape, "f4"), **options))(x)
    return re.findall(r"(\w+\[[\d,]*\]) = jmoe_matmul\[[^\]]*precision=(\w+)", str(jaxpr))


@pytest.mark.parametrize(
    "function",
    [
        apply_contractions,
        normalize_between_matmuls,
        apply_nested_calls,
        apply_matrix_in_scan,
        apply_with_ref,
    ],
)
def test_an_expert_matches_a_call_for_each_assignment(function):
    (ids, weights), x, shared = make_choices(skew=1), make_tokens(), make_tokens(shape=(D, D)) / 4
    ids[0, 0], ids[1, :, 1], x[0, 0] = -1, -1, np.nan

    def compute_reference(parameters, x, shared):
        apply_experts = jax.vmap(function, (None, 0, 0, None))
        all_outputs = jax.vmap(apply_experts, (0, None, None, None))(
            jnp.where((ids >= 0).any(-1)[..., None], x, 1).reshape(-1, D),
            *(parameters["stack"][name] for name in ("matrix", "vector")),
            shared,
        )
        return jnp.einsum(
            "bte,bteo->bto", to_dense_weights(ids, weights), all_outputs.reshape(B, T, E, D)
        )

    run = compile_with_gradients(lambda e, x, s: e(x, ids, weights, expert_args={"shared": s}))
    experts, dy = make_experts(function), make_tokens(seed=1)
    assert_matches_formula(compute_reference, run(dy, experts, x, shared), dy, experts, x, shared)
    if jax.default_backend() == "cpu":
        is_grouped = bool(list_grouped_matmuls(experts, x, ids, expert_args={"shared": shared}))
        assert is_grouped == (function not in (apply_matrix_in_scan, apply_with_ref))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _, vector, shared: jnp.dot(*jax.jit(lambda x: (2 * x, 2 * shared))(x)),
        lambda x, _, vector, shared: jnp.dot(*jax.lax.scan(lambda h, w: (h * w, w * w), x, shared)),
        lambda x, _, vector, shared: jax.lax.cond(vector[0] > 0, lambda: x @ shared, lambda: x),
    ],
    ids=["jit", "scan", "cond"],
)
def test_no_row_gets_a_copy_of_a_shared_matrix(function):
    (ids, weights), experts = make_choices(skew=0), make_experts(function)
    run = jax.jit(lambda x, shared: experts(x, ids, weights, expert_args={"shared": shared}))
    program = run.lower(make_tokens(), make_tokens(shape=(D, D))).as_text()
    shapes = re.findall(r"tensor<([\dx]+)xf32>", program)
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) < ids.size * D * D


@pytest.mark.parametrize("capacity", [None, 3], ids=["copies", "one block each"])
def test_padding_never_uses_another_experts_token(capacity):
    ids, x = np.array([[0], [1], [1], [1], [-1]]), np.array([2, -2, -2, -2, np.nan], np.float32)

    def compute_loss(scales, x, ids):
        layout = blocks.PaddedBlocks.from_expert_ids(ids, 3, capacity)
        rows = jnp.sqrt(layout.gather_weights(scales)[:, None] * layout.dispatch(x, None)).ravel()
        return jnp.where(layout.row_map.row_pairs >= 0, rows, 0).sum()

    scales = np.array([2, -2, np.nan], np.float32)  # The last expert has no tokens.
    oracle.assert_close(jax.jit(jax.grad(compute_loss))(scales, x, ids), np.array([0.5, -1.5, 0]))


def test_an_expert_may_return_a_numpy_constant():
    experts, x = make_experts(lambda *_: np.ones(1, np.float32)), np.full((2, 1), 3, np.float32)
    assert jax.jit(lambda: experts(x, np.array([[1], [-1]]), x))().tolist() == [[3], [0]]


def test_replicated_weights_with_sharded_rows_in_a_callers_shard_map():
    def compute_loss(experts, x, ids):
        return jax.lax.psum(experts(x, ids, x[..., :2]).sum(), "data")

    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    sharded = jax.shard_map(compute_loss, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    experts, (ids, _) = make_experts(apply_nested_calls), make_choices(skew=0)
    assert jax.eval_shape(jax.grad(sharded, 1), experts, make_tokens(), ids).shape == (B, T, D)


def test_a_loop_never_receives_a_padding_row():
    def double_in_loop(x, *_):
        return jax.lax.while_loop(lambda x: x[0] < 4, lambda x: 2 * x, x)  # Infinite for zeros.

    x, ids = np.full((2, D), 3, np.float32), np.array([[1], [-1]])
    y = jax.jit(lambda experts: experts(x, ids, x[:, :1] / 3))(make_experts(double_in_loop))
    assert y[:, 0].tolist() == [6, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("bf16[78,16]", "None")]),
        ({"precision": "highest"}, [("bf16[78,16]", "highest")]),
        ({"preferred_element_type": jnp.float32}, []),  # The kernel would round it to 16 bits.
    ],
)
def test_the_kernel_gets_just_the_routed_rows_at_the_experts_precision(options, expected):
    experts = make_experts(lambda x, matrix, *_: jnp.dot(x, matrix, **options), dtype=jnp.bfloat16)
    x, (ids, _) = make_tokens("bfloat16"), make_choices(skew=0)
    with jax.default_matmul_precision(None):
        actual = list_grouped_matmuls(experts, x, ids, implementation="pallas")
    assert actual == expected


@pytest.mark.parametrize(("token_count", "num_experts"), [(4096, 8), (1000, 64), (3, 64)])
def test_blocks_have_at_most_twice_the_routed_rows(token_count, num_experts):
    def build_layout(ids):
        return blocks.PaddedBlocks.from_expert_ids(ids, num_experts, None).row_map.row_pairs

    rows = jax.eval_shape(build_layout, np.zeros((token_count, 2), np.int32))
    assert 2 * token_count <= len(rows) <= 2 * 2 * token_count


@pytest.mark.parametrize(
    "broadcast", [blocks._broadcast_by_gather, blocks._broadcast_by_scan], ids=["cpu", "elsewhere"]
)
def test_block_gradients_accumulate_in_float32(broadcast):
    block_experts, per_expert = np.array([0, 0, 0, 2, 3, 3]), np.array([1, 2, 3, 4], jnp.bfloat16)
    cotangent = np.array([1, 256, 1, 5, 6, 7], jnp.bfloat16)  # In bfloat16, 256 + 1 is 256.
    copies, [gradient] = compute_value_and_gradients(
        lambda x: broadcast(x, block_experts), cotangent, per_expert
    )
    assert (copies.tolist(), gradient.tolist()) == ([1, 1, 1, 3, 4, 4], [258, 0, 5, 13])
