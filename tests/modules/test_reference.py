"""Replays Tutel's layers and TransformerEngine's routers, gradients included."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.layers import to_dense_weights
from tests.ops.test_reference import assert_matches, load_case, parametrize_cases

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}
TUTEL_NAMES = {  # Tutel's name: jmoe's name, and whether the last two axes are transposed.
    "wg.weight": ("router.gate.kernel", True),
    "temperature": ("router.gate.log_scale", False),
    "cosine_projector.weight": ("router.gate.projection.kernel", True),
    "cosine_projector.bias": ("router.gate.projection.bias", False),
    "sim_matrix": ("router.gate.embeddings", False),
    "batched_fc1_w": ("experts.up.kernel", True),
    "batched_fc1_bias": ("experts.up.bias", False),
    "batched_fc2_w": ("experts.down.kernel", False),
    "batched_fc2_bias": ("experts.down.bias", False),
    "W_fc1": ("experts.gate.kernel", False),
    "W_fc2": ("experts.up.kernel", False),
    "W_fc3": ("experts.down.kernel", False),
}


def make_tutel_layer(dims, options, gate):
    rngs, layer, experts = nnx.Rngs(0), options["layer"], options["experts"]
    width, num_experts, gated = dims["M"], dims["E"], experts["type"] == "llama_ffn"
    cosine = functools.partial(jmoe.CosineGate, width, num_experts, rngs=rngs)
    gshard = layer.get("is_gshard_loss", True)
    factor = abs(gate["capacity_factor"]) or None
    aligned = "a2a_ffn_overlap_degree" in layer
    return jmoe.MoE(
        jmoe.Router(
            width,
            num_experts,
            gate["k"],
            gate=cosine(d_projection=gate["proj_dim"]) if "proj_dim" in gate else None,
            normalize=layer.get("normalize_gate", True),
            noise=jmoe.RouterNoise(std=gate.get("gate_noise", 0) / num_experts, rngs=rngs),
            balance_loss=jmoe.losses.first_choice if gshard else jmoe.losses.load_importance,
            rngs=rngs,
        ),
        (jmoe.GatedMLPExperts if gated else jmoe.MLPExperts)(
            width,
            dims["H"],
            num_experts,
            d_out=dims["O"],
            activation=ACTIVATIONS[experts["activation"]],
            use_bias=experts.get("has_fc1_bias", not gated),
            rngs=rngs,
        ),
        **({"capacity": dims["C"]} if aligned else {"capacity_factor": factor}),
        priority="score" if layer.get("batch_prioritized_routing") else "choice",
        capacity_scope="device",
        weight_inputs=not layer.get("is_postscore", True),
    )


def compute_load_importance(case, std, x, kernel):
    logits = x @ kernel.T
    noisy = logits + std * case["noise"]
    threshold = jnp.take_along_axis(noisy, case["expert_ids"][:, -1:], axis=1)
    sums = jax.nn.softmax(logits).sum(0), jax.scipy.stats.norm.cdf(logits, threshold, std).sum(0)
    return sum(v.var(ddof=1) / (v.mean() ** 2 + 1e-10) for v in sums) / 2


@parametrize_cases("tutel_layer")
def test_tutel_layer(name, monkeypatch):
    case, dims, options = load_case(name)
    overrides = dict(options["call"])
    index = overrides.pop("gate_index", 0)
    gate = options["gate_type"][index]
    prefixes = f"param.gates.{index}.", "param.experts."
    inputs = {k.removeprefix("param."): v for k, v in case.items() if k.startswith(prefixes)}

    def compute_outputs(inputs):
        layer = make_tutel_layer(dims, options, gate)
        for key in inputs.keys() - {"x"}:
            path, transposed = next(
                target for suffix, target in TUTEL_NAMES.items() if key.endswith("." + suffix)
            )
            parameter = functools.reduce(getattr, path.split("."), layer)
            parameter.set_value(
                (inputs[key].mT if transposed else inputs[key]).reshape(parameter.shape)
            )
        with monkeypatch.context() as patch:
            patch.setattr(jax.random, "normal", lambda *_: case["noise"])
            y, stats = layer(inputs["x"], **overrides)
        return (y, stats.balance_loss), stats.dropped

    @jax.jit
    def run(inputs):
        (y, loss), pullback, dropped = jax.vjp(compute_outputs, inputs, has_aux=True)
        [gradients], [aux_gradients] = (
            pullback((case["dy"], 0.0)),
            pullback((jnp.zeros_like(y), 1.0)),
        )
        results = {"y": y, "l_aux": loss} | {f"grad.{key}": g for key, g in gradients.items()}
        routed = {f"auxgrad.{key}": g for key, g in aux_gradients.items() if "experts" not in key}
        return results | routed, dropped

    if "load_importance" in name:  # Tutel's own formula is incorrect.
        loss = functools.partial(compute_load_importance, case, gate["gate_noise"] / dims["E"])
        args = case["x"], case["param.gates.0.wg.weight"]
        corrected = oracle.evaluate(loss, *args), *oracle.compute_gradients(loss, 1, *args)
        keys = "l_aux", "auxgrad.x", "auxgrad.gates.0.wg.weight"
        case |= {key: np.float32(value) for key, value in zip(keys, corrected, strict=True)}
    results, dropped = run(inputs | {"x": case["x"]})
    assert_matches(results, case, exact=())
    assert dropped == np.sum(case["slots"] >= case["capacity"])


@parametrize_cases("te_router")
def test_transformer_engine_router(name, implementation):
    case, dims, options = load_case(name)
    num_experts, groups = dims["E"], (options["num_groups"], options["group_topk"])
    router = jmoe.Router(
        num_experts,
        num_experts,
        options["topk"],
        gate=lambda logits: logits,
        score=options["score_function"].replace("sqrt", "sqrt_"),
        normalize=not options["use_pre_softmax"],
        scale=options["scaling_factor"] or 1,
        groups=jmoe.ExpertGroups(*groups) if all(groups) else None,
        balancing_bias="expert_bias" in case,
    )
    if "expert_bias" in case:
        router.balancing_bias[...] = case["expert_bias"]

    def compute_outputs(logits):
        choices = router(logits, implementation=implementation)
        probs = to_dense_weights(choices.expert_ids, choices.weights, num_experts)
        loss = options["coeff"] * jmoe.losses.all_choices(choices.unbiased())
        return (probs, loss), choices.probabilities

    @jax.jit
    def run(logits):
        (probs, loss), pullback, scores = jax.vjp(compute_outputs, logits, has_aux=True)
        return {
            "probs": probs,
            "routing_map": (probs > 0).astype(jnp.int32),
            "grad_logits": pullback((case["d_probs"], 0.0))[0],
            "aux_scores": scores,
            "aux_loss": loss,
            "aux_grad_logits": pullback((jnp.zeros_like(probs), 1.0))[0],
        }

    results = run(case["logits"])
    assert_matches(results, case, exact=())
    oracle.assert_close(
        results["aux_grad_logits"], case["aux_grad_logits"]
    )  # Too small for an absolute tolerance.
