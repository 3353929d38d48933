"""What a checkpoint records beside its arrays, and which settings may change on a resume."""

import dataclasses
from typing import Any

from jmoe.train.config import Config, format_option
from jmoe.train.data import Corpus

Settings = dict[str, Any]

# They define the saved arrays and the random streams, so they never change.
FIXED_SETTINGS = (
    *("d_model", "d_hidden", "layers", "heads", "attention", "experts", "top_k", "seed"),
)
# They change only with --allow-changes.
TRAINING_SETTINGS = (
    *("text", "steps", "batch_size", "seq_len", "learning_rate", "balance_weight", "z_weight"),
    "capacity_factor",
)
# They may change with the hardware. Like the training settings, they are recorded.
PRECISION_SETTINGS = ("dtype", "fp8")


@dataclasses.dataclass
class History:
    """The record of a run.

    Attributes:
        segments: for each range of steps with constant settings, its `first_step` and settings.
            A segment from a checkpoint without a history lacks the settings that are unknown.
        metrics: the lines of `metrics.jsonl`.
    """

    segments: list[Settings]
    metrics: list[dict[str, float]]

    def to_metadata(self, config: Config) -> dict[str, Any]:
        """Returns a copy as JSON values, with the fixed settings."""
        fixed = {name: getattr(config, name) for name in FIXED_SETTINGS}
        return fixed | {"segments": list(self.segments), "metrics": list(self.metrics)}


def start_history(config: Config, corpus: Corpus) -> History:
    """Returns the history of a new run."""
    return History([{"first_step": 1} | _get_settings(config, corpus)], [])


def resume_history(metadata: dict[str, Any], step: int, config: Config, corpus: Corpus) -> History:
    """Checks that `config` may resume the checkpoint at `step`, and records what it changes."""
    run = f"The run in {config.checkpoints}"
    restart = "another --checkpoints to start a new run"
    fixed = {name: getattr(config, name) for name in FIXED_SETTINGS}
    if changes := _describe_changes(metadata, fixed):
        raise ValueError(f"{run} has {changes}. Pass the saved values to resume it, or {restart}.")
    if step > config.steps:
        raise ValueError(
            f"{run} is at step {step}, past --steps {config.steps}. Raise --steps to resume it."
        )
    history = History(metadata["segments"], metadata["metrics"])
    saved, settings = history.segments[-1], _get_settings(config, corpus)
    if step == config.steps:
        if changes := _describe_changes(saved, settings):
            raise ValueError(
                f"{run} has {changes}, and no step is left to train after step {step}. Pass the "
                f"saved values, or a higher --steps with --allow-changes, or {restart}."
            )
        return history
    training = {name: settings[name] for name in TRAINING_SETTINGS}
    if (changes := _describe_changes(saved, training)) and not config.allow_changes:
        raise ValueError(
            f"{run} has {changes}. Pass the saved values to resume it, --allow-changes to continue "
            f"it with the new ones, or {restart}."
        )
    if not settings.items() <= saved.items():
        history.segments.append({"first_step": step + 1} | settings)
    return history


def _get_settings(config: Config, corpus: Corpus) -> Settings:
    settings = {name: getattr(config, name) for name in TRAINING_SETTINGS + PRECISION_SETTINGS}
    return settings | {"text": corpus.checksum}


def _describe_changes(saved: Settings, requested: Settings) -> str:
    return "; ".join(
        f"{format_option(name)} {saved[name]}, not {value}"
        for name, value in requested.items()
        if saved.get(name, value) != value
    )
