"""Loads a PEFT adapter into layers."""

import collections
import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe.interop.checkpoint import Checkpoint, Source
from jmoe.interop.huggingface import check_layers, describe_checkpoint_layer
from jmoe.interop.layer_spec import LayerSpec
from jmoe.interop.peft import layouts
from jmoe.interop.peft.config import MODEL_PREFIX, AdapterCheckpoint, AdapterConfig
from jmoe.interop.peft.layouts import Factors, FusedLayout
from jmoe.interop.tensors import list_candidates
from jmoe.interop.weights import load_weights, make_abstract_module
from jmoe.modules import LoRAExperts, MoE

KernelShapes = dict[str, tuple[int, int, int]]  # `[E, I, O]` by projection.


def load_peft(
    layers: Mapping[int, MoE],
    source: Source,
    adapter: Source,
    *,
    ignore: str | None = None,
    revision: str | None = None,
    adapter_revision: str | None = None,
) -> None:
    """Wraps the layers' experts in `LoRAExperts` that hold a PEFT adapter, in place, in float32.

    It reads adapters of fused parameters (`target_parameters`), and those with a module for each
    expert. A layer for which the adapter has nothing stays as it is.

    Args:
        layers: for each block to adapt, its index and a layer such as `from_huggingface` makes.
        source: the base model's directory, or its name on the Hub. Only its config is read.
        adapter: a directory with `adapter_config.json`, or a name on the Hub.
        ignore: a regular expression that is searched in the names of the tensors to skip, such as
            `"self_attn"`. Any other tensor outside the routed experts raises an error.
        revision: on the Hub, a branch, tag or commit of `source`.
        adapter_revision: likewise, of `adapter`.
    """
    check_layers(layers)
    model = Checkpoint(source, revision)
    reader = _AdapterReader(AdapterCheckpoint(adapter, adapter_revision), model, ignore)
    updates = {}
    for index, moe in layers.items():
        shapes = _get_kernel_shapes(moe)
        if factors := reader.read_layer(index, describe_checkpoint_layer(model, index), shapes):
            updates[index] = _equalize_factors(factors, shapes)
    reader.check_all_used()
    if not updates:
        raise ValueError(f"{adapter} has no adapters for the experts of layers {list(layers)}.")
    for index, factors in updates.items():
        _attach_adapters(layers[index], factors)


