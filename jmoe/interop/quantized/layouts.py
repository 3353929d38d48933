"""The published layouts of quantized weights: tensor names, dtypes and bit order.

A layout's tensors are named after the weight's *dense key*, its name in an unquantized checkpoint.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one library stores one format.

    Attributes:
        format_name: as in `WeightFormat`.
        data_dtype: the safetensors dtype of the values.
        suffixes: for each array of a `Quantized`, what its name adds to the dense key. One that
            starts with a dot replaces `.weight`. `"shape"` is a tensor that holds `[N, K]`.
        encoding: `"bytes"` is jmoe's own. `"words"` has 8 values in each int32, each offset by 8.
            `"blocks"` is `"bytes"` with an axis for the blocks, and is always outputs first.
    """

    format_name: str
    data_dtype: str
    suffixes: Mapping[str, str]
    encoding: Literal["bytes", "words", "blocks"] = "bytes"

    def get_key(self, dense_key: str, field: str) -> str:
        """The name of the tensor that stores `field`."""
        suffix = self.suffixes[field]
        return (dense_key.removesuffix(".weight") if suffix.startswith(".") else dense_key) + suffix

    def get_stored_shape(self, field: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The stored shape of one expert's array, whose shape in jmoe's encoding is `shape`."""
        if self.encoding == "blocks" and field == "data":
            return shape[0], -(-shape[1] // 16), 16
        if self.encoding == "words" and field == "data":
            return shape[0], -(-shape[1] // 4)
        if field == "zero_points":
            return -(-shape[0] // 8), shape[1]
        return shape or (1,)

    def decode(self, field: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Converts an array of `get_stored_shape` to jmoe's encoding."""
        if field == "zero_points":  # These are packed along the outputs.
            data = np.ascontiguousarray(stored.T).view(np.uint8)
            codes = np.stack([data & 0xF, data >> 4], axis=-1).reshape(len(data), -1)
            return codes.T[: shape[0]].astype(np.int8) - 8
        if field == "data" and self.encoding != "bytes":
            data = stored.view(np.uint8).reshape(shape[0], -1)[:, : shape[1]]
            return data ^ 0x88 if self.encoding == "words" else data
        return stored.reshape(shape)

    def encode(self, field: str, array: np.ndarray) -> np.ndarray:
        """The inverse of `decode`."""
        if field == "zero_points":
            codes = _pad_rows((array.T + 8).astype(np.uint8), 8)
            return np.ascontiguousarray(codes[:, ::2] | (codes[:, 1::2] << 4)).view(np.int32).T
        if field == "data" and self.encoding == "words":
            return _pad_rows(array ^ 0x88, 4).view(np.int32)
        if field == "data" and self.encoding == "blocks":
            return _pad_rows(array, 16).reshape(len(array), -1, 16)
        return array


_PACKED = {"data": "_packed", "scales": "_scale"}
_SHAPE = {"shape": "_shape"}

FINEGRAINED_FP8 = Layout("block_fp8", "F8_E4M3", {"data": "", "scales": "_scale_inv"})
FINEGRAINED_FP4 = Layout("mxfp4", "I8", {"data": "", "scales": "_scale_inv"})
GPT_OSS = Layout("mxfp4", "U8", {"data": "_blocks", "scales": "_scales"}, "blocks")
COMPRESSED_INT4 = Layout("int4", "I32", _PACKED | _SHAPE, "words")
COMPRESSED_ASYMMETRIC_INT4 = Layout(
    "int4", "I32", _PACKED | _SHAPE | {"zero_points": "_zero_point"}, "words"
)
MODELOPT_NVFP4 = Layout(
    "nvfp4", "U8", {"data": "", "scales": "_scale", "global_scales": "_scale_2"}
)

# The first whose tensors all exist applies, so each precedes those with a subset of its names.
LAYOUTS = (
    FINEGRAINED_FP8,
    FINEGRAINED_FP4,
    GPT_OSS,
    COMPRESSED_ASYMMETRIC_INT4,
    COMPRESSED_INT4,
    MODELOPT_NVFP4,
    Layout("nvfp4", "U8", _PACKED | {"global_divisors": "_global_scale"}),  # compressed-tensors
    Layout("mxfp4", "U8", _PACKED),  # The same
    Layout("block_fp8", "F8_E4M3", {"data": "", "scales": "_scale"}),  # Both libraries
    Layout("block_fp8", "F8_E4M3", {"data": "", "scales": ".scale"}),  # DeepSeek-V4
    Layout("mxfp4", "I8", {"data": "", "scales": ".scale"}),  # DeepSeek-V4
)


def get_dense_key(key: str) -> str:
    """Returns the dense key of a weight whose values are named `key`. Other names are unchanged."""
    return key.removesuffix("_packed").removesuffix("_blocks")


def list_activation_scale_keys(dense_key: str) -> list[str]:
    """The names of the tensors that only quantized activations would need."""
    module = dense_key.removesuffix("weight") if dense_key.endswith(".weight") else dense_key + "_"
    return [module + name for name in _ACTIVATION_SCALES]


def _pad_rows(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.ascontiguousarray(np.pad(array, ((0, 0), (0, -array.shape[1] % multiple))))
