"""The functions under JAX's transformations, against dense formulas under the same ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jmoe
from tests import oracle
from tests.ops.helpers import list_primitives, sample_normal
from tests.ops.transforms import TRANSFORMS, compose_vmap_and_grad, make_gradient
from tests.parallel.meshes import needs_8_devices

T, K, E, D, R, B = 7, 2, 3, 8, 13, 4


def make_inputs(*batch):
    rng = np.random.default_rng(0)
    floats = [(T, D), (T, K), (E, D, D)]
    return rng.integers(-1, E, (*batch, T, K)), *(
        sample_normal(rng, *batch, *s) / 2 for s in floats
    )


def run_block(ids, x, weights, kernels, *, implementation):
    """Uses every primitive, and is not linear in any argument."""
    order = jmoe.Permutation.from_indices(ids, E, T * K + 3)
    dtype = jnp.float16 if implementation == "pallas" else x.dtype
    rows = jmoe.permute(x, order, weights, implementation=implementation)
    rows = jmoe.grouped_matmul(
        rows.astype(dtype), kernels.astype(dtype), order.group_sizes, implementation=implementation
    )
    return jmoe.unpermute(
        jnp.sin(rows.astype(x.dtype)), order, weights, implementation=implementation
    )


def run_dense_block(ids, x, weights, kernels):
    rows = jnp.einsum("tk,td,tke,edn->tkn", weights, x, ids[..., None] == np.arange(E), kernels)
    return jnp.einsum("tk,tkn->tn", weights, jnp.sin(rows))


def assert_transform_matches_dense(transform, inputs, implementation):
    ids, *floats = inputs
    actual = jax.jit(transform(functools.partial(run_block, implementation=implementation)))(
        *inputs
    )
    expected = oracle.evaluate(functools.partial(transform(run_dense_block), ids), *floats)
    oracle.assert_close(actual, expected, 1e-2 if implementation == "pallas" else 2e-5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(name, implementation):
    assert_transform_matches_dense(TRANSFORMS[name], make_inputs(), implementation)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0), (0, 0, 0, None), (None, 1, None, 2), (0, None, None, None)]
)
def test_vmap(axes, implementation):
    inputs = [
        array[0] if axis is None else np.moveaxis(array, 0, axis)
        for array, axis in zip(make_inputs(B), axes, strict=True)
    ]

    transform = functools.partial(compose_vmap_and_grad, axes=axes)
    assert_transform_matches_dense(transform, inputs, implementation)


def test_shard_map_sums_the_gradients_of_shared_kernels(implementation):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    ids, x, weights, kernels = make_inputs(mesh.size)
    inputs = *(array.reshape(mesh.size * T, -1) for array in (ids, x, weights)), kernels[0]
    sharded = jax.shard_map(
        functools.partial(run_block, implementation=implementation),
        mesh=mesh,
        in_specs=(P("data"), P("data"), P("data"), P()),
        out_specs=P("data"),
    )
    expected = oracle.evaluate(
        functools.partial(make_gradient(run_dense_block), inputs[0]), *inputs[1:]
    )
    actual = jax.jit(make_gradient(sharded))(*inputs)
    oracle.assert_close(actual, expected, 1e-2 if implementation == "pallas" else 2e-5)


@needs_8_devices
def test_chunks_and_batches_in_a_partly_manual_shard_map():
    def run_shard(rows, sizes):
        products = jax.vmap(jmoe.grouped_matmul, (0, None, 0))(rows, kernels, sizes)
        return jmoe.sort_chunks(products[0], sizes[0], [1, 0])

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "other"))
    sharded = jax.shard_map(
        run_shard, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    rows, kernels = np.arange(1, 9, dtype="f4").reshape(2, 4, 1), np.float32([[[1]], [[10]]])
    actual = jax.jit(sharded)(rows, np.array([[1, 2], [3, 1]]))
    assert np.ravel(actual).tolist() == [20, 30, 1, 0, 80, 5, 6, 7]


def test_a_batch_is_one_flat_dispatch():
    def encode(ids, x, weights):
        return jmoe.encode(x, jmoe.route(ids, weights, E, capacity=4))

    names = list_primitives(encode, *make_inputs(2, B)[:3])
    assert names.count("jmoe_dispatch") == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.vmap])
def test_both_gradients_of_a_weighted_sum_come_from_one_call(wrap):
    ids, _, weights, _ = make_inputs(B)
    order = jax.jit(lambda: jmoe.Permutation.from_indices(ids, E, R))()

    def backward(rows, weights, dy):
        unpermute = wrap(lambda order, *floats: jmoe.unpermute(floats[0], order, floats[1]))
        return jax.vjp(functools.partial(unpermute, order), rows, weights)[1](dy)

    names = list_primitives(backward, np.ones((B, R, D), "f4"), weights, np.ones((B, T, D), "f4"))
    assert [n for n in names if n.startswith("jmoe")] == ["jmoe_combine", "jmoe_combine_gradients"]


def test_works_with_jit_disabled():
    order = jax.jit(lambda: jmoe.Permutation.from_indices([[1], [0]], 2))()
    with jax.disable_jit():
        assert jmoe.permute(np.array([5, 6]), order).tolist() == [6, 5]
