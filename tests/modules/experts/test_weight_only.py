"""`FrozenExperts` in the weight-only formats, against NumPy on their stored arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from jmoe.ops.common.weight_formats import quantize_weights
from tests import oracle
from tests.parallel.meshes import make_test_mesh, needs_8_devices

E, T, K = 4, 8, 2
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ASYMMETRIC = jmoe.WeightFormat("int4", block_shape=(1, 8), scale_dtype="float32", symmetric=False)


def dequantize_in_numpy(weight, weight_format):
    """The formula of docs/quantization.md, in float64."""
    values = np.asarray(weight.data)
    if weight_format.name != "block_fp8":
        codes = np.stack([values % 16, values // 16], -1).reshape(*values.shape[:-1], -1)
        table = np.r_[0:8, -8:0] if weight_format.name == "int4" else E2M1_VALUES
        values = table[codes[..., : weight.shape[-1]]]
    rows, columns = np.indices(values.shape[-2:])
    block = ..., rows // weight_format.block_shape[0], columns // weight_format.block_shape[1]
    values = oracle.to_float64(values)
    if weight.zero_points is not None:
        values -= np.asarray(weight.zero_points)[block]
    values *= oracle.to_float64(weight.scales)[block]
    if weight.global_scales is not None:
        values *= np.asarray(weight.global_scales)[..., None, None]
    return values


def make_experts(d_model, d_hidden, **options):
    """Experts with NumPy's random weights, which need no compilation."""
    experts = nnx.eval_shape(
        lambda: jmoe.GatedMLPExperts(
            d_model, d_hidden, E, use_bias=True, rngs=nnx.Rngs(0), **options
        )
    )
    random = np.random.default_rng(0)
    return jax.tree.map(lambda a: jnp.asarray(random.normal(0, 0.2, a.shape), a.dtype), experts)


def make_inputs(d_model):
    random = np.random.default_rng(1)
    x, dy = random.normal(size=(2, T, d_model)).astype(np.float32)
    return x, random.integers(-1, E - 1, (T, K)), random.random((T, K), np.float32), dy


def compute_with_gradients(experts, x, ids, weights, dy, **options):
    y, pullback = jax.vjp(lambda x, weights: experts(x, ids, weights, **options), x, weights)
    return y, *pullback(jnp.zeros_like(y) + dy)


def compute_expected(frozen, x, ids, weights, dy):
    """The output, and the gradients of x and the routing weights, by a loop in float64."""
    stored = frozen.get_quantized_weights()
    gate, up, down = (
        dequantize_in_numpy(stored[name], frozen.weight_format) for name in ("gate", "up", "down")
    )
    bias = {name: oracle.to_float64(variable[...]) for name, variable in frozen.biases.items()}
    y, dx, d_weights = np.zeros(x.shape), np.zeros(x.shape), np.zeros(weights.shape)
    for t, k in zip(*np.nonzero(ids >= 0), strict=True):
        e = ids[t, k]
        g, u = gate[e] @ x[t] + bias["gate"][e], up[e] @ x[t] + bias["up"][e]
        sigmoid = 1 / (1 + np.exp(-g))
        out = down[e] @ (g * sigmoid * u) + bias["down"][e]
        y[t] += weights[t, k] * out
        d_weights[t, k] = dy[t] @ out
        d_hidden = weights[t, k] * dy[t] @ down[e]
        dx[t] += (d_hidden * u * sigmoid * (1 + g - g * sigmoid)) @ gate[e]
        dx[t] += (d_hidden * g * sigmoid) @ up[e]
    return y, dx, d_weights


