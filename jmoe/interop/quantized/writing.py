"""Writes a layer's variables to a checkpoint, where either of them may be quantized."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jmoe.interop.checkpoint import Checkpoint, Edit
from jmoe.interop.quantized import layouts
from jmoe.interop.quantized.config import CONFIG_KEY, QuantizationConfig, make_quantization_config
from jmoe.interop.quantized.tensors import QuantizedTensors, add_quantization, run_on_one_device
from jmoe.interop.safetensors_files import TensorType
from jmoe.interop.tensors import WeightTensors
from jmoe.interop.weights import get_weights
from jmoe.modules import FrozenExperts, MoE
from jmoe.ops.common.weight_formats import WeightFormat, quantize_weights
from pallas_kernels.interface.quantization import Quantized


def make_unfrozen_layer(moe: MoE) -> MoE:
    """Returns `moe`, with abstract MLP experts in place of `FrozenExperts`."""
    if not isinstance(moe.experts, FrozenExperts):
        return moe
    unfrozen = copy.copy(moe)
    unfrozen.experts = nnx.eval_shape(FrozenExperts.dequantize, moe.experts)
    return unfrozen


class CheckpointWriter:
    """Collects the arguments of `Checkpoint.copy_to`, layer by layer.

    Attributes:
        edits: for each tensor of the copy, the functions that set its values.
        replacements: for each dense tensor that becomes quantized, its new tensors.
    """

    def __init__(self, checkpoint: Checkpoint):
        self.edits: dict[str, list[Edit]] = collections.defaultdict(list)
        self.replacements: dict[str, dict[str, TensorType]] = {}
        self._checkpoint = checkpoint
        self._config = QuantizationConfig(checkpoint)
        self._new_format: tuple[layouts.Layout, WeightFormat] | None = None
        self._shared_scales: dict[tuple[str, int], bytes] = {}

    def add_layer(self, name: str, moe: MoE, targets: Mapping[str, WeightTensors]) -> None:
        """Writes `moe` to `targets`, which are the tensors of `make_unfrozen_layer(moe)`."""
        variables, targets = get_weights(moe), dict(targets)
        if isinstance(moe.experts, FrozenExperts):
            variables |= {f"experts.{n}.bias": bias for n, bias in moe.experts.biases.items()}
            kernels = {n: targets.pop(f"experts.{n}.kernel") for n in moe.experts.kernels}
            self._add_frozen_experts(name, moe.experts, kernels)
        # An MLP's gate and up projections are quantized together, to share NVFP4's global scale.
        groups = collections.defaultdict(list)
        for path, target in targets.items():
            if isinstance(target, QuantizedTensors):
                group_key = path.replace(".gate.kernel", ".up.kernel"), target.weight_format
                groups[group_key].append((variables[path], target))
                continue
            for entry, key in enumerate(target.keys):
                self.edits[key].append(
                    functools.partial(target.write_entry, variables[path], entry)
                )
        for (path, weight_format), group in groups.items():
            self._add_dense_kernels(name, path, weight_format, group)

    def make_config_updates(self) -> dict[str, Any]:
        """The fields of `config.json` that change."""
        if self._new_format is None:
            return {}
        keys = self.replacements, self._checkpoint.files
        return {CONFIG_KEY: make_quantization_config(*self._new_format, *keys)}

    def _add_dense_kernels(
        self,
        name: str,
        path: str,
        weight_format: WeightFormat,
        group: list[tuple[nnx.Variable, QuantizedTensors]],
    ) -> None:
        """Quantizes the entries that differ from the source's dequantized values."""
        targets = [dataclasses.replace(target, dtype=v.dtype) for v, target in group]
        kernels = [np.asarray(variable.get_value()) for variable, _ in group]
        for entry in range(len(targets[0].keys)):
            values = [kernel[entry] if targets[0].is_stacked else kernel for kernel in kernels]
            sources = (target.read_entry(entry) for target in targets)
            if all(a.tobytes() == b.tobytes() for a, b in zip(values, sources, strict=True)):
                continue
            if path in ("experts.up.kernel", "experts.down.kernel"):
                raise ValueError(
                    f"{name} has changed experts, and the source's format would round away small "
                    "changes. Pass an unquantized source to keep them. To accept the rounding, set "
                    f"layer.experts = jmoe.FrozenExperts(layer.experts, format={weight_format})."
                )
            transposes = [value.T for value in values]
            quantize = functools.partial(quantize_weights, transposes, weight_format)
            for weight, target in zip(run_on_one_device(quantize), targets, strict=True):
                for field in target.fields:
                    self._add_edit(target, field, entry, functools.partial(getattr, weight, field))

    def _add_frozen_experts(
        self, name: str, experts: FrozenExperts, targets: Mapping[str, WeightTensors]
    ) -> None:
        for projection, weight in experts.get_quantized_weights().items():
            target = targets[projection]
            if not isinstance(target, QuantizedTensors):
                target = self._replace_dense_tensors(name, experts, target)
            weight = _convert_weight(name, weight, experts.weight_format, target.weight_format)
            for field in target.fields:
                for entry in range(experts.num_experts):
                    get_value = functools.partial(_get_entry, getattr(weight, field), entry)
                    self._add_edit(target, field, entry, get_value)

    def _replace_dense_tensors(
        self, name: str, experts: FrozenExperts, dense: WeightTensors
    ) -> QuantizedTensors:
        weight_format = experts.weight_format or WeightFormat("block_fp8")
        if weight_format.global_divisor:  # transformers would ignore it, and raise no error.
            weight_format = WeightFormat("nvfp4", block_shape=weight_format.block_shape)
        layout = _select_layout(dense, weight_format, self._checkpoint.config.get("model_type"))
        if layout is None:
            raise ValueError(
                f"{name} has experts in {weight_format}, which has no published layout for "
                f"{dense.keys[0]} of shape {dense.tensor_shape}. Use a source with a tensor for "
                "each expert, and blocks that divide its inputs; or write the values unquantized, "
                "with layer.experts = layer.experts.dequantize()."
            )
        if self._config.exists or self._new_format not in (None, (layout, weight_format)):
            raise ValueError(
                f"{name} would add {weight_format} to a checkpoint that has another "
                "quantization_config. Write all FrozenExperts in one format and one call, to an "
                "unquantized source."
            )
        self._new_format = layout, weight_format
        target = add_quantization(dense, layout, weight_format, self._config.dtype)
        for key in dense.keys:
            self.replacements[key] = {
                layout.get_key(key, field): target.get_tensor_type(field)
                for field in layout.suffixes
            }
            if "shape" in layout.suffixes:
                write_shape = functools.partial(np.copyto, src=target.weight_shape)
                self.edits[layout.get_key(key, "shape")].append(write_shape)
        return target

    def _add_edit(
        self, target: QuantizedTensors, field: str, entry: int, get_value: Callable[[], np.ndarray]
    ) -> None:
        key = target.get_field_key(field, entry)
        if target.shares_scales and field == "scales":
            scale = get_value().tobytes()
            if self._shared_scales.setdefault((key, entry), scale) != scale:
                raise ValueError(
                    f"{key} has one scale for the gate and up projections, but the layer has two "
                    "different ones. Pass an unquantized source."
                )
        self.edits[key].append(functools.partial(target.write_field_entry, field, entry, get_value))


