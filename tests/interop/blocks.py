"""Compares a loaded layer with a recording of transformers' block."""

from pathlib import Path

import jax
import numpy as np

RECORDINGS_DIRECTORY = Path(__file__).parents[1] / "reference" / "families"
PEFT_RECORDINGS_DIRECTORY = RECORDINGS_DIRECTORY.with_name("peft")
ROUTER_ARGUMENTS = ("token_ids", "previous_state")


@jax.jit
def _run_layer(moe, x, dy, router_args):
    y, vjp_function = jax.vjp(lambda x: moe(x, router_args=router_args)[0], x)
    return {"y": y, "grad_x": vjp_function(dy)[0]}


def assert_matches_recording(moe, case):
    """Requires each token's output and input gradient to have a relative error below 1e-4."""
    router_args = {name: case[name] for name in ROUTER_ARGUMENTS if name in case}
    x, dy = case["x"].astype(np.float32), case["dy"].astype(np.float32)
    for name, actual in jax.device_get(_run_layer(moe, x, dy, router_args)).items():
        norms = np.linalg.norm(case[name], axis=-1)
        errors = np.linalg.norm(actual - case[name], axis=-1)
        assert norms.any() and (errors <= 1e-4 * norms).all(), (name, errors.max(), norms.min())
