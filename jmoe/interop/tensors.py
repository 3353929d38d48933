"""Finds the tensors of one MoE block in a checkpoint, and reads and writes its variables."""

import collections
import dataclasses
import re

import numpy as np
from flax import nnx

from jmoe.interop.checkpoint import Checkpoint
from jmoe.interop.layer_spec import LayerSpec
from jmoe.interop.quantized.layouts import get_dense_key
from jmoe.interop.tensor_names import BLOCK_NAMES, STANDARD_NAMES, TensorSpec, merge_names
from jmoe.interop.weights import Index, get_weights
from jmoe.modules import MoE


@dataclasses.dataclass(frozen=True)
class WeightTensors:
    """The tensor, or one for each expert, that stores a variable.

    All reads go through `read_entry`, and all writes through `write_entry`. An entry is one
    expert's slice of a stacked variable, or else the whole variable.

    Attributes:
        checkpoint: where the tensors are.
        stored: their layout. Its key is complete but for `{expert}`.
        shape: the variable's.
        is_stacked: whether `shape` starts with an expert axis.
    """

    checkpoint: Checkpoint
    stored: TensorSpec
    shape: tuple[int, ...]
    is_stacked: bool

    @property
    def keys(self) -> list[str]:
        """For each entry, the name of its tensor."""
        return [self._get_key(entry) for entry in range(self.shape[0] if self.is_stacked else 1)]

    @property
    def used_keys(self) -> set[str]:
        """The names of all tensors that belong to the variable."""
        return set(self.keys)

    @property
    def entry_shape(self) -> tuple[int, ...]:
        """The shape of one entry, as it is stored."""
        return self.stored.get_stored_shape(self.shape[self.is_stacked :])

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """The shape of each tensor."""
        row_count, shape = self._get_row_count(), self.entry_shape
        if row_count is None:
            return shape
        return (row_count * shape[0], *shape[1:]) if self.stored.flattened else (row_count, *shape)

    def check(self, is_integer: bool) -> np.dtype:
        """Requires each tensor to exist with its shape, and returns a dtype that holds them all."""
        dtypes = {
            self.checkpoint.check_tensor(key, self.tensor_shape, is_integer)
            for key in dict.fromkeys(self.keys)
        }
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read(self, index: Index) -> np.ndarray:
        """Returns `variable[index]`, and reads only the experts in it."""
        if not self.is_stacked:
            return self.read_entry(0)[index]
        entries = range(self.shape[0])[index[0]]
        return np.stack([self.read_entry(entry)[index[1:]] for entry in entries])

    def read_entry(self, entry: int) -> np.ndarray:
        """Returns one entry, in jmoe's layout."""
        tensor = self.checkpoint.read_tensor(self._get_key(entry), self._get_rows(entry))
        return self.stored.get_view(tensor.reshape(self.entry_shape))

    def write_entry(self, variable: nnx.Variable, entry: int, tensor: np.ndarray) -> None:
        """Copies one entry of `variable` into the whole `tensor` that `keys[entry]` names."""
        value = np.asarray(variable.get_value())  # JAX caches this copy, so it is fetched once.
        value = value[entry] if self.is_stacked else value
        view = self.stored.get_view(tensor[self._get_rows(entry)].reshape(self.entry_shape))
        with np.errstate(over="ignore"):
            view[...] = value
        if view.dtype != value.dtype and (np.isinf(view) & np.isfinite(value)).any():
            raise ValueError(
                f"The new values of {self._get_key(entry)} overflow its dtype, {view.dtype}. "
                "Pass a source that was saved in bfloat16 or float32."
            )

    def _get_key(self, entry: int) -> str:
        return self.stored.key.replace("{expert}", str(entry))

    def _get_row_count(self) -> int | None:
        """The number of entries in each tensor, or None if it is one entry with no extra axis."""
        is_stacked_tensor = self.is_stacked and not self.stored.per_expert
        return self.shape[0] if is_stacked_tensor else self.stored.row_count

    def _get_rows(self, entry: int) -> slice:
        if self._get_row_count() is None:
            return slice(None)
        step = self.entry_shape[0] if self.stored.flattened else 1
        return slice(entry * step, (entry + 1) * step)


