"""The SwiGLU layers that are compared, each with its router.

Each builder takes `(shape, weights, x, dy)` and returns `Passes`.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks.shapes import sample_normal

# The XLA baselines are faster on cuBLAS. jmoe gets no options.
CUBLAS = {"xla_gpu_enable_triton_gemm": False}
# XLA would merge small matmuls that share an operand, which copies the others.
CUBLAS_UNMERGED = CUBLAS | {"xla_gpu_dot_merger_threshold_mb": 0}
FP8_MAX_ERROR = 0.08


class Passes(NamedTuple):
    forward: Callable  # returns y
    training: Callable  # returns y, dx and the other gradients
    max_error: float | None = 0.02  # None if the result is not the dropless layer's


def run_both_passes(layer, x, weights, dy):
    y, vjp_function = jax.vjp(layer, x, weights)
    return y, *vjp_function(dy)


def make_jax_passes(layer, weights, x, dy, options=None):
    training = functools.partial(run_both_passes, layer)
    forward, training = (jax.jit(f, compiler_options=options) for f in (layer, training))
    return Passes(
        functools.partial(forward, x, weights), functools.partial(training, x, weights, dy)
    )


def compile_in_parallel(calls):
    """Compiles the JAX calls in threads, without running them, which could exhaust GPU memory."""
    jitted = [call for call in calls if isinstance(call, functools.partial)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda call: call.func.lower(*call.args).compile(), jitted))


def make_jmoe_layer(shape, fp8=False, implementation=None):
    """`jmoe.MoE` with default settings, as a function of x and `Weights`."""
    _, d_model, d_hidden, experts, top_k = shape

    def build():
        options = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return jmoe.MoE(
            jmoe.Router(d_model, experts, top_k, **options),
            jmoe.GatedMLPExperts(d_model, d_hidden, experts, fp8=fp8, **options),
            implementation=implementation,
        )

    def layer(x, weights):
        moe = nnx.eval_shape(build)
        linears = moe.router.gate, moe.experts.gate, moe.experts.up, moe.experts.down
        for linear, kernel in zip(linears, weights, strict=True):
            linear.kernel = nnx.Param(kernel)
        return moe(x)[0]

    return layer


def build_jmoe(shape, weights, x, dy):
    return make_jax_passes(make_jmoe_layer(shape), weights, x, dy)


def build_jmoe_fp8(shape, weights, x, dy):
    return make_jax_passes(make_jmoe_layer(shape, fp8=True), weights, x, dy)._replace(
        max_error=FP8_MAX_ERROR
    )


def build_jmoe_fp8_once(shape, weights, x, dy):
    """One microbatch of a step that calls `jmoe.quantize_once`, without that call's own time."""
    layer = make_jmoe_layer(shape, fp8=True)
    forward = jmoe.quantize_once(lambda weights, x: layer(x, weights), weights, x)
    training = jmoe.quantize_once(
        lambda weights, x, dy: run_both_passes(layer, x, weights, dy), weights, x, dy
    )
    return Passes(lambda: forward(weights, x), lambda: training(weights, x, dy), FP8_MAX_ERROR)


