"""Makes a back end's hand-written forward and backward passes a fully transformable function.

`jax.custom_vjp` would rule out forward mode. Here a call and its gradient run on the chosen back
end, and every other transformation follows a reference back end that JAX can differentiate.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jmoe.core.backend import Backends, Implementation
from jmoe.core.primitive import Operation, compute_transpose, is_zero

type MakeReference = Callable[[Implementation], Any]


class TreeOperation:
    """An `Operation` on pytrees that returns a list of leaves.

    Its rules transform `body(make_reference(implementation), ...)`, until they are redefined.
    """

    def __init__(
        self, body: Callable[..., Any], backends: Backends, make_reference: MakeReference
    ) -> None:
        @functools.wraps(body)
        def flat_body(backend: Any, *leaves: Array, tree: Any, **options: Any) -> list[Array]:
            return jax.tree.leaves(body(backend, *tree.unflatten(leaves), **options))

        self._flat_body = flat_body
        self._make_reference = make_reference
        self.operation = Operation(flat_body, backends, multiple_results=True)
        self.operation.define_jvp(self.jvp)
        self.operation.define_transpose(self._transpose)
        self.operation.define_vmap(self.vmap)

    def __call__(self, *operands: Any, **options: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return self.operation(*leaves, tree=tree, **options)

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Any:
        return jax.vmap(self._bind_reference(**options), tuple(axes))(*operands)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
        dense = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(self._bind_reference(**options), tuple(primals), dense)

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, **options: Any) -> Any:
        return compute_transpose(self._bind_reference(**options), list(cotangents), *operands)

    def _bind_reference(self, implementation: Implementation, **options: Any) -> Callable[..., Any]:
        return functools.partial(self._flat_body, self._make_reference(implementation), **options)


class FusedFunction:
    """`function(inputs, indices, config=..., implementation=...)`, which returns one array.

    `inputs` is a pytree of floats, and `indices` a pytree of arrays with no gradient. Each back end
    has these two functions, with residuals that mean the same in all of them:

        run_forward(inputs, indices, config) -> (output, residuals)
        run_backward(d_output, inputs, indices, output, residuals, config) -> d_inputs
    """

    def __init__(self, name: str, backends: Backends, make_reference: MakeReference) -> None:
        def define(suffix: str, function: Callable[..., Any]) -> TreeOperation:
            def body(backend: Any, *operands: Any, precision: str | None, config: Any) -> Any:
                with jax.default_matmul_precision(precision):
                    return function(backend, *operands, config)

            body.__name__ = name + suffix
            return TreeOperation(body, backends, make_reference)

        def compute_tangent(backend: Any, inputs: Any, indices: Any, *rest: Any) -> Array:
            _, tangents, config = rest
            run = functools.partial(backends.xla.run_forward, indices=indices, config=config)
            return jax.jvp(run, (inputs,), (instantiate_tangents(inputs, tangents),))[1][0]

        def compute_gradients(backend: Any, d_output: Array, inputs: Any, *rest: Any) -> Any:
            indices, (output, *saved), config = rest
            run = functools.partial(backends.xla.run_forward, config=config)
            tree = jax.tree.structure(jax.eval_shape(run, inputs, indices)[1])
            residuals = jax.tree.unflatten(tree, saved)
            return backend.run_backward(d_output, inputs, indices, output, residuals, config)

        self.call = define("", lambda backend, *operands: backend.run_forward(*operands)[0])
        self.forward = define("_forward", lambda backend, *operands: backend.run_forward(*operands))
        self.backward = define("_backward", compute_gradients)
        # It is linear in the tangents, and its transpose is `backward`.
        self.tangent = define("_tangent", compute_tangent)
        self.call.operation.define_jvp(self._linearize)
        self.tangent.operation.define_transpose(self._transpose_tangent)

    def __call__(self, inputs: Any, indices: Any, **options: Any) -> Array:
        precision = jax.default_matmul_precision.value
        return self.call(inputs, indices, precision=precision, **options)[0]

    def _linearize(
        self, primals: Sequence[Array], tangents: Sequence[Any], tree: Any, **options: Any
    ) -> Any:
        inputs, indices = tree.unflatten(primals)
        saved = self.forward(inputs, indices, **options)
        nonzero = [None if is_zero(t) else t for t in tangents[: len(jax.tree.leaves(inputs))]]
        return saved[:1], self.tangent(inputs, indices, saved, nonzero, **options)

    def _transpose_tangent(
        self, cotangents: Sequence[Any], *operands: Any, tree: Any, **options: Any
    ) -> list[Array | None]:
        *constants, tangents = tree.unflatten(operands)
        gradients = self.backward(ad.instantiate_zeros(cotangents[0]), *constants, **options)
        return select_cotangents(gradients, tangents, len(operands))


def instantiate_tangents(inputs: Any, tangents: Sequence[Array | None]) -> Any:
    """The tangent of the pytree `inputs`, from one for each leaf. None stands for zeros."""
    leaves, tree = jax.tree.flatten(inputs)
    dense = [
        _make_zero_tangent(p) if t is None else t for p, t in zip(leaves, tangents, strict=True)
    ]
    return jax.tree.unflatten(tree, dense)


def _make_zero_tangent(primal: Array) -> Any:
    is_float = jnp.issubdtype(primal.dtype, jnp.floating)
    return jnp.zeros_like(primal) if is_float else np.zeros(primal.shape, jax.dtypes.float0)


def select_cotangents(
    gradients: Sequence[Array], tangents: Sequence[Any], operand_count: int
) -> list[Array | None]:
    """A transpose rule's result, where the last operands are the `tangents` that are not None."""
    requested = [g for g, tangent in zip(gradients, tangents, strict=True) if tangent is not None]
    return [None] * (operand_count - len(requested)) + requested
