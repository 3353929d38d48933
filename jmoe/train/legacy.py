"""Migrates a checkpoint that has no history, using the files that its run left in `--out`."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import jax

from jmoe.train.config import Config
from jmoe.train.data import load_corpus
from jmoe.train.history import PRECISION_SETTINGS, TRAINING_SETTINGS
from jmoe.train.output import METRICS_FILE, SUMMARY_FILE, list_archives


def recover_history(step: int, config: Config) -> dict[str, Any]:
    """Returns the `segments` and `metrics` of the checkpoint at `step`, where they are known."""
    segment: dict[str, Any] = {"first_step": 1}
    for directory in [config.out, *list_archives(config.out)]:
        metrics = _read_metrics(directory / METRICS_FILE)
        if not metrics or "learning_rate" in metrics[-1]:  # Only a run with a history logs it.
            continue
        if (directory / SUMMARY_FILE).is_file():
            saved = json.loads((directory / SUMMARY_FILE).read_text())["config"]
            if (
                len({os.path.realpath(str(c)) for c in (saved["checkpoints"], config.checkpoints)})
                > 1
            ):
                continue
            if jax.process_count() == 1:  # Hosts must agree, and only host 0 is sure to see --out.
                segment |= {name: saved[name] for name in TRAINING_SETTINGS + PRECISION_SETTINGS}
                path = segment.pop("text")  # The summary has its path, and no checksum.
                with contextlib.suppress(OSError, ValueError):  # The file was moved or truncated.
                    segment["text"] = load_corpus(path and Path(path), saved["seq_len"]).checksum
        return {"segments": [segment], "metrics": [m for m in metrics if m["step"] <= step]}
    return {"segments": [segment], "metrics": []}


def _read_metrics(path: Path) -> list[dict[str, float]]:
    lines = path.read_text().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # SIGKILL can truncate one.
