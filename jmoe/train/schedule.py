"""The learning rate schedule. It runs on the host, so that a change needs no recompilation."""

import math

from jmoe.train.history import Settings

WARMUP_DIVISOR = 20  # The warm-up takes steps // 20 steps.
FLOOR_DIVISOR = 20  # The schedule starts and ends at learning_rate / 20.


def compute_learning_rate(segments: list[Settings], step: int) -> float:
    """A linear warm-up and a cosine decay, for a `step` in the last segment, counted from 1.

    Where `steps` or `learning_rate` changed, the rate rises no faster than in a warm-up.
    """
    *earlier, segment = segments
    peak, step_count = segment["learning_rate"], segment["steps"]
    floor, warmup_steps = peak / FLOOR_DIVISOR, step_count // WARMUP_DIVISOR
    slope = (peak - floor) / max(warmup_steps, 1)
    if step <= warmup_steps:
        rate = floor + slope * (step - 1)
    else:
        progress = (step - 1 - warmup_steps) / (step_count - warmup_steps)
        rate = floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
    if not earlier or "learning_rate" not in earlier[-1]:
        return rate
    boundary = segment["first_step"] - 1
    return min(rate, compute_learning_rate(earlier, boundary) + slope * (step - boundary))
