"""Reads text as bytes, splits off a held-out set, and builds batches."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jmoe
from jmoe.train.config import Config

HELD_OUT_DIVISOR = 10  # The last tenth of the text is held out.
MAX_HELD_OUT_BYTES = 2**16  # Bounds the evaluation time.


class Batch(NamedTuple):
    """Three arrays `[B, T]`: inputs, next-byte targets, and a mask that is False for padding."""

    inputs: np.ndarray | jax.Array
    targets: np.ndarray | jax.Array
    mask: np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Two disjoint uint8 arrays: a prefix of the text, and the remaining suffix."""

    train: np.ndarray
    held_out: np.ndarray

    @functools.cached_property
    def checksum(self) -> str:
        """Identifies the text, whatever its path."""
        crc = zlib.crc32(self.held_out.data, zlib.crc32(self.train.data))
        return f"{len(self.train) + len(self.held_out)} bytes with CRC-32 {crc:08x}"


def load_language_reference() -> bytes:
    """The Python language reference, as CPython ships it for `help`."""
    from pydoc_data.topics import topics  # type: ignore[import-not-found, unused-ignore]

    # Many topics quote whole sections of others, which would put held-out text in the training set.
    paragraphs: dict[tuple[str, ...], str] = {}
    for paragraph in "\n\n".join(topics.values()).split("\n\n"):
        paragraphs.setdefault(tuple(paragraph.split()), paragraph)
    return "\n\n".join(paragraphs.values()).encode()


def load_corpus(path: Path | None, seq_len: int) -> Corpus:
    """Reads a file, or else the language reference, and splits it."""
    text = np.frombuffer(load_language_reference() if path is None else path.read_bytes(), np.uint8)
    held_out_size = min(len(text) // HELD_OUT_DIVISOR, MAX_HELD_OUT_BYTES)
    split = len(text) - held_out_size
    if split <= seq_len or held_out_size < 2:
        min_size = max(
            2 * HELD_OUT_DIVISOR, (seq_len + 1) * HELD_OUT_DIVISOR // (HELD_OUT_DIVISOR - 1)
        )
        raise ValueError(
            f"{path or 'The default text'} has {len(text)} bytes, which is too short: --seq-len "
            f"{seq_len} needs {min_size}. Pass a longer --text or a smaller --seq-len."
        )
    return Corpus(text[:split], text[split:])


def sample_training_batch(
    text: np.ndarray, batch_size: int, seq_len: int, seed: int, step: int
) -> Batch:
    """Samples random windows, which depend only on the seed and the step."""
    starts = np.random.default_rng([seed, step]).integers(len(text) - seq_len, size=batch_size)
    return _gather_windows(text, starts, seq_len)


def iterate_evaluation_batches(text: np.ndarray, batch_size: int, seq_len: int) -> Iterator[Batch]:
    """Makes each byte but the first a target exactly once, padding the last batch."""
    for offset in range(0, len(text) - 1, batch_size * seq_len):
        yield _gather_windows(text, offset + seq_len * np.arange(batch_size), seq_len)


def get_host_shard(batch: Batch) -> Batch:
    """Returns this host's sequences. Shard sizes differ by at most 1, and may be 0."""
    return Batch(*(np.array_split(a, jax.process_count())[jax.process_index()] for a in batch))


def make_global_batch(shard: Batch) -> Batch:
    """Concatenates the hosts' shards into one global batch, sharded over the mesh."""
    (inputs, targets), mask = jmoe.pad_batch(shard[:2], shard.mask, multiple_of=(1, 1))
    return Batch(inputs, targets, mask)


def load_batch(text: np.ndarray, config: Config, step: int) -> Batch:
    """Returns the training batch of `step`, sharded over the mesh."""
    batch = sample_training_batch(text, config.batch_size, config.seq_len, config.seed, step)
    return make_global_batch(get_host_shard(batch))


def _gather_windows(text: np.ndarray, starts: np.ndarray, seq_len: int) -> Batch:
    positions = starts[:, None] + np.arange(seq_len + 1)
    window = text.take(positions, mode="clip").astype(np.int32)
    return Batch(window[:, :-1], window[:, 1:], positions[:, 1:] < len(text))
