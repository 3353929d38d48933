"""Turns a call to a back end into a JAX primitive.

JAX's transformations then see one opaque operation, and never look inside a kernel. Its rules for
gradients and `vmap` are written once, and the back end is chosen afterwards, at lowering.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmoe.core import compat
from jmoe.core.backend import Backends, Implementation, check_implementation
from jmoe.core.precompile import precompile_kernels

Rule = Callable[..., Any]


class Operation:
    """A primitive that runs `body(backend, *operands, **options)`.

    Call it with arrays by position, the main one first, and static options by keyword.
    """

    def __init__(self, body: Rule, backends: Backends, *, multiple_results: bool = False):
        self._body = body
        self._backends = backends
        # One jitted function for shape inference and lowering, so each signature is traced once.
        self._jit_fallback = functools.cache(
            lambda **options: jax.jit(functools.partial(body, backends.xla, **options), inline=True)
        )
        self._primitive = core.Primitive(f"jmoe_{body.__name__}")
        self._primitive.multiple_results = multiple_results
        self._primitive.def_impl(self._run_eagerly)
        self._primitive.def_effectful_abstract_eval(self._get_result_types)
        mlir.register_lowering(self._primitive, self._lower)

    def __call__(self, *operands: jax.Array, implementation: Implementation, **options: Any) -> Any:
        check_implementation(implementation)
        return self._primitive.bind(
            *cast_to_varying(operands), implementation=implementation, **options
        )

    def matches(self, equation: core.JaxprEqn) -> bool:
        """Whether `equation` is a call of this operation."""
        return equation.primitive is self._primitive

    def define_transposes(self, *transposes: Rule | None) -> None:
        """Declares the operation linear in each operand separately, which fixes all derivatives.

        Args:
            *transposes: For each operand, `rule(cotangent, *operands, **options)`, which returns
                its cotangent and must not read it; or None for an integer operand.
        """

        def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **options: Any) -> Any:
            return self(*primals, **options), self.apply_product_rule(primals, tangents, **options)

        def transpose(cotangent: Any, *operands: Any, **options: Any) -> list[Any]:
            return [
                rule(cotangent, *operands, **options)
                if rule and ad.is_undefined_primal(operand) and not is_zero(cotangent)
                else None
                for rule, operand in zip(transposes, operands, strict=False)
            ]

        self.define_jvp(jvp)
        self.define_transpose(transpose)

    def apply_product_rule(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any], **options: Any
    ) -> jax.Array:
        """The tangent of a multilinear operation: a term for each operand that has a tangent."""
        terms = [
            self(*primals[:i], tangent, *primals[i + 1 :], **options)
            for i, tangent in enumerate(tangents)
            if not is_zero(tangent)
        ]
        return functools.reduce(lax.add, terms)

    def define_jvp(self, rule: Rule) -> Rule:
        """Sets `rule(primals, tangents, **options) -> (result, tangent)`."""
        ad.primitive_jvps[self._primitive] = rule
        return rule

    def define_transpose(self, rule: Rule) -> Rule:
        """Sets `rule(cotangent, *operands, **options) -> a cotangent or None for each operand`."""
        ad.primitive_transposes[self._primitive] = rule
        return rule

    def define_vmap(self, rule: Rule) -> Rule:
        """Sets `rule(operands, axes, **options) -> result`, whose batch axis comes first."""

        def batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **options: Any) -> Any:
            result = rule(operands, axes, **options)
            return result, jax.tree.map(lambda _: 0, result)

        batching.primitive_batchers[self._primitive] = batch
        return rule

    def define_token_vmap(self, token_operand_count: int) -> None:
        """Declares that the first operands and the results are `[..., n]`, with independent rows.

        A batch of the other operands runs in XLA.
        """

        @self.define_vmap
        def _(operands: Sequence[jax.Array], axes: Sequence[int | None], **options: Any) -> Any:
            count = token_operand_count
            if all(axis is None for axis in axes[count:]):
                tokens = move_batch_to_front(operands[:count], axes[:count])
                return self(*tokens, *operands[count:], **options)
            del options["implementation"]
            return jax.vmap(self._jit_fallback(**options), tuple(axes))(*operands)

    def _run_eagerly(self, *operands: jax.Array, **options: Any) -> Any:
        with jax.disable_jit(False):
            return _jit_primitive(self._primitive, **options)(*operands)

    def _get_result_types(
        self, *operands: Any, implementation: Implementation, **options: Any
    ) -> tuple[Any, core.Effects]:
        _check_not_sharded(operands)
        shapes = self._jit_fallback(**options).eval_shape(*map(_remove_mesh, operands))

        # Results vary over the same mesh axes as the operands.
        def make_result_type(result: jax.ShapeDtypeStruct) -> Any:
            sharding = operands[0].sharding.update(spec=jax.P())
            return operands[0].update(
                shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
            )

        effects = compat.get_pallas_effects() if implementation == "pallas" else core.no_effects
        return jax.tree.map(make_result_type, shapes), effects

    def _lower(
        self,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        implementation: Implementation,
        **options: Any,
    ) -> Any:
        types = [_remove_mesh(operand) for operand in ctx.avals_in]
        backend = self._backends.choose(implementation, types[0], ctx)
        if any(array.size == 0 for array in (*types, *ctx.avals_out)):
            backend = self._backends.xla  # There is nothing for a kernel to do.
        if backend is self._backends.xla:
            body: Rule = self._jit_fallback(**options)
        else:
            body = functools.partial(self._body, backend, **options)
        lower = mlir.lower_fun(body, self._primitive.multiple_results)
        plain_ctx = ctx.replace(avals_in=types)
        # In a kernel, a Python number must not become 64 bits wide.
        with jax.enable_x64(jax.enable_x64.value and not self._backends.is_pallas(backend)):
            results = lower(plain_ctx, *operands)
        if self._backends.is_pallas(backend):
            precompile_kernels(ctx.module_context)
        ctx.set_tokens_out(plain_ctx.tokens_out)  # They order the interpreter's callbacks.
        return results


def operation(backends: Backends, *, multiple_results: bool = False) -> Callable[[Rule], Operation]:
    """A decorator that makes an `Operation` from its body."""
    return lambda body: Operation(body, backends, multiple_results=multiple_results)


def is_zero(tangent: Any) -> bool:
    """Whether a tangent or cotangent is JAX's symbolic zero."""
    return isinstance(tangent, ad.Zero)


