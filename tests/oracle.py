"""The reference implementation: dense, in float64, and sharing no code with jmoe.

Functions take one sequence, with no leading axes. Routing, dispatch and combine are NumPy. The
matmuls and the layer are dense formulas in 64-bit JAX, so that they can be differentiated.
"""

import functools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from tests.numpy_interpreter import evaluate_function


def to_float64(array):
    return np.asarray(array).astype(np.float64)


def compute_relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`. NaN fails any comparison."""
    actual, expected = to_float64(actual), to_float64(expected)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares two pytrees leaf by leaf, by relative error."""
    errors = jax.tree.map(compute_relative_error, actual, expected)
    assert all(error <= tolerance for error in jax.tree.leaves(errors)), errors


# Routing


def select_top_k(scores, k):
    """The ids `[T, K]` of each token's highest scores. Ties go to the lower index."""
    ids = [sorted(range(len(row)), key=lambda e: (-row[e], e))[:k] for row in to_float64(scores)]
    return np.array(ids, int).reshape(len(scores), k)


def top_k_routing(scores, k, *, normalize=True, mask=None, **slot_options):
    scores = to_float64(scores)
    if mask is not None:
        scores = np.where(np.asarray(mask)[:, None], scores, 1.0)
    ids = select_top_k(scores, k)
    weights = np.take_along_axis(scores, ids, 1)
    if normalize and k > 1:
        weights = weights / weights.sum(1, keepdims=True)
    return route(ids, weights, scores.shape[1], mask=mask, max_scores=scores.max(1), **slot_options)


def route(
    ids,
    weights,
    num_experts,
    *,
    mask=None,
    capacity_factor=None,
    capacity=None,
    priority="position",
    alignment=1,
    max_scores=None,
):
    """The fields of a `Routing`, and `pair_rows`."""
    ids = np.array(ids, int)
    tokens, k = ids.shape
    ids[(ids < 0) | (ids >= num_experts)] = -1
    if mask is not None:
        ids[~np.asarray(mask)] = -1
    weights = np.where(ids >= 0, to_float64(weights), 0.0)
    if max_scores is None:
        max_scores = np.where(ids >= 0, weights, -np.inf).max(1)

    dropless = capacity is None and capacity_factor is None
    if capacity_factor is not None:
        capacity = max(1, k * int(capacity_factor * math.ceil(tokens / num_experts)))
    capacity = math.ceil((tokens if dropless else capacity) / alignment) * alignment

    sort_key = {
        "position": lambda index: index,
        "choice": lambda index: (index[1], index[0]),
        "score": lambda index: (index[1], -max_scores[index[0]], index[0]),
    }[priority]
    slots, pair_rows = np.full((2, tokens, k), -1)
    token_ids, choice_ids = np.full((2, num_experts, capacity), -1)
    counts, next_slots = np.zeros((2, num_experts), int)
    for t, j in sorted(zip(*np.nonzero(ids >= 0), strict=True), key=sort_key):
        e = ids[t, j]
        counts[e] += 1
        first = list(ids[t]).index(e)
        if dropless and first < j:  # A duplicate id is merged into its first occurrence.
            slots[t, j] = slots[t, first]
            weights[t, first] += weights[t, j]
            weights[t, j] = 0
            continue
        slot = slots[t, j] = next_slots[e]
        next_slots[e] += 1
        if slot < capacity:
            token_ids[e, slot], choice_ids[e, slot] = t, j
            pair_rows[t, j] = e * capacity + slot
    return SimpleNamespace(
        expert_ids=ids,
        weights=weights,
        slots=slots,
        kept=(slots >= 0) & (slots < capacity),
        counts=counts,
        token_ids=token_ids,
        choice_ids=choice_ids,
        capacity=capacity,
        pair_rows=pair_rows,
    )


def make_permutation(ids, num_experts, num_rows, alignment=1):
    """Sorts assignments stably by expert. For a routing map, use `convert_map_to_ids`."""
    ids = np.asarray(ids)
    pair_rows, row_pairs = np.full(ids.shape, -1), np.full(num_rows, -1)
    group_sizes, row, dropped = [], 0, 0
    for e in range(num_experts):
        start = row
        for t, j in zip(*np.nonzero(ids == e), strict=True):
            if row < num_rows:
                pair_rows[t, j], row_pairs[row] = row, t * ids.shape[1] + j
            else:
                dropped += 1
            row += 1
        while row % alignment:
            row += 1
        group_sizes.append(min(row, num_rows) - min(start, num_rows))
    return SimpleNamespace(
        pair_rows=pair_rows, row_pairs=row_pairs, group_sizes=np.array(group_sizes), dropped=dropped
    )


def convert_map_to_ids(routing_map):
    routing_map = np.asarray(routing_map)
    return np.where(routing_map != 0, np.arange(routing_map.shape[1]), -1)


# Dispatch and combine. With the same weights, each is the other's transpose.


def dispatch(x, pair_rows, num_rows, weights=None):
    """`[T, ...]` to `[R, ...]`: each assignment's row gets its token, times its weight."""
    x, pair_rows = to_float64(x), np.asarray(pair_rows)
    weights = np.ones(pair_rows.shape) if weights is None else to_float64(weights)
    rows = np.zeros((num_rows, *x.shape[1:]))
    for t, j in zip(*np.nonzero(pair_rows >= 0), strict=True):
        rows[pair_rows[t, j]] = weights[t, j] * x[t]
    return rows


def combine(rows, pair_rows, weights=None):
    """`[R, ...]` to `[T, ...]`: each token gets the weighted sum of its rows."""
    rows, pair_rows = to_float64(rows), np.asarray(pair_rows)
    weights = np.ones(pair_rows.shape) if weights is None else to_float64(weights)
    y = np.zeros((len(pair_rows), *rows.shape[1:]))
    for t, j in zip(*np.nonzero(pair_rows >= 0), strict=True):
        y[t] += weights[t, j] * rows[pair_rows[t, j]]
    return y


def compute_assignment_dots(tokens, rows, pair_rows):
    """`[T, K]`, each assignment's token dotted with its row: the gradient of the weights."""
    tokens, rows, pair_rows = to_float64(tokens), to_float64(rows), np.asarray(pair_rows)
    dots = np.zeros(pair_rows.shape)
    for t, j in zip(*np.nonzero(pair_rows >= 0), strict=True):
        dots[t, j] = np.sum(tokens[t] * rows[pair_rows[t, j]])
    return dots


def sort_chunks(rows, sizes, chunk_order):
    *chunks, padding = np.split(np.asarray(rows), np.cumsum(sizes))
    return np.concatenate([chunks[i] for i in np.asarray(chunk_order)] + [padding])


# Dense formulas. Call them through `evaluate` or `compute_gradients`, which enable float64.


def evaluate(formula, *args):
    """`formula(*args)` in float64. The arguments are pytrees of floats: close over the rest."""
    with jax.enable_x64():
        return evaluate_function(formula, *jax.tree.map(to_float64, args))


def compute_gradients(formula, cotangent, *args):
    """The gradients of `sum(formula(*args) * cotangent)`, one for each argument."""
    return evaluate(
        lambda cotangent, *args: jax.vjp(formula, *args)[1](cotangent), cotangent, *args
    )


def require_float64(formula):
    """Makes `formula` raise where it would silently run in float32."""

    @functools.wraps(formula)
    def call_checked(*args, **kwargs):
        assert jax.config.jax_enable_x64, "Call this formula through oracle.evaluate."
        return formula(*args, **kwargs)

    return call_checked


@require_float64
def grouped_matmul(rows, kernels, group_sizes):
    """Padding rows after the last group give zero, whatever their values."""
    *groups, padding = jnp.split(rows, np.cumsum(group_sizes))
    products = [group @ kernel for group, kernel in zip(groups, kernels, strict=True)]
    return jnp.concatenate([*products, jnp.zeros((len(padding), kernels.shape[-1]))])


@require_float64
def expert_mlp(x, ids, weights, params, activation=jax.nn.silu, weight_inputs=False):
    """`params` has `up` and `down`, and any of `gate`, `up_bias`, `gate_bias` and `down_bias`."""
    one_hot = jnp.asarray(ids)[..., None] == np.arange(len(params["up"]))  # [T, K, E]
    routed = one_hot.any(-1, keepdims=True)
    weights = jnp.where(routed, weights[..., None], 0)
    inputs = jnp.where(routed, x[:, None], 0) * (weights if weight_inputs else 1)

    def project(name, inputs):
        all_outputs = jnp.einsum("tki,eio->tkeo", inputs, params[name])
        return jnp.einsum("tke,tkeo->tko", one_hot, all_outputs + params.get(f"{name}_bias", 0))

    hidden = project("up", inputs)
    hidden = (
        activation(project("gate", inputs)) * hidden if "gate" in params else activation(hidden)
    )
    return jnp.sum(project("down", hidden) * (1 if weight_inputs else weights), axis=1)


@require_float64
def compute_router_outputs(x, kernel, ids, normalize):
    """The weights `[T, K]` of given choices, the balance loss and the z loss. Id -1 is padding."""
    valid = ids[:, 0] >= 0
    logits = jnp.where(valid[:, None], x, 0) @ kernel
    normalizer = jnp.exp(logits).sum(1, keepdims=True)
    probabilities = jnp.exp(logits) / normalizer
    weights = jnp.take_along_axis(probabilities, ids, 1)
    if normalize:
        weights = weights / weights.sum(1, keepdims=True)
    num_experts = kernel.shape[1]
    fractions = np.bincount(ids[valid].ravel(), minlength=num_experts) / ids[valid].size
    balance_loss = num_experts * jnp.sum(probabilities[valid].mean(0) * fractions)
    return weights, balance_loss, jnp.mean(jnp.log(normalizer[valid]) ** 2)
