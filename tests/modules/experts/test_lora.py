"""`LoRAExperts`, against the oracle on merged weights and against their run on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests import oracle
from tests.modules.layers import make_normal_initializer, make_tokens
from tests.parallel.meshes import make_test_mesh, needs_8_devices

T, D, H, E, RANK, ALPHA = 16, 12, 32, 4, 2, 3
INT4 = jmoe.WeightFormat("int4", block_shape=(1, 16), scale_dtype="float32")
X, DY = make_tokens(shape=(2, T, D))
IDS = np.random.default_rng(0).choice(E + 1, (T, 2), p=[0.1, 0.6, 0.1, 0.1, 0.1]) - 1
WEIGHTS = make_tokens(seed=1, shape=(T, 2))


def make_experts(weight_format=None, experts_type=jmoe.GatedMLPExperts, **options):
    rngs = nnx.Rngs(0)
    base = experts_type(D, H, E, use_bias=True, activation=jnp.tanh, **options, rngs=rngs)
    base = base if weight_format is None else jmoe.FrozenExperts(base, format=weight_format)
    return jmoe.LoRAExperts(base, RANK, alpha=ALPHA, rngs=rngs)


def randomize(make_module):
    """Builds a module with NumPy's random arrays, which need no compilation."""
    random = np.random.default_rng(0)

    def make_array(array):
        if array.dtype == np.uint8:
            return jnp.asarray(random.integers(256, size=array.shape, dtype=np.uint8))
        return jnp.asarray(random.normal(0, 0.1, array.shape).astype(array.dtype))

    return jax.tree.map(make_array, nnx.eval_shape(make_module))


def get_adapters(experts):
    return nnx.to_pure_dict(nnx.state(experts, nnx.LoRAParam))


@nnx.jit(static_argnames="strategy")
def compute_results(experts, strategy=None):
    """The output, and the gradients of the adapters, x and the routing weights."""

    def compute_loss(experts, x, weights):
        y = experts(x, IDS, weights, strategy=strategy)
        return jnp.sum(y * DY), y

    argnums = nnx.DiffState(0, nnx.LoRAParam), 1, 2
    (state, *others), y = nnx.grad(compute_loss, argnums=argnums, has_aux=True)(experts, X, WEIGHTS)
    return y, nnx.to_pure_dict(state), *others


def merge_parameters(base, adapters):
    return {
        name: base[name]
        | {"kernel": base[name]["kernel"] + ALPHA / RANK * a["lora_a"] @ a["lora_b"]}
        for name, a in adapters.items()
    }


@pytest.mark.parametrize(
    "options", [{"experts_type": jmoe.MLPExperts}, {"weight_format": INT4}], ids=["plain", "int4"]
)
def test_outputs_gradients_and_merge_match_the_oracle(options):
    experts = randomize(lambda: make_experts(**options))
    dense = experts.base.dequantize() if "weight_format" in options else experts.base
    base, adapters = jax.device_get((nnx.to_pure_dict(nnx.state(dense)), get_adapters(experts)))

    def formula(base, adapters, x, weights):
        merged = merge_parameters(base, adapters)
        named = {name: projection["kernel"] for name, projection in merged.items()}
        named |= {f"{name}_bias": projection["bias"] for name, projection in merged.items()}
        return oracle.expert_mlp(x, IDS, weights, named, jnp.tanh)

    args = base, adapters, X, WEIGHTS
    expected = oracle.evaluate(formula, *args), *oracle.compute_gradients(formula, DY, *args)[1:]
    oracle.assert_close(compute_results(experts), expected)
    merged = experts.merge()
    assert type(merged) is type(dense)
    oracle.assert_close(nnx.to_pure_dict(nnx.state(merged)), merge_parameters(base, adapters))
    oracle.assert_close(nnx.to_pure_dict(nnx.state(dense)), base, 0)
    narrow = nnx.eval_shape(lambda experts: experts.merge(jnp.bfloat16), experts)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow)} == {"bfloat16"}


@pytest.mark.parametrize("weight_format", [None, "fp8", "mxfp4"])
def test_the_initial_output_has_the_bits_of_the_base(weight_format):
    base = randomize(lambda: make_experts(param_dtype=jnp.bfloat16).base)
    base = base if weight_format is None else jmoe.FrozenExperts(base, format=weight_format)
    experts = jmoe.LoRAExperts(base, RANK, rngs=nnx.Rngs(0))
    call = jax.jit(lambda e: e(X.astype(jnp.bfloat16), IDS, WEIGHTS))
    actual, expected = call(experts), call(base)
    assert actual.dtype == jnp.bfloat16 and np.isfinite(np.float32(expected)).all()
    np.testing.assert_array_equal(actual, expected)


