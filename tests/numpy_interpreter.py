"""Evaluates a traced function with NumPy, so that the oracle's formulas need no compilation."""

import functools

import jax
import numpy as np
import scipy.special
from jax.extend import core


def evaluate_function(function, *args):
    """`function(*args)` as NumPy arrays. Every argument is traced, as under `jax.jit`."""
    jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    if jaxpr.effects:  # It creates a `jax.Ref`, which is not an array.
        return jax.device_get(jax.jit(function)(*args))
    with np.errstate(all="ignore"):
        outputs = evaluate_jaxpr(jaxpr, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def evaluate_jaxpr(jaxpr, *args):
    values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
    values.update(zip(jaxpr.jaxpr.invars, args, strict=True))

    def read_value(atom):
        value = atom.val if isinstance(atom, core.Literal) else values[atom]
        is_key = jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key)
        return value if is_key else np.asarray(value, atom.aval.dtype)

    for equation in jaxpr.eqns:
        results = evaluate_equation(equation, list(map(read_value, equation.invars)))
        results = results if equation.primitive.multiple_results else [results]
        for variable, result in zip(equation.outvars, results, strict=True):
            assert np.shape(result) == variable.aval.shape, equation
            values[variable] = result
    return list(map(read_value, jaxpr.jaxpr.outvars))


def evaluate_equation(equation, operands):
    """XLA runs each primitive that has no rule here."""
    primitive, params = equation.primitive, equation.params
    if primitive.name in ELEMENTWISE_RULES:
        return ELEMENTWISE_RULES[primitive.name](*operands)
    if primitive.name in RULES:
        return RULES[primitive.name](*operands, **params)
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def dot_general(lhs, rhs, *, dimension_numbers, preferred_element_type, **_):
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    dtype = preferred_element_type or np.result_type(lhs, rhs)
    batch_shape = [lhs.shape[axis] for axis in lhs_batch]

    def to_matrices(x, batch, contracted):
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
        sizes = [
            np.prod([x.shape[a] for a in axes], dtype=int) for axes in (batch, free, contracted)
        ]
        matrices = x.transpose(*batch, *free, *contracted).reshape(sizes).astype(dtype)
        return matrices, [x.shape[axis] for axis in free]

    a, m_shape = to_matrices(lhs, lhs_batch, lhs_contracted)
    b, n_shape = to_matrices(rhs, rhs_batch, rhs_contracted)
    return (a @ b.mT).reshape([*batch_shape, *m_shape, *n_shape])


def divide(a, b):
    """Integer division rounds toward zero."""
    return a / b if jax.dtypes.issubdtype(a.dtype, np.inexact) else (a - np.fmod(a, b)) // b


def pad(x, fill, *, padding_config):
    """Negative padding crops."""
    for axis, (low, high, interior) in enumerate(padding_config):
        indices = low + (interior + 1) * np.arange(x.shape[axis])
        size = low + high + x.shape[axis] + interior * max(x.shape[axis] - 1, 0)
        in_bounds, source = (indices >= 0) & (indices < size), np.moveaxis(x, axis, 0)
        padded = np.full((size, *source.shape[1:]), fill)
        padded[indices[in_bounds]] = source[in_bounds]
        x = np.moveaxis(padded, 0, axis)
    return x


def call_jaxpr(*operands, jaxpr=None, call_jaxpr=None, **_):
    return evaluate_jaxpr(call_jaxpr if jaxpr is None else jaxpr, *operands)


def reduce_axes(ufunc, x, *, axes, **_):
    return ufunc.reduce(x, axis=tuple(axes))


ELEMENTWISE_RULES = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda index, *cases: np.choose(index.astype(int), cases),
    "stop_gradient": lambda x: x,
}
RULES = {
    "broadcast_in_dim": broadcast_in_dim,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "custom_jvp_call": call_jaxpr,
    "dot_general": dot_general,
    "integer_pow": lambda x, *, y: x**y,
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "jit": call_jaxpr,
    "pad": pad,
    "reduce_max": functools.partial(reduce_axes, np.maximum),
    "reduce_or": functools.partial(reduce_axes, np.logical_or),
    "reduce_sum": functools.partial(reduce_axes, np.add),
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
