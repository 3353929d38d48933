"""What an all-to-all sends under uniformly random routing, overflow rounds included."""

import math

import numpy as np
import pytest

import jmoe
from jmoe.parallel.dispatcher.buffer_sizes import BufferSizeModel

SLACK = jmoe.Strategy().slack


def simulate_rounds(model, plan, call_count):
    """Draws each buffer's tokens and assignments. Returns overflow rounds and mean rows."""
    random, per_device = np.random.default_rng(0), model.num_experts // model.destination_count
    top_k, other_experts = model.top_k, model.num_experts - per_device
    # A token's choices among one device's experts, by their number.
    combination_counts = [
        math.comb(per_device, k) * math.comb(other_experts, top_k - k) for k in range(top_k + 1)
    ]
    buffers = call_count, model.device_count * model.destination_count
    histogram = random.multinomial(
        model.token_count, np.divide(combination_counts, sum(combination_counts)), buffers
    )
    tokens, assignments = histogram[..., 1:].sum(axis=-1), histogram @ np.arange(top_k + 1)
    rounds = np.maximum(
        (tokens.max(axis=1) - plan.regular_count * plan.regular.token_count)
        / plan.overflow.token_count,
        (assignments.max(axis=1) - plan.regular_count * plan.regular.assignment_count)
        / plan.overflow.assignment_count,
    )
    return np.ceil(rounds).clip(0), tokens.mean()


@pytest.mark.parametrize(
    ("model", "max_ratio"),
    [
        (BufferSizeModel(8192, 2, 8, 8, 256), 1.3),
        (BufferSizeModel(8192, 8, 256, 64, 256), 1.3),
        (BufferSizeModel(512, 2, 8, 8, 8), 1.3),
        (BufferSizeModel(2048, 8, 256, 64, 64), 1.3),
        (BufferSizeModel(16384, 8, 256, 256, 256), 1.3),
        # Here even buffers that knew each call's maximum would send 1.28 and 1.54 times the mean.
        (BufferSizeModel(8192, 8, 256, 256, 256), 1.32),
        (BufferSizeModel(64, 2, 8, 8, 8), 1.8),
    ],
    ids=str,
)
def test_random_routing_rarely_overflows_with_little_padding(model, max_ratio):
    plan = model.plan_all_to_all(SLACK, chunks=1)
    rounds, mean_rows = simulate_rounds(
        model, plan, call_count=min(2000, 2**21 // model.token_load.buffer_count)
    )
    assert np.mean(rounds > 0) < 0.1
    sent = plan.regular.token_count + rounds.mean() * plan.overflow.token_count
    assert 1 < sent / mean_rows < max_ratio


@pytest.mark.parametrize(("slack", "chunks"), [(0.5, 1), (0.9, 3), (1, 2), (SLACK, 1)])
def test_the_rows_that_choose_the_strategy_include_overflow_rounds(slack, chunks):
    model = BufferSizeModel(1024, 2, 8, 8, 8)
    plan = model.plan_all_to_all(slack, chunks)
    rounds, _ = simulate_rounds(model, plan, call_count=2000)
    sent = chunks * plan.regular.token_count + rounds.mean() * plan.overflow.token_count
    assert model.estimate_sent_rows(plan) == pytest.approx(sent, rel=0.01)
