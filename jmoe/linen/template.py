"""An abstract NNX module, with the Linen path and collection of each of its variables."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jmoe import modules

type Build = Callable[[nnx.Rngs], Any]


class ModuleTemplate:
    """Traces `build` and traverses its module once, so that `instantiate` does neither.

    Attributes:
        collections: the Linen collection of each variable, by its dotted path.
        has_streams: whether the module has an `nnx.RngStream`.
    """

    def __init__(self, build: Build):
        module = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        variables, adapter_paths = get_variables(module), _list_adapter_paths(module)
        self.collections = {
            path: "lora" if path in adapter_paths else _get_collection(variable)
            for path, variable in variables.items()
        }
        self._graph, state = nnx.flatten(module)
        self._leaves = state.leaves
        self.has_streams = any(isinstance(leaf, nnx.RngState) for leaf in self._leaves)
        indices = {id(leaf): index for index, leaf in enumerate(self._leaves)}
        self._leaf_indices = {path: indices[id(variable)] for path, variable in variables.items()}

    def instantiate(self) -> tuple[Any, dict[str, nnx.Variable]]:
        """Returns a new abstract module, and `get_variables` of it."""
        leaves = [leaf.copy() if isinstance(leaf, nnx.Variable) else leaf for leaf in self._leaves]
        variables = {path: leaves[index] for path, index in self._leaf_indices.items()}
        return nnx.unflatten(self._graph, leaves), variables


def get_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """The variables by their path in Linen, which omits the `base` of `LoRAExperts`."""
    variables, wrappers = {}, _find_lora_experts(module)
    for path, node in nnx.iter_graph(module):
        keys = (key for i, key in enumerate(path) if key != "base" or path[:i] not in wrappers)
        name = ".".join(map(str, keys))
        if isinstance(node, jax.ShapeDtypeStruct):
            raise TypeError(f"{name} is a bare array. For Linen to store it, use an nnx.Variable.")
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            variables[name] = node
    return variables


def _find_lora_experts(module: nnx.Module) -> dict[tuple, modules.LoRAExperts]:
    return {path: m for path, m in nnx.iter_modules(module) if isinstance(m, modules.LoRAExperts)}


def _list_adapter_paths(module: nnx.Module) -> set[str]:
    """Other `nnx.LoRAParam`s, as in a custom expert, are in `"params"`."""
    return {
        ".".join(map(str, (*path, name, factor)))
        for path, experts in _find_lora_experts(module).items()
        for name in experts.get_adapters()
        for factor in ("lora_a", "lora_b")
    }


def _get_collection(variable: nnx.Variable) -> str:
    if isinstance(variable, nnx.Param):
        return "params"
    return "balancing" if isinstance(variable, modules.BalancingBias) else "constants"
