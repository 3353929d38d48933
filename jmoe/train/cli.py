"""The command line of `jmoe-train`."""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jmoe.train.checkpoints import URL_PREFIXES, Checkpoints, is_out_of_memory
from jmoe.train.cluster import (
    check_hosts_agree,
    is_first_host,
    join_cluster,
    make_mesh,
    propagate_errors,
)
from jmoe.train.config import Config, is_url
from jmoe.train.data import Corpus, load_corpus
from jmoe.train.evaluate import evaluate_model, sample_text
from jmoe.train.loop import TrainState, check_finite, load_state, train_model
from jmoe.train.output import OutputFiles, check_writable
from jmoe.train.signals import Interrupted, defer_signals


def _parse_local_path(argument: str) -> Path:
    if is_url(argument):
        raise argparse.ArgumentTypeError(f"expected a local path, got the URL {argument}")
    return Path(os.path.expanduser(argument))


def _parse_location(argument: str) -> str:
    if is_url(argument) and not argument.startswith(URL_PREFIXES):
        expected = f"a directory, or a URL that starts with {' or '.join(URL_PREFIXES)}"
        raise argparse.ArgumentTypeError(f"expected {expected}, got {argument}")
    return os.path.expanduser(argument)


def make_parser() -> argparse.ArgumentParser:
    """One option for each field of `Config`."""
    parser = argparse.ArgumentParser(
        prog="jmoe-train",
        description="Train a small byte-level Mixture-of-Experts transformer.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_option = parser.add_argument_group("input and output").add_argument
    add_option(
        "--text",
        type=_parse_local_path,
        metavar="FILE",
        help="training text; None is the Python language reference",
    )
    add_option(
        "--out",
        type=_parse_local_path,
        metavar="DIR",
        help="output directory for metrics.jsonl and summary.json",
    )
    add_option("--log-every", type=int, help="steps between lines of metrics.jsonl")
    add_option("--sample-bytes", type=int, help="length of the final text sample")
    add_option(
        "--checkpoints",
        type=_parse_location,
        metavar="DIR",
        help="checkpoint directory or URL",
    )
    add_option("--checkpoint-every", type=int, help="steps between checkpoints")
    add_option("--allow-changes", action="store_true", help="resume with other training settings")

    add_option = parser.add_argument_group("model").add_argument
    add_option("--d-model", type=int, help="model width")
    add_option("--d-hidden", type=int, help="each expert's hidden width")
    add_option("--layers", type=int, help="transformer blocks")
    add_option("--heads", type=int, help="attention heads")
    add_option("--attention", choices=["dense", "experts"], help="whether attention is routed too")
    add_option("--experts", type=int, help="experts in each block")
    add_option("--top-k", type=int, help="experts selected for each token")
    add_option("--capacity-factor", type=float, help="expert capacity factor; None is dropless")
    add_option("--dtype", choices=["float32", "bfloat16"], help="None is bfloat16, except on a CPU")
    add_option("--fp8", action="store_true", help="the MLP experts multiply in FP8")
    add_option(
        "--implementation", choices=["pallas", "xla"], help="None selects the fastest supported"
    )

    add_option = parser.add_argument_group("training").add_argument
    add_option("--steps", type=int, help="optimizer steps")
    add_option("--batch-size", type=int, help="sequences in a step")
    add_option("--seq-len", type=int, help="bytes in a sequence")
    add_option("--learning-rate", type=float, help="peak learning rate")
    add_option("--balance-weight", type=float, help="weight of the load-balancing loss")
    add_option("--z-weight", type=float, help="weight of the router's z loss")
    add_option("--seed", type=int, help="sets the initial weights, the batches and the sample")

    add_option = parser.add_argument_group("devices and hosts").add_argument
    add_option("--mesh-data", type=int, help="FSDP size; None is all remaining devices")
    add_option("--mesh-expert", type=int, help="expert-parallel size; None is the largest possible")
    add_option("--mesh-tensor", type=int, help="tensor-parallel size")
    add_option("--slurm", action="store_true", help="join the other tasks of this Slurm job step")
    add_option("--coordinator", metavar="ADDRESS:PORT", help="coordinator address, on host 0")
    add_option("--hosts", type=int, help="number of processes")
    add_option("--host-index", type=int, help="index of this process, from 0")

    parser.set_defaults(**dataclasses.asdict(Config()) | {"dtype": None})
    return parser


def run_training(config: Config, corpus: Corpus) -> None:
    """Trains and evaluates a model, and reports to `config.out` and to standard output."""
    with contextlib.ExitStack() as stack:
        poll_signal = stack.enter_context(defer_signals())
        check_hosts_agree(config, corpus)
        mesh = make_mesh(config)
        with propagate_errors():
            _check_directories(config)
        stack.enter_context(jax.set_mesh(mesh))
        output = stack.enter_context(contextlib.closing(OutputFiles(config.out)))
        checkpoints = None
        if config.checkpoints is not None:
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(config.checkpoints)))
        state = load_state(config, corpus, checkpoints)
        if is_first_host():
            _print_setup(state, mesh, config, corpus)
        train_model(state, corpus.train, config, checkpoints, output, poll_signal)
        loss, loads = evaluate_model(state.model, corpus.held_out, config)
        check_finite([loss], config.steps)
        text = sample_text(state.model, corpus.train, config)
        summary = {
            "held_out_loss": loss,
            "expert_loads": loads.tolist(),
            "sample": text,
            "config": dataclasses.asdict(config),
            "segments": state.history.segments,
        }
        output.write_summary(summary)
    if is_first_host():
        _print_results(loss, loads, text, config)


