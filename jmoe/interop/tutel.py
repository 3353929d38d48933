"""Loads the state dicts of Tutel's `moe_layer`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jmoe.core import validation
from jmoe.interop.weights import get_weights, load_weights
from jmoe.modules import GatedMLPExperts, MoE

StateDict = Mapping[str, Any]

# For each variable path: Tutel's key, and whether its last two axes are transposed.
_GATE = {
    "router.gate.kernel": ("wg.weight", True),
    "router.gate.projection.kernel": ("cosine_projector.weight", True),
    "router.gate.projection.bias": ("cosine_projector.bias", False),
    "router.gate.embeddings": ("sim_matrix", False),
    "router.gate.log_scale": ("temperature", False),
}
_FFN = {
    "experts.up.kernel": ("batched_fc1_w", True),
    "experts.up.bias": ("batched_fc1_bias", False),
    "experts.down.kernel": ("batched_fc2_w", False),
    "experts.down.bias": ("batched_fc2_bias", False),
}
_LLAMA_FFN = {
    "experts.gate.kernel": ("W_fc1", False),
    "experts.up.kernel": ("W_fc2", False),
    "experts.down.kernel": ("W_fc3", False),
}


def load_tutel(
    moe: MoE, state: StateDict | Sequence[StateDict], *, prefix: str = "", gate_index: int = 0
) -> None:
    """Copies the weights of a Tutel layer into `moe`, in place, and in `moe`'s dtypes.

    A state dict does not record the routing options, so build `moe` to match. If the Tutel
    layer has one of its two biases, pass `use_bias=True`: the other is set to zeros.

    Args:
        moe: with `MLPExperts` for Tutel's `ffn`, or `GatedMLPExperts` for its `llama_ffn`, and a
            `LinearGate` or a `CosineGate`.
        state: a state dict of NumPy arrays or torch tensors, or those of all ranks, in rank order.
        prefix: the layer's name within a model's state dict, such as `"blocks.3.moe"`.
        gate_index: which of the layer's gates to load.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> moe = jmoe.MoE(jmoe.Router(4, 2, rngs=rngs), jmoe.MLPExperts(4, 8, 2, rngs=rngs))
        >>> ranks = [
        ...     {
        ...         "gates.0.wg.weight": jnp.ones((2, 4)),
        ...         "experts.batched_fc1_w": jnp.full((1, 8, 4), rank),
        ...         "experts.batched_fc2_w": jnp.ones((1, 8, 4)),
        ...     }
        ...     for rank in (0.0, 1.0)
        ... ]
        >>> jmoe.interop.load_tutel(moe, ranks)
        >>> moe.experts.up.kernel[:, 0, 0].tolist()
        [0.0, 1.0]
    """
    validation.check_instance("moe", moe, MoE)
    ranks = [state] if isinstance(state, Mapping) else list(state)
    if not ranks or not all(isinstance(rank, Mapping) for rank in ranks):
        raise TypeError("state must be a state dict, or a list of one for each rank.")
    prefix = prefix and prefix.removesuffix(".") + "."
    tables = {
        f"{prefix}gates.{gate_index}.": _GATE,
        f"{prefix}experts.": _LLAMA_FFN if isinstance(moe.experts, GatedMLPExperts) else _FFN,
    }
    names = {
        path: (key_prefix + name, transposed)
        for key_prefix, table in tables.items()
        for path, (name, transposed) in table.items()
    }
    weights = get_weights(moe)
    if unknown := [path for path in weights if path not in names]:
        raise ValueError(f"moe has {unknown[0]}, which no Tutel layer has. Build it without.")
    # Tutel enables its two biases separately, and `use_bias` enables both. Zeros add nothing.
    biases = [path for path in ("experts.up.bias", "experts.down.bias") if path in weights]
    absent: list[str] = [
        path for path in biases if not any(names[path][0] in rank for rank in ranks)
    ]
    values = {path: np.zeros(weights[path].shape) for path in absent if absent != biases}
    stored = {path: weight for path, weight in weights.items() if path not in values}
    _check_keys(ranks, [names[path][0] for path in stored], tuple(tables))

    for path, weight in stored.items():
        key, transposed = names[path]
        shape = (*weight.shape[:-2], *weight.shape[:-3:-1]) if transposed else weight.shape
        merge = _concatenate_shards if path.startswith("experts.") else _merge_replicas
        value = merge(key, [_to_numpy(rank[key]) for rank in ranks], shape)
        values[path] = value.mT if transposed else value
    readers = {path: value.__getitem__ for path, value in values.items()}
    load_weights(moe, readers, {path: weight.dtype for path, weight in weights.items()})  # type: ignore[arg-type]


def _check_keys(ranks: list[StateDict], expected: list[str], prefixes: tuple[str, ...]) -> None:
    for rank_index, rank in enumerate(ranks):
        if missing := [key for key in expected if key not in rank]:
            raise ValueError(
                f"The state dict of rank {rank_index} lacks {missing[0]}. Check prefix=, and that "
                "moe has the Tutel layer's kinds of gate, experts and biases."
            )
        if unused := [key for key in rank if key.startswith(prefixes) and key not in expected]:
            raise ValueError(
                f"moe has no weight for {unused[0]}. For biases, build it with use_bias=True."
            )


def _merge_replicas(key: str, replicas: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Returns a gate's weight, which is replicated on every rank."""
    if replicas[0].shape != (shape or (1,)):
        raise ValueError(f"{key} has shape {replicas[0].shape}, but moe needs {shape or (1,)}.")
    if not all(np.array_equal(replica, replicas[0], equal_nan=True) for replica in replicas[1:]):
        raise ValueError(f"{key} differs between ranks. Pass state dicts of one run and one step.")
    return replicas[0].reshape(shape)


def _concatenate_shards(key: str, shards: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """A rank holds complete experts, or else consecutive ranks hold equal, padded shards of one.

    `ffn` splits the axis after E. `llama_ffn` splits its flattened weights.
    """
    num_ranks, (num_experts, *rest) = len(shards), shape
    if num_experts % num_ranks and num_ranks % num_experts:
        raise ValueError(f"{num_ranks} ranks cannot hold {num_experts} experts. Pass all ranks.")
    experts_per_rank = max(1, num_experts // num_ranks)
    group_size = max(1, num_ranks // num_experts)  # The ranks that split one expert.
    is_flat = shards[0].ndim == 1
    group_shape = (experts_per_rank * math.prod(rest),) if is_flat else (experts_per_rank, *rest)
    axis = 0 if is_flat else 1
    shard_size = math.ceil(group_shape[axis] / group_size)
    shard_shape = (*group_shape[:axis], shard_size, *group_shape[axis + 1 :])
    for rank, shard in enumerate(shards):
        if shard.shape != shard_shape:
            raise ValueError(
                f"{key} has shape {shard.shape} on rank {rank}, but moe needs {shard_shape} from "
                f"each of {num_ranks} ranks. Pass those of all ranks, and check moe's sizes."
            )
    starts, unpadded = range(0, num_ranks, group_size), tuple(map(slice, group_shape))
    groups = [np.concatenate(shards[i : i + group_size], axis)[unpadded] for i in starts]
    return np.concatenate(groups).reshape(shape)


def _to_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # torch cannot export bfloat16, and float32 is exact for it.
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.element_size() < 4 else tensor).numpy()
    return np.asarray(tensor)
