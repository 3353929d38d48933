"""Loads and writes other libraries' weights. Optional packages are imported only when needed."""

from jmoe.interop.config import ModelConfig
from jmoe.interop.families.registry import register_family
from jmoe.interop.huggingface import from_huggingface, to_huggingface
from jmoe.interop.layer_spec import LayerSpec
from jmoe.interop.peft.reading import load_peft
from jmoe.interop.peft.writing import to_peft
from jmoe.interop.tensor_names import TensorSpec
from jmoe.interop.tutel import load_tutel
from jmoe.interop.upcycling import upcycle

__all__ = [
    "LayerSpec",
    "ModelConfig",
    "TensorSpec",
    "from_huggingface",
    "load_peft",
    "load_tutel",
    "register_family",
    "to_huggingface",
    "to_peft",
    "upcycle",
]
