"""The options, text loading and error reporting that the commands share."""

import argparse
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
import transformers

FORMATS = ("fp8", "block_fp8", "mxfp4", "int4", "nvfp4")


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the `model` argument and `--dtype`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", help="a checkpoint's directory, or its name on the Hub")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the computation"
    )
    return parser


def parse_count(text: str) -> int:
    """The `type` of an option that takes a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_nonnegative(text: str) -> float:
    """The `type` of an option that takes a finite number of at least 0."""
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number of at least 0, got {text!r}")


@contextlib.contextmanager
def report_errors(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Turns an error that bad input raises into a message and exit status 2."""
    try:
        yield
    except (OSError, ValueError, FloatingPointError, safetensors.SafetensorError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def load_tokenizer(source: str) -> transformers.PreTrainedTokenizerBase:
    """Loads a checkpoint's tokenizer."""
    # This raises if the file is missing, where some tokenizers would have an empty vocabulary.
    transformers.utils.cached_file(source, "tokenizer.json")
    return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def load_sequences(source: str, path: Path, sequence_length: int, min_count: int) -> np.ndarray:
    """Tokenizes a UTF-8 file into at least `min_count` rows of `sequence_length + 1` token ids.

    Consecutive rows overlap by one token, so no token is a target twice. A partial row is dropped.
    """
    try:
        text = path.read_text("utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    token_ids = np.array(load_tokenizer(source).encode(text, verbose=False), np.int32)
    if len(token_ids) <= min_count * sequence_length:
        raise ValueError(
            f"{path} has {len(token_ids)} tokens, but {min_count} sequences of length "
            f"{sequence_length} need {min_count * sequence_length + 1}. Use a longer text, or "
            "fewer or shorter sequences."
        )
    windows = np.lib.stride_tricks.sliding_window_view(token_ids, sequence_length + 1)
    return windows[::sequence_length]
