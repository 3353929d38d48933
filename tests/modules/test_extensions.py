"""Extra experts, latent projections, router subclasses and `return_choices`, through the layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import jmoe
from tests.modules.layers import make_normal_initializer
from tests.parallel.meshes import make_test_mesh, needs_8_devices

B, T, D, LATENT, H, E = 2, 6, 8, 4, 8, 4
X = np.random.default_rng(0).normal(size=(B, T, D)).astype(np.float32)
MASK = np.arange(T) < np.array([[T], [T - 2]])
PADDED_X = np.where(MASK[..., None], X, np.nan)


def get_initializers():
    return {"kernel_init": make_normal_initializer(0), "rngs": nnx.Rngs(0)}


def make_experts(d_model=D):
    return jmoe.MLPExperts(d_model, H, E, **get_initializers())


@jax.jit
def call_layer(layer, x, **options):
    return layer(x, return_choices=True, **options)


def compute_expected_sum(experts, x, expert_ids, weights):
    """The routed experts' weighted sum, in float64. Ids outside the stack add nothing."""
    up, down = (np.asarray(p.kernel[...], np.float64) for p in (experts.up, experts.down))
    outputs = np.einsum("...eh,eho->...eo", np.einsum("...d,edh->...eh", x, up).clip(0), down)
    is_chosen = np.asarray(expert_ids)[..., None] == np.arange(E)
    return np.einsum("...k,...ke,...eo->...o", np.asarray(weights), is_chosen, outputs)


def compute_logits(layer):
    return X.astype(np.float64) @ np.asarray(layer.router.gate.kernel[...])


def make_latent_layer(extra_type=jmoe.IdentityExperts, **options):
    latent = jmoe.LatentProjection(D, LATENT, use_bias=True, **get_initializers())
    latent.up.bias[...] = np.ones(D, np.float32)
    router = jmoe.Router(D, E + 2, top_k=3, **get_initializers())
    return jmoe.MoE(
        router, make_experts(LATENT), latent=latent, extra_experts=extra_type(2), **options
    )


@pytest.mark.parametrize("extra_type", [jmoe.IdentityExperts, jmoe.NullExperts])
def test_extra_experts_and_latent_projection(extra_type):
    layer = make_latent_layer(extra_type, capacity=2, shared=jnp.sin)
    y, stats, choices = jax.device_get(call_layer(layer, PADDED_X, mask=MASK))
    ids = choices.expert_ids
    is_choice = ids[..., None] == np.arange(E + 2)
    slots = (is_choice.sum(axis=2).cumsum(axis=1)[:, :, None] * is_choice).sum(axis=-1)
    is_dropped = (slots > 2) & (ids < E)
    assert is_dropped.any() and (slots[ids >= E] > 2).any()
    down, up = (np.asarray(p.kernel[...]) for p in (layer.latent.down, layer.latent.up))
    routed = compute_expected_sum(layer.experts, X @ down, ids, choices.weights * ~is_dropped)
    expected = routed @ up + 1 + np.sin(X)
    if extra_type is jmoe.IdentityExperts:
        expected += X * (choices.weights * (ids >= E)).sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(y, expected * MASK[..., None], atol=1e-5)
    assert stats.dropped == is_dropped.sum()
    np.testing.assert_array_equal(stats.counts, is_choice.sum(axis=(0, 1, 2)))


def test_masked_nan_tokens_give_finite_gradients():
    gradients = jax.jit(jax.grad(lambda layer: layer(PADDED_X, mask=MASK)[0].sum()))(
        make_latent_layer()
    )
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(gradients))


def test_extra_experts_under_expert_choice():
    router = jmoe.ExpertChoiceRouter(D, E + 1, capacity=2, **get_initializers())
    layer = jmoe.MoE(router, make_experts(), extra_experts=jmoe.IdentityExperts(1))
    y, stats, choices = jax.device_get(call_layer(layer, X))
    expected = compute_expected_sum(layer.experts, X, choices.expert_ids, choices.weights)
    np.testing.assert_allclose(y, expected + X * choices.weights[..., E:], atol=1e-5)
    assert stats.counts.tolist() == [2 * B] * (E + 1) and stats.dropped == 0