def move_batch_to_front(
    operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> list[jax.Array]:
    """Gives each operand of a `vmap` rule a leading batch axis, repeating those with none."""
    operand_axes = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in operand_axes if axis is not None)
    return [batching.bdim_at_front(x, axis, size) for x, axis in operand_axes]


def merge_batch(x: jax.Array) -> jax.Array:
    """`[B, N, ...]` to `[B * N, ...]`."""
    return lax.collapse(x, 0, 2)


def compute_jvp(
    function: Rule, primals: Sequence[jax.Array], tangents: Sequence[Any], **options: Any
) -> Any:
    """A `jvp` rule for an operation that `function` implements with other operations."""
    indices = [i for i, tangent in enumerate(tangents) if not is_zero(tangent)]
    partial = _bind_other_operands(function, primals, indices, **options)
    return jax.jvp(partial, [primals[i] for i in indices], [tangents[i] for i in indices])


def compute_transpose(function: Rule, cotangent: Any, *operands: Any, **options: Any) -> list[Any]:
    """A transpose rule for an operation that `function` implements with other operations."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    partial = _bind_other_operands(function, operands, linear, **options)
    _, pullback = jax.vjp(partial, *(ad.zeros_like_aval(operands[i].aval) for i in linear))
    results = pullback(jax.tree.map(ad.instantiate_zeros, cotangent, is_leaf=is_zero))
    cotangents = dict(zip(linear, results, strict=True))
    return [cotangents.get(i) for i in range(len(operands))]


def _bind_other_operands(
    function: Rule, operands: Sequence[Any], positions: Sequence[int], **options: Any
) -> Rule:
    """`function` as a function of only the operands at `positions`."""

    def partial(*values: jax.Array) -> Any:
        overrides = dict(zip(positions, values, strict=True))
        return function(*(overrides.get(i, x) for i, x in enumerate(operands)), **options)

    return partial


@functools.cache
def _jit_primitive(primitive: core.Primitive, **options: Any) -> Rule:
    return jax.jit(functools.partial(primitive.bind, **options))


def _remove_mesh(array: Any) -> jax.core.ShapedArray:
    """Removes the mesh from an array type, so that back ends need not know about `shard_map`."""
    return jax.core.ShapedArray(array.shape, array.dtype)


def cast_to_varying[Tree](tree: Tree, axes: Iterable[str] = ()) -> Tree:
    """In a `shard_map`, marks all arrays as varying along `axes` and along any that one varies on.

    The transpose of the cast is an all-reduce of the gradient.
    """
    varying = frozenset(axes).union(*map(compat.get_varying_axes, jax.tree.leaves(tree)))

    def cast_leaf(leaf: jax.Array) -> jax.Array:
        missing = varying - compat.get_varying_axes(leaf)
        names = tuple(n for n in jax.sharding.get_abstract_mesh().axis_names if n in missing)
        return lax.pcast(leaf, names, to="varying") if names else leaf

    return jax.tree.map(cast_leaf, tree)


def _check_not_sharded(operands: Sequence[Any]) -> None:
    for operand in operands:
        if any(axes is not None for axes in operand.sharding.spec):
            raise ValueError(
                f"jmoe's functions work on one device's rows, but got {operand}, which is sharded "
                "over Explicit mesh axes. Call them inside jax.shard_map."
            )
