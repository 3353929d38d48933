"""The tiny run that most tests share, so that its programs compile once."""

import json
import signal
from pathlib import Path
from unittest import mock

from jmoe.train import cli, loop

TEXT = "the quick brown fox jumps over the lazy dog. " * 30
TINY_RUN = (
    "--d-model 8 --d-hidden 12 --layers 1 --experts 4 --seq-len 12 --batch-size 5 --text text "
    "--steps 6 --log-every 1 --sample-bytes 4"
)
ONE_DEVICE = "--mesh-data 1 --mesh-expert 1"


def run_command(options=""):
    """Runs `jmoe-train` on one device, in a directory with a `text`. Returns its exit status."""
    try:
        cli.main(f"{TINY_RUN} {ONE_DEVICE} {options}".split())
    except SystemExit as system_exit:
        return system_exit.code
    return 0


def call_during_step(step, callback):
    """A context manager in which training calls `callback` once, during `step`."""
    load_batch, pending = loop.load_batch, [callback]

    def load_batch_and_call(text, config, current_step):
        if current_step == step and pending:
            pending.pop()()
        return load_batch(text, config, current_step)

    return mock.patch.object(loop, "load_batch", load_batch_and_call)


def signal_during_step(step, signal_number=signal.SIGTERM):
    return call_during_step(step, lambda: signal.raise_signal(signal_number))


def read_metrics(directory, *keys):
    """The values of `keys` in each line of `metrics.jsonl`. By default, the step and two losses."""
    lines = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
    return [tuple(line[key] for key in keys or ("step", "loss", "balance_loss")) for line in lines]


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


def read_tree(directory="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}
