import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmoe
from tests import oracle
from tests.modules.layers import (
    B,
    D,
    E,
    H,
    T,
    assert_matches_formula,
    compile_with_gradients,
    get_parameters,
    make_choices,
    make_layer,
    make_normal_initializer,
    make_router,
    make_tokens,
    to_dense_weights,
)
from tests.ops.helpers import list_primitives

MASK = np.arange(T) < np.array([[T], [2], [0]])
run_router = jax.jit(lambda router, x, **options: router(x, **options))


def make_logit_router(num_experts, top_k=2, **options):
    """A router whose tokens are its logits."""
    return jmoe.Router(num_experts, num_experts, top_k, gate=jnp.asarray, **options)


def make_identity_experts(num_experts):
    return jmoe.Experts(lambda rngs: nnx.Dropout(0), num_experts, rngs=nnx.Rngs(0))


def test_a_negative_bias_selects_only_from_the_kept_group():
    router = make_logit_router(
        8, score="sigmoid", groups=jmoe.ExpertGroups(2, 1), balancing_bias=True
    )
    router.balancing_bias[...] = np.full(8, -2, np.float32)
    logits = np.float32([[0, 0, 0, 0, 1, 3, 2, 0]])
    assert run_router(router, logits).expert_ids.tolist() == [[5, 6]]


@pytest.mark.parametrize(("rated_by", "expert"), [(1, 0), (2, 2)])
def test_group_scores_sum_the_top_rated_by_scores(rated_by, expert):
    router = make_logit_router(4, 1, groups=jmoe.ExpertGroups(2, 1, rated_by))
    assert run_router(router, np.log([[0.4, 0.01, 0.3, 0.29]])).expert_ids.tolist() == [[expert]]


