"""Identity primitives, which attach a rule for one of JAX's stages to an array."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def make_identity_primitive(
    name: str, lowering_rule: Callable[..., list[Any]] = lambda _, operand: [operand]
) -> Primitive:
    """A primitive that returns its operand, as `lowering_rule` must too. It has no derivative."""
    primitive = Primitive(name)
    primitive.def_impl(lambda operand: operand)
    primitive.def_abstract_eval(lambda operand: operand)
    mlir.register_lowering(primitive, lowering_rule)
    batching.defvectorized(primitive)
    return primitive
