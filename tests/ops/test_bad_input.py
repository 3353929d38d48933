"""Each error names the invalid argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe

IDS, WEIGHTS, X = np.zeros((5, 2), int), np.ones((5, 2)), np.ones((5, 4))
KERNELS, SIZES = np.ones((3, 4, 4)), np.array([1, 2, 2])


def make_routing():
    return jmoe.route(IDS, WEIGHTS, 3, capacity=6)


def make_permutation():
    return jmoe.Permutation.from_indices(IDS, 3)


def run_mlp(x=X, ids=IDS, weights=WEIGHTS, **params):
    return jmoe.expert_mlp(x, ids, weights, **{"up": KERNELS, "down": KERNELS} | params)


def make_oversized_array(*trailing):
    return jnp.zeros((2**31, *trailing))


def permute_oversized_batch():
    orders = jax.vmap(lambda _: jmoe.Permutation.from_indices(IDS, 3, 2**29))(jnp.arange(4))
    return jmoe.permute(jnp.ones((4, 5)), orders)


VALUE_ERRORS = {
    r"x must have shape \[5, \.\.\.\]": lambda: jmoe.encode(X[:4], make_routing()),
    r"x\['scale'\] must have shape": lambda: jmoe.permute({"scale": 1.0}, make_permutation()),
    r"buffer must have shape \[3, 6, ": lambda: jmoe.decode(np.ones((6, 3)), make_routing()),
    r"rows must have shape \[10, ": lambda: jmoe.unpermute(X, make_permutation()),
    r"weights must have shape \(5, 2\), like the": lambda: jmoe.permute(X, make_permutation(), X),
    "x has values outside the range of int32": lambda: jmoe.permute(
        IDS + 2**32, make_permutation()
    ),
    "implementation must be": lambda: jmoe.permute(X, make_permutation(), implementation="cuda"),
    r"sizes must have shape \[S\]": lambda: jmoe.sort_chunks(X, SIZES[None], [0, 1, 2]),
    "chunk_order must have shape": lambda: jmoe.sort_chunks(X, SIZES, [0, 1]),
    "chunk_order must name each": lambda: jmoe.sort_chunks(X, SIZES, [0, 1, 1]),
    r"rows\[1\] must have shape": lambda: jmoe.sort_chunks((X, X[:4]), SIZES, [0, 1, 2]),
    "rows must .* got a scalar": lambda: jmoe.sort_chunks(1.0, SIZES, [0, 1, 2]),
    r"rows must have shape \[R, D\]": lambda: jmoe.grouped_matmul(X[None], KERNELS, SIZES),
    r"kernels must have shape \[E, D, N\]": lambda: jmoe.grouped_matmul(X, X, SIZES),
    r"kernels must have shape \(3, 2, 4\)": lambda: jmoe.grouped_matmul(WEIGHTS, KERNELS, SIZES),
    "group_sizes must have shape": lambda: jmoe.grouped_matmul(X, KERNELS, SIZES[:2]),
    "rows needs 2147483648 rows": lambda: jmoe.grouped_matmul(
        make_oversized_array(4), KERNELS, SIZES
    ),
    r"rows needs .* 2\*\*31": lambda: jmoe.sort_chunks(make_oversized_array(), SIZES, [0, 1, 2]),
    r"batched dispatch or combine needs .* 2\*\*31": permute_oversized_batch,
    "expert_ids must have shape": lambda: run_mlp(ids=IDS[:4]),
    "weights must have shape .* like expert_ids": lambda: run_mlp(weights=X),
    r"up must have shape \(3, 2, 4\)": lambda: run_mlp(x=WEIGHTS),
    r"down must have shape \(3, 4, 4\)": lambda: run_mlp(down=KERNELS[:2]),
    r"down_bias must have shape \(3, 4\)": lambda: run_mlp(down_bias=X[0]),
    "activation's result must have shape": lambda: run_mlp(activation=jax.nn.glu),
    "gate_bias was given without gate": lambda: run_mlp(gate_bias=X[:3]),
    "dtype must be one of": lambda: jmoe.quantize(X, jnp.int8),
    "block_size must be at least 1": lambda: jmoe.quantize(X, block_size=0),
}
TYPE_ERRORS = {
    "routing must be a jmoe.Routing": lambda: jmoe.encode(X, make_permutation()),
    "order must be a jmoe.Permutation": lambda: jmoe.permute(X, make_routing()),
    "x must be floating": lambda: jmoe.encode(IDS, make_routing(), weighted=True),
    "buffer must be floating": lambda: jmoe.decode(np.ones((3, 6), int), make_routing()),
    "weights must be floating": lambda: jmoe.unpermute(np.ones(10), make_permutation(), IDS),
    "rows is float8_e5m2": lambda: jmoe.unpermute(np.ones(10, jnp.float8_e5m2), make_permutation()),
    "^sizes must hold integers": lambda: jmoe.sort_chunks(X, [1.0], [0]),
    "kernels must be floating": lambda: jmoe.grouped_matmul(X, KERNELS.astype(int), SIZES),
    "group_sizes must hold integers": lambda: jmoe.grouped_matmul(X, KERNELS, SIZES / 1),
    "activation must be a function": lambda: run_mlp(activation="gelu"),
    "expert_ids must hold integers": lambda: run_mlp(ids=WEIGHTS),
}


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_bad_shapes_and_values(message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(VALUE_ERRORS[message])


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_bad_types(message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(TYPE_ERRORS[message])
