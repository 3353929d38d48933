"""Module specs: deferred NNX constructor calls, which a Linen module runs at each call."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from jmoe.core import qwix_hooks
from jmoe.linen.boxes import convert_box, convert_initializer, is_box
from jmoe.modules import SequenceExperts, Slots
from jmoe.modules.experts.base import reject_sequence_args


@dataclasses.dataclass(frozen=True)
class CallInfo:
    """What a Linen expert, which takes its sizes from its inputs, must know of the layer's call.

    Attributes:
        per_token: one token and its `token_args`, as zeros.
        per_sequence: one sequence's `sequence_args`, as zeros.
        expert_args: the call's.
        has_dropout: whether the call has a `"dropout"` key.
    """

    per_token: tuple[jax.Array, dict[str, Any]]
    per_sequence: dict[str, Any]
    expert_args: dict[str, Any]
    has_dropout: bool


@dataclasses.dataclass(frozen=True)
class Part:
    """A router, a set of experts or one of their parts, as `jmoe.linen.Router` and the rest return.

    Attributes:
        module_type: the NNX class.
        arguments: its constructor's arguments by name, which may be parts themselves.
    """

    module_type: type[nnx.Module]
    arguments: tuple[tuple[str, Any], ...]

    def build(self, rngs: nnx.Rngs, call: Callable[[], CallInfo]) -> Any:
        """Makes the NNX module."""

        def convert_argument(name: str, value: Any) -> Any:
            if isinstance(value, Part):
                return value.build(rngs, call)
            if name == "make_expert" and isinstance(value, nn.Module):
                takes_rows = self.module_type is SequenceExperts
                return functools.partial(_LinenExpert, value, call(), takes_rows)
            if isinstance(value, nn.Module):
                raise TypeError(
                    f"{name}= cannot be a Linen module, whose parameters would have no owner. Pass "
                    "a plain function, or a part such as jmoe.linen.LinearGate(...)."
                )
            if name != "make_expert":
                reject_nnx_module(name, value)
            return convert_initializer(value) if name.endswith("_init") and value else value

        arguments = {name: convert_argument(name, value) for name, value in self.arguments}
        parameters = inspect.signature(self.module_type.__init__).parameters.values()
        if any(p.name == "rngs" or p.kind is p.VAR_KEYWORD for p in parameters):
            arguments["rngs"] = rngs
        return self.module_type(**arguments)


def make_part_factory(module_type: type[nnx.Module]) -> Callable[..., Part]:
    """Returns a function that takes an NNX module's arguments, but `rngs`, and returns a `Part`.

    It makes a gate or a `Router` subclass of your own usable in Linen.
    """
    name, signature = module_type.__name__, inspect.signature(module_type.__init__)
    parameters = [p for p in signature.parameters.values() if p.name not in ("self", "rngs")]
    signature = inspect.Signature(parameters)
    if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters):
        raise TypeError(f"{name}.__init__ must accept each argument by name, so omit *args and /.")

    def make_part(*args: Any, **kwargs: Any) -> Part:
        try:
            positional = signature.bind_partial(*args).arguments
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"jmoe.linen.{name} takes the arguments of jmoe.{name}, but rngs: {error}."
            ) from None
        arguments = positional | kwargs
        # In the signature's order, so that the order of keywords changes no nested part's RNG keys.
        names = [key for key in signature.parameters if key in arguments]
        return Part(module_type, tuple((dict.fromkeys(names) | arguments).items()))

    make_part.__name__ = make_part.__qualname__ = name
    make_part.__doc__ = f"Describes a `jmoe.{name}`, with the same arguments but `rngs`."
    make_part.__signature__ = signature  # type: ignore[attr-defined]
    return make_part


def reject_nnx_module(name: str, value: object) -> None:
    """A constructed NNX module would ignore `init`'s key, and lose any change to its state."""
    if isinstance(value, nnx.Module):
        raise TypeError(
            f"{name}= got the NNX module {type(value).__name__}, which Linen cannot initialize. "
            "Pass a part from jmoe.linen, which takes no rngs."
        )


@qwix_hooks.disable_interception
def _init_without_mesh(module: nn.Module, key: jax.Array, args: Any, kwargs: Any) -> Any:
    """`module.init` on zeros, with no mesh: Linen would constrain shardings along manual axes."""

    def make_zeros(leaf: Any) -> Any:
        return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        args, kwargs = jax.tree.map(make_zeros, (args, kwargs))
        return module.init(key, *args, **kwargs)


class _LinenExpert(nnx.Module):
    """Holds a Linen module's parameters under their own names, so that it can be stacked."""

    def __init__(self, module: nn.Module, call: CallInfo, takes_rows: bool, rngs: nnx.Rngs):
        module = module.clone(parent=None, name=None)
        self._apply = module.apply
        self._stream = rngs["dropout"].fork() if call.has_dropout else None
        (token, token_args), slots = call.per_token, []
        if takes_rows:
            token, token_args = jax.tree.map(
                lambda leaf: jnp.zeros((1, *leaf.shape), leaf.dtype), (token, token_args)
            )
            slots = [Slots(jnp.zeros(1, int), jnp.zeros(1, int), jnp.ones(1, bool))]
        else:
            reject_sequence_args(call.per_sequence)
        kwargs = call.expert_args | token_args | call.per_sequence
        variables = _init_without_mesh(module, rngs.params(), (token, *slots), kwargs)
        if others := sorted(variables.keys() - {"params"}):
            raise ValueError(
                f"An expert has the collection {others[0]!r}, but many copies of it run at once, "
                "so it may have only params. Use LayerNorm for BatchNorm."
            )
        for name, tree in variables.get("params", {}).items():
            params = jax.tree.map(lambda leaf: nnx.Param(convert_box(leaf)), tree, is_leaf=is_box)
            setattr(self, name, nnx.data(params))

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        params = nnx.to_pure_dict(nnx.state(self, nnx.Param))
        keys = {} if self._stream is None else {"dropout": self._stream()}
        with nn.logical_axis_rules(()):  # They would constrain axes that are manual here.
            return self._apply({"params": params}, *args, **kwargs, rngs=keys)  # type: ignore[return-value]
