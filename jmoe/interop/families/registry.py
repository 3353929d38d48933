"""Maps a `model_type` to its family, built in or registered by the user."""

from jmoe.core import validation
from jmoe.interop.config import ModelConfig
from jmoe.interop.families.table import FAMILIES, UNSUPPORTED_FAMILIES, Family
from jmoe.interop.layer_spec import LayerSpec

_families: dict[str, Family] = dict(FAMILIES)


def register_family(model_type: str, family: Family | str) -> None:
    """Makes `from_huggingface` and `to_huggingface` accept a `model_type`, or redefines one.

    Args:
        model_type: as in `config.json`.
        family: a function from a `ModelConfig` to a `LayerSpec`, or a known `model_type` whose
            block computes the same from the same config fields.

    Example:
        >>> def describe_layer(config):
        ...     scale = config.get_float("router_scale", default=1.0)
        ...     return jmoe.interop.LayerSpec.from_config(config, score="sigmoid", scale=scale)
        >>> jmoe.interop.register_family("my_moe", describe_layer)
    """
    if not isinstance(model_type, str):
        raise TypeError(f"model_type must be a string, got {model_type!r}.")
    if isinstance(family, str):
        validation.check_option("family", family, _families)
        family = _families[family]
    validation.check_callable("family", family, "lambda config: LayerSpec.from_config(config)")
    _families[model_type] = family


def describe_layer(config: ModelConfig) -> LayerSpec:
    """Returns the MoE block of `config.layer`."""
    model_types = [name for name in config.model_types if isinstance(name, str)]
    # A user's family precedes a built-in one, also if it is registered for an outer config.
    for model_type in sorted(model_types, key=_is_built_in):
        if model_type in _families:
            spec = _families[model_type](config)
            if not isinstance(spec, LayerSpec):
                raise TypeError(
                    f"The family of {model_type!r} must return a jmoe.interop.LayerSpec, "
                    f"got {spec!r}."
                )
            _check_top_k(spec, config)
            return spec
    if not model_types:
        raise config.make_error("model_type", config.model_types[0], "a string")
    if reason := UNSUPPORTED_FAMILIES.get(model_types[-1]):
        raise ValueError(f"jmoe does not load model_type {model_types[-1]!r}: {reason}.")
    raise ValueError(
        f"Unknown model_type {model_types[0]!r} in {config.path}. Describe it with "
        f"jmoe.interop.register_family. jmoe loads {', '.join(sorted(_families))}."
    )


def _is_built_in(model_type: str) -> bool:
    return _families.get(model_type) is FAMILIES.get(model_type)


def _check_top_k(spec: LayerSpec, config: ModelConfig) -> None:
    num_experts = spec.num_experts + spec.num_extra_experts
    if spec.groups is not None:
        num_experts = num_experts // spec.groups.num_groups * spec.groups.keep
    if spec.top_k > num_experts:
        raise ValueError(
            f"{config.path} is inconsistent: top_k={spec.top_k} (num_experts_per_tok) exceeds the "
            f"{num_experts} experts that a token can choose from."
        )
