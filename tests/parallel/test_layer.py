"""On any mesh and under any strategy, a layer's results equal those on one device.

Each case is a large program to compile, so by default a few run that together cover each kind,
mesh and strategy. `JMOE_EVERY_MESH=1` runs all the combinations.
"""

import functools
import itertools
import os

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests.oracle import assert_close
from tests.parallel.layers import build_layer, compute_results, make_inputs
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices

# B and T. None has a batch that divides 8 devices.
SHAPES = {
    "mlp": (2, 63),
    "two experts": (3, 21),
    "custom": (4, 30),
    "sequence": (3, 13),
    "attention": (3, 13),
    "expert choice": (3, 13),
}
# The axes' sizes, their type, their roles, and x's sharding.
MESHES = {
    "expert": (dict(expert=8), AxisType.Auto, {}, jax.P()),
    "data": (dict(data=4, expert=2), AxisType.Auto, {}, jax.P()),
    "all three": (dict(data=2, expert=2, tensor=2), AxisType.Auto, {}, jax.P()),
    "tensor": (dict(replica=2, tensor=4), AxisType.Auto, {}, jax.P()),
    "explicit": (dict(sequence=2, expert=4), AxisType.Explicit, {}, jax.P(None, None, "expert")),
    "own names": (
        dict(a=2, b=2, c=2),
        AxisType.Explicit,
        dict(expert=("a", "c"), data="b"),
        jax.P(),
    ),
    "no roles": (dict(dp=2, ep=4), AxisType.Auto, {}, jax.P()),
}
# With so few tokens, the default slack would leave little for overflow rounds.
STRATEGIES = {
    "default": None,
    "exchange": jmoe.Strategy("exchange_tokens", slack=0.5),
    "gather tokens": jmoe.Strategy("gather_tokens", chunks=2, slack=0.5),
    "gather weights": "gather_weights",
    "two stages": jmoe.Strategy("exchange_tokens", chunks=2, devices_per_host=2, slack=0.9),
    "redundant": jmoe.Strategy(
        "exchange_tokens", devices_per_host=4, slack=0.5, redundant_experts=1
    ),
}
COVERING_CASES = [
    ("mlp", "all three", "exchange"),
    ("mlp", "explicit", "gather tokens"),
    ("mlp", "data", "gather weights"),
    ("mlp", "own names", "two stages"),
    ("two experts", "no roles", "default"),
    ("custom", "expert", "redundant"),
    ("sequence", "all three", "exchange"),
    ("attention", "explicit", "default"),
    ("expert choice", "tensor", "gather tokens"),
]
EVERY_CASE = [
    (kind, mesh, strategy)
    for kind, mesh, strategy in itertools.product(SHAPES, MESHES, STRATEGIES)
    if kind != "two experts" or mesh in ("data", "all three", "tensor", "no roles")
    if strategy != "redundant" or kind not in ("sequence", "attention")
]


@functools.cache
def compute_reference(kind):
    layer = build_layer(kind)
    parameters = jax.device_get(nnx.state(layer, nnx.Param))
    runs = [compute_results(layer, *make_inputs(SHAPES[kind], skewed)) for skewed in (False, True)]
    return parameters, jax.device_get(runs)


@pytest.mark.parametrize(
    ("kind", "mesh", "strategy"), EVERY_CASE if os.getenv("JMOE_EVERY_MESH") else COVERING_CASES
)
def test_a_mesh_changes_no_result(kind, mesh, strategy):
    if os.getenv("JMOE_EVERY_MESH"):
        jax.clear_caches()  # Otherwise the programs would exhaust the process's memory maps.
    parameters, runs = compute_reference(kind)
    sizes, axis_type, roles, spec = MESHES[mesh]
    with jax.set_mesh(make_test_mesh(axis_type, **sizes)), jmoe.mesh_axes(**roles):
        layer = build_layer(kind)
        jax.tree.map(np.testing.assert_array_equal, nnx.state(layer, nnx.Param), parameters)
        for skewed, expected in enumerate(runs):
            x, *rest = make_inputs(SHAPES[kind], skewed)
            x = jax.device_put(x, spec)
            actual = compute_results(layer, x, *rest, STRATEGIES[strategy])
            assert_close(actual, expected, 2e-5)
        y, _ = actual[1]
        if axis_type == AxisType.Explicit and y.shape == x.shape:
            assert y.sharding.is_equivalent_to(x.sharding, x.ndim)
