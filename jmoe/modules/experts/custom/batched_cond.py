"""A `lax.cond` that `vmap` can batch without broadcasting its weights.

With a batched index, JAX's rule runs every branch and gives each batch entry a copy of every
operand, to keep an untaken branch's NaN out of the gradients. This rule gives that branch the
inputs of an entry that takes it instead, so unbatched operands stay unbatched.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core.primitives import cond_p
from jax.interpreters import ad, batching, mlir

from jmoe.core import compat
from jmoe.core.primitive import compute_jvp
from jmoe.modules.experts.custom.gradient_masking import mask_gradient, replace_inactive


def replace_conds(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Gives each `lax.cond` and `lax.switch` in `jaxpr` this module's batching rule."""

    def replace(equation: core.JaxprEqn) -> core.JaxprEqn:
        equation = compat.map_subjaxprs(replace_conds, equation)
        # JAX's rule refuses the effects that an untaken branch must not have.
        if equation.primitive is not cond_p or equation.effects:
            return equation
        is_static = "branches_platforms" in equation.params
        return equation if is_static else equation.replace(primitive=_cond_p)

    equations = list(map(replace, jaxpr.eqns))
    # An unchanged jaxpr keeps its identity, which is the key of JAX's compilation caches.
    return jaxpr if equations == list(jaxpr.eqns) else jaxpr.replace(eqns=equations)


def _batch_cond(
    arguments: Sequence[Array], axes: Sequence[int | None], branches: Sequence[core.Jaxpr]
) -> tuple[list[Array], list[int]]:
    index, *operands = arguments
    if axes[0] is None:
        results = jax.vmap(functools.partial(cond_p.bind, branches=branches), axes)(*arguments)
        return results, [0] * len(results)

    def run_branch(branch: core.Jaxpr, is_taken: Array) -> list[Array]:
        inputs = [
            mask_gradient(is_taken.any(), x)
            if axis is None
            else replace_inactive(is_taken, jnp.moveaxis(x, axis, 0))
            for x, axis in zip(operands, axes[1:], strict=True)
        ]
        in_axes = [None if axis is None else 0 for axis in axes[1:]]
        return jax.vmap(core.jaxpr_as_fun(branch), in_axes, axis_size=len(index))(*inputs)

    outputs = [run_branch(branch, index == i) for i, branch in enumerate(branches)]
    results = [jax.vmap(lax.select_n)(index, *cases) for cases in zip(*outputs, strict=True)]
    return results, [0] * len(results)


# Wherever no operand is batched, it falls back to `lax.cond`.
_cond_p = core.Primitive("batchable_cond")
_cond_p.multiple_results = True
_cond_p.def_impl(cond_p.bind)
_cond_p.def_effectful_abstract_eval(cond_p.abstract_eval)
mlir.register_lowering(_cond_p, mlir.lower_fun(cond_p.bind, multiple_results=True))
ad.primitive_jvps[_cond_p] = functools.partial(compute_jvp, cond_p.bind)
batching.primitive_batchers[_cond_p] = _batch_cond
