"""Reads and writes the `quantization_config` of a `config.json`.

A weight's layout is recognized from its tensors, since one checkpoint may mix several. The config
gives only what they cannot: the block shapes, and whether they mean something else.
"""

import re
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmoe.interop.checkpoint import CONFIG_FILE, Checkpoint
from jmoe.interop.config import ModelConfig
from jmoe.interop.quantized.layouts import GPT_OSS, Layout
from jmoe.ops.common.weight_formats import BlockShape, WeightFormat
from pallas_kernels.interface.quantization import E8M0

CONFIG_KEY = "quantization_config"
_METHODS = ["fp8", "mxfp8", "mxfp4", "compressed-tensors"]
_METHODS += ["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"]
_FLOAT_NAMES = ("bfloat16", "float16", "float32")


class QuantizationConfig:
    """A checkpoint's quantization settings. Requires a method that jmoe can read.

    Attributes:
        exists: whether `config.json` has any.
        block_shapes: all that it names.
        dtype: that of the model before it was quantized.
    """

    def __init__(self, checkpoint: Checkpoint):
        path = f"{checkpoint.source}/{CONFIG_FILE}"
        levels = checkpoint.config, ModelConfig(checkpoint.config, path, 0).values
        names = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
        self.dtype: np.dtype = jnp.dtype(next((n for n in names if n in _FLOAT_NAMES), "bfloat16"))
        values = next((level[CONFIG_KEY] for level in levels if level.get(CONFIG_KEY)), None)
        self.exists = values is not None
        self.block_shapes: list[BlockShape] = []
        if values is None:
            return
        self._config = ModelConfig({CONFIG_KEY: values}, path, 0)
        if not isinstance(values, dict):
            raise self._config.make_error(CONFIG_KEY, values, "an object")
        # Older releases of ModelOpt write quant_algo, at either level, and no quant_method.
        nested = values.get("quantization")
        is_modelopt = "quant_algo" in (nested if isinstance(nested, dict) else values)
        if "quant_method" in values or not is_modelopt:
            self._config.get_choice(f"{CONFIG_KEY}.quant_method", options=_METHODS)
        if values.get("transform_config"):  # The inputs of the weights would have to be rotated.
            raise self._config.make_error(
                f"{CONFIG_KEY}.transform_config", values["transform_config"], "no transforms"
            )
        if (block_shape := values.get("weight_block_size")) is not None:
            self._add_block_shape("weight_block_size", block_shape)
        elif "weight_block_size" in values:  # null means one scale for each tensor.
            self.block_shapes.append((None, None))
        groups = values.get("config_groups") or {}
        if not (isinstance(groups, dict) and all(isinstance(g, dict) for g in groups.values())):
            raise self._config.make_error(f"{CONFIG_KEY}.config_groups", groups, "objects by name")
        for name, group in groups.items():
            weights = group["weights"] if isinstance(group.get("weights"), dict) else {}
            prefix = f"config_groups.{name}.weights"
            if weights.get("strategy") in ("channel", "tensor"):
                self.block_shapes.append((1 if weights["strategy"] == "channel" else None, None))
            elif (block_shape := weights.get("block_structure")) is not None:
                self._add_block_shape(f"{prefix}.block_structure", block_shape)
            elif (group_size := weights.get("group_size")) not in (None, -1):
                self._add_block_shape(f"{prefix}.group_size", group_size, rows=[1])

    def _add_block_shape(self, name: str, value: Any, rows: list[int] | None = None) -> None:
        sizes = value if rows is None else [*rows, value]
        is_pair = isinstance(sizes, list) and len(sizes) == 2
        if not (is_pair and all(type(size) is int and size > 0 for size in sizes)):
            expected = "two positive integers" if rows is None else "a positive integer"
            raise self._config.make_error(f"{CONFIG_KEY}.{name}", value, expected)
        self.block_shapes.append((sizes[0], sizes[1]))


def make_quantization_config(
    layout: Layout,
    weight_format: WeightFormat,
    quantized_keys: Collection[str],
    all_keys: Collection[str],
) -> dict[str, Any]:
    """Returns the config that declares the weights `quantized_keys`, and no others, quantized."""
    if weight_format.name == "int4":
        return _make_int4_config(weight_format, quantized_keys)
    # These methods quantize every module that is not listed.
    modules = {key.rpartition(".")[0] for key in all_keys if key not in quantized_keys}
    modules = {_get_experts_module(module) for module in modules} | {"lm_head"}
    parents = {module for key in quantized_keys for module in _list_parent_modules(key)}
    ignored = sorted(modules - parents - {""})
    if weight_format.name == "nvfp4":
        weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        return {
            "quant_method": "modelopt",
            "quant_algo": "W4A16_NVFP4",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ignored,
        }
    config: dict[str, Any] = {"modules_to_not_convert": ignored}
    if layout == GPT_OSS:
        return config | {"quant_method": "mxfp4"}
    is_fp4 = weight_format.name == "mxfp4"
    return config | {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128] if is_fp4 else list(weight_format.block_shape),
        "scale_fmt": "ue8m0" if weight_format.scale_dtype == E8M0 else "float",
        "expert_dtype": "fp4" if is_fp4 else "fp8",
    }


def _make_int4_config(
    weight_format: WeightFormat, quantized_keys: Collection[str]
) -> dict[str, Any]:
    group_size = weight_format.block_shape[1]
    weights = {"num_bits": 4, "type": "int", "symmetric": weight_format.symmetric}
    weights |= {"strategy": "group" if group_size else "channel", "group_size": group_size}
    modules = sorted({_get_experts_module(key) for key in quantized_keys})
    targets = [rf"re:{re.escape(module)}\.\d+\..*" for module in modules]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": targets, "weights": weights}},
        "ignore": [],
    }


def _get_experts_module(name: str) -> str:
    """Shortens a name inside one expert to that of the module that holds them all."""
    return re.sub(r"(?<=\.experts)\.\d+\..*", "", name)


def _list_parent_modules(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
