"""Typed access to the fields of a model's `config.json`."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

_MISSING: Any = object()
# The keys under which a multimodal model nests its language model's config, outermost first.
_NESTED_CONFIG_KEYS = ("thinker_config", "text_config")


class ModelConfig:
    """The language model's part of a `config.json`. Each error names the file and the field.

    A getter takes the alternative names of one field, with dots for nested ones. A field without a
    `default` is required. `null` reads as 0 or False where that is valid, and else as absent.

    Attributes:
        layer: the index of the transformer block that is being loaded.
        path: the file, for errors.
        values: the fields, unchecked.
        model_types: the `model_type` of each nested config, innermost first.
    """

    def __init__(self, values: Mapping[str, Any], path: str, layer: int):
        self.layer = layer
        self.values = values
        self.model_types = [values.get("model_type")]
        self.path, self._prefix = path, ""
        for key in _NESTED_CONFIG_KEYS:
            if (nested := self.values.get(key)) is not None:
                if not isinstance(nested, Mapping):
                    raise self.make_error(key, nested, "an object")
                self.values, self._prefix = nested, f"{self._prefix}{key}."
                self.model_types.insert(0, nested.get("model_type"))

    def get_int(
        self, *names: str, default: int = _MISSING, minimum: int = 1, index: int | None = None
    ) -> int:
        """Returns an integer of at least `minimum`. If the field is a list, its entry `index`."""
        name, value = self._find_field(names, default, 0 if minimum == 0 else _MISSING, index)
        if type(value) is not int or value < minimum:
            raise self.make_error(name, value, f"an integer of at least {minimum}")
        return value

    def get_float(
        self,
        *names: str,
        default: float = _MISSING,
        or_zero: bool = False,
        index: int | None = None,
    ) -> float:
        """Returns a finite number above 0. If the field is a list, its entry `index`."""
        name, value = self._find_field(names, default, 0 if or_zero else _MISSING, index)
        is_number = type(value) in (int, float)
        if not (is_number and (0 < value < math.inf or (or_zero and value == 0))):
            raise self.make_error(
                name, value, f"a number {'of at least' if or_zero else 'above'} 0"
            )
        return float(value)

    def get_bool(self, *names: str, default: bool = _MISSING) -> bool:
        """Returns a boolean."""
        name, value = self._find_field(names, default, False, None)
        if type(value) is not bool:
            raise self.make_error(name, value, "true or false")
        return value

    def get_choice(
        self,
        *names: str,
        options: Collection[Any],
        default: Any = _MISSING,
        index: int | None = None,
    ) -> Any:
        """Returns one of `options`. If the field is a list, its entry `index`."""
        name, value = self._find_field(names, default, _MISSING, index)
        if value not in list(options):
            raise self.make_error(name, value, " or ".join(map(json.dumps, options)))
        return value

    def make_error(self, name: str, value: Any, expected: str) -> ValueError:
        """Returns the error for a field with an invalid value."""
        return ValueError(
            f"{self.path} has {self._prefix}{name}={json.dumps(value)}, but jmoe needs {expected}."
        )

    def _find_field(
        self, names: tuple[str, ...], default: Any, null_value: Any, index: int | None
    ) -> tuple[str, Any]:
        fields = {name: self._get_nested_value(name) for name in names}
        fields = {name: null_value if value is None else value for name, value in fields.items()}
        found = [(name, value) for name, value in fields.items() if value is not _MISSING]
        if not found:
            if default is _MISSING:
                missing = " or ".join(self._prefix + name for name in names)
                raise ValueError(f"{self.path} lacks a value for {missing}.")
            return names[0], default
        (name, value), *others = found
        for other_name, other_value in others:
            if other_value != value:
                raise self.make_error(other_name, other_value, f"it to equal {name}={value}")
        if index is None or not isinstance(value, list):
            return name, value
        if index >= len(value):
            raise self.make_error(name, value, f"an entry at index {index}")
        entry = value[index]
        return f"{name}[{index}]", 0 if entry is None and null_value == 0 else entry

    def _get_nested_value(self, name: str) -> Any:
        value: Any = self.values
        for key in name.split("."):
            value = value.get(key, _MISSING) if isinstance(value, Mapping) else _MISSING
        return value
