"""The attention kernels compile for sm_90a with no spills and no serialized WGMMAs."""

import jax
import pytest
from flax import nnx

import jmoe
from tests.conftest import ON_HOPPER
from tests.modules.layers import compile_with_gradients
from tests.ops.attention.dense import make_attention_vjp
from tests.pallas_kernels.compiler import compile_without_spills, needs_compiler
from tests.pallas_kernels.inputs import mark_extended

pytestmark = [needs_compiler, pytest.mark.skipif(ON_HOPPER, reason="The kernels run here instead.")]


@pytest.mark.parametrize(
    ("head_dim", "options", "gradients"),
    [
        (64, {"causal": False}, {"dq", "dkv"}),
        mark_extended(256, {"causal": True, "sliding_window": 500}, {"dq", "dk", "dv"}),
    ],
)
def test_segment_attention(head_dim, options, gradients, capfd):
    attend = make_attention_vjp(implementation="pallas", **options)
    heads = jax.ShapeDtypeStruct((8192, 4, head_dim), "bfloat16")
    sizes = jax.ShapeDtypeStruct((16,), "int32")
    kernels = compile_without_spills(attend, *[heads] * 4, sizes, capfd=capfd)
    assert kernels == {f"attention_{name}" for name in ("forward", *gradients)}


def test_attention_experts_have_no_separate_dispatch_or_rotation(capfd):
    options = {"num_kv_heads": 2, "rope_base": 10_000, "use_bias": True, "param_dtype": "bfloat16"}
    experts = nnx.eval_shape(lambda: jmoe.AttentionExperts(1024, 8, 8, **options, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((4, 3000, 1024), "bfloat16")
    ids, weights = (jax.ShapeDtypeStruct((4, 3000, 2), dtype) for dtype in ("int32", "float32"))
    apply = compile_with_gradients(lambda e, x, w, ids: e(x, ids, w, implementation="pallas"))

    def step(experts, x, weights, ids):
        return apply(x, experts, x, weights, ids=ids)

    kernels = compile_without_spills(step, experts, x, weights, ids, capfd=capfd)
    assert {"attention_projection", "attention_input_gradient", "attention_dkv"} <= kernels
    assert "dispatch" not in kernels
