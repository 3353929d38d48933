"""The collectives and the memory of compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from jmoe.parallel.dispatcher.buffer_sizes import BufferSizeModel
from tests.parallel import layers
from tests.parallel.dispatcher.test_buffer_sizes import SLACK, simulate_rounds
from tests.parallel.meshes import make_test_mesh, needs_8_devices
from tests.parallel.programs import count_collective_bytes

pytestmark = needs_8_devices

D, H = 256, 512
TOKENS = jax.P(("data", "expert", "tensor"))


def make_abstract_layer(experts, top_k, strategy=None):
    def make_module():
        rngs = nnx.Rngs(0)
        router = jmoe.Router(D, experts, top_k, rngs=rngs)
        return jmoe.MoE(router, jmoe.MLPExperts(D, H, experts, rngs=rngs), strategy=strategy)

    return nnx.eval_shape(make_module)


def lower_forward(tokens, experts, top_k, strategy=None):
    """Lowers a layer for `tokens` on each device of the current mesh, with no array made."""
    graph, state = nnx.split(make_abstract_layer(experts, top_k, strategy))
    shape = (jax.sharding.get_mesh().size, tokens, D)
    x = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=TOKENS)
    return jax.jit(lambda state, x: nnx.merge(graph, state)(x)).lower(state, x)


def test_all_to_all_bytes_and_memory_are_close_to_those_of_balanced_routing():
    tokens, experts, top_k = 1024, 64, 6
    with jax.set_mesh(jmoe.make_mesh(experts)):
        compiled = lower_forward(tokens, experts, top_k).compile()
    model = BufferSizeModel(tokens, top_k, experts, 8, 8)
    rounds, mean_rows = simulate_rounds(
        model, model.plan_all_to_all(SLACK, chunks=1), call_count=1000
    )
    sent_bytes = count_collective_bytes(compiled, rounds.mean())
    assert sent_bytes.keys() == {"all-to-all", "all-reduce"}
    assert sent_bytes["all-reduce"] < 16 * experts  # Statistics.

    assert 8 * mean_rows < 0.8 * tokens * top_k  # So sending a row for each assignment would fail.
    assert 1 < sent_bytes["all-to-all"] / (2 * 8 * mean_rows * D * 4) < 1.3
    assert 1 < count_collective_bytes(compiled, 1)["all-to-all"] / sent_bytes["all-to-all"] < 1.13

    # Under balanced routing a device computes what it would for its own tokens and experts alone.
    with jax.set_mesh(jmoe.make_mesh(data=1, expert=1)):
        single_device = lower_forward(tokens, experts // 8, top_k).compile()
    memory, single_device_memory = (
        c.memory_analysis().temp_size_in_bytes for c in (compiled, single_device)
    )
    assert memory < 2 * single_device_memory


@pytest.mark.parametrize(
    ("axis_type", "token_axes"),
    [(AxisType.Explicit, ("data", "expert")), (AxisType.Auto, ("expert", "sequence"))],
)
def test_gradients_of_sharded_sequences_gather_no_tokens_or_other_experts(axis_type, token_axes):
    experts, length, sizes = 16, 256, {"data": 2, "sequence": 2, "expert": 4}
    full_buffers = jmoe.Strategy("exchange_tokens", slack=8)

    def compute_loss(layer, x):
        y, stats = layer(x, strategy=full_buffers)
        return jnp.sum(y**2) + stats.balance_loss

    with jax.set_mesh(make_test_mesh(axis_type, **{name: sizes[name] for name in token_axes})):
        layer = make_abstract_layer(experts, top_k=2)
        jmoe.shard_experts(layer)
        batch = sizes[token_axes[0]]
        x = jax.ShapeDtypeStruct((batch, length, D), jnp.float32, sharding=jax.P(*token_axes))
        sent_bytes = count_collective_bytes(
            jax.jit(jax.grad(compute_loss, (0, 1))).lower(layer, x).compile()
        )
    own_experts = 2 * experts // 4 * D * H * 4
    rows = 4 * batch * length // 8  # Each of 4 devices has capacity for all of this one's tokens.
    assert 1 <= sent_bytes.pop("all-to-all") / (4 * rows * D * 4) < 1.02
    summed = sent_bytes.pop("all-reduce")
    if "data" in token_axes:
        assert sent_bytes == {"all-gather": own_experts, "reduce-scatter": own_experts // 2}
    else:
        assert not sent_bytes
        summed -= own_experts
    assert 0 < summed < 2.1 * D * experts * 4  # The router's gradient, over each axis.


@pytest.mark.parametrize(
    ("tokens", "top_k", "sizes", "expected"),
    [
        (64, 2, dict(expert=8), {"all_to_all"}),
        (4, 2, dict(expert=8), {"tokens"}),  # One device may get all of so few.
        (2**14, 2, dict(expert=8), {"weights"}),
        (64, 6, dict(data=1, expert=2), {"tokens"}),
    ],
)
def test_the_default_strategy_sends_the_fewest_bytes(tokens, top_k, sizes, expected):
    with jax.set_mesh(jmoe.make_mesh(**sizes)):
        text = lower_forward(tokens, 8, top_k).as_text()
    markers = {
        "all_to_all": "all_to_all" in text,
        "tokens": "reduce_scatter" in text,
        "weights": any(
            "all_gather" in line and f"<8x{D}x{H}x" in line for line in text.split("\n")
        ),
    }
    assert {name for name, seen in markers.items() if seen} == expected


@pytest.mark.parametrize("shape", [(2, 16), (4, 15)], ids=str)
def test_a_capacity_for_each_sequence_makes_xla_gather_no_choices(shape, capfd):
    full_buffers = jmoe.Strategy(slack=8)
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, expert=4, tensor=2)):
        run = jax.jit(lambda layer, x: layer(x, capacity_factor=1.25, strategy=full_buffers)[0])
        run.lower(make_abstract_layer(8, top_k=1), np.zeros((*shape, D), np.float32)).compile()
    assert "Involuntary full rematerialization" not in capfd.readouterr().err


def test_chunks_and_stages_each_get_their_own_transfers():
    def count_transfers(**options):
        strategy = jmoe.Strategy("exchange_tokens", slack=8, **options)
        lines = lower_forward(64, 8, 2, strategy).as_text().split("\n")
        return sum("all_to_all" in line and f"x{D}xf32" in line for line in lines)

    with jax.set_mesh(jmoe.make_mesh(8)):
        assert count_transfers(chunks=2, devices_per_host=4) == 2 * 2 * count_transfers() == 8


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kind", ["mlp", "custom"])
def test_weights_and_optimizer_state_are_initialized_sharded(kind, axis_type):
    @nnx.jit
    def make_module():
        layer = layers.make_layer(kind)
        optimizer = nnx.Optimizer(layer, optax.adam(1e-3), wrt=nnx.Param)
        return layer.experts, optimizer.opt_state[0].mu["experts"]

    with jax.set_mesh(make_test_mesh(axis_type, data=2, expert=2, tensor=2)):
        weights, moments = (nnx.to_pure_dict(nnx.state(part)) for part in make_module())
    parts = {
        "mlp": {"up": ((4, 6, 10), (4, 10)), "down": ((4, 10, 6), (4, 3))},
        "custom": {
            "linear": ((4, 3, 5), (4, 5))
        },  # A bias of 5 does not divide, and is replicated.
    }
    for state in weights, moments:
        for name, shapes in parts[kind].items():
            linear = state.get("stack", state)[name]
            assert tuple(linear[a].addressable_data(0).shape for a in ("kernel", "bias")) == shapes


def test_an_abstract_model_can_be_given_its_shardings():
    with jax.set_mesh(make_test_mesh(data=2, expert=4)):
        layer = nnx.eval_shape(lambda: layers.make_layer("mlp"))
        jmoe.shard_experts(layer)
    kernel = layer.experts.down.kernel.get_value()
    assert kernel.sharding.shard_shape(kernel.shape) == (2, 20, 6)


def test_an_initializer_runs_only_for_a_devices_own_experts():
    calls = []

    def init(key, shape, dtype):
        jax.debug.callback(calls.append, jax.random.key_data(key))
        return jnp.zeros(shape, dtype)

    with jax.set_mesh(jmoe.make_mesh(16)):
        linear = jmoe.ExpertLinear(3, 5, 16, kernel_init=init, rngs=nnx.Rngs(0))
    jax.effects_barrier()
    assert len(calls) == len({tuple(key.tolist()) for key in calls}) == 16
    assert linear.kernel[...].addressable_data(0).shape == (2, 3, 5)


def test_remat_does_not_recompute_top_k():
    @jax.grad
    @jax.checkpoint
    def gradient(x, layer):
        return jnp.sum(layer(x, strategy="gather_weights")[0] ** 2)

    with jax.set_mesh(jmoe.make_mesh(8)):
        program = jax.make_jaxpr(gradient)(np.ones((8, 4, layers.D)), layers.build_layer("mlp"))
    assert str(program).count("jmoe__select") == 1


def test_a_program_with_no_mesh_has_no_sharding_operations():
    layer = nnx.eval_shape(lambda: layers.make_layer("mlp"))
    program = str(jax.make_jaxpr(layers.compute_loss)(layer, *layers.make_inputs((2, 5), False)))
    assert not [
        word for word in ("shard_map", "psum", "sharding_constraint", "remat") if word in program
    ]


@pytest.mark.parametrize(
    ("sizes", "kind", "message"),
    [
        (dict(expert=8), "two experts", r"2 experts cannot.*make_mesh\(data=4, expert=2, tensor=1"),
        (dict(tensor=8), "mlp", r"d_hidden=20 cannot.*make_mesh\(data=1, expert=2, tensor=4"),
    ],
)
def test_an_invalid_mesh_error_names_a_valid_mesh(sizes, kind, message):
    built_without_it = layers.build_layer(kind)
    with jax.set_mesh(make_test_mesh(**sizes)):
        with pytest.raises(ValueError, match=message):
            layers.build_layer(kind)
        with pytest.raises(ValueError, match=message):
            layers.compute_results(built_without_it, *layers.make_inputs((2, 5), False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(method="all_to_all"), "strategy must be one of"),
        (dict(chunks=0), "chunks must be at least 1"),
        (dict(slack=0), "slack must be"),
    ],
)
def test_a_bad_strategy_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jmoe.Strategy(**options)
