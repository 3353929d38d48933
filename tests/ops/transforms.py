"""JAX's transformations, for functions `f(ids, x, weights, parameters)` that keep x's shape."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def make_loss(f):
    return lambda ids, *floats: jnp.sum(f(ids, *floats) ** 2)


def make_gradient(f):
    return jax.grad(make_loss(f), (1, 2, 3))


def make_jvp(f):
    return lambda ids, *floats: jax.jvp(
        functools.partial(f, ids), floats, jax.tree.map(jnp.cos, floats)
    )


def flatten_outputs(f):
    return lambda *args: jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(f(*args))])


def wrap_in_scan(f):
    def run(ids, x, weights, parameters):
        return lax.scan(lambda x, _: (x + f(ids, x, weights, parameters), None), x, length=2)[0]

    return run


def transpose_twice(f):
    def run(ids, *floats):
        y, pullback = jax.vjp(functools.partial(f, ids), *floats)
        return jax.linear_transpose(pullback, y)(floats)

    return run


def compose_vmap_and_grad(f, axes):
    return lambda *args: (
        make_gradient(jax.vmap(f, axes))(*args),
        jax.vmap(make_gradient(f), axes)(*args),
    )


TRANSFORMS = {
    "jvp": make_jvp,
    "jvp of grad": lambda f: make_jvp(make_gradient(f)),
    "grad of grad": lambda f: make_gradient(flatten_outputs(make_gradient(f))),
    "grad of jvp": lambda f: make_gradient(flatten_outputs(make_jvp(f))),
    "transpose of vjp": transpose_twice,
    "grad of weights alone": lambda f: jax.grad(make_loss(f), 2),
    "grad of checkpoint in scan": lambda f: make_gradient(wrap_in_scan(jax.checkpoint(f))),
    "jacfwd": lambda f: jax.jacfwd(f, (2, 3)),
    "jacrev": lambda f: jax.jacrev(f, (2, 3)),
}
