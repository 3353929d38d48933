"""Excludes routing decisions from rematerialization.

`jax.checkpoint` recomputes the forward pass, and XLA may round the second copy differently. A
near-tie could then flip, and the gradient would go to an expert that did not process the token.
"""

import jax

from jmoe.core import compat
from jmoe.core.identity import make_identity_primitive

_keep_p = make_identity_primitive("keep_for_backward")


def keep_for_backward(decision: jax.Array) -> jax.Array:
    """Returns an integer array unchanged. `jax.checkpoint` saves it, whatever its policy."""
    compat.always_save_under_checkpoint(_keep_p)
    return _keep_p.bind(decision)
