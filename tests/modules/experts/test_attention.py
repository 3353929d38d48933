import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.experts.dense_attention import dense_attention
from tests.modules.layers import (
    TOLERANCES,
    B,
    D,
    E,
    T,
    assert_matches_formula,
    compile_with_gradients,
    get_parameters,
    make_choices,
    make_normal_initializer,
    make_router,
    make_tokens,
)
from tests.parallel.meshes import make_test_mesh, needs_8_devices

DOCUMENTS = np.arange(T) // np.array([[5], [T], [7]])
DOCUMENTS[2, 1:3], DOCUMENTS[2, -1] = 1, -4  # Ids need not be sorted or contiguous.
ALL_OPTIONS = {
    "rope_base": 100,
    "head_dim": 6,
    "num_kv_heads": 2,
    "use_bias": True,
    "sliding_window": 3,
}


def make_experts(num_experts=E, **options):
    initializers = {
        "kernel_init": make_normal_initializer(0),
        "bias_init": make_normal_initializer(1),
    }
    return jmoe.AttentionExperts(D, 4, num_experts, **initializers, **options, rngs=nnx.Rngs(0))


@compile_with_gradients
def run(experts, x, weights, ids, labels):
    return experts(x, ids, weights, **labels)


@pytest.mark.parametrize(
    ("options", "packed", "skews", "dtype"),
    [
        ({}, False, [0, 100], "float32"),
        (ALL_OPTIONS, True, [0.5], "float32"),
        ({"causal": False, "head_dim": 8, "dtype": "bfloat16"}, True, [0.5], "bfloat16"),
        ({"causal": False, "head_dim": 8, "dtype": "float16"}, False, [0.5], "float16"),
    ],
)
def test_equals_dense_attention_masked_to_each_experts_tokens(options, packed, skews, dtype):
    experts, x, dy = make_experts(**options), make_tokens(), make_tokens(dtype, seed=1)
    documents, positions = (
        (DOCUMENTS, 3 * np.arange(T)) if packed else (0 * DOCUMENTS, np.arange(T))
    )
    labels = {"segment_ids": documents, "positions": positions} if packed else {}
    for skew in skews:
        ids, weights = make_choices(skew)
        ids[0, 2], x[0, 2], ids[2, 5] = -1, np.nan, 4  # No expert, and the same one twice.
        results = run(dy, experts, x, weights, ids=ids, labels=labels)
        formula = dense_attention(experts, ids, documents, positions)
        assert_matches_formula(
            formula, results, dy, experts, x, weights, tolerance=TOLERANCES[dtype]
        )


def test_float64_precision_with_more_choices_than_experts():
    ids, positions = np.array([[[1, 0, 1], [0, 0, 0]]]), np.array([3, 10**5])
    x, weights = make_tokens("float64", shape=(1, 2, D)), np.ones(ids.shape)
    with jax.enable_x64():
        experts = make_experts(2, rope_base=100, param_dtype="float64")
        y = jax.jit(lambda experts: experts(x, ids, weights, positions=positions))(experts)
    formula = dense_attention(experts, ids, np.zeros((1, 2)), positions)
    oracle.assert_close(y, oracle.evaluate(formula, get_parameters(experts), x, weights), 1e-9)


@needs_8_devices
@pytest.mark.parametrize("is_expert_choice", [False, True])
def test_on_a_mesh_under_a_capacity_dropped_tokens_are_not_seen(is_expert_choice):
    experts = make_experts(4, **({"causal": False} if is_expert_choice else ALL_OPTIONS))
    x, dy = make_tokens(), make_tokens(seed=1)
    if is_expert_choice:
        gate = {"kernel_init": make_normal_initializer(0), "rngs": nnx.Rngs(0)}
        layer = jmoe.MoE(jmoe.ExpertChoiceRouter(D, 4, capacity=4, **gate), experts)
    else:
        layer = jmoe.MoE(make_router(4, normalize=False), experts, capacity=4, weight_inputs=True)
    logits = x @ np.asarray(layer.router.gate.kernel[...])
    if is_expert_choice:
        scores = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
        ids = np.where(scores >= np.sort(scores, axis=1)[:, -4:-3], np.arange(4), -1)
    else:
        routings = [oracle.top_k_routing(np.exp(scores), 2, capacity=4) for scores in logits]
        ids = np.array([np.where(r.kept, r.expert_ids, -1) for r in routings])
    assert (ids == -1).any()
    attend = dense_attention(experts, ids, DOCUMENTS, np.arange(T), layer.weight_inputs)

    def formula(parameters, x):
        probabilities = jax.nn.softmax(x @ parameters["router"]["gate"]["kernel"])
        return attend(parameters["experts"], x, jnp.take_along_axis(probabilities, ids, axis=-1))

    apply = compile_with_gradients(lambda layer, x: layer(x, segment_ids=DOCUMENTS)[0])
    with jax.set_mesh(make_test_mesh(expert=2, tensor=2)):
        results = apply(dy, layer, x)
    assert_matches_formula(formula, results, dy, layer, x)


@jax.jit
def run_full_pass(layer, x, mask):
    return layer(x, mask=mask, segment_ids=DOCUMENTS)[0]


def test_other_sequences_other_documents_and_later_tokens_do_not_leak():
    layer, x = jmoe.MoE(make_router(), make_experts(**ALL_OPTIONS)), make_tokens()
    changed, mask = make_tokens(seed=1), np.ones((B, T), bool)
    changed[1] = np.nan
    changed[0, 5:8] = x[0, 5:8]  # The start of the second document.
    y, changed_y = (run_full_pass(layer, x, mask)[0, 5:8] for x in (x, changed))
    oracle.assert_close(changed_y, y, 1e-6)