def _check_directories(config: Config) -> None:
    if is_first_host():
        check_writable("--out", config.out)
    if config.checkpoints is not None and not is_url(config.checkpoints):
        check_writable("--checkpoints", Path(config.checkpoints))


def _print_setup(
    state: TrainState, mesh: jax.sharding.Mesh, config: Config, corpus: Corpus
) -> None:
    axes = ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
    devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes})"
    print(f"Training on {len(corpus.train):,} bytes, in {config.dtype} on {devices}.")
    if state.step:
        print(f"Resuming after step {state.step}, from {config.checkpoints}.")
        segments = state.history.segments
        if "text" not in [s for s in segments if s["first_step"] <= state.step][-1]:
            print(
                "That checkpoint records only the model's shape and seed. Check the other options."
            )


def _print_results(loss: float, loads: np.ndarray, text: str, config: Config) -> None:
    print(f"\nHeld-out loss: {loss:.3f} nats per byte")
    print("\nExpert loads, as fractions of each layer's held-out token-expert assignments:")
    labels = [" attention:", " MLP:      "] if config.attention == "experts" else [":"]
    for row, fractions in enumerate(loads):
        layer, label_index = divmod(row, len(labels))
        print(
            f"  layer {layer}{labels[label_index]}", *(f"{fraction:6.1%}" for fraction in fractions)
        )
    # An undertrained model emits control characters, which a terminal would interpret.
    printable = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(f"\nSample:\n{printable.encode(encoding, 'replace').decode(encoding)}")


def prepare_run(arguments: argparse.Namespace) -> tuple[Config, Corpus]:
    """Validates the options and loads the text, and only then connects to any other hosts."""
    config = Config(**vars(arguments))
    corpus = load_corpus(config.text, config.seq_len)
    join_cluster(config)
    dtype = arguments.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    return dataclasses.replace(config, dtype=dtype), corpus


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `jmoe-train`. An invalid option or file gives a one-line error and exit status 2."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        run_training(*prepare_run(arguments))
    except KeyboardInterrupt:  # Before the first step or after the last, so nothing is unsaved.
        parser.exit(128 + signal.SIGINT)
    except Interrupted as interruption:
        advice = "Saved. Repeat the command to resume."
        if arguments.checkpoints is None:
            advice = "Pass --checkpoints to make a run resumable."
        parser.exit(interruption.exit_status, f"{parser.prog}: {interruption} {advice}\n")
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Lower --batch-size, --seq-len or the model's size."
        parser.exit(2, f"{parser.prog}: error: Out of memory. {advice}\n")
