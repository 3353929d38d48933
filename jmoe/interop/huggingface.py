"""Loads the MoE blocks of Hugging Face models, and writes them back."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.interop.checkpoint import CONFIG_FILE, Checkpoint, Source
from jmoe.interop.config import ModelConfig
from jmoe.interop.families.registry import describe_layer
from jmoe.interop.layer_spec import LayerSpec, build_abstract_layer
from jmoe.interop.quantized.config import QuantizationConfig
from jmoe.interop.quantized.loading import freeze_quantized_experts
from jmoe.interop.quantized.tensors import detect_quantization
from jmoe.interop.quantized.writing import CheckpointWriter, make_unfrozen_layer
from jmoe.interop.tensors import BlockTensors, WeightTensors
from jmoe.interop.weights import Reader, get_weights, load_weights
from jmoe.modules import LoRAExperts, MoE, Router, RouterNoise

# The attributes of a layer's modules that config.json determines, other than shapes.
_SETTINGS = ["top_k", "score", "normalize", "scale", "groups", "activation", "weight_inputs"]
_SETTINGS += ["num_experts", "epsilon", "factor", "limit", "tolerance"]


def from_huggingface(
    folder_or_name: Source,
    layer: int = 0,
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    rngs: nnx.Rngs | None = None,
    **options: Any,
) -> MoE:
    """Loads the MoE of one transformer block, in evaluation mode. It needs the `hf` extra.

    Only that block's tensors are read, and only their files are downloaded. Under a mesh the
    experts are loaded sharded. Quantized routed experts stay packed, in `FrozenExperts`.

    Args:
        folder_or_name: a directory with `config.json` and safetensors files, or a name on the Hub.
        layer: the block's index, from 0. For Switch, in the encoder.
        revision: on the Hub, a branch, tag or commit.
        dtype: the dtype of the computation, as in `MLPExperts`.
        param_dtype: the dtype of the parameters. By default, each keeps the checkpoint's. If it is
            given, quantized experts are dequantized to it, and can be trained.
        rngs: for the router's jitter in training, if the model has any. By default, seeded by
            `layer`.
        **options: for `MoE`, such as `implementation`.
    """
    validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
    checkpoint = Checkpoint(folder_or_name, revision)
    spec = describe_checkpoint_layer(checkpoint, layer)
    block = BlockTensors(checkpoint, spec, layer)
    moe = build_abstract_layer(spec, dtype, nnx.Rngs(layer) if rngs is None else rngs, options)
    tensors, stored_dtypes = _find_tensors(
        block, moe, dtype if param_dtype is None else param_dtype
    )
    dtypes: dict[str, DTypeLike] = {}
    for path, weight in get_weights(moe).items():
        requested = stored_dtypes[path] if param_dtype is None else param_dtype
        dtypes[path] = requested if isinstance(weight, nnx.Param) else weight.dtype
    readers: dict[str, Reader] = {path: source.read for path, source in tensors.items()}
    if param_dtype is None:
        freeze_quantized_experts(moe, tensors, readers, dtypes)
    load_weights(moe, readers, dtypes)
    moe.eval()
    return moe


def to_huggingface(
    layers: Mapping[int, MoE], source: Source, destination: Source, *, revision: str | None = None
) -> None:
    """Writes a copy of a checkpoint, with these layers' weights in place of its own.

    Each tensor keeps the source's name, file and dtype, so transformers loads the copy as it loads
    the source. Only `FrozenExperts` change that: they replace unquantized tensors with packed ones,
    and add a `quantization_config`.

    Args:
        layers: for each block to replace, its index and a layer such as `from_huggingface` makes.
        source: the checkpoint's directory, or its name on the Hub.
        destination: a new or empty directory.
        revision: on the Hub, a branch, tag or commit.
    """
    check_layers(layers)
    checkpoint = Checkpoint(source, revision)
    writer = CheckpointWriter(checkpoint)
    for layer_index, moe in layers.items():
        if isinstance(moe.experts, LoRAExperts):
            raise TypeError(
                f"layers[{layer_index}] has LoRAExperts, whose adapters a checkpoint cannot hold. "
                "Set layer.experts = layer.experts.merge() first, or write them with to_peft."
            )
        block, expected = match_block(checkpoint, layer_index, moe)
        writer.add_layer(f"layers[{layer_index}]", moe, _find_tensors(block, expected)[0])
    checkpoint.copy_to(destination, writer.edits, writer.replacements, writer.make_config_updates())


def check_layers(layers: Mapping[int, MoE]) -> None:
    """Requires a mapping from block indices to layers."""
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"layers must map block indices to layers, as in {{0: moe}}; "
            f"got {type(layers).__name__}."
        )
    for layer_index, moe in layers.items():
        if not isinstance(moe, MoE):
            raise TypeError(f"layers[{layer_index}] must be a jmoe.MoE, got {type(moe).__name__}.")


def match_block(checkpoint: Checkpoint, layer: int, moe: MoE) -> tuple[BlockTensors, MoE]:
    """Returns a block's tensors and its abstract layer, and requires `moe` to be like that."""
    spec = describe_checkpoint_layer(checkpoint, layer)
    block = BlockTensors(checkpoint, spec, layer)
    expected = build_abstract_layer(spec, None, nnx.Rngs(0), {})
    _check_compatible(f"layers[{layer}]", make_unfrozen_layer(moe), expected)
    return block, expected