def build_cublas_ceiling(shape, weights, x, dy):
    """The six matmuls alone, on rows that are already sorted and perfectly balanced."""
    # Rounded down to a multiple of 8, or XLA would copy the rows to pad them.
    rows_per_expert = max(shape.tokens * shape.top_k // shape.experts // 8 * 8, 1)
    widths = shape.d_model, 2 * shape.d_hidden, shape.d_hidden
    rows = [
        sample_normal(seed, shape.experts, rows_per_expert, width)
        for seed, width in enumerate(widths)
    ]
    operands = *rows, jnp.concatenate([weights.gate, weights.up], -1), weights.down

    @functools.partial(jax.jit, compiler_options=CUBLAS_UNMERGED)
    def forward(x, z, hidden, up, down):
        return x @ up, hidden @ down

    @functools.partial(jax.jit, compiler_options=CUBLAS_UNMERGED)
    def training(x, z, hidden, up, down):
        return x @ up, hidden @ down, x @ down.mT, z @ up.mT, x.mT @ z, hidden.mT @ x

    return Passes(*(functools.partial(f, *operands) for f in (forward, training)), max_error=None)


def build_xla_capacity(shape, weights, x, dy):
    """Batched matmuls at capacity factor 1.25, with gathers in both passes. It may drop tokens."""
    capacity = 8 * -(-int(1.25 * shape.tokens * shape.top_k / shape.experts) // 8)

    def get_row_index(ids, rank):
        return jnp.where(rank < capacity, ids * capacity + rank, shape.experts * capacity)

    def grouped_matmul(rows, kernels, _):
        return jax.lax.collapse(rows.reshape(shape.experts, capacity, -1) @ kernels, 0, 2)

    layer = functools.partial(
        _run_sorted_layer, shape, shape.experts * capacity, get_row_index, grouped_matmul
    )
    passes = make_jax_passes(layer, _concatenate_gate_and_up(weights), x, dy, CUBLAS)
    # A small capacity drops too many assignments to compare with the dropless reference.
    return passes if capacity >= 256 else passes._replace(max_error=None)


def build_tokamax(shape, weights, x, dy):
    """tokamax's Mosaic GPU `ragged_dot`, on the tiling that was best of three at these shapes."""
    import tokamax
    from tokamax._src.ops.ragged_dot import base, pallas_mosaic_gpu

    tiles = {"block_m": 128, "block_n": 128, "block_k": 64, "grid_tile_width": 4}
    config = pallas_mosaic_gpu.Config(**tiles, num_stages=4, split_k=1, persistent=True)
    dot = functools.partial(pallas_mosaic_gpu.PallasMosaicGpuRaggedDot, config=config)
    gradient = functools.partial(base.vjp, dlhs_ragged_dot=dot(), drhs_ragged_dot=dot())
    grouped_matmul = functools.partial(tokamax.ragged_dot, implementation=[dot(vjp=gradient)])
    layer = functools.partial(
        _run_sorted_layer, shape, shape.tokens * shape.top_k, None, grouped_matmul
    )
    return make_jax_passes(layer, _concatenate_gate_and_up(weights), x, dy, CUBLAS)


def _concatenate_gate_and_up(weights):
    return weights.router, jnp.concatenate([weights.gate, weights.up], -1), weights.down


def _run_sorted_layer(shape, num_rows, get_row_index, grouped_matmul, x, weights):
    """Sorts assignments into rows: at `get_row_index(expert, rank)` if given, otherwise packed."""
    router, gate_and_up, down = weights
    logits = jnp.matmul(x, router, preferred_element_type=jnp.float32)
    top_logits, ids = jax.lax.top_k(logits, shape.top_k)
    assignments, ids = jnp.arange(ids.size), ids.ravel()
    sorted_ids, order = jax.lax.sort_key_val(ids, assignments)
    starts = jnp.searchsorted(sorted_ids, jnp.arange(shape.experts + 1), method="compare_all")
    assignment_rows = jnp.empty_like(order).at[order].set(assignments, unique_indices=True)
    if get_row_index:
        assignment_rows = get_row_index(ids, assignment_rows - starts[ids])
    row_assignments = jnp.full(num_rows, ids.size).at[assignment_rows].set(assignments, mode="drop")
    rows = _gather_rows(jnp.repeat(x, shape.top_k, 0), row_assignments, assignment_rows)
    gate, up = jnp.split(grouped_matmul(rows, gate_and_up, jnp.diff(starts)), 2, -1)
    rows = _gather_rows(
        grouped_matmul(jax.nn.silu(gate) * up, down, jnp.diff(starts)),
        assignment_rows,
        row_assignments,
    )
    weighted = rows.reshape(*top_logits.shape, -1) * jax.nn.softmax(top_logits)[..., None]
    return weighted.sum(1).astype(x.dtype)


@jax.custom_vjp
def _gather_rows(rows, indices, inverse):
    return rows.at[indices].get(mode="fill", fill_value=0)


_gather_rows.defvjp(
    lambda rows, indices, inverse: (_gather_rows(rows, indices, inverse), (indices, inverse)),
    lambda saved, gradient: (_gather_rows(gradient, *saved[::-1]), None, None),
)