@pytest.mark.parametrize(("sum_logits", "expected"), [(False, [0, 1]), (True, [2, 3])])
def test_groups_sum_scores_or_logits(sum_logits, expected):
    groups = jmoe.ExpertGroups(2, 1, sum_logits=sum_logits)
    router = make_logit_router(4, groups=groups, normalize="always")
    assert run_router(router, np.float32([[3, -3, 2.1, 1.9]])).expert_ids.tolist() == [expected]


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_groups_rank_scores_that_underflow_or_saturate(score):
    router = make_logit_router(6, 3, score=score, groups=jmoe.ExpertGroups(3, 2))
    logits = [
        [0, -900, -700, -800, -600, -500],
        [20, 30, 0, 0, 40, 50],
        [0, -1, 2, -np.inf, 1, -np.inf],
    ]
    choices = run_router(router, np.float32(logits))
    assert choices.expert_ids.tolist() == [[0, 5, 4], [5, 4, 1], [2, 4, 3]]
    np.testing.assert_allclose(choices.weights.sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_extreme_logits_keep_their_order_weights_and_gradients(score):
    router, logits = (
        make_logit_router(3, score=score),
        np.float32([[-300, -200, -201], [30, 50, 40]]),
    )
    choices = run_router(router, logits)
    assert choices.expert_ids.tolist() == [[1, 2], [1, 2]]
    np.testing.assert_allclose(choices.weights.sum(1), 1, rtol=1e-6)
    assert np.isfinite(jax.jit(jax.grad(lambda x: router(x).weights[:, 0].sum()))(logits)).all()


def test_a_normalizing_gate_has_finite_gradients_with_padding():
    class Gate(jmoe.LinearGate):
        def __call__(self, x):
            return super().__call__(x / jnp.linalg.norm(x, axis=-1, keepdims=True))

    gate = Gate(D, E, use_bias=True, kernel_init=make_normal_initializer(0), rngs=nnx.Rngs(0))
    loss = jax.grad(lambda router, x: router(x, mask=MASK).weights[..., 0].sum())
    gradients = jax.jit(loss)(jmoe.Router(D, E, gate=gate), make_tokens() * MASK[..., None])
    assert all(np.abs(leaf).min() > 0 for leaf in jax.tree.leaves(gradients))


def test_noise_changes_the_weights_but_not_the_expert_inputs():
    noise = jmoe.RouterNoise(jitter=0.5, rngs=nnx.Rngs(0))
    layer = jmoe.MoE(make_router(1, 1, score="sigmoid", noise=noise), make_identity_experts(1))
    x, call = make_tokens(), nnx.jit(lambda layer, x: layer(x)[0])
    first, second = (np.asarray(call(layer, x)) / x for _ in range(2))
    np.testing.assert_allclose(first, first[..., :1] * np.ones(D), rtol=1e-5)
    assert (first != second).all()
    layer.eval()
    oracle.assert_close(call(layer, x), x * jax.nn.sigmoid(x @ layer.router.gate.kernel[...]))


def test_jitter_range_and_noise_std():
    router = make_logit_router(50, noise=jmoe.RouterNoise(std=0.3, jitter=0.1, rngs=nnx.Rngs(0)))
    choices = jax.device_get(run_router(router, np.ones((100, 50), np.float32)))
    np.testing.assert_allclose([choices.logits.min(), choices.logits.max()], [0.9, 1.1], atol=1e-3)
    np.testing.assert_allclose(np.std(choices.noisy_logits - choices.logits), 0.3, rtol=0.05)


def test_the_bias_is_updated_once_per_step_and_not_by_the_optimizer():
    layer = jmoe.MoE(
        make_logit_router(4, 1, balancing_bias=True),
        make_identity_experts(4),
        shared=nnx.Linear(4, 4, rngs=nnx.Rngs(0)),
    )
    layer.router.balancing_bias[...] = np.ones(4, np.float32)  # Weight decay would reduce it.
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=1), wrt=nnx.Param)
    microbatches = jax.nn.one_hot(np.array([[0, 0, 0, 0], [0, 0, 1, 1]]), 4, dtype=jnp.bfloat16)

    def loss(layer):
        outputs, stats = zip(*map(layer, microbatches), strict=True)
        return jnp.sum(sum(outputs)), sum(part.counts for part in stats)

    @nnx.jit
    def step(layer, optimizer):
        gradients, counts = nnx.grad(loss, has_aux=True)(layer)
        optimizer.update(layer, gradients)
        jmoe.update_balancing_bias(layer, counts)

    step(layer, optimizer)
    expected = 1 + np.float32([-1e-3, 0, 1e-3, 1e-3])
    np.testing.assert_array_equal(layer.router.balancing_bias[...], expected, strict=True)


def test_stacked_biases_are_updated_from_exact_per_layer_counts():
    router = nnx.vmap(lambda _: make_logit_router(3, balancing_bias=True))(np.arange(2))
    large_count = 2**28
    jmoe.update_balancing_bias(
        router, np.array([[large_count - 1, large_count, large_count + 1], [1, 1, 2]]), rate=1
    )
    assert router.balancing_bias[...].tolist() == [[1, 0, -1], [1, 1, -1]]


