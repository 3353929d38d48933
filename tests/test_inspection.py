"""Printing, plots and the names in a profile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure

import jmoe
from tests.modules.layers import D, make_layer


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def routing():
    ids, weights = np.array([[0], [0], [0], [2], [-1]]), np.array([[0.5], [0.25], [1], [0.75], [1]])
    return jax.jit(lambda: jmoe.route(ids, weights, 3, capacity=2))()


def make_stats(counts, dropped=0):
    one = np.ones(np.shape(dropped), np.float32)
    return jmoe.MoEStats(one, 2 * one, np.array(counts), np.array(dropped), 4 * one.astype(int))


def test_routing_prints_a_table(routing):
    assert repr(routing).splitlines() == [
        "Routing: tokens [5], top_k 1, capacity 2, 1 of 4 assignments dropped (25.0%)",
        "expert  assignments  fraction  dropped",
        "     0            3     75.0%        1  " + "█" * 16 + "░" * 8,
        "     1            0      0.0%        0",
        "     2            1     25.0%        0  " + "█" * 8,
    ]


def test_stats_print_a_truncated_table():
    assert repr(make_stats([6, 2], 2)).startswith(
        "MoEStats: 4 tokens, 2 of 8 assignments dropped (25.0%)\nbalance_loss 1, z_loss 2\n"
    )
    assert "stack of [2]" in repr(make_stats([[6, 2], [0, 0]], [2, 0]))
    lines = repr(make_stats(range(256))).splitlines()
    assert len(lines) == 20 and lines[3].split()[0] == "255" and lines[-1].split()[0] == "0"


def test_repr_accepts_abstract_values(routing):
    texts = [repr(jax.tree.map(np.shape, routing)), repr(jax.tree.map(jnp.sum, make_stats([1, 2])))]
    texts.append(repr(jax.eval_shape(lambda r: texts.append(repr(r)) or r, routing)))
    assert len(texts) == 4 and all("counts=" in text for text in texts)


def test_expert_load(ax):
    history = [make_stats([[1, 1], [6, 2]], [0, 2]), make_stats([[1, 1], [0, 0]], [1, 0])]
    [mesh] = jmoe.plots.expert_load(history, [10, 20], layer=1, ax=ax).collections
    assert mesh.get_array().tolist() == [[1.5, 0], [0.5, 0]]
    with pytest.raises(ValueError, match="2 layers"):
        jmoe.plots.expert_load(history, ax=ax)


def test_drops(ax):
    line, _ = jmoe.plots.drops(make_stats([[6, 2], [4, 4]], [2, 0]), [10, 20], ax=ax).lines
    assert line.get_xydata().tolist() == [[10, 25], [20, 0]]
    with pytest.raises(ValueError, match="at least one step"):
        jmoe.plots.drops([], ax=ax)


def test_token_routes(ax, routing):
    jmoe.plots.token_routes(
        routing, ["a", "$^$", "c", "d", "e"], ax=ax
    ).figure.draw_without_rendering()
    assert ax.images[0].get_array().tolist() == [[0.5, 0.25, 1, 0, 0], [0] * 5, [0, 0, 0, 0.75, 0]]
    assert ax.collections[0].get_offsets().tolist() == [[2, 0]]
    with pytest.raises(ValueError, match="one sequence"):
        jmoe.plots.token_routes(jax.tree.map(lambda leaf: leaf[None], routing), ax=ax)


def test_a_profile_names_each_stage():
    layer = nnx.eval_shape(
        lambda: make_layer(capacity=2, shared=jmoe.SharedExperts(D, 4, rngs=nnx.Rngs(0)))
    )
    lowered = jax.jit(jmoe.MoE.__call__).lower(layer, jnp.ones((9, D)))
    text = lowered.as_text(debug_info=True)
    for stage in ("router", "capacity", "shared", "stats"):
        assert f"moe_{stage}/" in text
    for stage in ("dispatch", "grouped_matmul", "combine"):
        assert f"moe_experts/{stage}/" in text