def _select_layout(
    dense: WeightTensors, weight_format: WeightFormat, model_type: str | None
) -> layouts.Layout | None:
    """The published layout for these experts in `weight_format`, if there is one."""
    name, d_in, (rows, columns) = weight_format.name, dense.shape[1], weight_format.block_shape
    has_whole_groups = rows == 1 and d_in % (columns or d_in) == 0
    is_standard_mxfp4 = weight_format == WeightFormat("mxfp4") and has_whole_groups
    if model_type == "gpt_oss":
        return layouts.GPT_OSS if is_standard_mxfp4 else None
    if not (dense.stored.per_expert and dense.stored.transposed and dense.stored.half is None):
        return None  # transformers would ignore the scales of stacked experts.
    if name == "block_fp8" and rows and columns:
        return layouts.FINEGRAINED_FP8
    if is_standard_mxfp4:
        return layouts.FINEGRAINED_FP4
    if not has_whole_groups:
        return None
    if name == "int4" and not weight_format.symmetric:
        return layouts.COMPRESSED_ASYMMETRIC_INT4
    if name == "nvfp4" and columns == 16:
        return layouts.MODELOPT_NVFP4
    return layouts.COMPRESSED_INT4 if name == "int4" else None


def _convert_weight(
    name: str, weight: Quantized, actual: WeightFormat | None, expected: WeightFormat
) -> Quantized:
    """Returns the same values in the format `expected`, or raises if they would change."""
    if actual == expected:
        return weight
    if actual is None:
        scales = np.asarray(weight.scales)  # Each block gets its expert's scale.
        rounded = scales.astype(expected.scale_dtype).astype(np.float32)
        if expected.name == "block_fp8" and (rounded == scales).all():
            return weight
    elif actual.name == expected.name == "nvfp4" and actual.block_shape == expected.block_shape:
        factors = weight.global_divisors if actual.global_divisor else weight.global_scales
        reciprocals: Any = 1 / np.asarray(factors)
        if (np.frexp(np.asarray(factors))[0] == 0.5).all():  # Those of powers of two are exact.
            return dataclasses.replace(
                weight, global_scales=reciprocals, global_divisors=reciprocals
            )
    raise ValueError(
        f"{name} has experts in {actual or 'fp8'}, but the checkpoint needs another format. Set "
        f"layer.experts = jmoe.FrozenExperts(layer.experts.dequantize(), format={expected})."
    )


def _get_entry(array: Any, entry: int) -> np.ndarray:
    return np.asarray(array)[entry]  # JAX caches this copy, so it is fetched once.