def test_decoding_equals_the_full_pass():
    layer, x = jmoe.MoE(make_router(), make_experts(**ALL_OPTIONS)), make_tokens()
    mask = np.random.default_rng(0).random((B, T)) < 0.8
    x[~mask] = np.nan
    step = jax.jit(jmoe.MoE.decode_step)
    cache, outputs = layer.init_cache((B,), T), []
    for span in [slice(0, 6), *(slice(t, t + 1) for t in range(6, T))]:
        y, cache = step(
            layer, x[:, span], cache, mask=mask[:, span], segment_ids=DOCUMENTS[:, span]
        )
        outputs.append(y)
    oracle.assert_close(np.concatenate(outputs, axis=1), run_full_pass(layer, x, mask))

    real = np.ones((B, 1), bool)
    y, _ = step(layer, make_tokens()[:, :1], cache, mask=real, segment_ids=DOCUMENTS[:, :1])
    assert np.isnan(y).all()
    with pytest.raises(ValueError, match="14 tokens do not fit a cache of 13"):
        jax.eval_shape(lambda: layer.decode_step(x[:, :1], cache))


def test_nan_stays_in_its_document():
    layer, x = jmoe.MoE(make_router(), make_experts(**ALL_OPTIONS)), make_tokens()

    @jax.jit
    def run_both_paths(layer, x):
        y, pullback = jax.vjp(lambda x: layer(x, segment_ids=DOCUMENTS)[0], x)
        decoded, _ = layer.decode_step(x, layer.init_cache((B,), T), segment_ids=DOCUMENTS)
        return y, pullback(y)[0], decoded

    poisoned, is_other = x.copy(), np.ones((B, T), bool)
    poisoned[0, 6], is_other[0, 5:10] = np.nan, False
    for actual, expected in zip(*(run_both_paths(layer, x) for x in (poisoned, x)), strict=True):
        assert np.isnan(actual[0, 6]).all()
        oracle.assert_close(np.asarray(actual)[is_other], np.asarray(expected)[is_other], 1e-6)


def test_nan_stays_with_its_expert_in_the_cache():
    keys = make_tokens(shape=(4, 1, 1, 2))
    values, labels = keys.copy(), np.zeros(4, np.int32)
    values[0] = np.nan
    cache = jmoe.KVCache(keys, values, np.array([[0], [1], [0], [1]]), labels, labels, np.int32(4))
    is_nan = np.isnan(jax.jit(jmoe.KVCache.attend)(cache, keys))
    assert is_nan.reshape(4, 2).tolist() == [[True] * 2, [False] * 2] * 2


def test_a_step_without_labels_continues_from_the_last_unmasked_token():
    experts = make_experts(**ALL_OPTIONS, dtype="float16")
    layer, x = jmoe.MoE(make_router(), experts), make_tokens()
    labels = {"segment_ids": 1 + np.arange(T) // np.array([[7], [T], [8]])}
    labels["positions"] = np.arange(T) % np.array([[7], [T], [8]]) + 5
    mask = np.ones((B, T), bool)
    mask[0, 9:11] = False  # The first prompt ends in padding, whose labels mean nothing.
    labels = {name: label * mask for name, label in labels.items()}

    @jax.jit
    def stepwise_and_whole(layer):
        prompt = {name: label[:, :11] for name, label in (labels | {"mask": mask}).items()}
        _, cache = layer.decode_step(x[:, :11], layer.init_cache((B,), T), **prompt)
        return layer.decode_step(x[:, 11:], cache)[0], layer(x, mask=mask, **labels)[0][:, 11:]

    stepwise, whole = stepwise_and_whole(layer)
    oracle.assert_close(stepwise, oracle.to_float64(whole), TOLERANCES["float16"])


@functools.cache
def measure_temporary_bytes(num_experts, length):
    layer = nnx.eval_shape(lambda: jmoe.MoE(make_router(num_experts), make_experts(num_experts)))
    step = jax.jit(jax.grad(lambda layer, x: layer(x)[0].sum(), argnums=1))
    compiled = step.lower(layer, jax.ShapeDtypeStruct((1, length, D), "float32")).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_memory_follows_the_assignments_and_not_the_experts():
    assert measure_temporary_bytes(64, 2048) < 1.5 * measure_temporary_bytes(8, 2048)


def test_memory_is_linear_in_the_sequence_length():
    assert measure_temporary_bytes(8, 20480) <= 12 * measure_temporary_bytes(8, 2048)


@pytest.mark.parametrize("shape", [(0, D), (0, T, D), (T, D), (2, B, T, D)])
def test_any_leading_axes(shape):
    layer = jmoe.MoE(make_router(), make_experts(**ALL_OPTIONS))
    assert jax.eval_shape(layer, make_tokens(shape=shape))[0].shape == shape


def decode(experts, batch_shape=(B,)):
    layer = jmoe.MoE(make_router(), experts)
    return layer.decode_step(make_tokens(), layer.init_cache(batch_shape, T))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jmoe.AttentionExperts(D, 3, E, rngs=nnx.Rngs(0)), "must divide d_model=16"),
        (lambda: jmoe.AttentionExperts(D, 4, E, 64, rngs=nnx.Rngs(0)), "causal must be one of"),
        (lambda: make_experts(num_kv_heads=3), "must divide num_heads=4"),
        (lambda: make_experts(head_dim=3, rope_base=10), "even head_dim"),
        (lambda: make_experts(sliding_window=0), "sliding_window"),
        (lambda: decode(make_experts(causal=False)), "causal jmoe.AttentionExperts"),
        (lambda: decode(make_experts(), B), "batch_shape must be a tuple"),
        (lambda: decode(make_experts(), (1,)), "to match the batch_shape"),
    ],
)
def test_bad_input(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(misuse)
