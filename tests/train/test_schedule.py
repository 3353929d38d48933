import numpy as np
import optax
import pytest

from jmoe.train.schedule import compute_learning_rate


def make_segment(first_step, steps, learning_rate=0.01):
    return {"first_step": first_step, "steps": steps, "learning_rate": learning_rate}


def compute_rates(segments):
    return np.array(
        [
            compute_learning_rate([s for s in segments if s["first_step"] <= step], step)
            for step in range(1, segments[-1]["steps"] + 1)
        ]
    )


@pytest.mark.parametrize("steps", [1, 19, 100])
def test_matches_optax(steps):
    schedule = optax.warmup_cosine_decay_schedule(5e-4, 0.01, steps // 20, steps, end_value=5e-4)
    expected = schedule(np.arange(steps))
    np.testing.assert_allclose(compute_rates([make_segment(1, steps)]), expected, rtol=1e-5)


@pytest.mark.parametrize("first_step", [2, 3, 6, 50])
def test_a_change_of_another_setting_keeps_the_schedule(first_step):
    rates = compute_rates([make_segment(1, 100), make_segment(first_step, 100)])
    np.testing.assert_allclose(rates, compute_rates([make_segment(1, 100)]))


def test_an_extended_run_warms_up_to_the_new_schedule():
    rates = compute_rates([make_segment(1, 1500), make_segment(1501, 3000)])
    assert rates[1500] / rates[1499] == pytest.approx(1.127, abs=1e-3)
    assert np.diff(rates[1499:]).max() == pytest.approx(0.0095 / 150)
    np.testing.assert_allclose(rates[1650:], compute_rates([make_segment(1, 3000)])[1650:])


def test_a_lower_peak_applies_at_once():
    rates = compute_rates([make_segment(1, 100), make_segment(11, 100, learning_rate=0.001)])
    np.testing.assert_allclose(rates[10:], compute_rates([make_segment(1, 100, 0.001)])[10:])