class _AdapterReader:
    """Reads the updates of routed experts, and tracks which tensors are accounted for."""

    def __init__(self, checkpoint: AdapterCheckpoint, model: Checkpoint, ignore: str | None):
        self._checkpoint, self._config = checkpoint, AdapterConfig(checkpoint)
        self._layout = layouts.get_fused_layout(model.config)
        self._keys = {key for key in checkpoint.files if not (ignore and re.search(ignore, key))}
        self._used_keys: set[str] = set()
        self._read_layers: set[int] = set()
        self._layer_pattern = re.compile("(?!)")
        self._prefixes: dict[int, str] = {}

    def read_layer(self, index: int, spec: LayerSpec, shapes: KernelShapes) -> dict[str, Factors]:
        """Returns the update of each projection that has one."""
        if not self._read_layers:
            self._layer_pattern = re.compile(f"{re.escape(MODEL_PREFIX)}(?:{spec.layer_pattern})")
            matches = filter(None, map(self._layer_pattern.match, sorted(self._keys)))
            self._prefixes = {int(m[1]): m[0].removeprefix(MODEL_PREFIX) for m in matches}
        self._read_layers.add(index)
        if (prefix := self._prefixes.get(index)) is None:
            return {}
        fused = self._layout and self._read_fused(prefix, self._layout, shapes)
        return fused or self._read_per_expert(prefix, spec, shapes)

    def check_all_used(self) -> None:
        """Requires that only the routed experts of other layers remain."""
        for key in sorted(self._keys - self._used_keys):
            match = self._layer_pattern.match(key)
            if match and int(match[1]) not in self._read_layers and ".experts." in key:
                continue
            raise ValueError(
                f"{self._checkpoint.source} has the tensor {key}, which is not a routed expert's "
                "LoRA matrix. To load the others and apply it yourself, pass a regular expression "
                'that matches it, as in ignore="self_attn".'
            )

    def _read_fused(
        self, prefix: str, layout: FusedLayout, shapes: KernelShapes
    ) -> dict[str, Factors]:
        module = prefix + layout.module
        up_name, down_name = layouts.get_parameter_names("gate" in shapes)
        num_experts, d_model, d_hidden = shapes["up"]
        fused_shapes = {up_name: (num_experts, d_model, d_hidden * (len(shapes) - 1))}
        fused_shapes[down_name] = shapes["down"]
        targeted = [n for n in fused_shapes if self._config.targets_parameter(f"{module}.{n}")]
        factors = {}
        for name, wrapper in layouts.get_wrapper_paths(module, targeted).items():
            path = f"{module}.{name}"
            rank, scale = self._config.get_rank(path), self._config.get_scale(path)
            if pair := self._read_pair(
                wrapper, *layout.get_tensor_shapes(fused_shapes[name], rank)
            ):
                factors["down" if name == down_name else "up"] = layout.unpack(*pair, rank, scale)
        if "gate" in shapes and "up" in factors:
            down_rank = factors["down"].rank if "down" in factors else None
            factors["gate"], factors["up"] = layout.split(factors["up"], down_rank)
        return factors

    def _read_per_expert(
        self, prefix: str, spec: LayerSpec, shapes: KernelShapes
    ) -> dict[str, Factors]:
        candidates = list_candidates(spec)
        updates: dict[str, dict[int, Factors]] = collections.defaultdict(dict)
        for name, (num_experts, d_in, d_out) in shapes.items():
            templates = [
                prefix + stored.key.removesuffix(".weight")
                for stored in candidates[f"experts.{name}.kernel"]
                if stored.per_expert and stored.half is None
            ]
            for expert in range(num_experts):
                paths = (template.replace("{expert}", str(expert)) for template in templates)
                if (path := next(filter(self._has_adapter, paths), None)) is None:
                    continue
                rank = self._config.get_rank(path)
                if pair := self._read_pair(path, (rank, d_in), (d_out, rank)):
                    a, b = (matrix.T[None] for matrix in pair)
                    updates[name][expert] = Factors(a, b, self._config.get_scale(path))
        return {
            name: _stack_factors(by_expert, shapes[name]) for name, by_expert in updates.items()
        }

    def _has_adapter(self, path: str) -> bool:
        return f"{MODEL_PREFIX}{path}.lora_A.weight" in self._keys

    def _read_pair(
        self, path: str, *shapes: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """`lora_A` and `lora_B` of the module at `path`, if it has them."""
        if not self._has_adapter(path):
            return None
        keys = [f"{MODEL_PREFIX}{path}.lora_{matrix}.weight" for matrix in "AB"]
        for key, shape in zip(keys, shapes, strict=True):
            self._checkpoint.check_tensor(key, shape)
        self._used_keys.update(keys)
        a, b = (self._checkpoint.read_tensor(key).astype(np.float32) for key in keys)
        return a, b


def _get_kernel_shapes(moe: MoE) -> KernelShapes:
    """It raises unless `LoRAExperts` can wrap the experts."""
    adapters = make_abstract_module(LoRAExperts, moe.experts, 1).get_adapters()
    if adapters["up"].lora_a.ndim > 3:
        raise ValueError("layers has a stack of layers. Load each one, and then stack them.")
    return {
        name: (*adapter.lora_a.shape[:2], adapter.lora_b.shape[-1])  # type: ignore[misc]
        for name, adapter in adapters.items()
    }


def _convert_factors(factors: Factors | None, shape: tuple[int, ...], like: Factors) -> Factors:
    """The same update of kernels `[E, I, O]`, with the rank and scale of `like`. None is zero.

    The padding is zero in both matrices, so it gets no gradient.
    """
    num_experts, d_in, d_out = shape
    a = np.zeros((num_experts, d_in, like.rank), np.float32)
    b = np.zeros((num_experts, like.rank, d_out), np.float32)
    if factors is not None:
        a[..., : factors.rank] = factors.a
        b[:, : factors.rank] = factors.b * (factors.scale / like.scale)
    return Factors(a, b, like.scale)


def _stack_factors(by_expert: dict[int, Factors], shape: tuple[int, int, int]) -> Factors:
    largest = max(by_expert.values(), key=lambda factors: factors.rank)
    parts = [_convert_factors(by_expert.get(e), (1, *shape[1:]), largest) for e in range(shape[0])]
    a, b, _ = zip(*parts, strict=True)
    return Factors(np.concatenate(a), np.concatenate(b), largest.scale)


def _equalize_factors(factors: dict[str, Factors], shapes: KernelShapes) -> dict[str, Factors]:
    largest = max(factors.values(), key=lambda factors: factors.rank)
    return {name: _convert_factors(factors.get(name), s, largest) for name, s in shapes.items()}


def _attach_adapters(moe: MoE, factors: dict[str, Factors]) -> None:
    rank, scale = factors["up"].rank, factors["up"].scale
    moe.experts = LoRAExperts(moe.experts, rank, alpha=scale * rank, rngs=nnx.Rngs(0))  # type: ignore[arg-type]
    arrays = {
        f"experts.{name}.lora_{matrix}": getattr(update, matrix)
        for name, update in factors.items()
        for matrix in "ab"
    }
    readers = {path: array.__getitem__ for path, array in arrays.items()}
    load_weights(moe, readers, dict.fromkeys(arrays, jnp.float32))