def describe_checkpoint_layer(checkpoint: Checkpoint, layer: int) -> LayerSpec:
    """Reads what one block computes from the checkpoint's config."""
    validation.check_size("layer", layer, minimum=0)
    config = ModelConfig(checkpoint.config, f"{checkpoint.source}/{CONFIG_FILE}", layer)
    return describe_layer(config)


def _find_tensors(
    block: BlockTensors, moe: MoE, dequantized_dtype: DTypeLike | None = None
) -> tuple[dict[str, WeightTensors], dict[str, np.dtype]]:
    """Returns each variable's tensors and their dtype, and refuses any other tensor."""
    config = QuantizationConfig(block.checkpoint)
    dtype = config.dtype if dequantized_dtype is None else jnp.dtype(dequantized_dtype)
    tensors = {
        path: detect_quantization(dense, config, dtype)
        for path, dense in block.find_weights(moe).items()
    }
    dtypes = {
        path: tensors[path].check(is_integer=bool(jnp.issubdtype(weight.dtype, jnp.integer)))
        for path, weight in get_weights(moe).items()
    }
    used_keys = {key for weight_tensors in tensors.values() for key in weight_tensors.used_keys}
    block.check_all_used(used_keys, has_shared=moe.shared is not None)
    return tensors, dtypes


def _check_compatible(name: str, moe: MoE, expected: MoE) -> None:
    """Requires a layer that the checkpoint's `config.json` describes."""
    actual_values, expected_values = _get_properties(moe), _get_properties(expected)
    for path in actual_values | expected_values:
        if actual_values.get(path) != expected_values.get(path):
            raise ValueError(
                f"{name} has {path} = {actual_values.get(path)}, but the checkpoint has "
                f"{expected_values.get(path)}, so its output would differ. Start from the layer "
                "that from_huggingface returns."
            )


def _get_properties(moe: MoE) -> dict[str, Any]:
    """Returns the shapes, types and settings that determine a layer's output, by dotted path."""
    properties: dict[str, Any] = {path: weight.shape for path, weight in get_weights(moe).items()}
    for path, module in nnx.iter_modules(moe):
        if isinstance(module, RouterNoise | nnx.Rngs | nnx.RngStream):  # Only for training.
            continue
        prefix = "".join(f"{name}." for name in path)
        properties[f"{prefix}__class__"] = type(module).__name__
        for name in _SETTINGS:
            if not isinstance(value := getattr(module, name, None), nnx.Variable):
                properties[prefix + name] = value
        if isinstance(module, Router) and module.normalize is True:
            properties[f"{prefix}normalize"] = module.top_k > 1 and "always"
    # These may be plain functions, which are not modules.
    parts = {"shared": moe.shared, "router.gate": moe.router.gate}
    return properties | {path: type(part).__name__ for path, part in parts.items()}
