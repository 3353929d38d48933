"""The mixed-input kernels compile with no spills, and make no copy of the weights."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.compiler import compile_without_spills, lower_for_h100, needs_compiler
from tests.pallas_kernels.inputs import mark_extended

pytestmark = [needs_compiler, pytest.mark.skipif(ON_HOPPER, reason="The kernels run here instead.")]


def make_case(weight_format, token_count, with_gradients):
    """A call at GPT-OSS's width, which no tile divides, and its operands' shapes."""

    def make_experts():
        options = {"use_bias": True, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        experts = jmoe.GatedMLPExperts(2880, 2880, 32, **options)
        return jmoe.FrozenExperts(experts, format=weight_format)

    graph, state = nnx.split(nnx.eval_shape(make_experts))

    def call(state, x, ids, weights):
        y, pullback = jax.vjp(
            lambda x: nnx.merge(graph, state)(x, ids, weights, implementation="pallas"), x
        )
        return pullback(y) if with_gradients else y

    x = jax.ShapeDtypeStruct((token_count, 2880), jnp.bfloat16)
    ids, weights = (jax.ShapeDtypeStruct((token_count, 4), t) for t in (jnp.int32, jnp.float32))
    return call, state, x, ids, weights


@pytest.mark.parametrize(
    ("weight_format", "token_count"), [("mxfp4", 2050), mark_extended("block_fp8", 50)]
)
def test_both_passes_have_no_spills(weight_format, token_count, capfd):
    kernels = compile_without_spills(*make_case(weight_format, token_count, True), capfd=capfd)
    assert kernels >= {"mixed_up", "mixed_down", "mixed_hidden_gradient", "mixed_input_gradient"}


@pytest.mark.extended
def test_temporary_memory_is_less_than_one_packed_matrix():
    compiled = lower_for_h100(*make_case("nvfp4", 1, False)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2880 * 2880 // 2
