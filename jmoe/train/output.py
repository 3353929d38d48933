"""The files in `--out`, which only the first host writes."""

import contextlib
import datetime
import json
import os
from pathlib import Path
from typing import Any, TextIO

from jmoe.train.cluster import is_first_host

METRICS_FILE, SUMMARY_FILE, ARCHIVE_DIRECTORY = "metrics.jsonl", "summary.json", "previous"


class OutputFiles:
    """One run's `metrics.jsonl` and `summary.json`. Nothing is written before `open`."""

    def __init__(self, directory: Path):
        self._directory = directory
        self._metrics_file: TextIO | None = None

    def open(self, metrics: list[dict[str, float]]) -> None:
        """Archives the files that are there, and starts `metrics.jsonl` with these lines."""
        if not is_first_host():
            return
        self._directory.mkdir(parents=True, exist_ok=True)
        while self._metrics_file is None:
            _archive_files(self._directory)
            with contextlib.suppress(FileExistsError):  # A concurrent run created it first.
                self._metrics_file = (self._directory / METRICS_FILE).open("x")
        for line in metrics:
            self.write_metrics(line)

    def write_metrics(self, line: dict[str, float]) -> None:
        """Appends a line to `metrics.jsonl`."""
        if self._metrics_file is not None:
            print(json.dumps(line), file=self._metrics_file, flush=True)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Writes `summary.json` beside `metrics.jsonl`, which a later run may have archived."""
        if self._metrics_file is None:
            return
        directory, own_stat = self._directory, os.fstat(self._metrics_file.fileno())
        for archive in list_archives(self._directory):
            if os.path.samestat(own_stat, (archive / METRICS_FILE).stat()):
                directory = archive
        (directory / SUMMARY_FILE).write_text(json.dumps(summary, indent=2, default=str) + "\n")

    def close(self) -> None:
        """Closes `metrics.jsonl`."""
        if self._metrics_file is not None:
            self._metrics_file.close()


def list_archives(directory: Path) -> list[Path]:
    """Returns the directories that hold earlier runs' metrics, newest first."""
    paths = directory.glob(f"{ARCHIVE_DIRECTORY}/*/{METRICS_FILE}")
    return sorted((path.parent for path in paths), reverse=True)


def check_writable(option: str, directory: Path) -> None:
    """Requires that `directory` can be written or created, without creating it."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ValueError(f"{existing} is not a writable directory. Pass another {option}.")


def _archive_files(directory: Path) -> None:
    timestamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%d-%H%M%S.%f")
    archive = directory / ARCHIVE_DIRECTORY / timestamp
    for name in (SUMMARY_FILE, METRICS_FILE):
        if os.path.lexists(directory / name):
            archive.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # A concurrent run archived it first.
                (directory / name).rename(archive / name)
