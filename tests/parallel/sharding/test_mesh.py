import jax
import pytest
from flax import nnx

import jmoe
from jmoe.parallel.sharding.mesh import AxisRoles, get_axis_roles
from tests.parallel.meshes import make_test_mesh, needs_8_devices

pytestmark = needs_8_devices


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        (dict(num_experts=64), (1, 8, 1)),
        (dict(num_experts=2), (4, 2, 1)),
        (dict(num_experts=12), (2, 4, 1)),
        (dict(num_experts=5), (8, 1, 1)),
        (dict(num_experts=2, tensor=4), (1, 2, 4)),
        (dict(num_experts=8, data=4), (4, 2, 1)),
        (dict(expert=2, tensor=2), (2, 2, 2)),
        (dict(data=2), (2, 4, 1)),
        (dict(data=2, expert=2), (2, 2, 1)),
    ],
)
def test_make_mesh_fills_in_the_sizes(options, shape):
    mesh = jmoe.make_mesh(**options)
    assert dict(mesh.shape) == dict(zip(("data", "expert", "tensor"), shape, strict=True))
    assert set(mesh.axis_types) == {jax.sharding.AxisType.Auto}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(num_experts=2, expert=8), r"2 experts cannot.*make_mesh\(data=4, expert=2, tensor=1"),
        (
            dict(num_experts=4, tensor=3),
            r"not fit 8 devices.*make_mesh\(data=2, expert=4, tensor=1",
        ),
        (dict(num_experts=2, data=2), r"not fit 8 devices.*make_mesh\(data=4, expert=2, tensor=1"),
        (dict(data=4, expert=4), "does not fit 8 devices"),
        (dict(expert=0), "expert must be at least 1"),
        ({}, "needs num_experts"),
    ],
)
def test_an_invalid_mesh_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jmoe.make_mesh(**options)


def test_roles_follow_axis_names_unless_mapped():
    with jax.set_mesh(make_test_mesh(data=2, a=2, b=2)):
        assert get_axis_roles() == AxisRoles((), ("data",), (), (), (), unassigned=("a", "b"))
        with jmoe.mesh_axes(replica=("a", "b")):
            assert get_axis_roles() == AxisRoles(("a", "b"), ("data",), (), (), ())
        with jmoe.mesh_axes(expert=("data", "a")):
            assert get_axis_roles() == AxisRoles(("b",), (), ("data", "a"), (), ())
        with jmoe.mesh_axes(expert="c"), pytest.raises(ValueError, match="mesh has only"):
            get_axis_roles()
    with pytest.raises(ValueError, match="one role"), jmoe.mesh_axes(data="a", expert="a"):
        pass


@pytest.mark.parametrize(
    ("sizes", "roles", "experts", "shard_shape"),
    [
        (dict(ep=8), {}, 16, (2, 24, 8)),
        (dict(ep=8), {}, 2, (2, 3, 8)),
        (dict(dp=2, ep=4), {}, 4, (1, 12, 8)),
        (dict(dp=2, ep=4), {}, 8, (1, 24, 8)),
        (dict(dp=2, ep=4), dict(replica="dp"), 8, (2, 24, 8)),
        (dict(data=2, expert=1, model=4), {}, 8, (2, 12, 8)),
        (dict(pod=2, expert=4), {}, 8, (2, 24, 8)),
        (dict(dp=8), dict(replica="dp"), 8, (8, 24, 8)),
    ],
)
def test_a_device_holds_all_the_experts_only_along_a_replica_axis(
    sizes, roles, experts, shard_shape
):
    with jax.set_mesh(make_test_mesh(**sizes)), jmoe.mesh_axes(**roles):
        linear = nnx.eval_shape(lambda: jmoe.ExpertLinear(24, 8, experts, rngs=nnx.Rngs(0)))
        jmoe.shard_experts(linear)
    kernel = linear.kernel.get_value()
    assert kernel.sharding.shard_shape(kernel.shape) == shard_shape


def test_a_new_mapping_retraces():
    count_expert_axes = jax.jit(lambda: len(get_axis_roles().expert))
    with jax.set_mesh(make_test_mesh(a=2, b=4)):
        assert count_expert_axes() == 0
        with jmoe.mesh_axes(expert=("a", "b")):
            assert count_expert_axes() == 2
