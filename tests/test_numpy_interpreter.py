"""The oracle's NumPy interpreter agrees with XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests import numpy_interpreter
from tests.ops.helpers import list_primitives


def apply_every_rule(x):
    positive, integers = abs(x) + 1, (x * 9).astype(jnp.int32)
    unary = lax.neg, lax.sign, lax.square, lax.exp, lax.sin, lax.cos, lax.tanh, lax.logistic
    binary = lax.sub, lax.div, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
    return (
        [function(x) for function in (*unary, lax.erf, lax.erfc, lax.stop_gradient, jax.nn.relu)],
        [function(positive) for function in (lax.sqrt, lax.rsqrt, lax.log, lax.log1p)],
        [function(x, positive[::-1] - 2) for function in binary],
        (lax.div(integers, jnp.int32(4)), integers & 6 | ~integers, x**3),
        (x.max(1), x.sum((0, 2)), (x > 1).any(0), jnp.where(x > 0, x, 7)),
        (x.reshape(6, 4), lax.reshape(x, (4, 6), (2, 0, 1)), x.transpose(1, 2, 0)),
        (x[:1].squeeze(0), lax.slice(x, (0, 1, 1), (2, 3, 4), (1, 1, 2)), jnp.split(x, [1, 3], 2)),
        (lax.concatenate([x, positive], 1), lax.broadcasted_iota(jnp.int32, (2, 3), 1)),
        lax.pad(x, jnp.float32(5), [(1, 0, 0), (-1, 2, 1), (0, -2, 2)]),
        lax.dot_general(x, x.transpose(2, 0, 1)[:, :, :2], (((2,), (0,)), ((0,), (1,)))),
        jax.grad(lambda x: (x * x).sum())(x),
    )


def test_every_rule_matches_xla():
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    rules = numpy_interpreter.ELEMENTWISE_RULES | numpy_interpreter.RULES
    assert not rules.keys() - set(list_primitives(apply_every_rule, x))
    actual = numpy_interpreter.evaluate_function(apply_every_rule, x)
    expected = jax.device_get(jax.jit(apply_every_rule)(x))
    for result, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(result, reference, 1e-5, 1e-6, strict=True)
