"""In the schedule that XLA compiles for 8 H100s, experts compute while tokens are in transfer."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from tests.conftest import ON_HOPPER
from tests.pallas_kernels.compiler import make_h100_devices, needs_compiler

pytestmark = [
    needs_compiler,
    pytest.mark.extended,
    pytest.mark.skipif(ON_HOPPER, reason="The kernels run here instead."),
]

TOKENS, D, H, E, K = 8192, 1024, 512, 32, 2  # Tokens on each device.


def compile_forward_pass():
    def make_layer():
        options = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return jmoe.MoE(
            jmoe.Router(D, E, K, **options),
            jmoe.GatedMLPExperts(D, H, E, **options),
            shared=jmoe.SharedExperts(D, 16 * H, **options),
            implementation="pallas",
            strategy=jmoe.Strategy("exchange_tokens", chunks=2),
        )

    mesh = jax.sharding.Mesh(make_h100_devices(8), ("expert",))
    sharded, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P("expert"), jax.P()))
    graph, state = nnx.split(nnx.eval_shape(make_layer))
    shardings = jax.tree.map(lambda array: sharded if array.ndim == 3 else replicated, state)
    forward = jax.jit(lambda s, x: nnx.merge(graph, s)(x)[0], in_shardings=(shardings, sharded))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = forward.lower(state, jax.ShapeDtypeStruct((8, TOKENS, D), jnp.bfloat16))
    return lowered.compile()


def list_overlapped_matmuls(compiled):
    """For each all-to-all of tokens, in order: the matmuls between its start and end."""
    schedule, matmuls = compiled.as_text().partition("\nENTRY")[2], []
    transfers = rf"(%\S+) = \S*bf16\[\S*,{D}\].* (all-to-all(?:-start)?|async-start)\("
    for start in re.finditer(transfers, schedule):
        end = start.end() if start[2] == "all-to-all" else schedule.index(f"-done({start[1]})")
        work = schedule[start.end() : end]
        matmuls.append(set(re.findall(r"/(expert_up|expert_down|moe_shared/dot_general)", work)))
    return matmuls


def test_every_all_to_all_of_tokens_overlaps_expert_matmuls():
    """Only the shared experts are independent of the first dispatch and of the last combine."""
    first, *middle, last = list_overlapped_matmuls(compile_forward_pass())
    assert first == last == {"moe_shared/dot_general"}
    assert len(middle) == 2 and all(names >= {"expert_up", "expert_down"} for names in middle)
