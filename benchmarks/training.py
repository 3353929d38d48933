"""Times steps of `jmoe-train` on a GPU, batches included. It takes that command's options."""

import itertools

import jax

from benchmarks.timing import time_interleaved
from jmoe.train import cli
from jmoe.train.data import load_batch
from jmoe.train.step import initialize_state, train_step


def make_step_function(config, text):
    """A function that runs the next step, as the training loop does."""
    state, steps = initialize_state(config), itertools.count()

    def step():
        nonlocal state
        batch = load_batch(text, config, next(steps))
        *state, metrics = train_step(
            *state, batch, config.learning_rate / 20, config.balance_weight, config.z_weight
        )
        return metrics

    step()
    return step


def main():
    config, corpus = cli.prepare_run(cli.make_parser().parse_args())
    with jax.set_mesh(cli.make_mesh(config)):
        [timing] = time_interleaved(
            {"": make_step_function(config, corpus.train)}, round_count=3
        ).values()
    speed = config.batch_size * config.seq_len / timing.wall * 1e3
    print(f"{timing.wall:.2f} ms per step, {timing.gpu:.2f} in kernels, {speed:.0f} tokens/s")
    print("; ".join(f"{ms:.3f} {name[:32]}" for name, ms in list(timing.kernels.items())[:16]))


if __name__ == "__main__":
    main()
