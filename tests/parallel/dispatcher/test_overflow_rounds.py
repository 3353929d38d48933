import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmoe.parallel.dispatcher.buffer_sizes import BufferCapacity, RoundPlan
from jmoe.parallel.dispatcher.cursor import DispatchCursor
from jmoe.parallel.dispatcher.overflow_rounds import sum_over_rounds

N, K, P = 23, 3, 4
PLANS = [
    RoundPlan(BufferCapacity(5, 9), 1, BufferCapacity(2, 4)),
    RoundPlan(BufferCapacity(1, 3), 2, BufferCapacity(1, 3)),
    RoundPlan(BufferCapacity(N, 4), 3, BufferCapacity(N, 7)),
]


def process_round(destinations, values, scale, mask, capacity):
    load = (mask[..., None] & (destinations[..., None] == jnp.arange(P))).sum(axis=1)
    fits = ((load > 0).sum(axis=0) <= capacity.token_count) & (
        load.sum(axis=0) <= capacity.assignment_count
    )
    return jnp.where(fits.all(), mask * scale * values**3, jnp.nan)


def compute_cubes(plan, destinations, values, scale):
    if plan is None:
        return (destinations >= 0) * scale * values**3
    cursor = DispatchCursor.create(destinations, P, ())
    return sum_over_rounds(process_round, (destinations, values, scale), cursor, plan)


def make_inputs():
    random = np.random.default_rng(0)
    ranges = [(-1, 0), (0, 1), (-1, 1), (2, 4), *[(-1, P)] * 20]
    destinations = np.array([random.integers(low, high, (N, K)) for low, high in ranges])
    return destinations, random.integers(1, 5, (N, K)).astype(np.float32), np.float32(2)


@pytest.mark.parametrize("plan", PLANS)
def test_rounds_process_each_assignment_once_within_capacity(plan):
    destination_cases, *rest = make_inputs()
    run = jax.jit(compute_cubes, static_argnums=0)
    for destinations in destination_cases:
        np.testing.assert_array_equal(
            run(plan, destinations, *rest), run(None, destinations, *rest)
        )


def test_rounds_have_every_derivative():
    def compute_derivatives(plan, destination_cases, values, scale):
        def compute_total(values, scale, destinations=destination_cases[1]):
            return compute_cubes(plan, destinations, values, scale).sum()

        def compute_batched_total(values):
            return jax.vmap(compute_total, (None, None, 0))(values, scale, destination_cases).sum()

        gradient = jax.grad(compute_total)
        return (
            jax.jvp(compute_total, (values, scale), (values, scale)),
            jax.jacfwd(gradient, 1)(values, scale),
            jax.grad(lambda *inputs: (gradient(*inputs) * values).sum(), (0, 1))(values, scale),
            jax.vmap(jax.grad(jax.checkpoint(compute_total), 1), (None, None, 0))(
                values, scale, destination_cases
            ),
            jax.grad(compute_batched_total)(values),
        )

    run = jax.jit(compute_derivatives, static_argnums=0)
    actual, expected = (run(plan, *make_inputs()) for plan in (PLANS[0], None))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_each_pass_has_one_loop_and_no_other_sum():
    """A sum outside the loop would cost a pass over y or the gradients, even with no overflow."""
    destination_cases, values, scale = make_inputs()

    def run_both_passes(destinations, values, dy):
        y, pullback = jax.vjp(lambda v: compute_cubes(PLANS[0], destinations, v, scale), values)
        return y, pullback(dy)

    compiled = jax.jit(run_both_passes).lower(destination_cases[1], values, values).compile()
    program = compiled.as_text()
    assert program.count(" while(") == 2
    results = re.findall(r"ROOT .* tuple\((%\S+), (%\S+)\)", program)[-1]
    for name in results:  # XLA may wrap a small loop in a call.
        assert re.search(rf"{name} = \S+ get-tuple-element\(%(while|call)", program)


def test_a_round_may_make_a_ref():
    def process_round_with_ref(*arguments):
        total = jax.new_ref(jnp.zeros((N, K)))
        total[...] += process_round(*arguments)
        return total[...]

    def compute_total(values, scale, destinations):
        operands = destinations, values, scale
        return sum_over_rounds(
            process_round_with_ref, operands, DispatchCursor.create(destinations, P, ()), PLANS[0]
        ).sum()

    destination_cases, values, scale = make_inputs()
    actual, gradient = jax.jit(jax.value_and_grad(compute_total))(
        values, scale, destination_cases[1]
    )
    assert actual == (scale * values**3).sum()
    np.testing.assert_array_equal(gradient, 3 * scale * values**2)
