"""One of the two processes of `test_hosts.py`. Its arguments are those of `jmoe-train`."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jmoe
from jmoe.train import cli
from jmoe.train.checkpoints import Checkpoints
from jmoe.train.data import Batch, Corpus, make_global_batch, sample_training_batch
from jmoe.train.signals import Interrupted
from jmoe.train.step import initialize_state, train_step
from tests.compiling import FAST_COMPILE_OPTIONS, use_cpu_compile_options
from tests.train.runs import signal_during_step

# Each host's sequence count at each step, as at the end of a data set.
SHARD_SIZES = [(3, 2), (3, 0), (0, 0)]
UNCOMMITTED_STEP = 4


def train_until_exhausted(config, text, host):
    """Trains on the rows of `host` until no host has any. Returns each step's loss.

    With `host=None`, it masks the absent rows instead, so that the batch shape is constant.
    """
    model, optimizer = initialize_state(config)
    losses = []
    for step, shard_sizes in enumerate(SHARD_SIZES):
        batch = sample_training_batch(text, config.batch_size, config.seq_len, config.seed, step)
        owners = np.repeat([0, 1, -1], [*shard_sizes, config.batch_size - sum(shard_sizes)])
        if host is None:
            batch = make_global_batch(batch._replace(mask=batch.mask & (owners >= 0)[:, None]))
        else:
            batch = make_global_batch(Batch(*(array[owners == host] for array in batch)))
        if not batch.mask.any():
            return losses
        model, optimizer, metrics = train_step(
            model, optimizer, batch, 0.01, config.balance_weight, config.z_weight
        )
        losses.append(float(metrics["loss"]))
    raise AssertionError("The last step has no data.")


def check_uneven_batches(host):
    """A failed assertion exits before the SIGKILL that the `root` fixture requires."""
    rows = np.full((3 - host, 4), 1 + host, np.int32)
    # As with 6 devices of two hosts on a 3 x 2 mesh, neither host's devices form a submesh.
    interleaved = np.array(jax.devices())[[[0, 2], [3, 1]]]
    with jax.set_mesh(jax.sharding.Mesh(interleaved, ("expert", "sequence"))):
        x, mask = jmoe.pad_batch(rows)
        assert (int(x.sum()), int(mask.sum())) == (28, 20)
        for empty_batch in np.zeros((0, 0)), np.zeros((0, 0, 2), np.int32):
            with pytest.raises(ValueError, match="same dtypes, trailing axes"):
                jmoe.pad_batch(empty_batch if host else rows)


def check_refused_runs(config, corpus, host):
    with pytest.raises(ValueError, match="hosts differ in --seed"):
        cli.run_training(dataclasses.replace(config, seed=host), corpus)
    with pytest.raises(ValueError, match="hosts differ in --text"):
        cli.run_training(config, Corpus(corpus.train[host:], corpus.held_out))
    with pytest.raises(ValueError, match="Host 0 refused" if host else "not a writable directory"):
        cli.run_training(dataclasses.replace(config, out=config.text), corpus)
    with pytest.raises(ValueError, match="hosts see different checkpoints"):
        Checkpoints("missing" if host else "finished/saved")


def interrupt_and_resume(config, corpus, host):
    """Each signal reaches one host only, at a step with no scheduled checkpoint."""
    for receiver, signal_number, step in (1, signal.SIGTERM, 1), (0, signal.SIGINT, 3):
        sender = signal_during_step(step if host == receiver else None, signal_number)
        with sender, pytest.raises(Interrupted, match=f"{signal_number.name} after step {step}"):
            cli.run_training(config, corpus)
        assert Checkpoints(config.checkpoints).latest_step == step
    cli.run_training(config, corpus)


def kill_before_commit(event, arguments):
    """Orbax commits a checkpoint by renaming its directory to the step number."""
    if event == "os.rename" and Path(arguments[1]).name == str(UNCOMMITTED_STEP):
        os.kill(os.getpid(), signal.SIGKILL)


@use_cpu_compile_options(FAST_COMPILE_OPTIONS)
def main():
    jax.config.update("jax_num_cpu_devices", 2)
    config, corpus = cli.prepare_run(cli.make_parser().parse_args())
    host = jax.process_index()
    check_uneven_batches(host)
    with contextlib.chdir("finished"):
        interrupt_and_resume(config, corpus, host)
    check_refused_runs(config, corpus, host)
    with jax.set_mesh(cli.make_mesh(config)):
        losses = train_until_exhausted(config, corpus.train, host)
    Path(f"finished/losses{host}.json").write_text(json.dumps(losses))

    os.chdir("killed")
    sys.addaudithook(kill_before_commit)
    cli.run_training(config, corpus)


if __name__ == "__main__":
    main()
