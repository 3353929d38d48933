"""Every kernel lowers, and compiles for sm_90a with no spills, at real sizes.

XLA compiles a kernel once a process, so no two tests here share sizes or a number of assignments.
"""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from pallas_kernels.dispatch import dispatch_combine
from pallas_kernels.routing.sort import sort_assignments
from pallas_kernels.routing.top_k import select_top_k
from pallas_kernels.sm90.grouped_gemm.grouped_matmul import grouped_matmul, grouped_matmul_wgrad
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.compiler import compile_without_spills, lower_for_h100, needs_compiler
from tests.pallas_kernels.inputs import mark_extended

pytestmark = [needs_compiler, pytest.mark.skipif(ON_HOPPER, reason="The kernels run here instead.")]

MLP_KERNELS = {
    *(
        "expert_up",
        "expert_down",
        "combine",
        "sort_count",
        "sort_scatter",
        "expert_hidden_gradient",
    ),
    *("expert_input_gradient", "expert_up_gradient", "expert_down_gradient"),
}
FP8_KERNELS = {"fp8_quantize", "fp8_align", "fp8_transpose"}


def make_shape(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


int_shape, float_shape = (
    functools.partial(make_shape, dtype=dtype) for dtype in (jnp.int32, jnp.float32)
)


@pytest.mark.parametrize(
    ("width", "top_k", "dtype"),
    [
        (320, 2, jnp.bfloat16),
        (1000, 60, jnp.float32),
        (2880, 4, jnp.float16),
        (7168, 16, jnp.bfloat16),
    ],
)
def test_dispatch_and_combine(width, top_k, dtype, capfd):
    def run_all(x, rows, pair_rows, row_pairs, weights):
        return (
            dispatch_combine.dispatch(x.astype(jnp.float8_e4m3fn), pair_rows, row_pairs),
            dispatch_combine.dispatch(x, pair_rows, row_pairs, weights),
            dispatch_combine.combine(rows, pair_rows, weights),
            dispatch_combine.combine_gradients(x, rows, pair_rows, row_pairs, weights),
        )

    data = make_shape(4096, width, dtype=dtype), make_shape(8192, width, dtype=dtype)
    maps = int_shape(4096, top_k), int_shape(8192), float_shape(4096, top_k)
    kernels = compile_without_spills(run_all, *data, *maps, capfd=capfd)
    assert kernels == {"dispatch", "combine", "combine_gradients"}


@pytest.mark.parametrize(("experts", "top_k"), [(6, 2), (256, 8), (2048, 40)])
def test_routing(experts, top_k, capfd):
    def route(scores, ids):
        return select_top_k(scores, top_k), sort_assignments(ids, experts, ids.size + 64 * experts)

    kernels = compile_without_spills(
        route, float_shape(1001, experts), int_shape(20001, top_k), capfd=capfd
    )
    assert kernels == {"top_k", "sort_count", "sort_scatter"}


@pytest.mark.parametrize(
    ("tokens", "experts", "options", "expected"),
    [
        (3, 128, {"balancing_bias": True, "score": "sqrt_softplus"}, {"router"}),
        mark_extended(890, 256, {"param_dtype": jnp.bfloat16, "normalize": False}, {"router"}),
        (24577, 128, {}, {"gate", "top_k", "routing_weights"}),
        mark_extended(
            *(70, 2048, {"groups": jmoe.ExpertGroups(8, 4)}),
            {"gate", "top_k", "routing_weights", "log_score_sum"},
        ),
    ],
)
def test_router(tokens, experts, options, expected, capfd):
    def route(router, x):
        return router(x, implementation="pallas")

    router = nnx.eval_shape(lambda: jmoe.Router(2048, experts, 8, **options, rngs=nnx.Rngs(0)))
    assert compile_without_spills(route, router, make_shape(tokens, 2048), capfd=capfd) == expected


@pytest.mark.parametrize(("k_size", "width"), [(320, 1000), mark_extended(2880, 2048)])
def test_grouped_matmuls(k_size, width, capfd):
    def run_all_passes(rows, kernels, sizes):
        out = grouped_matmul(rows, kernels, sizes)
        d_rows = grouped_matmul(out, kernels, sizes, transpose_weights=True)
        return d_rows, grouped_matmul_wgrad(rows, out, sizes)

    shapes = make_shape(8191, k_size), make_shape(8, k_size, width), int_shape(8)
    assert compile_without_spills(run_all_passes, *shapes, capfd=capfd) == {
        "grouped_matmul",
        "grouped_matmul_wgrad",
    }


@pytest.mark.parametrize(
    ("sizes", "names", "activation", "dtype"),
    [
        ((24576, 1536, 256, 128, 8), ["gate"], jax.nn.silu, jnp.bfloat16),
        mark_extended((8192, 4096, 14336, 8, 2), ["gate"], jax.nn.gelu, jnp.bfloat16),
        mark_extended(
            (6144, 2880, 2880, 32, 4), ["gate", "gate_bias", "up_bias"], jax.nn.silu, jnp.float16
        ),
        mark_extended((4200, 320, 1000, 8, 1), ["up_bias"], jax.nn.relu, jnp.bfloat16),
    ],
)
def test_fused_mlp(sizes, names, activation, dtype, capfd):
    function, *shapes = make_mlp_case(sizes, names, activation, dtype)
    assert compile_without_spills(function, *shapes, capfd=capfd) == MLP_KERNELS


@pytest.mark.parametrize(
    ("sizes", "names", "activation"),
    [
        ((5000, 7168, 4224, 8, 2), ["gate"], jax.nn.silu),
        mark_extended((16384, 2048, 1024, 64, 8), ["gate"], jax.nn.silu),
        mark_extended(
            (8192, 2880, 2880, 32, 4), ["gate", "gate_bias", "up_bias"], jmoe.ClampedSwiGLU()
        ),
    ],
)
def test_fp8_mlp(sizes, names, activation, capfd):
    """In the first case, K is long enough to need accumulator promotion in all six GEMMs."""
    function, *shapes = make_mlp_case(sizes, names, activation, jnp.bfloat16, fp8=True)
    kernels = compile_without_spills(function, *shapes, capfd=capfd)
    assert kernels - {"fp8_quantize_transpose"} == MLP_KERNELS | FP8_KERNELS
    assert ("fp8_quantize_transpose" in kernels) == (
        sizes[3] == 64
    )  # Only those experts fit in L2.


@pytest.mark.extended
@pytest.mark.parametrize("names", [[], ["gate"]])
@pytest.mark.parametrize(
    ("width", "activation"),
    [(64, jnp.sign), (128, functools.partial(jax.nn.gelu, approximate=False)), (192, jax.nn.relu)],
)
def test_narrow_tiles_fit_in_shared_memory(width, activation, names):
    """The gradient of `sign` is a constant, which the epilogue must broadcast to a tile."""
    function, *shapes = make_mlp_case((999, width, width, 3, 2), names, activation, jnp.bfloat16)
    assert "expert_hidden_gradient" in lower_for_h100(function, *shapes).as_text()


def test_x64_stays_out_of_the_kernels():
    def run_layers(x, ids, weights):
        order, options = jmoe.Permutation.from_indices(ids, 4), {"implementation": "pallas"}
        rows = jmoe.permute(x, order, weights, **options)
        kernels = jnp.ones((4, 64, 64), x.dtype)
        y = jmoe.expert_mlp(x, ids, weights, up=kernels, down=kernels, **options)
        return rows, y

    with jax.enable_x64():
        shapes = (
            make_shape(8, 64),
            make_shape(8, 2, dtype=jnp.int64),
            make_shape(8, 2, dtype=jnp.float64),
        )
        assert "mosaic_gpu" in lower_for_h100(run_layers, *shapes).as_text()


def make_mlp_case(sizes, names, activation, dtype, fp8=False):
    tokens, d_model, d_hidden, experts, top_k = sizes

    def run_all_passes(ids, x, weights, params):
        def mlp(x, weights, params):
            options = {"activation": activation, "fp8": fp8, "implementation": "pallas"}
            return jmoe.expert_mlp(x, ids, weights, **params, **options)

        y, pullback = jax.vjp(mlp, x, weights, params)
        return pullback(y), mlp(x, weights, params)

    shapes = {"down": (d_hidden, d_model)} | {
        name: (d_hidden,) if "bias" in name else (d_model, d_hidden) for name in ["up", *names]
    }
    params = {name: make_shape(experts, *shape, dtype=dtype) for name, shape in shapes.items()}
    x = make_shape(tokens, d_model, dtype=dtype)
    return run_all_passes, int_shape(tokens, top_k), x, float_shape(tokens, top_k), params
