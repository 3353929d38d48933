"""The oracle for attention experts, for `oracle.evaluate`."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.modules.layers import to_dense_weights


def dense_attention(experts, ids, documents, positions, weight_inputs=False):
    """Every expert attends over every token, masked to its own tokens of one document."""
    (batch, length, _), num_experts, width = ids.shape, experts.num_experts, experts.head_dim
    member = (ids[..., None] == np.arange(num_experts)).any(-2).transpose(0, 2, 1)  # [B, E, T]
    visible = (documents[:, :, None] == documents[:, None])[:, None] & member[:, :, None]
    if experts.sliding_window:
        ranks = np.tril(visible).sum(-1)
        visible &= abs(ranks[..., :, None] - ranks[..., None, :]) < experts.sliding_window
    visible = (np.tril(visible) if experts.causal else visible) | np.eye(length, dtype=bool)

    def project(part, x):
        return x @ part["kernel"] + (part["bias"][:, None] if "bias" in part else 0)

    def rotate(x):
        if experts.rope_base is None:
            return x
        angles = positions[:, None, None] * experts.rope_base ** (-np.arange(0, width, 2) / width)
        rotated = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * np.exp(1j * angles)
        return jnp.concatenate([rotated.real, rotated.imag], -1)

    def formula(parameters, x, weights):
        x = jnp.where(member.any(1)[..., None], x, 0)[:, None]
        weights = to_dense_weights(ids, weights, num_experts).transpose(0, 2, 1)
        if weight_inputs:
            x, weights = x * weights[..., None], member
        q, k, v = (
            project(parameters[name], x).reshape(batch, num_experts, length, -1, width)
            for name in ("query", "key", "value")
        )
        k, v = (jnp.repeat(x, q.shape[3] // x.shape[3], axis=3) for x in (k, v))
        logits = jnp.einsum("betnw,besnw->bents", rotate(q), rotate(k)) / np.sqrt(width)
        probabilities = jax.nn.softmax(logits, where=visible[:, :, None])
        heads = jnp.einsum("bents,besnw->betnw", probabilities, v)
        outputs = project(parameters["out"], heads.reshape(batch, num_experts, length, -1))
        return jnp.einsum("bet,betd->btd", weights, outputs)

    return formula
