"""Redundant experts balance the devices' loads, and change no result."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.parallel.dispatcher.buffer_sizes import BufferSizeModel
from jmoe.parallel.dispatcher.expert_placement import ExpertPlacement
from jmoe.routing.ranking import count_per_expert
from tests.modules.layers import make_tokens
from tests.oracle import assert_close
from tests.parallel.layers import INIT, D, make_layer
from tests.parallel.meshes import make_test_mesh, needs_8_devices

P, R = 8, 2
GRANITE_ROUTING = Path(__file__).parents[2] / "reference/granite_routing.npz"


def sample_ids(logits, token_count, top_k):
    noise = np.random.default_rng(0).gumbel(size=(P, token_count, len(logits)))
    return np.argsort(-(logits + noise))[..., :top_k].astype(np.int32)


def make_zipf_logits(num_experts):
    return -np.log(np.arange(1, num_experts + 1))


@jax.jit(static_argnums=(1, 2))
def plan_replicas(expert_ids, num_experts, group_size):
    counts = count_per_expert(expert_ids, num_experts).sum(0)
    placement = ExpertPlacement.create(counts.reshape(P, -1), group_size, R)
    return placement.slots, jax.vmap(placement.assign_replicas)(expert_ids)


def measure_balance(expert_ids, num_experts, slot_count):
    """For ids `[P, N, K]`: the largest load over the mean, and whether any buffer overflows."""
    if slot_count:
        expert_ids = np.asarray(plan_replicas(expert_ids, num_experts, P)[1])
    destinations = expert_ids // (num_experts // P + slot_count)
    per_token = sum(np.eye(P, dtype=np.int8)[choice] for choice in np.moveaxis(destinations, -1, 0))
    model = BufferSizeModel(*expert_ids.shape[1:], num_experts, P, P, slot_count > 0)
    capacity = model.plan_all_to_all(jmoe.Strategy().slack, chunks=1).regular
    overflows = (per_token > 0).sum(1).max() > capacity.token_count
    overflows |= per_token.sum(1).max() > capacity.assignment_count
    loads = per_token.sum((0, 1))
    return loads.max() / loads.mean(), overflows


def make_zipf_cases():
    """First with the most loaded experts on one device, and then with shuffled experts."""
    ids, random = sample_ids(make_zipf_logits(128), 2048, 8), np.random.default_rng(0)
    return [ids, *(np.int32(random.permutation(128))[ids] for _ in range(10))], 128


def make_granite_cases():
    """Each device gets 256 consecutive tokens, repeated since small buffers have a wider margin."""
    layers = np.load(GRANITE_ROUTING)["expert_ids"].astype(np.int32)
    return [ids.reshape(P, -1, 8).repeat(16, axis=1) for ids in layers], 32


@pytest.mark.parametrize("make_cases", [make_zipf_cases, make_granite_cases])
def test_two_slots_balance_the_load_with_no_overflow(make_cases):
    cases, num_experts = make_cases()
    (before, overflows_before), (after, overflows_after) = (
        np.transpose([measure_balance(ids, num_experts, slot_count) for ids in cases])
        for slot_count in (0, R)
    )
    print(f"Without: {before.round(2)}, {overflows_before.sum()} overflow. With: {after.round(2)}")
    assert before.max() > 2 and overflows_before.any()
    assert after.max() <= 1.15 and not overflows_after.any()


@pytest.mark.parametrize("group_size", [4, P])
def test_each_assignment_goes_to_a_copy_of_its_expert(group_size):
    random, num_experts = np.random.default_rng(0), 24
    for concentration in [0.01, 0.1, 1, 100] * 10:
        probabilities = random.dirichlet(np.full(num_experts + 1, concentration))
        ids = np.int32(random.choice(num_experts + 1, (P, 16, 2), p=probabilities) - 1)
        slots, physical_ids = map(np.asarray, plan_replicas(ids, num_experts, group_size))
        owned = np.arange(num_experts).reshape(P, -1)
        replicas = np.full((P, R), -2)
        for owner, index, member in np.argwhere(slots >= 0):
            target = owner - owner % group_size + member, slots[owner, index, member]
            assert replicas[target] == -2 and target[0] != owner
            replicas[target] = owned[owner, index]
        logical_ids = np.append(np.hstack([owned, replicas]), -1)
        np.testing.assert_array_equal(logical_ids[physical_ids], ids)


@nnx.jit
def build_experts():
    return jmoe.MLPExperts(D, 6, 16, activation=jnp.tanh, **INIT, rngs=nnx.Rngs(0))


@nnx.jit
def compute_results(experts, x, expert_ids, weights):
    def compute_loss(experts, x, weights):
        strategy = jmoe.Strategy("exchange_tokens", slack=4, redundant_experts=R)
        y = experts(x, expert_ids, weights, strategy=strategy)
        return jnp.sin(y + 1).sum(), y

    return nnx.grad(compute_loss, argnums=(0, 1, 2), has_aux=True)(experts, x, weights)


@needs_8_devices
def test_outputs_and_gradients_equal_one_device():
    """`test_layer.py` covers custom experts, groups of devices and overflow rounds."""
    x, weights = make_tokens(shape=(P, 24, D)), make_tokens(seed=1, shape=(P, 24, 2))
    balanced, zipf = (sample_ids(logits, 24, 2) for logits in (np.zeros(16), make_zipf_logits(16)))
    one_expert = np.broadcast_to(np.int32([13, -1]), zipf.shape)
    for expert_ids in balanced, zipf, one_expert:
        expected = compute_results(build_experts(), x, expert_ids, weights)
        with jax.set_mesh(make_test_mesh(expert=4, tensor=2)):
            actual = compute_results(build_experts(), x, expert_ids, weights)
        assert_close(actual, expected, 2e-5)


@needs_8_devices
def test_experts_that_mix_tokens_raise():
    layer, strategy = (
        nnx.eval_shape(lambda: make_layer("attention")),
        jmoe.Strategy(redundant_experts=1),
    )
    with jax.set_mesh(make_test_mesh(expert=8)), pytest.raises(ValueError, match="mix them"):
        nnx.eval_shape(lambda layer: layer(jnp.ones((8, 4, D)), strategy=strategy), layer)


@pytest.mark.parametrize("count", [-1, 1.5, None])
def test_an_invalid_count_raises(count):
    with pytest.raises(ValueError, match="redundant_experts must be"):
        jmoe.Strategy(redundant_experts=count)