def test_the_bias_update_is_exact_when_counts_overflow_int32():
    rng = np.random.default_rng(0)
    offsets = np.array([[0], [2**29], [2**31 - 2], [2**32 - 4]])
    counts = np.vstack([offsets + rng.integers(0, 4, (4, 7)), rng.integers(0, 2**32, (8, 7))])
    counts[1] = 2**30 + np.arange(7)  # Expert 3 is at the mean.
    expected = np.sign(counts.sum(axis=1, keepdims=True) - 7 * counts)

    def get_update(counts):
        return jmoe.linen.update_balancing_bias(jnp.zeros(counts.shape), counts, rate=1)

    np.testing.assert_array_equal(jax.jit(get_update)(counts.astype(np.int32)), expected)
    np.testing.assert_array_equal(get_update(counts + 2**40), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_bias_is_updated_in_float32(dtype):
    router, counts = make_logit_router(2, balancing_bias=True), np.array([0, 2])
    bias = jnp.full(2, 8, dtype)
    router.balancing_bias.set_value(bias)
    nnx.jit(jmoe.update_balancing_bias)(router, counts)
    for updated in router.balancing_bias[...], jmoe.linen.update_balancing_bias(bias, counts):
        np.testing.assert_array_equal(updated, 8 + np.float32([1e-3, -1e-3]), strict=True)


def test_the_advice_for_a_capacity_factor_of_zero_drops_nothing():
    layer = make_layer(capacity=1)
    with pytest.raises(ValueError, match=r"pass capacity_factor=math\.inf"):
        jax.eval_shape(lambda: layer(X, capacity_factor=0))
    assert jax.jit(lambda x: layer(x, capacity_factor=math.inf)[1].dropped)(X) == 0


@pytest.mark.parametrize("name", ["all_choices", "first_choice", "per_sequence", "load_importance"])
def test_losses_ignore_padding(name):
    router = make_logit_router(E, noise=jmoe.RouterNoise(std=1, rngs=nnx.Rngs(0)))
    router.eval()
    loss = jax.jit(lambda x, mask: getattr(jmoe.losses, name)(router(x, mask=mask)))
    x = np.where(MASK[..., None], make_tokens(shape=(B, T, E)), np.nan)
    if name == "per_sequence":
        expected = np.mean(
            [jmoe.losses.all_choices(run_router(router, x[i, MASK[i]])) for i in (0, 1)]
        )
    else:
        expected = loss(x[MASK], None)
    oracle.assert_close(loss(x, MASK), expected)
    assert loss(x, np.zeros_like(MASK)) == 0


@pytest.mark.parametrize("kind", ["groups", "expert choice"])
def test_checkpoint_does_not_recompute_top_k(kind):
    router = (
        make_router(4, groups=jmoe.ExpertGroups(2, 1))
        if kind == "groups"
        else make_expert_choice_router()
    )
    get_weights = jax.checkpoint(lambda x: router(x).weights)
    weights, pullback = jax.jit(lambda x: jax.vjp(get_weights, x))(make_tokens())
    assert "jmoe__select" in list_primitives(get_weights, make_tokens())
    assert "jmoe__select" not in list_primitives(pullback, weights)


def compute_weighted_mlps(parameters, x, weights):
    """`weights [..., E]` times every gated expert's output."""
    gate, up, down = (parameters["experts"][name]["kernel"] for name in ("gate", "up", "down"))
    hidden = jax.nn.silu(x[:, None] @ gate) * (x[:, None] @ up)
    return jnp.einsum("bte,beto->bto", weights, hidden @ down)


def test_replayed_ids_get_weights_and_gradients_from_the_gate():
    layer, x, dy = make_layer(), make_tokens(), make_tokens(seed=1)
    ids, _ = make_choices(0, top_k=3)
    ids[0, :3] = [[1, -1, 2], [E, -1, -7], [3, 3, 0]]

    def formula(parameters, x):
        scores = jnp.exp(x @ parameters["router"]["gate"]["kernel"])
        scores *= to_dense_weights(ids, np.ones(ids.shape))
        total = scores.sum(-1, keepdims=True)
        return compute_weighted_mlps(parameters, x, scores / jnp.where(total > 0, total, 1))

    run = compile_with_gradients(lambda layer, x: layer(x, expert_ids=ids)[0])
    assert_matches_formula(formula, run(dy, layer, x), dy, layer, x)


def test_replayed_duplicate_ids_count_against_the_capacity():
    layer, ids = make_layer(capacity=T), np.zeros((B, T, 2), int)
    assert jax.jit(lambda x: layer(x, expert_ids=ids)[1].dropped)(make_tokens()) == B * T


def test_two_routers_train_one_set_of_experts():
    first, x = make_layer(), make_tokens()
    layers = nnx.List([first, jmoe.MoE(make_router(top_k=1, seed=1), first.experts)])

    @nnx.jit
    def gradients(layers):
        joint_gradients = nnx.grad(lambda layers: sum(layer(x)[0].sum() for layer in layers))(
            layers
        )
        return joint_gradients, [
            nnx.grad(lambda layer: layer(x)[0].sum())(layer) for layer in layers
        ]

    joint_gradients, separate_gradients = gradients(layers)
    assert "experts" not in joint_gradients[1]
    expected = jax.tree.map(
        jnp.add, separate_gradients[0]["experts"], separate_gradients[1]["experts"]
    )
    oracle.assert_close(joint_gradients[0]["experts"], expected)


def make_expert_choice_router(num_experts=E, **options):
    initializers = {"kernel_init": make_normal_initializer(0), "rngs": nnx.Rngs(0)}
    return jmoe.ExpertChoiceRouter(D, num_experts, **initializers, **options)


def test_each_expert_selects_its_top_unmasked_tokens():
    layer = jmoe.MoE(make_expert_choice_router(capacity_factor=1.5), make_layer().experts)
    x, dy = make_tokens(), make_tokens(seed=1)
    scores = np.asarray(jax.nn.softmax(x @ layer.router.gate.kernel[...])) * MASK[..., None]
    is_selected = (scores >= np.sort(scores, axis=1)[:, -4, None]) & MASK[
        ..., None
    ]  # 1.5 * ceil(T / E)

    def formula(parameters, x):
        x = jnp.where(MASK[..., None], x, 0)
        weights = jax.nn.softmax(x @ parameters["router"]["gate"]["kernel"]) * is_selected
        return compute_weighted_mlps(parameters, x, weights)

    x[~MASK] = np.nan
    run = compile_with_gradients(lambda layer, x: layer(x, mask=MASK)[0])
    assert_matches_formula(formula, run(dy, layer, x), dy, layer, x)
    stats = jax.jit(lambda x: layer(x, mask=MASK, capacity=3)[1])(x)
    assert (stats.counts.tolist(), stats.dropped) == ([3 + 2] * E, 0)


def test_expert_choice_allocates_rows_for_selected_tokens_only():
    tokens, num_experts = 4096, 64

    def step(x):
        experts = jmoe.GatedMLPExperts(D, H, num_experts, rngs=nnx.Rngs(0))
        layer = jmoe.MoE(make_expert_choice_router(num_experts, capacity_factor=2), experts)
        return jax.grad(lambda layer, x: layer(x)[0].sum(), argnums=(0, 1))(layer, x)

    text = jax.jit(step).lower(make_tokens(shape=(tokens, D))).as_text()
    rows = [
        math.prod(map(int, axes.split("x")))
        for axes in re.findall(rf"<([\dx]+)x(?:{D}|{H})xf", text)
    ]
    assert 2 * tokens <= max(rows) < 5 * tokens


def test_mixture_of_depths_runs_a_block_on_the_selected_tokens_in_order():
    class Block(nnx.Module):
        def __call__(self, rows, slots, *, offset):
            return jnp.cumsum(rows, axis=0) + (slots.positions + offset)[:, None]

    experts = jmoe.SequenceExperts(lambda rngs: Block(), 1, rngs=nnx.Rngs(0))
    layer = jmoe.MoE(make_expert_choice_router(1, capacity=4, score="sigmoid"), experts)
    x, offset = make_tokens(), make_tokens(shape=(B, T))
    scores = np.asarray(jax.nn.sigmoid(x @ layer.router.gate.kernel[...]))
    is_selected = scores >= np.sort(scores, axis=1)[:, -4, None]
    expected = (
        is_selected * scores * (np.cumsum(x * is_selected, 1) + (np.arange(T) + offset)[..., None])
    )
    oracle.assert_close(jax.jit(lambda x: layer(x, token_args={"offset": offset})[0])(x), expected)


def test_shared_experts_apply_to_every_unmasked_token_even_if_dropped():
    initializers = {"kernel_init": make_normal_initializer(2), "rngs": nnx.Rngs(0)}
    layer = make_layer(shared=jmoe.SharedExperts(D, 9, output_gate=True, **initializers))
    x, dy = np.where(MASK[..., None], make_tokens(), np.nan), make_tokens(seed=1)
    no_expert = np.full((B, T, 2), -1)

    def formula(parameters, x):
        x, kernels = jnp.where(MASK[..., None], x, 0), parameters["shared"]
        gate, up, output_gate = (
            x @ kernels[name]["kernel"] for name in ("gate", "up", "output_gate")
        )
        return jax.nn.silu(gate) * up @ kernels["down"]["kernel"] * jax.nn.sigmoid(output_gate)

    run = compile_with_gradients(lambda layer, x: layer(x, mask=MASK, expert_ids=no_expert)[0])
    assert_matches_formula(formula, run(dy, layer, x), dy, layer, x)
    y = jax.jit(lambda x: layer(x, mask=MASK)[0] - make_layer()(x, mask=MASK)[0])(x)
    oracle.assert_close(y, oracle.evaluate(formula, get_parameters(layer), x))


X, IDS = make_tokens(), make_choices(0)[0]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: jmoe.Router(D, E), "needs rngs="),
        (lambda: make_router(gate=abs), "pass kernel_init to the gate"),
        (lambda: jmoe.Router(D, E, gate="cosine"), "gate must be a function or a module"),
        (lambda: jmoe.Router(D, E, gate=abs)(X), r"gate's output must have shape \(3, 13, 5\)"),
        (lambda: make_router(score="tanh"), "score must be one of"),
        (lambda: make_router(scale=0), "scale must be finite and above 0"),
        (lambda: make_router(noise=0.1), "noise must be a jmoe.RouterNoise"),
        (lambda: make_router(balance_loss="gshard"), "such as jmoe.losses.first_choice"),
        (lambda: make_router(groups=(2, 1)), "groups must be a jmoe.ExpertGroups"),
        (lambda: make_router(groups=jmoe.ExpertGroups(2, 1)), "must divide num_experts=5"),
        (lambda: make_router(4, groups=jmoe.ExpertGroups(2, 1))(X, top_k=3), "Raise keep"),
        (lambda: make_router(4, groups=jmoe.ExpertGroups(2, 1, 3)), "rated_by=3 must be at most"),
        (
            lambda: make_router(4, groups=jmoe.ExpertGroups(2, 1, 1, True), balancing_bias=True),
            "Set sum_logits=False",
        ),
        (lambda: make_router()(X, segment_ids=IDS), "segment_ids must have shape"),
        (lambda: make_layer()(X, segment_ids=np.arange(T) << 32), "segment_ids has values outside"),
        (lambda: jmoe.ExpertGroups(2, 3), "keep=3 must be at most"),
        (lambda: jmoe.RouterNoise(std=-1, rngs=nnx.Rngs(0)), "std must be finite and 0 or more"),
        (lambda: jmoe.losses.load_importance(make_router()(X)), "needs noise"),
        (lambda: make_router()(X, expert_ids=IDS[0]), "expert_ids must have shape"),
        (lambda: make_router()(X, expert_ids=IDS, top_k=2), "not both"),
        (lambda: jmoe.update_balancing_bias(make_router(), IDS), "but has 0"),
        (
            lambda: jmoe.update_balancing_bias(make_router(balancing_bias=True), IDS),
            "like the bias",
        ),
        (lambda: make_expert_choice_router(1), 'Pass score="sigmoid"'),
        (
            lambda: jmoe.MoE(make_expert_choice_router(), make_identity_experts(E))(X, top_k=2),
            "do not apply",
        ),
        (lambda: make_layer(shared=lambda x: x[..., :1])(X), "shared's output must have shape"),
        (
            lambda: make_layer(jmoe.MLPExperts, experts={"activation": jmoe.ClampedSwiGLU()}),
            "needs a gate",
        ),
    ],
)
def test_bad_input(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(invalid_call)
