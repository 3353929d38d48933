"""Imports optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Imports `module`, or raises an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. Install jmoe with the "{extra}" extra, as in '
            f'pip install ".[{extra}]".',
            name=error.name,
        ) from error
