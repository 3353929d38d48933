import jax
import jax.numpy as jnp
import pytest

from tests import oracle
from tests.pallas_kernels.sm90.mlp.test_fused_mlp import BIASES, GATED, make_inputs, run_mlp


@pytest.mark.parametrize("fp8", [False, True])
def test_input_gradients_alone_run_no_wgrad_kernel(fp8):
    ids, dy, (*inputs, params) = make_inputs(
        (700, 4, 5, 256, 384, 256), GATED + BIASES, jnp.bfloat16
    )

    @jax.jit
    def compute_input_gradients(params):
        return jax.vjp(lambda *a: run_mlp(ids, *a, params, fp8=fp8), *inputs)[1](dy)

    @jax.jit
    def compute_all_gradients(params):
        return jax.vjp(lambda *a: run_mlp(ids, *a, fp8=fp8), *inputs, params)[1](dy)

    program = compute_input_gradients.lower(params).as_text()
    assert "expert_input_gradient" in program
    assert "expert_up_gradient" not in program and "expert_down_gradient" not in program
    oracle.assert_close(compute_input_gradients(params), compute_all_gradients(params)[:2], 1e-3)
