"""Loads quantized routed experts as `FrozenExperts`."""

import functools
from collections.abc import Mapping

from flax import nnx
from jax.typing import DTypeLike

from jmoe.interop.quantized.tensors import QuantizedTensors
from jmoe.interop.tensors import WeightTensors
from jmoe.interop.weights import Reader
from jmoe.modules import FrozenExperts, GatedMLPExperts, MLPExperts, MoE
from jmoe.modules.common.parameter_sharding import get_arrays
from jmoe.modules.experts.quantized_mlp import ATTRIBUTES


def freeze_quantized_experts(
    moe: MoE,
    tensors: Mapping[str, WeightTensors],
    readers: dict[str, Reader],
    dtypes: dict[str, DTypeLike],
) -> None:
    """Freezes abstract MLP experts that are stored quantized. Updates `readers` and `dtypes`."""
    experts = moe.experts
    if not isinstance(experts, MLPExperts | GatedMLPExperts):
        return
    kernels = {name: tensors[f"experts.{name}.kernel"] for name in experts.get_projections()}
    quantized = {name: t for name, t in kernels.items() if isinstance(t, QuantizedTensors)}
    if not quantized:
        return
    formats = {name: getattr(kernel, "weight_format", None) for name, kernel in kernels.items()}
    if len(set(formats.values())) > 1:
        raise ValueError(
            f"The projections of {kernels['up'].keys[0]} have different formats, {formats}, but "
            "FrozenExperts has one. Pass param_dtype= to dequantize them."
        )
    up = quantized["up"]
    moe.experts = nnx.eval_shape(functools.partial(FrozenExperts, format=up.weight_format), experts)
    moe.experts.param_dtype = up.dtype
    arrays = get_arrays(moe.experts)
    for name, kernel in quantized.items():
        del readers[f"experts.{name}.kernel"]
        for field in kernel.fields:
            path = f"{ATTRIBUTES[field]}.{name}"
            readers[f"experts.{path}"] = functools.partial(kernel.read_field, field)
            dtypes[f"experts.{path}"] = arrays[path].dtype
        if (bias_path := f"experts.{name}.bias") in readers:
            readers[f"experts.biases.{name}"] = readers.pop(bias_path)
            dtypes[f"experts.biases.{name}"] = dtypes[bias_path]
