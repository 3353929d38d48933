"""NNX sharding metadata, optimizer state and abstract models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import jmoe
from jmoe.interop.weights import load_weights
from tests.modules.layers import make_tokens
from tests.oracle import assert_close
from tests.parallel.layers import FULL_ALL_GATHER, INIT, make_layer
from tests.parallel.meshes import make_test_mesh, needs_8_devices
from tests.parallel.programs import count_collective_bytes

pytestmark = needs_8_devices

D, H, E = 16, 32, 8
X = make_tokens(shape=(8, 4, D))


def make_initializer(names, **metadata):
    init = INIT["kernel_init"]
    return init if names is None else nnx.with_partitioning(init, names, **metadata)


def make_mlp_layer(names, **metadata):
    rngs, init = nnx.Rngs(0), make_initializer(names, **metadata)
    experts = jmoe.MLPExperts(
        D, H, E, use_bias=True, kernel_init=init, bias_init=INIT["bias_init"], rngs=rngs
    )
    router = jmoe.Router(D, E, kernel_init=INIT["kernel_init"], rngs=rngs)
    return jmoe.MoE(router, experts, strategy=FULL_ALL_GATHER)


build_mlp_layer = nnx.jit(make_mlp_layer, static_argnums=0)


def make_custom_experts(names):
    init = make_initializer(names)
    return jmoe.Experts(
        lambda rngs: nnx.Linear(D, H, kernel_init=init, rngs=rngs), E, rngs=nnx.Rngs(0)
    )


def get_shard_shape(variable):
    array = variable.get_value()
    return array.sharding.shard_shape(array.shape)


@jax.jit
def compute_gradients(layer, x):
    return jax.tree.leaves(jax.grad(lambda m, x: jnp.sum(m(x)[0] ** 2), (0, 1))(layer, x))


@pytest.mark.parametrize(
    ("sizes", "axis_type", "names", "rules", "up_spec"),
    [
        (dict(ep=4, tp=2), AxisType.Auto, (None, "tp"), (), P("ep", None, "tp")),
        (
            dict(a=2, b=2, c=2),
            AxisType.Explicit,
            ("embed", "mlp"),
            (("expert", ("c", "a")), ("embed", "b"), ("mlp", None)),
            P(("c", "a"), "b", None),
        ),
    ],
)
def test_partitioned_initializers_give_the_one_device_gradients(
    sizes, axis_type, names, rules, up_spec
):
    expected = compute_gradients(build_mlp_layer(None), X)
    with jax.set_mesh(make_test_mesh(axis_type, **sizes)), nnx.logical_axis_rules(rules):
        layer = build_mlp_layer(names)
        specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer.experts)))
        assert_close(compute_gradients(layer, X), expected, 2e-5)
        down_spec = P(up_spec[0], up_spec[2], up_spec[1])
        for name, spec in (("up", up_spec), ("down", down_spec)):
            assert specs[name]["kernel"] == spec
            sharding = getattr(layer.experts, name).kernel.sharding
            assert sharding.is_equivalent_to(jax.NamedSharding(sharding.mesh, spec), 3)


def test_metadata_keeps_an_fsdp_axis_from_becoming_the_expert_axis():
    with jax.set_mesh(make_test_mesh(fsdp=8, expert=1)):
        layer = nnx.eval_shape(lambda: make_mlp_layer(("fsdp", None)))
        layer.strategy = jmoe.Strategy("exchange_tokens")
        jmoe.shard_experts(layer)
        x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=P("fsdp"))
        sent_bytes = count_collective_bytes(jax.jit(lambda m, x: m(x)[0]).lower(layer, x).compile())
    assert get_shard_shape(layer.experts.up.kernel) == (E, D // 8, H)
    assert sent_bytes == {"all-gather": 2 * E * D * H * 4}


def test_new_logical_rules_retrace_the_layer():
    def trace(rules):
        with nnx.logical_axis_rules(rules):
            return str(jax.make_jaxpr(lambda m: m(X)[0])(layer))

    layer = nnx.eval_shape(lambda: make_mlp_layer(("embed", None)))
    with jax.set_mesh(make_test_mesh(x=8)):
        assert "reduce_scatter" in trace([("expert", "x"), ("embed", None)])
        assert "reduce_scatter" not in trace([("expert", None), ("embed", "x")])


def test_every_module_takes_a_partitioned_initializer():
    @nnx.jit
    def make_modules():
        options = dict(kernel_init=make_initializer((None, "model")), rngs=nnx.Rngs(0))
        return (
            jmoe.AttentionExperts(D, 4, E, **options),
            jmoe.ExpertLinear(D, H, E, **options),
            make_custom_experts((None, "model")),
            jmoe.SharedExperts(D, H, output_gate=True, **options),
            jmoe.FrozenExperts(jmoe.MLPExperts(D, H, E, **options)),
        )

    with jax.set_mesh(make_test_mesh(expert=2, model=4)):
        attention, linear, custom, shared, frozen = make_modules()
        ids = np.zeros((8, 4, 1), int)
        for experts, width in ((attention, D), (custom, H), (frozen, D)):
            y = jax.eval_shape(lambda m: m(X, ids, X[..., :1]), experts)
            assert y.shape == (8, 4, width)
    assert get_shard_shape(attention.query.kernel) == (4, D, D // 4)
    assert get_shard_shape(attention.out.kernel) == (4, D // 4, D)
    assert get_shard_shape(linear.kernel) == get_shard_shape(custom.stack.kernel) == (4, D, H // 4)
    assert get_shard_shape(custom.stack.bias) == (4, H)
    assert get_shard_shape(shared.down.kernel) == (H // 4, D)
    assert get_shard_shape(frozen.kernels["up"]) == (4, H // 4, D)


def test_metadata_can_name_the_mesh_and_the_expert_axis():
    layer = make_mlp_layer(("b", "a", None), mesh=make_test_mesh(a=2, b=4))
    assert get_shard_shape(layer.experts.down.kernel) == (2, H, D // 2)
    with pytest.raises(ValueError, match="one name for each"):
        nnx.eval_shape(lambda: make_mlp_layer(("a", "b", None, None)))


@pytest.mark.filterwarnings(
    "error::DeprecationWarning", "error::FutureWarning", "error::UserWarning"
)
@pytest.mark.parametrize("is_mesh_set", [True, False])
def test_optimizer_state_of_scanned_layers_is_sharded_like_the_weights(is_mesh_set):
    if not is_mesh_set and jax.__version_info__ < (0, 12):
        pytest.skip("In JAX 0.11, the type of zeros_like(weight) has no mesh.")

    @nnx.jit
    def make_optimizers(layers):
        factored = optax.adafactor(1e-3, min_dim_size_to_factor=2)
        return [nnx.Optimizer(layers, tx, wrt=nnx.Param) for tx in (optax.adam(1e-3), factored)]

    mesh = make_test_mesh(data=2, expert=4)
    with jax.set_mesh(mesh):
        layers = nnx.jit(nnx.vmap(lambda _: make_mlp_layer(None)))(jnp.arange(3))
    with jax.set_mesh(mesh if is_mesh_set else None):
        adam, _ = make_optimizers(layers)
    for moments in adam.opt_state[0].mu, adam.opt_state[0].nu:
        assert get_shard_shape(moments["experts"]["up"]["kernel"]) == (3, 2, D // 2, H)
    assert get_shard_shape(layers.experts.up.kernel) == (3, 2, D // 2, H)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_model_restores_sharded(axis_type, tmp_path):
    def make_state():
        layer = make_layer("custom")
        return layer, nnx.Optimizer(layer, optax.adam(1e-3), wrt=nnx.Param)

    saved = nnx.state(nnx.jit(make_state)())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        with jax.set_mesh(make_test_mesh(axis_type, data=2, expert=4)):
            state = nnx.eval_shape(make_state)
            jmoe.shard_experts(*state)
            restored = checkpointer.restore(tmp_path / "state", nnx.state(state))
    for actual, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(saved), strict=True):
        assert len(actual.sharding.device_set) == 8
        assert (actual == jax.device_put(expected, actual.sharding)).all()
    for tree in restored[0], restored[1]["opt_state"][0]["mu"]:
        assert get_shard_shape(tree["experts"]["stack"]["linear"]["kernel"]) == (2, 6, 5)


def test_shard_experts_moves_a_model_that_is_committed_to_one_device():
    layer = jax.device_put(build_mlp_layer(None), jax.devices()[0])
    with jax.set_mesh(make_test_mesh(expert=8)):
        jmoe.shard_experts(layer)
    assert {len(leaf.sharding.device_set) for leaf in jax.tree.leaves(layer)} == {8}


def test_loaded_weights_follow_their_metadata():
    with jax.set_mesh(make_test_mesh(fsdp=8, expert=1)):
        layer = nnx.eval_shape(lambda: make_mlp_layer(("fsdp", None)))
        layer.router.gate.kernel.set_metadata(out_sharding=("fsdp", None))
        values = {"experts.up.kernel": np.ones((E, D, H)), "router.gate.kernel": np.ones((D, E))}
        readers = {name: value.__getitem__ for name, value in values.items()}
        load_weights(layer, readers, dict.fromkeys(values, jnp.float32))
    assert get_shard_shape(layer.experts.up.kernel) == (E, D // 8, H)
    assert get_shard_shape(layer.router.gate.kernel) == (D // 8, E)
