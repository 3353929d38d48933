"""The tiny checkpoints that record_decoders.py writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

DIRECTORY = Path(__file__).parents[1] / "reference" / "decoders"
ALPHABET = "abcdefghijklmnopqrstuvwxyz .,:?"  # One token each. The next id ends a sequence.
TEXT = "the quick brown fox jumps over the lazy dog. "


def get_checkpoint(model_type):
    return str(DIRECTORY / model_type)


def load_expected(model_type):
    return np.load(DIRECTORY / model_type / "expected.npz")


def copy_checkpoint(model_type, tmp_path, /, **config_updates):
    directory = shutil.copytree(DIRECTORY / model_type, tmp_path / "checkpoint")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | config_updates))
    return directory


def get_error_message(main, arguments, capsys):
    """Runs a command that must exit with status 2, and returns its error message."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    assert exit_info.value.code == 2
    return capsys.readouterr().err.rpartition(": error: ")[2]