@needs_8_devices
def test_a_mesh_changes_no_result():
    layer, token_ids = make_latent_layer(strategy="gather_weights"), np.arange(B * T).reshape(B, T)
    layer.router = jmoe.HashRouter(D, E + 2, 3, vocab_size=B * T, **get_initializers())
    expected = jax.device_get(call_layer(layer, X, router_args={"token_ids": token_ids}))
    with jax.set_mesh(make_test_mesh(AxisType.Explicit, expert=2)):
        jmoe.shard_experts(layer)
        x, token_ids = jax.device_put((X, token_ids), jax.P("expert"))
        actual = call_layer(layer, x, router_args={"token_ids": token_ids})
    assert actual[2].expert_ids.sharding.spec[0] == "expert"
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def test_decoding_has_extra_experts_and_the_projection():
    layer = make_latent_layer()
    layer.experts = jmoe.AttentionExperts(LATENT, num_heads=1, num_experts=E, **get_initializers())
    decode = jax.jit(
        lambda layer: (layer.decode_step(X, layer.init_cache((B,), T))[0], layer(X)[0])
    )
    np.testing.assert_allclose(*decode(layer), atol=1e-5)


def test_top_p():
    layer = jmoe.MoE(jmoe.TopPRouter(D, E, 3, top_p=0.6, **get_initializers()), make_experts())
    y, stats, choices = jax.device_get(call_layer(layer, X))
    scores = np.exp(compute_logits(layer))
    ids = np.argsort(-scores)[..., :3]
    weights = np.take_along_axis(scores / scores.sum(axis=-1, keepdims=True), ids, -1)
    is_kept = weights.cumsum(axis=-1) - weights < 0.6
    weights = weights * is_kept / (weights * is_kept).sum(axis=-1, keepdims=True)
    assert len(set(is_kept.sum(axis=-1).flat)) > 1 and stats.counts.sum() == is_kept.sum()
    np.testing.assert_array_equal(choices.expert_ids, np.where(is_kept, ids, -1))
    np.testing.assert_allclose(y, compute_expected_sum(layer.experts, X, ids, weights), atol=1e-5)


def test_relu_routing_and_its_gradient():
    router, logits = (
        jmoe.ReLURouter(3, 3, gate=jnp.positive),
        np.float32([[2, -1, 0.5], [-1, 0, -3]]),
    )

    def compute_total(logits):
        choices = router(logits)
        return choices.weights.sum() + 0 * jmoe.losses.all_choices(choices), choices

    gradient, choices = jax.jit(jax.grad(compute_total, has_aux=True))(logits)
    assert choices.expert_ids.tolist() == [[0, 2, -1], [-1, -1, -1]]
    np.testing.assert_allclose(choices.weights, [[2, 0.5, 0], [0, 0, 0]], rtol=1e-6)
    np.testing.assert_allclose(gradient, logits > 0, rtol=1e-6)


@pytest.mark.parametrize("groups", [None, jmoe.ExpertGroups(2, keep=1, rated_by=2)])
def test_a_score_function_ranks_and_weights(groups):
    router = jmoe.Router(4, 4, gate=jnp.positive, score=jnp.square, groups=groups)
    choices = jax.jit(router)(np.float32([[-3, 1, 2.5, -2], [0, 0, 0, 0]]))
    ids, scores = ([0, 2], [9, 6.25]) if groups is None else ([2, 3], [6.25, 4])
    assert choices.expert_ids[0].tolist() == ids
    np.testing.assert_allclose(choices.weights, [np.divide(scores, sum(scores)), [0, 0]], rtol=1e-5)


def test_hash_routing():
    layer = jmoe.MoE(jmoe.HashRouter(D, E, 2, vocab_size=8, **get_initializers()), make_experts())
    table = np.asarray(layer.router.table[...])
    assert np.bincount(table.flat).tolist() == [4] * E and (table[:, 0] != table[:, 1]).all()
    token_ids = np.where(MASK, np.arange(B * T).reshape(B, T) % 8, -100)
    token_ids[0, 0] = 8
    options = {"mask": MASK, "router_args": {"token_ids": token_ids}}
    y, _, choices = jax.device_get(call_layer(layer, X, **options))
    ids = table[token_ids.clip(0, 7)]
    weights = np.exp(np.take_along_axis(compute_logits(layer), ids, -1))
    weights *= MASK[..., None] / weights.sum(axis=-1, keepdims=True)
    expected = compute_expected_sum(layer.experts, X, ids, weights)
    expected[0, 0] = np.nan
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert np.isfinite(choices.logits[~MASK]).all()


