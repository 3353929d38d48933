"""`losses.per_sequence` on packed documents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests import oracle
from tests.parallel.meshes import make_test_mesh, needs_8_devices

B, T, E, K = 4, 6, 4, 2
OPTIONS = {"gate": jnp.asarray, "balance_loss": jmoe.losses.per_sequence}  # Tokens are logits.
RNG = np.random.default_rng(0)
SEGMENT_IDS = RNG.choice([-1, 0, 7, 2**30], (B, T))  # Neither sorted nor contiguous.
MASK = np.arange(T) < np.array([[T], [4], [0], [T]])
LOGITS = RNG.normal(size=(B, T, E)).astype(np.float32)


def make_layer(num_experts, top_k):
    experts = jmoe.Experts(lambda rngs: nnx.Dropout(0), num_experts, rngs=nnx.Rngs(0))
    return jmoe.MoE(jmoe.Router(num_experts, num_experts, top_k, **OPTIONS), experts)


def compute_router_loss(logits, mask, segment_ids):
    choices = jmoe.Router(E, E, K, **OPTIONS)(logits, mask=mask, segment_ids=segment_ids)
    return jmoe.losses.per_sequence(choices)


def compute_layer_loss(logits, mask, segment_ids):
    return make_layer(E, K)(logits, mask=mask, segment_ids=segment_ids)[1].balance_loss


def compute_unpacked_loss(logits):
    losses = []
    for row in range(B):
        for document in set(SEGMENT_IDS[row, MASK[row]]):
            tokens = np.flatnonzero(MASK[row] & (SEGMENT_IDS[row] == document))
            counts = np.bincount(oracle.select_top_k(LOGITS[row, tokens], K).ravel(), minlength=E)
            losses.append(E * jax.nn.softmax(logits[row, tokens]).mean(0) @ counts / counts.sum())
    return sum(losses) / len(losses)


def differentiate(compute_loss, spec=None):
    inputs = jax.device_put((np.where(MASK[..., None], LOGITS, np.nan), MASK, SEGMENT_IDS), spec)
    return jax.device_get(jax.jit(jax.value_and_grad(compute_loss))(*inputs))


@pytest.fixture(scope="module")
def expected():
    return oracle.evaluate(jax.value_and_grad(compute_unpacked_loss), LOGITS)


def test_two_packed_documents_score_as_two_sequences_in_nnx_and_linen():
    x, segment_ids = np.log([[[0.9, 0.1], [0.1, 0.9]]]), np.array([0, 1])
    model = jmoe.linen.MoE(jmoe.linen.Router(2, 2, 1, **OPTIONS), jmoe.linen.MLPExperts(2, 2, 2))

    @jax.jit
    def compute_losses(x):
        (_, stats), _ = model.init_with_output(jax.random.key(0), x, segment_ids=segment_ids)
        return stats.balance_loss, make_layer(2, 1)(x, segment_ids=segment_ids)[1].balance_loss

    np.testing.assert_allclose(compute_losses(x), 1.8, rtol=1e-6)


def test_loss_and_gradient_match_unpacked_documents(expected):
    oracle.assert_close(differentiate(compute_router_loss), expected)


@pytest.mark.parametrize("shape", [(0, T), (B, 0)])
def test_an_empty_batch_has_no_loss(shape):
    assert jax.jit(compute_router_loss)(np.zeros((*shape, E)), None, np.zeros(shape, int)) == 0


@needs_8_devices
@pytest.mark.parametrize(
    ("axis_type", "compute_loss"),
    [(AxisType.Auto, compute_layer_loss), (AxisType.Explicit, compute_router_loss)],
)
def test_documents_may_span_devices(axis_type, compute_loss, expected):
    with jax.set_mesh(make_test_mesh(axis_type, data=2, expert=2)):
        actual = differentiate(compute_loss, jax.P("data", "expert"))
    oracle.assert_close(actual, expected)


@needs_8_devices
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_shard_map(check_vma, expected):
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P(), "check_vma": check_vma}
    with jax.set_mesh(make_test_mesh(data=2, expert=1)):
        actual = differentiate(jax.shard_map(compute_router_loss, **specs), jax.P("data"))
    oracle.assert_close(actual, expected)
