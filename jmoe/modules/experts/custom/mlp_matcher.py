"""Matches a custom expert's jaxpr against a plain or gated MLP, which the fused kernels can run."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jmoe.core import compat
from jmoe.modules.experts.custom.jaxpr_interpreter import get_entry_types
from jmoe.ops.mlp.activations import GatedActivation
from jmoe.ops.mlp.api import trace_activation


class MLPMatch(NamedTuple):
    """The arguments with which `expert_mlp` computes the same function as an expert.

    Attributes:
        parameters: for each weight argument, such as `"up"`, its index among the state's leaves.
        dtype: the dtype of the matmuls.
    """

    parameters: dict[str, int]
    activation: Callable[..., Array]
    dtype: jnp.dtype

    @classmethod
    def trace(cls, function: Callable[..., Array], per_expert: Any, *per_row: Any) -> Self | None:
        """Traces `function` on one entry of each pytree. The first of `per_row` is the tokens."""
        entries = get_entry_types((per_expert, *per_row))
        unvarying = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), entries)
        # A jaxpr is valid only for its varying axes, and inside a kernel there are none.
        types = {frozenset[str](): unvarying, compat.get_varying_axes(per_row[0]): entries}
        jaxprs = {axes: jax.make_jaxpr(function)(*inputs) for axes, inputs in types.items()}
        num_weights = len(jax.tree.leaves(per_expert))
        parts = {axes: _Matcher(jaxpr, num_weights).match_mlp() for axes, jaxpr in jaxprs.items()}
        if not all(parts.values()):
            return None
        activation = _MatchedActivation({axes: part for axes, part in parts.items() if part})
        ups, _, down = activation.parts[frozenset()]
        if trace_activation(activation, len(ups), (1, down.input.aval.size)) is None:
            return None
        names = ("gate", "up", "down")[-1 - len(ups) :]
        linears = dict(zip(names, (*ups.values(), down), strict=True))
        parameters = {name: linear.kernel for name, linear in linears.items()}
        parameters |= {f"{n}_bias": x.bias for n, x in linears.items() if x.bias is not None}
        gated = len(ups) == 2
        return cls(parameters, activation if gated else activation.__call__, down.input.aval.dtype)


class _Linear(NamedTuple):
    """`input @ kernel + bias`, all in one dtype. `kernel` and `bias` are weight indices."""

    input: Any
    kernel: int
    bias: int | None = None


class _MLPParts(NamedTuple):
    """The up projections, keyed by their output variable, the activation and the last layer."""

    ups: dict[Any, _Linear]
    activation: core.Jaxpr
    down: _Linear


class _Matcher:
    """Matches patterns in a jaxpr by following each variable to the equation that defines it."""

    def __init__(self, jaxpr: core.Jaxpr, num_weights: int):
        self._jaxpr, self._token = jaxpr, jaxpr.invars[num_weights]
        self._weight_indices = {id(x): i for i, x in enumerate(jaxpr.invars[:num_weights])}
        self._definitions = {id(x): equation for equation in jaxpr.eqns for x in equation.outvars}

    def match_mlp(self) -> _MLPParts | None:
        """Returns the parts of the MLP, or None if the jaxpr is not one."""
        down = self._match_linear(self._jaxpr.outvars[0])
        if down is None or self._jaxpr.effects:
            return None
        live_vars, ups, equations = {down.input}, {}, []
        for equation in reversed(self._jaxpr.eqns):
            if live_vars.isdisjoint(equation.outvars):
                continue
            live_vars.difference_update(equation.outvars)
            linear = self._match_linear(equation.outvars[0])
            if linear and self._skip_cast(linear.input) is self._token:
                ups[equation.outvars[0]] = linear
            else:
                equations.append(equation)
                live_vars.update(x for x in equation.invars if not isinstance(x, core.Literal))
        if live_vars or len(ups) not in (1, 2) or any(up.aval != down.input.aval for up in ups):
            return None
        ups = dict(reversed(ups.items()))
        activation = self._jaxpr.replace(
            constvars=[], invars=[*ups], outvars=[down.input], eqns=equations[::-1]
        )
        return _MLPParts(ups, activation, down)

    def _match_linear(self, value: Any) -> _Linear | None:
        if not (add := self._match_primitive("add", value)):
            return self._match_matmul(value)
        product, bias = add.invars
        linear, index = self._match_matmul(product), self._get_weight_index(bias)
        if linear is None or index is None or bias.aval != product.aval:
            return None
        return linear._replace(bias=index)

    def _match_matmul(self, value: Any) -> _Linear | None:
        if not (dot := self._match_primitive("dot_general", value)):
            return None
        x, kernel = dot.invars
        is_plain = (
            (x.aval.ndim, kernel.aval.ndim) == (1, 2)
            and dot.params["dimension_numbers"] == (((0,), (0,)), ((), ()))
            and isinstance(dot.params["precision"], tuple | None)
            and x.aval.dtype == kernel.aval.dtype == value.aval.dtype
            and not isinstance(x, core.Literal)
        )
        index = self._get_weight_index(kernel)
        return _Linear(x, index) if is_plain and index is not None else None

    def _get_weight_index(self, value: Any) -> int | None:
        return self._weight_indices.get(id(self._skip_cast(value)))

    def _skip_cast(self, value: Any) -> Any:
        """Skips one cast between floats. Two consecutive casts may be an intended rounding."""
        cast = self._match_primitive("convert_element_type", value)
        is_float = cast and jnp.issubdtype(cast.invars[0].aval.dtype, jnp.floating)
        return cast.invars[0] if is_float else value

    def _match_primitive(self, name: str, value: Any) -> Any:
        equation = self._definitions.get(id(value))
        return equation if equation and equation.primitive.name == name else None


@dataclasses.dataclass(frozen=True, eq=False)
class _MatchedActivation(GatedActivation):
    """The expert's equations from its one or two up projections to its hidden units."""

    parts: dict[frozenset[str], _MLPParts]  # by the mesh axes along which the projections vary

    def __call__(self, *ups: Array) -> Array:  # type: ignore[override]
        parts = self.parts[compat.get_varying_axes(ups[0])]
        [width], dtype = parts.down.input.aval.shape, parts.down.input.aval.dtype
        inputs = (up[:, :width].astype(dtype) for up in ups)
        [hidden] = jax.vmap(core.jaxpr_as_fun(parts.activation))(*inputs)
        if padding := ups[0].shape[1] - width:  # The fused MLP pads its widths.
            hidden = jnp.pad(hidden, [(0, 0), (0, padding)])
        return hidden.astype(ups[0].dtype)
