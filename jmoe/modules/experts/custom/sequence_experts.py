"""Custom experts that see all the tokens that one sequence sends them."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.core.backend import relax_implementation
from jmoe.modules.experts.base import Arguments, RunOptions
from jmoe.modules.experts.custom.gradient_masking import mask_gradient, replace_inactive
from jmoe.modules.experts.custom.stacked_module import ExpertCall, StackedExperts
from jmoe.ops import decode, encode
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.routing.slots import merge_duplicate_assignments, route


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """What a sequence expert's C rows hold: its tokens in their order, and then zeros.

    Attributes:
        positions: integers `[C]`, each token's position in its sequence.
        segment_ids: integers `[C]`, each token's document, or 0 if the call named none.
        valid: bool `[C]`, whether the row holds a token. The first is always True, so that a mean
            over valid rows is finite; if the expert has no tokens, its output is discarded.
    """

    positions: jax.Array
    segment_ids: jax.Array
    valid: jax.Array

    def attention_mask(self, causal: bool = True) -> jax.Array:
        """Returns bool `[C, C]`: whether row i may see row j, a valid row of the same document.

        An empty row sees itself alone, so that no softmax is over nothing.
        """
        visible = self.segment_ids[..., :, None] == self.segment_ids[..., None, :]
        visible &= self.valid[..., :, None] & self.valid[..., None, :]
        return (jnp.tril(visible) if causal else visible) | jnp.eye(visible.shape[-1], dtype=bool)


class SequenceExperts(StackedExperts):
    """E copies of your own module, each called as `expert(rows, slots, **args)` on one sequence.

    An expert maps `rows [C, D]` to `[C, O]`, and may mix them. `slots` is a `Slots`. Each of
    `token_args` arrives as `[C, *rest]`, and each of `sequence_args` as `[*rest]`. With no capacity
    C = T, so the experts compute E * T rows.

    Args:
        make_expert: as in `Experts`.
        num_experts: E.
        rngs: as in `Experts`.

    Example:
        >>> class RunningSum(nnx.Module):
        ...     def __call__(self, rows, slots):
        ...         return slots.attention_mask() @ rows
        >>> experts = jmoe.SequenceExperts(lambda rngs: RunningSum(), 2, rngs=nnx.Rngs(0))
        >>> x, ids = jnp.array([[1.0], [10.0], [100.0]]), jnp.array([[0], [1], [0]])
        >>> experts(x, ids, jnp.ones((3, 1))).tolist()
        [[1.0], [10.0], [101.0]]
    """

    mixes_tokens = True
    takes_sequence_args = True
    _positional_names = "rows, slots"

    def _compute_batch(
        self, call: ExpertCall, tokens: RoutedTokens, options: RunOptions, has_shared_gradient: bool
    ) -> jax.Array:
        seq_len, implementation = tokens.shape[-1], options.implementation
        routing = route(
            *merge_duplicate_assignments(tokens.expert_ids, tokens.weights),
            self.num_experts,
            capacity=min(options.capacity or seq_len, seq_len),
        )
        weight_inputs = options.weight_inputs
        rows = encode(tokens.x, routing, weighted=weight_inputs, implementation=implementation)
        token_metadata = tokens.positions, tokens.documents, tokens.args
        positions, documents, args = encode(
            token_metadata, routing, implementation=relax_implementation(implementation)
        )
        slots = Slots(positions, documents, valid=(routing.token_ids >= 0).at[..., 0].set(True))
        # Where a sequence sends an expert no tokens, the expert gets those of another sequence.
        has_tokens = routing.token_ids[..., 0] >= 0
        rows, slots, args = jax.vmap(replace_inactive, in_axes=1)(has_tokens, (rows, slots, args))
        args |= jax.vmap(replace_inactive, in_axes=(1, None))(has_tokens, tokens.sequence_args)
        state, inputs = nnx.state(self.stack), (rows, slots, args)
        if has_shared_gradient:
            state, inputs = replace_inactive(has_tokens.any(0), (state, inputs))
        else:
            state = mask_gradient(has_tokens.any(0), state)

        def apply_expert(
            state: nnx.State, token_index: jax.Array, rows: jax.Array, slots: Slots, args: Arguments
        ) -> jax.Array:
            return _check_output(call(state, token_index, (rows, slots), args), rows)

        apply_to_batch = jax.vmap(apply_expert, in_axes=(None, 0, 0, 0, 0))
        outputs = jax.vmap(apply_to_batch, in_axes=(0, None, 0, 0, 0), out_axes=1)(
            state, tokens.token_indices[:, 0], *inputs
        )
        return decode(outputs, routing, weighted=not weight_inputs, implementation=implementation)


def _check_output(output: jax.Array, rows: jax.Array) -> jax.Array:
    if output.ndim < 2 or len(output) != len(rows):
        raise ValueError(
            f"A sequence expert gets rows of shape {rows.shape}, and must return a row for each: "
            f"shape [{len(rows)}, O]. It returned shape {output.shape}."
        )
    return output
