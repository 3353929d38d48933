"""Reads and writes safetensors files by byte range.

The safetensors library returns no FP8 arrays to NumPy, maps a file so that each page it reads
stays resident, and writes a file only from tensors that are all in memory.

A file is the header's length in 8 bytes, the header in JSON, and then the tensors' bytes.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype(np.float16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
}
_METADATA_KEY = "__metadata__"
_COPY_CHUNK_BYTES = 1 << 24


class TensorType(NamedTuple):
    """A tensor's dtype, as the header names it, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


# For a tensor's name, the tensors that replace it.
Replacements = Mapping[str, Mapping[str, TensorType]]


class SafetensorsFile:
    """A file that the safetensors library has validated."""

    def __init__(self, path: Path):
        self.path = path
        with path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_offset = file.tell()

    def read_tensor(self, key: str, rows: slice = slice(None)) -> np.ndarray:
        """Reads a tensor, or a contiguous slice of its first axis, into a new array."""
        entry = self._header[key]
        dtype, shape, offset = DTYPES[entry["dtype"]], entry["shape"], self._get_offset(key)
        if shape:
            indices = range(shape[0])[rows]
            offset += indices.start * math.prod(shape[1:]) * dtype.itemsize
            shape = [len(indices), *shape[1:]]
        data = np.fromfile(self.path, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset)
        return data.view(dtype).reshape(shape)

    def write_tensor(self, key: str, tensor: np.ndarray) -> None:
        """Overwrites a tensor with one of the same type."""
        with self.path.open("r+b") as file:
            file.seek(self._get_offset(key))
            file.write(tensor.tobytes())

    def copy_with_replacements(self, destination: Path, replacements: Replacements) -> int:
        """Writes a copy whose new tensors are zeros. Returns the change in the tensors' bytes."""
        kept: dict[str, Any] = {}
        new: dict[str, Any] = {}
        for key, entry in self._header.items():
            for name, tensor in replacements.get(key, {}).items():
                new[name] = tensor._asdict() | {"data_offsets": (0, tensor.nbytes)}
            if key not in replacements and key != _METADATA_KEY:
                kept[key] = entry
        entries = kept | new
        sizes = {key: e["data_offsets"][1] - e["data_offsets"][0] for key, e in entries.items()}
        # Wider dtypes come first, so that each tensor is aligned to its own.
        keys = sorted(sizes, key=lambda key: -sizes[key] / max(math.prod(entries[key]["shape"]), 1))
        header, end = {k: v for k, v in self._header.items() if k == _METADATA_KEY}, 0
        for key in keys:
            header[key] = entries[key] | {"data_offsets": (end, end := end + sizes[key])}
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)

        with self.path.open("rb") as source, destination.open("wb") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            for key in keys:
                if key in kept:
                    source.seek(self._get_offset(key))
                for start in range(0, sizes[key], _COPY_CHUNK_BYTES):
                    count = min(_COPY_CHUNK_BYTES, sizes[key] - start)
                    file.write(source.read(count) if key in kept else bytes(count))
        return end - (self.path.stat().st_size - self._data_offset)

    def _get_offset(self, key: str) -> int:
        return self._data_offset + self._header[key]["data_offsets"][0]