class BlockTensors:
    """The tensors of one layer's MoE block. Requires that the layer exists and has one."""

    def __init__(self, checkpoint: Checkpoint, spec: LayerSpec, layer: int):
        self.checkpoint = checkpoint
        self._ignored_pattern = spec.ignored_pattern
        self._candidates = list_candidates(spec)
        prefixes: dict[int, str] = {}
        names: dict[int, set[str]] = collections.defaultdict(set)
        pattern = re.compile(spec.layer_pattern)
        for key in checkpoint.files:
            if match := pattern.match(key):
                prefixes.setdefault(int(match[1]), match[0])
                names[int(match[1])].add(key[match.end() :])
        moe_names = {
            _get_first_key(stored)
            for path, candidates in self._candidates.items()
            for stored in candidates
            if path.startswith(("router.", "experts."))
        }
        moe_layers = sorted(index for index in names if names[index] & moe_names)
        if layer not in moe_layers:
            problem = "has no MoE block: it is dense" if layer in names else "has no tensors"
            raise ValueError(
                f"Layer {layer} of {checkpoint.source} {problem}. Its MoE layers are {moe_layers}."
            )
        self._prefix, self._names = prefixes[layer], names[layer]
        self._dense_names = set(map(get_dense_key, self._names))

    def find_weights(self, moe: MoE) -> dict[str, WeightTensors]:
        """Returns the tensors of each of `moe`'s variables, by path. They are not checked."""
        return {path: self._find_weight(path, v.shape) for path, v in get_weights(moe).items()}

    def check_all_used(self, used_keys: set[str], has_shared: bool) -> None:
        """Requires that the block has no other tensors, since they would change its output."""
        modules = {
            stored.key.partition(".")[0] for group in self._candidates.values() for stored in group
        }
        unused = {
            name
            for name in self._names
            if name.partition(".")[0] in modules and self._prefix + name not in used_keys
        }
        if self._ignored_pattern is not None:
            unused = {name for name in unused if not re.match(self._ignored_pattern, name)}
        if not has_shared:
            unused -= self._list_zero_width_names(unused)
        if unused:
            raise ValueError(
                f"{self.checkpoint.source} has the tensor {self._prefix}{min(unused)}, which the "
                "block that its config.json describes does not use."
            )

    def _list_zero_width_names(self, names: set[str]) -> set[str]:
        """Shared experts of width 0 are saved as empty tensors, and any output gate is kept."""
        empty = {name for name in names if 0 in self.checkpoint.get_shape(self._prefix + name)}
        output_gates = {stored.key for stored in self._candidates["shared.output_gate.kernel"]}
        return empty and empty | output_gates

    def _find_weight(self, path: str, shape: tuple[int, ...]) -> WeightTensors:
        path = path.replace("experts.stack.", "experts.")  # Custom experts use the same names.
        if path not in self._candidates:
            raise ValueError(f"No tensor is named for {path}. Add it to the LayerSpec's tensors.")
        is_stacked = path.startswith(("experts.", "extra_experts."))

        def locate(stored: TensorSpec) -> WeightTensors:
            stored = dataclasses.replace(stored, key=self._prefix + stored.key)
            return WeightTensors(self.checkpoint, stored, shape, is_stacked)

        candidates = self._candidates[path]
        present = [locate(s) for s in candidates if _get_first_key(s) in self._dense_names]
        if not present:  # The nearest name makes the clearest error when it is checked.
            return locate(max(candidates, key=self._count_matching_characters))
        for tensors in present:  # One name may have two layouts.
            key = tensors.keys[0]
            if (
                key in self.checkpoint.files
                and self.checkpoint.get_shape(key) == tensors.tensor_shape
            ):
                return tensors
        return present[0]

    def _count_matching_characters(self, stored: TensorSpec) -> int:
        """The length of the longest prefix of its key with which one of the names starts."""
        key = _get_first_key(stored)
        lengths = range(len(key), -1, -1)
        return next(n for n in lengths if any(name.startswith(key[:n]) for name in self._names))


def list_candidates(spec: LayerSpec) -> dict[str, list[TensorSpec]]:
    """For each variable, the family's names and then the standard ones, without `{block}`."""
    candidates: dict[str, list[TensorSpec]] = collections.defaultdict(list)
    for path, names in merge_names(spec.tensors, STANDARD_NAMES).items():
        for name in names:
            stored = TensorSpec(name) if isinstance(name, str) else name
            keys = dict.fromkeys(stored.key.replace("{block}", module) for module in BLOCK_NAMES)
            candidates[path] += [dataclasses.replace(stored, key=key) for key in keys]
    return dict(candidates)


def _get_first_key(stored: TensorSpec) -> str:
    return stored.key.replace("{expert}", "0")
