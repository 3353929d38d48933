"""Builds abstract modules, and loads their weights shard by shard."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jmoe.modules import MoE
from jmoe.modules.common.parameter_sharding import get_weight_specs
from jmoe.modules.common.partitioning import resolve_partition
from jmoe.parallel.sharding.mesh import get_current_mesh
from jmoe.parallel.sharding.rules import WeightSpec, as_spec, get_weight_partition

Index = tuple[slice, ...]
Reader = Callable[[Index], np.ndarray]  # Returns `weight[index]`.


def make_abstract_module[Module: nnx.Module](
    module_type: type[Module], *args: Any, **kwargs: Any
) -> Module:
    """Builds a module whose variables are `ShapeDtypeStruct`s, with no allocation."""
    return nnx.eval_shape(lambda: module_type(*args, **kwargs, rngs=nnx.Rngs(0)))  # type: ignore[call-arg]


def get_weights(moe: MoE) -> dict[str, nnx.Variable]:
    """Returns a layer's variables by dotted path, without its RNG state."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(moe)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def load_weights(moe: MoE, readers: dict[str, Reader], dtypes: dict[str, DTypeLike]) -> None:
    """Sets the weights that `readers` names. On a mesh, a host reads only its own shards."""
    weights, layout = get_weights(moe), get_weight_specs(moe.experts, moe.experts.num_experts)
    for name, read in readers.items():
        weight = weights[name]
        sharding = _get_sharding(weight, layout.get(name.removeprefix("experts.")))
        weight.set_value(_make_array(read, weight.shape, dtypes[name], sharding))


def _get_sharding(weight: nnx.Variable, stacked: WeightSpec | None) -> jax.sharding.Sharding | None:
    """A weight's sharding on the current mesh. With no mesh, its own if it is committed."""
    if get_current_mesh().empty:
        old = weight.get_value()
        return old.sharding if isinstance(old, jax.Array) and old.committed else None
    split = (
        resolve_partition(weight, weight.ndim) if stacked is None else get_weight_partition(stacked)
    )
    return jax.NamedSharding(jax.sharding.get_mesh(), as_spec(split or ()))


def _make_array(
    read: Reader, shape: tuple[int, ...], dtype: DTypeLike, sharding: jax.sharding.Sharding | None
) -> jax.Array:
    def read_shard(index: Index | None) -> np.ndarray:
        # JAX may alias the result, so a view of a source that can be mutated is copied.
        return np.require(read(index or (slice(None),) * len(shape)), dtype, ["O", "C"])

    # Waiting frees the host copy before the next weight is read.
    if sharding is None:
        return jax.block_until_ready(jax.device_put(read_shard(None)))
    return jax.block_until_ready(jax.make_array_from_callback(shape, sharding, read_shard))