def test_training_changes_only_the_adapters_and_orbax_restores_them(tmp_path):
    base = randomize(lambda: make_experts().base)
    experts = jmoe.LoRAExperts(nnx.clone(base), RANK, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(experts, optax.sgd(0.01), wrt=nnx.LoRAParam)

    @nnx.jit
    def train_step(experts, optimizer):
        loss, gradients = nnx.value_and_grad(
            lambda e: jnp.sum((e(X, IDS, WEIGHTS) - DY) ** 2),
            argnums=nnx.DiffState(0, nnx.LoRAParam),
        )(experts)
        optimizer.update(experts, gradients)
        return loss

    losses = [train_step(experts, optimizer) for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    oracle.assert_close(jax.tree.leaves(experts.base), jax.tree.leaves(base), 0)
    restored = jmoe.LoRAExperts(base, RANK, rngs=nnx.Rngs(1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "adapters", nnx.state(experts, nnx.LoRAParam))
        checkpointer.wait_until_finished()
        target = nnx.state(restored, nnx.LoRAParam)
        nnx.update(restored, checkpointer.restore(tmp_path / "adapters", target))
    oracle.assert_close(get_adapters(restored), get_adapters(experts), 0)


@needs_8_devices
@pytest.mark.parametrize(
    ("weight_format", "axis_type", "sizes", "redundant_experts"),
    [
        (None, AxisType.Explicit, {"data": 2, "expert": 2, "tensor": 2}, 0),
        (INT4, AxisType.Auto, {"expert": 4, "tensor": 2}, 1),
    ],
    ids=["fsdp", "redundant"],
)
def test_a_mesh_changes_no_result(weight_format, axis_type, sizes, redundant_experts):
    experts = randomize(lambda: make_experts(weight_format))
    expected = compute_results(experts), jax.tree.leaves(experts.merge())
    strategy = jmoe.Strategy("exchange_tokens", slack=8, redundant_experts=redundant_experts)
    with jax.set_mesh(make_test_mesh(axis_type, **sizes)):
        jmoe.shard_experts(experts)
        actual = compute_results(experts, strategy), jax.tree.leaves(experts.merge())
    oracle.assert_close(actual, expected, 2e-5)


@needs_8_devices
def test_adapters_match_a_base_whose_blocks_the_tensor_axis_cannot_split():
    experts = nnx.eval_shape(lambda: make_experts(INT4))
    with jax.set_mesh(make_test_mesh(expert=2, tensor=4)):  # H has 2 blocks.
        y = nnx.eval_shape(lambda e: e(X, IDS, WEIGHTS, strategy="gather_tokens"), experts)
    assert y.shape == X.shape


@needs_8_devices
def test_adapters_are_sharded_as_their_kernels_with_the_same_initial_values():
    init = nnx.with_partitioning(make_normal_initializer(0), ("data", "tensor"))
    base = randomize(lambda: make_experts().base)
    expected = jmoe.LoRAExperts(base, RANK, rngs=nnx.Rngs(0))
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, data=2, expert=2, tensor=2)):
        named = nnx.jit(lambda: make_experts(kernel_init=init))()
        jmoe.shard_experts(base)
        experts = jmoe.LoRAExperts(base, RANK, rngs=nnx.Rngs(0))
    oracle.assert_close(get_adapters(experts), get_adapters(expected), 0)
    assert experts.up.lora_b.sharding.spec == jax.P("expert", "data", "tensor")
    assert named.up.lora_b.sharding.spec == jax.P("expert", None, "tensor")
    assert named.down.lora_a.sharding.spec == jax.P("expert", "tensor", None)


def test_a_stack_of_layers_is_wrapped_scanned_and_merged():
    def make_stack():
        base = nnx.vmap(lambda _: make_experts().base)(jnp.arange(2))
        return jmoe.LoRAExperts(base, RANK, alpha=ALPHA, rngs=nnx.Rngs(0))

    stack = randomize(make_stack)
    scan = nnx.jit(nnx.scan(lambda e: e(X, IDS, WEIGHTS), in_axes=0, out_axes=0))
    oracle.assert_close(scan(stack), scan(stack.merge()))
    assert stack.up.lora_a.shape == (2, E, D, RANK)


def test_select_experts_selects_their_adapters():
    layer = randomize(lambda: jmoe.MoE(jmoe.Router(D, E, rngs=nnx.Rngs(0)), make_experts()))
    selected = jmoe.select_experts(layer, [3, 0, 1])
    expected = jax.tree.map(lambda a: np.asarray(a)[[3, 0, 1]], jax.tree.leaves(layer.experts))
    oracle.assert_close(jax.tree.leaves(selected.experts), expected, 0)
    assert jax.eval_shape(selected, X)[0].shape == X.shape


def test_bad_input_is_named():
    experts = nnx.eval_shape(make_experts)
    wrap = functools.partial(jmoe.LoRAExperts, rngs=nnx.Rngs(0))
    custom = nnx.eval_shape(lambda: jmoe.AttentionExperts(D, 2, E, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="got AttentionExperts"):
        wrap(custom, RANK)
    with pytest.raises(TypeError, match=r"got LoRAExperts. Pass their merge\(\)"):
        wrap(experts, RANK)
    with pytest.raises(TypeError, match=r"LoRAExperts their merge\(\)"):
        jmoe.FrozenExperts(experts)
    with pytest.raises(ValueError, match="rank must be at least 1"):
        wrap(experts.base, 0)
    with pytest.raises(ValueError, match="alpha must be finite"):
        wrap(experts.base, RANK, alpha=np.nan)
    experts.down.lora_b = experts.up.lora_b
    with pytest.raises(ValueError, match=r"down.lora_b must have shape \(4, 2, 12\)"):
        nnx.eval_shape(lambda experts: experts(X, IDS, WEIGHTS), experts)
