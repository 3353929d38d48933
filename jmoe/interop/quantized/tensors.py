"""The tensors that store one quantized kernel."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jmoe.interop.quantized.config import QuantizationConfig
from jmoe.interop.quantized.layouts import LAYOUTS, Layout, list_activation_scale_keys
from jmoe.interop.safetensors_files import DTYPES, TensorType
from jmoe.interop.tensor_names import TensorSpec
from jmoe.interop.tensors import WeightTensors
from jmoe.interop.weights import Index
from jmoe.ops.common.weight_formats import BlockShape, WeightFormat
from pallas_kernels.interface.quantization import E4M3, E8M0, Quantized

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_dequantize = jax.jit(Quantized.dequantize, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class QuantizedTensors(WeightTensors):
    """`WeightTensors` for a quantized kernel. Its `keys` are dense keys, and `read` dequantizes.

    A *field* is an array of a `Quantized`, in the orientation of `FrozenExperts`: outputs first.

    Attributes:
        layout: the tensors' names and encoding.
        weight_format: their format.
        dtype: that of the dequantized values.
        shares_scales: whether the gate and up halves of a tensor have a single scale.
    """

    layout: Layout
    weight_format: WeightFormat
    dtype: np.dtype
    shares_scales: bool = False

    @property
    def fields(self) -> list[str]:
        return [field for field in self.layout.suffixes if field != "shape"]

    @property
    def weight_shape(self) -> tuple[int, int]:
        """`(N, K)`."""
        return self.shape[-1], self.shape[-2]

    @property
    def used_keys(self) -> set[str]:
        """The names of its tensors, and of any activation scales, which are ignored."""
        keys = {
            self.layout.get_key(key, field) for key in self.keys for field in self.layout.suffixes
        }
        return keys.union(*map(list_activation_scale_keys, self.keys))

    def get_field_key(self, field: str, entry: int) -> str:
        """The name of the tensor that stores one entry of a field."""
        return self.layout.get_key(self._get_key(entry), field)

    def get_tensor_type(self, field: str) -> TensorType:
        """The type of each tensor that stores `field`."""
        if field == "shape":
            return TensorType("I64", (2,))
        dtypes = {"data": self.layout.data_dtype, "zero_points": "I32"}
        dtypes["scales"] = _DTYPE_NAMES[self.weight_format.scale_dtype]
        if self.layout.encoding == "blocks" and dtypes["scales"] == "F8_E8M0":
            dtypes["scales"] = "U8"
        shape = self._get_stored_shape(field)
        return TensorType(
            dtypes.get(field, "F32"), (self.shape[0], *shape) if self._is_fused else shape
        )

    def has_expected_shape(self, field: str, dense_key: str) -> bool:
        """Whether a tensor has its shape. Libraries differ in the axes of size 1 that they keep."""
        actual = self.checkpoint.get_shape(self.layout.get_key(dense_key, field))
        expected = self.get_tensor_type(field).shape
        return [size for size in actual if size != 1] == [size for size in expected if size != 1]

    def check(self, is_integer: bool) -> np.dtype:
        for dense_key in dict.fromkeys(self.keys):
            for field in self.fields:
                key, expected = self.layout.get_key(dense_key, field), self.get_tensor_type(field)
                dtype = self.checkpoint.get_dtype(key)
                is_e8m0 = {dtype, expected.dtype} == {"U8", "F8_E8M0"}
                if not (
                    (is_e8m0 or dtype == expected.dtype)
                    and self.has_expected_shape(field, dense_key)
                ):
                    raise ValueError(
                        f"{key} is {dtype} {self.checkpoint.get_shape(key)}, but config.json "
                        f"implies {expected.dtype} {expected.shape}, for {self.weight_format}."
                    )
        self.check_halves_are_separate()
        return self.dtype

    def check_halves_are_separate(self) -> None:
        """Requires that no block spans a part of the gate and a part of the up projection."""
        if self.stored.half is None or self.shares_scales:
            return
        rows = self.weight_shape[0]
        block_rows = self.weight_format.block_shape[0] or rows
        if self.stored.half in ("even", "odd"):
            is_separate = block_rows == 1
        else:  # Each half may end in a short block of its own, if the scales' count shows that.
            is_separate = rows % block_rows <= block_rows // 2
        if not is_separate or self.weight_format.name == "nvfp4":
            raise ValueError(
                f"{self.keys[0]} holds the gate and up projections, of {rows} outputs each, and in "
                f"{self.weight_format} they would share scales. Use a checkpoint with separate "
                "tensors for them."
            )

    def read_entry(self, entry: int) -> np.ndarray:
        arrays = {field: self.read_field_entry(field, entry) for field in self.fields}
        weight = self.weight_format.make_weight(self.weight_shape, **arrays)
        return run_on_one_device(lambda: _dequantize(weight, self.dtype)).T

    def read_field(self, field: str, index: Index) -> np.ndarray:
        """Returns `index` of a stacked field, and reads only the experts in it."""
        entries = range(self.shape[0])[index[0]]
        first = self.read_field_entry(field, entries[0])[index[1:]]
        result = np.empty((len(entries), *first.shape), first.dtype)
        for row, entry in enumerate(entries):
            result[row] = self.read_field_entry(field, entry)[index[1:]] if row else first
        return result

    def read_field_entry(self, field: str, entry: int) -> np.ndarray:
        """Returns one entry of a field."""
        stored = self.checkpoint.read_tensor(
            self.get_field_key(field, entry), self._get_rows(entry)
        )
        return self._get_spec(field).get_view(self._decode(field, stored)).T

    def write_field_entry(
        self, field: str, entry: int, get_value: Callable[[], np.ndarray], tensor: np.ndarray
    ) -> None:
        """Copies one entry of a field into the whole `tensor` that stores it."""
        stored = tensor[self._get_rows(entry)] if self._is_fused else tensor
        decoded = self._decode(field, stored)
        self._get_spec(field).get_view(decoded).T[...] = get_value()
        stored[...] = self.layout.encode(field, decoded).view(stored.dtype).reshape(stored.shape)

    def _decode(self, field: str, stored: np.ndarray) -> np.ndarray:
        stored = stored.reshape(self._get_stored_shape(field))
        decoded = self.layout.decode(field, stored, self._get_decoded_shape(field))
        if field == "scales":
            return decoded.view(self.weight_format.scale_dtype)
        return decoded.view(np.uint8) if field == "data" and decoded.dtype != E4M3 else decoded

    def _get_decoded_shape(self, field: str) -> tuple[int, ...]:
        """The shape of an entry in jmoe's encoding, with both halves, in stored axis order."""
        if field.startswith("global"):
            return ()
        block_size = self.weight_format.get_block_size(self.weight_shape)
        if field == "data":
            block_size = (1, 1 if self.weight_format.value_dtype == E4M3 else 2)
        rows, columns = (
            -(-size // n) for size, n in zip(self.weight_shape, block_size, strict=True)
        )
        return self._get_spec(field).get_stored_shape((columns, rows))

    def _get_stored_shape(self, field: str) -> tuple[int, ...]:
        return self.layout.get_stored_shape(field, self._get_decoded_shape(field))

    def _get_spec(self, field: str) -> TensorSpec:
        is_transposed = self.stored.transposed or self.layout.encoding == "blocks"
        half = None if self.shares_scales and field == "scales" else self.stored.half
        return dataclasses.replace(self.stored, transposed=is_transposed, half=half)

    @property
    def _is_fused(self) -> bool:
        """Whether each tensor holds all experts."""
        return self.is_stacked and not self.stored.per_expert


def add_quantization(
    dense: WeightTensors, layout: Layout, weight_format: WeightFormat, dtype: np.dtype
) -> QuantizedTensors:
    """Describes the variable of `dense`, stored in `layout`."""
    arguments = dense.checkpoint, dense.stored, dense.shape, dense.is_stacked
    return QuantizedTensors(*arguments, layout, weight_format, dtype)


def detect_quantization(
    dense: WeightTensors, config: QuantizationConfig, dtype: np.dtype
) -> WeightTensors:
    """Returns `QuantizedTensors` if the checkpoint stores this variable quantized, else `dense`."""
    checkpoint, key = dense.checkpoint, dense.keys[0]
    is_matrix = len(dense.entry_shape) == 2 and not dense.stored.flattened
    for layout in LAYOUTS if is_matrix else ():
        keys = {field: layout.get_key(key, field) for field in layout.suffixes if field != "shape"}
        has_keys = all(name in checkpoint.files for name in keys.values())
        if has_keys and checkpoint.get_dtype(keys["data"]) == layout.data_dtype:
            break
    else:
        return dense

    def describe(block_shape: BlockShape | None) -> QuantizedTensors:
        scale_dtype = checkpoint.get_dtype(keys["scales"])
        try:
            weight_format = WeightFormat(
                layout.format_name,
                block_shape=block_shape,
                scale_dtype=E8M0 if scale_dtype == "U8" else DTYPES.get(scale_dtype, np.void),
                symmetric="zero_points" not in keys,
                global_divisor="global_divisors" in keys,
            )
        except ValueError as error:
            raise ValueError(f"{keys['scales']} has dtype {scale_dtype}: {error}") from None
        return add_quantization(dense, layout, weight_format, dtype)

    block_shapes: list[BlockShape | None] = [None]
    if layout.format_name in ("block_fp8", "int4"):  # The FP4 formats define their own.
        block_shapes = [*(config.block_shapes or block_shapes), (1, None), (None, None)]
    candidates = [describe(block_shape) for block_shape in block_shapes]
    if layout.format_name == "block_fp8" and dense.stored.half is not None:
        candidates.append(dataclasses.replace(describe((None, None)), shares_scales=True))
    return next((c for c in candidates if c.has_expected_shape("scales", key)), candidates[0])


def run_on_one_device[Result](function: Callable[[], Result]) -> Result:
    """Returns `function()` as NumPy arrays. On a mesh, each host has other experts to convert."""
    with jax.set_mesh(None):
        return jax.device_get(function())