class RepeatingRouter(jmoe.Router):
    """Names one expert twice and one that does not exist, and weighs by the logits."""

    def compute_logits(self, x, offset):
        return self.gate(x) + offset

    def select_ids(self, logits, top_ids, offset):
        return jnp.broadcast_to(jnp.array([1, 1, E]), (*top_ids.shape[:-1], 3))

    def compute_weights(self, logits, expert_ids):
        return jnp.take_along_axis(logits, expert_ids, axis=-1)


def test_a_subclass_may_repeat_ids_under_a_capacity():
    router = RepeatingRouter(D, E, scale=2.0, **get_initializers())
    layer = jmoe.MoE(router, make_experts(), capacity=T)
    y, stats, _ = jax.device_get(call_layer(layer, X, router_args={"offset": 3.0}))
    weights = 4 * (compute_logits(layer)[..., 1:2] + 3) * (np.arange(T) < T // 2)[:, None]
    expected = compute_expected_sum(layer.experts, X, np.ones((B, T, 1), int), weights)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    assert stats.dropped == B * T


def test_scanned_choices_replay_in_nnx_and_linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, expert_ids):
            init = {"kernel_init": make_normal_initializer(0)}
            y, _, choices = jmoe.linen.MoE(
                jmoe.linen.TopPRouter(D, E + 2, 3, top_p=0.6, scale=2.0, **init),
                jmoe.linen.MLPExperts(LATENT, H, E, **init),
                shared=lambda x: x,
                latent=jmoe.linen.LatentProjection(D, LATENT, **init),
                extra_experts=jmoe.linen.IdentityExperts(2),
                name="moe",
            )(x, expert_ids=expert_ids, return_choices=True)
            return y, choices

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    (y, choices), variables = jax.jit(model.init_with_output)(jax.random.key(0), X, None)
    assert choices.expert_ids.shape == (2, B, T, 3) and (choices.expert_ids == -1).any()
    layer = make_latent_layer(shared=lambda x: x)
    layer.router.scale, layer.latent = 2.0, jmoe.LatentProjection(D, LATENT, **get_initializers())
    graph, state = nnx.split(layer)
    nnx.replace_by_pure_dict(state, variables["params"]["moe"])

    @nnx.scan
    def replay(x, inputs):
        y, _, replayed = inputs[0](x, expert_ids=inputs[1], return_choices=True)
        return y, replayed.weights

    actual = nnx.jit(replay)(X, (nnx.merge(graph, state), choices.expert_ids))
    np.testing.assert_allclose(actual[0], y, atol=1e-5)
    np.testing.assert_allclose(actual[1], choices.weights, atol=1e-6)


def test_a_user_router_is_a_linen_part():
    part = jmoe.linen.make_part_factory(RepeatingRouter)(D, E)
    model, key = jmoe.linen.Standalone(part), jax.random.key(0)
    choices, _ = jax.eval_shape(lambda: model.init_with_output(key, X, router_args={"offset": 1}))
    assert choices.expert_ids.shape == (B, T, 3)


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"extra_experts": jmoe.NullExperts(1)}, "extra_experts, which has 1"),
        (lambda: {"extra_experts": 2}, "extra_experts must be"),
        (lambda: {"latent": jnp.sin}, "latent must be"),
        (lambda: {"latent": jmoe.LatentProjection(D, 2, rngs=nnx.Rngs(0))}, "d_latent=2, but"),
        (lambda: {"router": jmoe.TopPRouter(D, E, 2, top_p=1.5)}, "top_p must be at most 1"),
        (lambda: {"router": jmoe.Router(D, E, score=jnp.sum, rngs=nnx.Rngs(0))}, "score's result"),
        (lambda: {"router": jmoe.HashRouter(D, E, vocab_size=3, rngs=nnx.Rngs(0))}, "token_ids"),
    ],
)
def test_bad_parts(make_options, message):
    def call():
        parts = {"router": jmoe.Router(D, E, **get_initializers()), "experts": make_experts()}
        return jmoe.MoE(**parts | make_options())(X)

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)
