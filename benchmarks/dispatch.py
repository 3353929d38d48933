"""Times dispatch, combine and their gradients against TransformerEngine's kernels, if installed."""

import argparse
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from benchmarks.shapes import parse_shape, sample_normal
from benchmarks.timing import time_interleaved

OPERATIONS = "dispatch", "combine", "dispatch gradient", "combine gradient"


def make_jmoe_calls(permutation, x, rows, weights, implementation=None):
    permute = functools.partial(jmoe.permute, implementation=implementation)
    unpermute = functools.partial(jmoe.unpermute, implementation=implementation)
    functions = (
        lambda permutation, x, rows, weights: permute(x, permutation),
        lambda permutation, x, rows, weights: unpermute(rows, permutation, weights),
        lambda permutation, x, rows, weights: jax.vjp(lambda x: permute(x, permutation), x)[1](
            rows
        )[0],
        lambda permutation, x, *primals: jax.vjp(
            lambda r, w: unpermute(r, permutation, w), *primals
        )[1](x),
    )
    return [functools.partial(jax.jit(f), permutation, x, rows, weights) for f in functions]


def make_transformer_engine_calls(routing_map, x, rows, probabilities):
    import torch
    from transformer_engine.pytorch.triton import permutation as te

    arrays = routing_map.astype(jnp.int32), x, rows, probabilities
    routing_map, x, rows, probabilities = map(torch.from_dlpack, arrays)
    sizes, (num_rows, width) = routing_map.shape, rows.shape
    ids = te.make_row_id_map(routing_map, *sizes, num_rows)
    return [
        lambda: te.permute_with_mask_map(x, ids, None, None, None, *sizes, num_rows, width, None)[
            0
        ],
        lambda: te.unpermute_with_mask_map(rows, ids, probabilities, None, None, *sizes, width)[0],
        lambda: te.unpermute_with_mask_map(rows, ids, None, None, None, *sizes, width)[0],
        lambda: te.unpermute_with_mask_map_bwd_with_merging_probs(
            x, ids, rows, probabilities, None, *sizes, num_rows, width
        ),
    ]


def compare_implementations(shape_name):
    tokens, width, _, experts, top_k = parse_shape(shape_name)
    probabilities = np.random.default_rng(0).random((tokens, experts), np.float32)
    ids = probabilities.argsort(1)[:, :top_k]
    weights = jnp.asarray(np.take_along_axis(probabilities, ids, 1))
    routing_map = jnp.asarray((ids[..., None] == np.arange(experts)).any(1))
    x, rows, probabilities = (
        sample_normal(0, tokens, width),
        sample_normal(1, ids.size, width),
        jnp.asarray(probabilities),
    )
    by_index = jax.jit(jmoe.Permutation.from_indices, static_argnums=1)(ids, experts)
    by_mask = jax.jit(jmoe.Permutation.from_mask, static_argnums=1)(routing_map, ids.size)
    implementations = {
        "jmoe, indices": make_jmoe_calls(by_index, x, rows, weights),
        "jmoe, mask": make_jmoe_calls(by_mask, x, rows, probabilities),
        "jmoe on XLA": make_jmoe_calls(by_index, x, rows, weights, "xla"),
    }
    if importlib.util.find_spec("transformer_engine"):
        implementations["TransformerEngine"] = make_transformer_engine_calls(
            routing_map, x, rows, probabilities
        )
    for calls in implementations.values():
        for call, reference in zip(calls, implementations["jmoe on XLA"], strict=True):
            actual, expected = (jax.tree.leaves(f())[0] for f in (call, reference))
            assert jnp.allclose(jnp.from_dlpack(actual), expected, rtol=0.02, atol=0.02)
    calls = {
        (name, operation): c
        for name, cs in implementations.items()
        for operation, c in zip(OPERATIONS, cs, strict=True)
    }
    timings = time_interleaved(calls, round_count=3)
    for name in implementations:
        cells = "  ".join(
            f"{operation} {timings[name, operation].gpu * 1e3:6.1f}" for operation in OPERATIONS
        )
        print(f"{shape_name:8} {name:18} {cells}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["fine", "qwen3", "mixtral"])
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Microseconds on the GPU.")
    for shape in parser.parse_args().shapes:
        compare_implementations(shape)
