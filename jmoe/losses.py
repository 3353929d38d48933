"""A router's auxiliary losses. Each maps `Choices` to a float32 scalar, 0 for an empty batch.

They cover real tokens only, and count assignments before any drop.
"""

from jmoe.modules.routers.losses import (
    Loss,
    all_choices,
    first_choice,
    load_importance,
    per_sequence,
    z_loss,
)

__all__ = ["Loss", "all_choices", "first_choice", "load_importance", "per_sequence", "z_loss"]
