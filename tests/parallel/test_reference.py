"""Replays the cases recorded from Tutel on several processes, gradients included."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from tests.ops.test_reference import assert_matches, load_case, parametrize_cases
from tests.parallel.meshes import needs_8_devices

pytestmark = needs_8_devices

# Tutel's name for each parameter: ours, and whether it stores the transpose.
NAMES = {
    "gates.0.wg.weight": (("router", "gate", "kernel"), True),
    "experts.batched_fc1_w": (("experts", "up", "kernel"), True),
    "experts.batched_fc1_bias": (("experts", "up", "bias"), False),
    "experts.batched_fc2_w": (("experts", "down", "kernel"), False),
    "experts.batched_fc2_bias": (("experts", "down", "bias"), False),
    "experts.W_fc1": (("experts", "gate", "kernel"), False),
    "experts.W_fc2": (("experts", "up", "kernel"), False),
    "experts.W_fc3": (("experts", "down", "kernel"), False),
}


def make_mesh(dims, options):
    devices_per_expert = max(1, dims["W"] // dims["E"])
    tensor = devices_per_expert if options["layer"].get("parallel_type") == "model" else 1
    return jmoe.make_mesh(dims["E"], tensor=tensor, devices=jax.devices()[: dims["W"]])


def make_layer(dims, options):
    factor, rngs = abs(options["gate_type"][0]["capacity_factor"]), nnx.Rngs(0)
    # Tutel rounds C up to a multiple of the devices that share an expert.
    limit = (
        {"capacity": dims["C"]} if dims["W"] > dims["E"] else {"capacity_factor": factor or None}
    )
    plain = options["experts"]["type"] == "ffn"
    experts = jmoe.MLPExperts if plain else jmoe.GatedMLPExperts
    strategy = jmoe.Strategy(
        "gather_weights" if options["call"].get("adaptive_r") == 0 else "exchange_tokens",
        devices_per_host=2 if options["layer"].get("use_2dh") else None,
        slack=dims["W"],  # Fits any routing, so that there are no overflow rounds to compile.
    )
    return jmoe.MoE(
        jmoe.Router(
            dims["M"], dims["E"], dims["K"], balance_loss=jmoe.losses.first_choice, rngs=rngs
        ),
        experts(dims["M"], dims["H"], dims["E"], use_bias=plain, rngs=rngs),
        **limit,
        priority="choice",
        capacity_scope="device",
        strategy=strategy,
    )


@parametrize_cases("tutel_dist")
def test_tutel_on_several_devices(name):
    case, dims, options = load_case(name)
    ranks, lengths = range(dims["W"]), dims["Tr"]
    names = {name: ours for name, ours in NAMES.items() if f"param.{name}" in case}
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]

    def stack_ranks(name):
        array = np.zeros((*mask.shape, dims["M"]), np.float32)
        array[mask] = np.concatenate(
            [case[f"rank{r}.{name}"].reshape(-1, dims["M"]) for r in ranks]
        )
        return array

    graph = nnx.graphdef(nnx.eval_shape(lambda: make_layer(dims, options)))

    @jax.jit
    def run(parameters, x, mask, dy, d_loss):
        def compute_loss(parameters, x):
            arrays = {
                path: parameters[name].mT if transposed else parameters[name]
                for name, (path, transposed) in names.items()
            }
            y, stats = nnx.merge(graph, nnx.traversals.unflatten_mapping(arrays))(x, mask=mask)
            return jnp.vdot(y, dy) + d_loss * stats.balance_loss, (y, stats)

        return jax.grad(compute_loss, (0, 1), has_aux=True)(parameters, x)

    inputs = {name: case[f"param.{name}"] for name in names}, stack_ranks("x")
    with jax.set_mesh(make_mesh(dims, options)):
        (gradients, dx), (y, stats) = jax.device_get(run(*inputs, mask, stack_ranks("dy"), 0.0))
        # Tutel's loss is each device's own, which is ours when the others have no tokens.
        rank_masks = [mask & (np.array(ranks) == r)[:, None] for r in ranks]
        by_rank = jax.device_get([run(*inputs, real, 0 * y, 1.0) for real in rank_masks])

    gate = "gates.0.wg.weight"
    case[f"grad.{gate}"] = sum(case[f"rank{r}.grad.{gate}"] for r in ranks)
    actual = {f"grad.{name}": gradient for name, gradient in gradients.items()}
    for r, ((aux_gradients, aux_dx), (_, own)) in enumerate(by_rank):
        for name, array in {"y": y, "grad.x": dx, "auxgrad.x": aux_dx}.items():
            actual[f"rank{r}.{name}"] = array[r, mask[r]].reshape(case[f"rank{r}.{name}"].shape)
        actual |= {
            f"rank{r}.l_aux": own.balance_loss,
            f"rank{r}.auxgrad.{gate}": aux_gradients[gate],
        }
    assert_matches(actual, case, exact=())
    assert stats.dropped == sum((case[f"rank{r}.slots"] >= dims["C"]).sum() for r in ranks)
