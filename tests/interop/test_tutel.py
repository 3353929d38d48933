import jax
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe.interop import load_tutel
from tests.modules.test_reference import make_tutel_layer
from tests.ops.helpers import assert_same_bits
from tests.ops.test_reference import assert_matches, load_case, parametrize_cases
from tests.parallel.meshes import needs_8_devices


def select_by_prefix(case, prefix):
    return {k.removeprefix(prefix): v for k, v in case.items() if k.startswith(prefix)}


def get_rank_states(case, num_ranks):
    shards = select_by_prefix(case, "shard.")
    return [
        select_by_prefix(case, "param.") | {k: v[rank] for k, v in shards.items()}
        for rank in range(num_ranks)
    ]


def make_abstract_layer(gated=False, use_bias=True, sizes=(6, 8, 2)):
    def build_layer():
        rngs, experts_type = nnx.Rngs(0), jmoe.GatedMLPExperts if gated else jmoe.MLPExperts
        experts = experts_type(*sizes, use_bias=use_bias and not gated, rngs=rngs)
        return jmoe.MoE(jmoe.Router(sizes[0], sizes[2], rngs=rngs), experts)

    return nnx.eval_shape(build_layer)


@pytest.mark.parametrize(
    "name", ["ffn_cosine_k2", "ffn_nobias_outdim", "ffn_two_gates_call_overrides", "llama_k2_cf1"]
)
def test_loaded_layer_matches_tutel(name):
    case, dims, options = load_case(f"tutel_layer_{name}.npz")
    overrides = dict(options["call"])
    index = overrides.pop("gate_index", 0)
    moe = nnx.eval_shape(lambda: make_tutel_layer(dims, options, options["gate_type"][index]))
    state = {f"blocks.3.moe.{k}": v for k, v in select_by_prefix(case, "param.").items()}
    load_tutel(moe, state | {"embed.weight": np.ones(3)}, prefix="blocks.3.moe", gate_index=index)
    moe.router.noise = None
    y = jax.jit(lambda moe: moe(case["x"], **overrides)[0])(moe)
    assert_matches({"y": y}, case, exact=())


@parametrize_cases("tutel_dist")
def test_joins_the_shards_of_all_ranks(name):
    case, dims, _ = load_case(name)
    unsharded, joined = (
        make_abstract_layer("llama" in name, sizes=[dims[n] for n in "MHE"]) for _ in range(2)
    )
    load_tutel(unsharded, select_by_prefix(case, "param."))
    load_tutel(joined, get_rank_states(case, dims["W"]))
    jax.tree.map(assert_same_bits, nnx.state(joined), nnx.state(unsharded))


def test_trims_the_padding_of_uneven_shards():
    def make_flat_shards(unsharded):  # Two ranks share each expert's 15 values, and have 8 each.
        return np.pad(unsharded.reshape(2, 15), [(0, 0), (0, 1)], constant_values=np.nan).reshape(
            4, 8
        )

    up = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
    ranks = [
        {"gates.0.wg.weight": np.ones((2, 3))} | {f"experts.W_fc{i}": shard for i in (1, 2, 3)}
        for shard in make_flat_shards(up)
    ]
    load_tutel(moe := make_abstract_layer(gated=True, sizes=(3, 5, 2)), ranks)
    assert_same_bits(moe.experts.up.kernel[...], up)


@needs_8_devices
def test_keeps_a_layer_sharded():
    case = load_case("tutel_dist4_ffn_two_experts_data.npz")[0]
    with jax.set_mesh(jmoe.make_mesh(num_experts=2)):
        load_tutel(moe := make_abstract_layer(), get_rank_states(case, 4))
    sharding = moe.experts.down.kernel.sharding
    load_tutel(moe, get_rank_states(case, 4))
    assert moe.experts.down.kernel.sharding == sharding and sharding.spec[0] == "expert"
    assert_same_bits(moe.experts.down.kernel[...], case["param.experts.batched_fc2_w"])


@pytest.mark.parametrize(("name", "kept", "absent"), [("fc1", "down", "up"), ("fc2", "up", "down")])
def test_a_layer_with_one_bias(name, kept, absent):
    ranks = get_rank_states(load_case("tutel_dist4_ffn_two_experts_data.npz")[0], 4)
    load_tutel(moe := make_abstract_layer(), ranks)
    expected = getattr(moe.experts, kept).bias[...]
    assert np.any(getattr(moe.experts, absent).bias[...])
    for index, rank in enumerate(ranks):
        del rank[f"experts.batched_{name}_bias"]
        if index == 0:
            with pytest.raises(ValueError, match=f"rank 0 lacks experts.batched_{name}_bias"):
                load_tutel(moe, ranks)
    load_tutel(moe, ranks)
    assert_same_bits(getattr(moe.experts, kept).bias[...], expected)
    assert not np.any(getattr(moe.experts, absent).bias[...])

    getattr(moe.experts, absent).bias = None  # Then training has no second bias either.
    load_tutel(moe, ranks)
    gradients = jax.eval_shape(jax.grad(lambda moe: moe(np.ones((3, 6), "f4"))[0].sum()), moe)
    assert getattr(gradients.experts, absent).bias is None
    without_biases = [{k: v for k, v in rank.items() if "bias" not in k} for rank in ranks]
    with pytest.raises(ValueError, match=r"lacks experts\.batched_fc._bias"):
        load_tutel(make_abstract_layer(), without_biases)


def test_bad_state():
    ranks = get_rank_states(load_case("tutel_dist4_ffn_two_experts_data.npz")[0], 4)
    other_run = ranks[3] | {"gates.0.wg.weight": np.ones((2, 6))}
    for moe, state, message in [
        (
            make_abstract_layer(),
            ranks[0],
            r"batched_fc2_bias has shape \(1, 3\) on rank 0.*all ranks",
        ),
        (make_abstract_layer(), ranks[:3], "3 ranks cannot hold 2 experts"),
        (make_abstract_layer(), [*ranks[:3], other_run], "wg.weight differs between ranks"),
        (make_abstract_layer(gated=True), ranks, "lacks experts.W_fc"),
        (make_abstract_layer(use_bias=False), ranks, "no weight for experts.batched_fc1_bias"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_tutel(moe, state)
        assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(moe))
