"""The RNG streams of custom experts."""

import jax
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.layers import (
    D,
    E,
    UniformSampler,
    make_router,
    make_tokens,
)


class ScannedSampler(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: UniformSampler(nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )

    def __call__(self, x):
        return nnx.scan(lambda layer: layer(x), in_axes=0, out_axes=0)(self.layers).ravel()


@pytest.mark.parametrize(
    ("experts_type", "expert"),
    [
        (jmoe.Experts, UniformSampler),
        (jmoe.Experts, ScannedSampler),
        (jmoe.SequenceExperts, UniformSampler),
    ],
)
def test_no_random_number_repeats_across_tokens_experts_or_calls(experts_type, expert):
    experts, x = experts_type(expert, 2, rngs=nnx.Rngs(0)), np.ones((2, 3, 1), np.float32)
    sample_outputs = nnx.jit(lambda experts, ids: experts(x, ids, x))
    clone = nnx.clone(experts)
    first = np.zeros(x.shape, np.int32)
    samples = np.array(
        [
            sample_outputs(experts, first),
            sample_outputs(experts, first),
            sample_outputs(clone, first + 1),
        ]
    )
    assert len(np.unique(samples)) == samples.size


@pytest.mark.parametrize("experts_type", [jmoe.Experts, jmoe.SequenceExperts])
def test_streams_can_be_split_and_reseeded(experts_type):
    experts = experts_type(
        lambda rngs: UniformSampler(nnx.Rngs(dropout=rngs())), 2, rngs=nnx.Rngs(0)
    )
    x, ids = np.ones((2, 1), np.float32), np.array([[0], [1]])

    @nnx.jit
    @nnx.split_rngs(splits=3)
    @nnx.vmap(in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}),))
    def sample_outputs(experts):
        return experts(x, ids, x)

    nnx.reseed(experts, dropout=1)
    samples = np.array([sample_outputs(experts), sample_outputs(experts)])
    assert len(np.unique(samples)) == samples.size == 24
    nnx.reseed(experts, dropout=1)
    np.testing.assert_array_equal(sample_outputs(experts), samples[0])


def test_a_tokens_random_numbers_do_not_depend_on_other_tokens_routing():
    experts, x = jmoe.Experts(UniformSampler, 2, rngs=nnx.Rngs(0)), np.ones((4, 1), np.float32)
    sample_outputs = jax.jit(lambda experts, ids: experts(x, ids[:, None], x)[-1])
    np.testing.assert_array_equal(
        *(sample_outputs(experts, np.array([i, i, i, 1])) for i in range(2))
    )


def test_remat_recomputes_the_same_dropout_mask():
    experts = jmoe.Experts(lambda rngs: nnx.Dropout(0.5, rngs=rngs), 2, rngs=nnx.Rngs(0))
    ids, x = np.array([[0], [1], [1]]), np.ones((3, D), np.float32)

    @nnx.remat
    def compute_loss(experts, x):
        y = experts(x, ids, np.ones((3, 1), np.float32))
        return y.sum(), y

    gradient, y = nnx.jit(nnx.grad(compute_loss, argnums=1, has_aux=True))(experts, x)
    assert np.unique(y).tolist() == [0, 2]
    np.testing.assert_array_equal(gradient, y)


def test_scanned_layers_sample_distinct_numbers_at_every_call():
    build = nnx.vmap(lambda key: jmoe.Experts(UniformSampler, 2, rngs=nnx.Rngs(key)))
    layers, x = nnx.jit(build)(jax.random.split(jax.random.key(0), 2)), np.ones((3, 1), np.float32)
    apply_layer = nnx.remat(lambda experts: experts(x, np.zeros((3, 1), np.int32), x))
    sample_outputs = nnx.jit(nnx.scan(apply_layer, in_axes=0, out_axes=0))
    samples = np.array([sample_outputs(layers), sample_outputs(layers)])
    assert len(np.unique(samples)) == samples.size


def test_eval_stops_dropout_and_changes_no_state():
    experts = jmoe.Experts(lambda rngs: nnx.Dropout(0.5, rngs=rngs), E, rngs=nnx.Rngs(0))
    layer, x = jmoe.MoE(make_router(), experts), make_tokens()
    layer.eval()
    oracle.assert_close(jax.jit(lambda x: layer(x)[0])(x), x)  # A closure forbids any change.