@pytest.mark.parametrize(
    ("weight_format", "max_error"),
    [
        (jmoe.WeightFormat("block_fp8"), 0.03),
        (jmoe.WeightFormat("block_fp8", scale_dtype=jnp.float8_e8m0fnu), 0.03),
        (jmoe.WeightFormat("mxfp4"), 0.12),
        (jmoe.WeightFormat("int4"), 0.1),
        (ASYMMETRIC, 0.065),
        (jmoe.WeightFormat("nvfp4"), 0.1),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_quantization_rounds_to_the_nearest_value_of_each_block(weight_format, max_error):
    weight = np.random.default_rng(0).normal(size=(4, 130, 141)).astype(np.float32)
    weight *= np.float32([1e-20, 1e20, 0, 1])[:, None, None]
    weight[3, 0, 0], weight[3, -1, -1] = np.inf, np.nan
    [quantized] = quantize_weights([weight], weight_format)
    values = np.asarray(jax.jit(lambda q: q.dequantize(jnp.float32))(quantized))

    expected = dequantize_in_numpy(quantized, weight_format)[:3]
    dtype = weight_format.scale_dtype if weight_format.name == "int4" else np.float32
    np.testing.assert_array_equal(values[:3], np.float32(expected.astype(dtype)))
    oracle.assert_close(list(values[:3]), list(weight[:3]), max_error)
    n, k = weight_format.block_shape
    in_bad_block = np.zeros((130, 141), bool)
    in_bad_block[:n, :k] = in_bad_block[129 // n * n :, 140 // k * k :] = True
    np.testing.assert_array_equal(np.isnan(values[3]), in_bad_block)


def test_e2m1_ties_round_to_even():
    weight = np.float32([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.01, -0.26]])
    [quantized] = quantize_weights([weight], jmoe.WeightFormat("mxfp4"))
    values = dequantize_in_numpy(quantized, jmoe.WeightFormat("mxfp4"))
    assert values.tolist() == [[6, 0, 1, 1, 2, 2, 4, 4, -6, -0.5]]


@pytest.mark.parametrize("weight_format", ["block_fp8", "nvfp4"])
def test_outputs_and_gradients_match_and_unused_experts_are_not_read(weight_format):
    experts = make_experts(19, 37)
    experts.down.kernel[...] = np.where(np.c_[:E][..., None] < 3, experts.down.kernel[...], np.nan)
    frozen, inputs = jmoe.FrozenExperts(experts, format=weight_format), make_inputs(19)
    expected = compute_expected(frozen, *inputs)
    oracle.assert_close(jax.jit(compute_with_gradients)(frozen, *inputs), expected)
    assert frozen.format == weight_format and not nnx.state(frozen, nnx.Param)


@needs_8_devices
@pytest.mark.parametrize(
    ("weight_format", "d_hidden", "axis_type", "down_shard_shape"),
    [
        (ASYMMETRIC, 32, AxisType.Explicit, (2, 8, 8)),
        ("mxfp4", 96, AxisType.Auto, (2, 16, 12)),  # The tensor axis does not divide 3 blocks.
    ],
    ids=["split_hidden", "whole_hidden"],
)
def test_a_mesh_changes_no_result(weight_format, d_hidden, axis_type, down_shard_shape):
    experts, inputs = make_experts(16, d_hidden), make_inputs(16)
    with jax.set_mesh(make_test_mesh(axis_type, data=2, expert=2, tensor=2)):
        jmoe.shard_experts(experts)
        frozen = jmoe.FrozenExperts(experts, format=weight_format)
        actual = jax.jit(compute_with_gradients, static_argnames="strategy")(
            frozen, *inputs, strategy="exchange_tokens"
        )
        dense = frozen.dequantize()
    assert frozen.kernels["down"].addressable_shards[0].data.shape == down_shard_shape
    oracle.assert_close(actual, compute_expected(frozen, *inputs))
    assert dense.down.kernel.sharding == experts.down.kernel.sharding
    expected = dequantize_in_numpy(frozen.get_quantized_weights()["down"], frozen.weight_format)
    np.testing.assert_array_equal(dense.down.kernel[...], np.float32(expected.mT))


def test_vmap_over_tokens_and_over_stacked_layers():
    experts = make_experts(8, 8)
    stack = jax.tree.map(lambda array: np.stack([array, 3 * np.asarray(array)]), experts)
    stack = jmoe.FrozenExperts(stack, format="nvfp4")
    layers = [jax.tree.map(lambda array, i=i: np.asarray(array)[i], stack) for i in range(2)]
    inputs = x, ids, weights, _ = make_inputs(8)

    @jax.jit
    def compute_both(stack, first):
        by_token = jax.vmap(first)(x[:, None], ids[:, None], weights[:, None])[:, 0]
        return by_token, *jax.vmap(lambda layer: layer(x, ids, weights))(stack)

    expected = tuple(compute_expected(layers[i], *inputs)[0] for i in (0, 0, 1))
    oracle.assert_close(compute_both(stack, layers[0]), expected)


def test_temporary_memory_does_not_grow_with_the_expert_count():
    def make_frozen():
        experts = jmoe.MLPExperts(256, 256, 512, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return jmoe.FrozenExperts(experts, format="block_fp8")

    x, ids, weights, dy = make_inputs(256)
    inputs = x.astype(jnp.bfloat16), ids, weights, dy.astype(jnp.bfloat16)
    program = jax.jit(compute_with_gradients).lower(nnx.eval_shape(make_frozen), *inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * (256 * 256 * 4)


def test_linen_keeps_the_arrays_as_constants():
    experts = jmoe.linen.GatedMLPExperts(8, 8, E, use_bias=True)
    module = jmoe.linen.Standalone(jmoe.linen.FrozenExperts(experts, format=ASYMMETRIC))
    frozen, inputs = jmoe.FrozenExperts(make_experts(8, 8), format=ASYMMETRIC), make_inputs(8)
    variables = {"constants": nnx.to_pure_dict(nnx.state(frozen))}
    initial = jax.eval_shape(module.init, jax.random.key(0), *inputs[:3])
    assert initial == jax.eval_shape(lambda: variables)
    y = jax.jit(module.apply)(variables, *inputs[:3])
    oracle.assert_close(y, compute_expected(frozen, *inputs)[0])


def test_bad_input_is_named():
    experts = make_experts(8, 8)
    with pytest.raises(ValueError, match="format must be one of 'fp8', 'block_fp8'"):
        jmoe.FrozenExperts(experts, format="fp4")
    with pytest.raises(ValueError, match="mxfp4's symmetric must be one of True"):
        jmoe.WeightFormat("mxfp4", symmetric=False)
    with pytest.raises(ValueError, match="nvfp4's scale_dtype"):
        jmoe.WeightFormat("nvfp4", scale_dtype=jnp.float32)
    with pytest.raises(TypeError, match=r"block_shape must be \(outputs, inputs\)"):
        jmoe.WeightFormat("int4", block_shape=128)
    frozen = jmoe.FrozenExperts(experts, format=ASYMMETRIC)
    with pytest.raises(ValueError, match=r"a multiple of 32 inputs.* got float32, 8 inputs"):
        jax.eval_shape(lambda: frozen(*make_inputs(8)[:3], implementation="pallas"))
