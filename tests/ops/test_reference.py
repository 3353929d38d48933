"""Replays the cases recorded from Tutel and TransformerEngine, gradients included."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests.ops.helpers import assert_same_bits

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
CASES = json.loads((REFERENCE_DIRECTORY / "cases.json").read_text())


def parametrize_cases(family):
    return pytest.mark.parametrize("name", [n for n in CASES if CASES[n]["family"] == family])


def load_case(name):
    with np.load(REFERENCE_DIRECTORY / name) as arrays:
        return dict(arrays), CASES[name]["dims"], CASES[name]["options"]


def assert_matches(results, case, exact):
    """Integers and the arrays named in `exact` must be equal, and other floats close."""
    for key, actual in results.items():
        expected = case[key]
        if key in exact or expected.dtype == np.int32:
            np.testing.assert_array_equal(actual, expected, err_msg=key, strict=True)
        else:
            bound = 1e-5 * max(1, np.abs(expected).max())
            np.testing.assert_allclose(actual, expected, 0, bound, err_msg=key, strict=True)


@parametrize_cases("tutel_route")
def test_tutel_routing(name, implementation):
    case, dims, options = load_case(name)
    factor, weight_outputs = options["capacity_factor"], options["is_postscore"]
    routing = functools.partial(
        jmoe.top_k_routing,
        top_k=dims["K"],
        normalize=options["normalize_gate"],
        priority="score" if options["batch_prioritized_routing"] else "choice",
        alignment=options["alignment"],
        **({"capacity_factor": factor} if factor > 0 else {"capacity": dims["C"]}),
    )

    def encode(x, scores):
        weighted = not weight_outputs
        return jmoe.encode(x, routing(scores), weighted=weighted, implementation=implementation)

    def decode(buffer, scores):
        weighted = weight_outputs
        return jmoe.decode(
            buffer, routing(scores), weighted=weighted, implementation=implementation
        )

    @jax.jit
    def replay(case):
        r = routing(case["scores"])
        out = dict(expert_ids=r.expert_ids, slots=r.slots, gates=r.weights, counts=r.counts)
        out |= dict(sample_ids=r.token_ids, top_ids=r.choice_ids, capacity=r.capacity)
        out["encoded"], pullback = jax.vjp(encode, case["x"], case["scores"])
        out["encode_grad_x"], out["encode_grad_scores"] = pullback(case["d_encoded"])
        out["decoded"], pullback = jax.vjp(decode, case["expert_out"], case["scores"])
        out["decode_grad_expert_out"], out["decode_grad_scores"] = pullback(case["d_decoded"])
        return out, r.dropped

    results, dropped = replay(case)
    if options["batch_prioritized_routing"]:
        del results["counts"]  # Tutel's are wrong, so none were recorded.
    assert_matches(results, case, exact={"encoded"} if weight_outputs else set())
    assert dropped == CASES[name]["observed"]["dropped"]


@parametrize_cases("te_mask")
def test_transformer_engine_mask_map(name, implementation):
    case, dims, options = load_case(name)

    @jax.jit
    def replay(case):
        alignment = options.get("align_size", 1)
        order = jmoe.Permutation.from_mask(case["routing_map"], dims["N"], alignment=alignment)

        def permute(x, probs):
            return jmoe.permute(x, order, implementation=implementation), order.row_weights(probs)

        def unpermute(rows, probs=None):
            return jmoe.unpermute(rows, order, probs, implementation=implementation)

        out = {
            "padded_tokens_per_expert" if alignment > 1 else "tokens_per_expert": order.group_sizes
        }
        (out["permuted"], out["permuted_probs"]), pullback = jax.vjp(
            permute, case["x"], case["probs"]
        )
        cotangents = case["d_permuted"], case["d_permuted_probs"]
        out["permute_grad_x"], out["permute_grad_probs"] = pullback(cotangents)
        out["unpermuted"], pullback = jax.vjp(unpermute, case["expert_out"])
        (out["unpermuted_grad_expert_out"],) = pullback(case["d_out"])
        out["merged"], pullback = jax.vjp(unpermute, case["expert_out"], case["probs"])
        out["merged_grad_expert_out"], out["merged_grad_probs"] = pullback(case["d_out"])
        return out

    results = replay(case)
    if CASES[name]["observed"]["routed_with_zero_prob"]:
        results["permuted_plain"] = results.pop("permuted")  # The recording without zeroed rows.
    exact = {"permuted", "permuted_plain", "permuted_probs", "unpermuted_grad_expert_out"}
    assert_matches(results, case, exact)


def test_transformer_engine_fp8_with_scales(implementation):
    case, dims, _ = load_case("te_mask_scaled_bytes.npz")

    @jax.jit
    def replay(routing_map, tree):
        order = jmoe.Permutation.from_mask(routing_map, dims["N"])
        return jmoe.permute(tree, order, implementation=implementation)

    def as_fp8(key):
        return case[key].astype(np.uint8).view(jnp.float8_e4m3fn)

    data, scales = replay(case["routing_map"], (as_fp8("bytes"), case["scales"]))
    assert_same_bits(data, as_fp8("permuted_bytes"))
    assert_same_bits(scales, case["permuted_scales"])


@parametrize_cases("te_index")
def test_transformer_engine_index_map(name, implementation):
    case, dims, _ = load_case(name)

    @jax.jit
    def replay(case):
        order = jmoe.Permutation.from_indices(case["indices"], dims["E"], dims["N"])
        out = {"order": order.row_map.row_pairs}
        out["permuted"], pullback = jax.vjp(
            lambda x: jmoe.permute(x, order, implementation=implementation), case["x"]
        )
        (out["permute_grad_x"],) = pullback(case["d_permuted"])
        out["merged"], pullback = jax.vjp(
            lambda rows, probs: jmoe.unpermute(rows, order, probs, implementation=implementation),
            case["expert_out"],
            case["probs"],
        )
        out["merged_grad_expert_out"], out["merged_grad_probs"] = pullback(case["d_out"])
        return out

    assert_matches(replay(case), case | {"order": case["order"][: dims["N"]]}, {"permuted"})


@parametrize_cases("te_chunks")
def test_transformer_engine_chunk_sort(name, implementation):
    case, _, _ = load_case(name)

    @jax.jit
    def replay(case):
        def sort(*tree):
            chunks = case["split_sizes"], case["sorted_index"]
            return jmoe.sort_chunks(tree, *chunks, implementation=implementation)

        out = {}
        (out["sorted"], out["sorted_probs"]), pullback = jax.vjp(sort, case["x"], case["probs"])
        out["grad_x"], out["grad_probs"] = pullback((case["d_sorted"], case["d_sorted_probs"]))
        return out

    results = replay(case)
    assert_matches(results, case, exact=set(results))
