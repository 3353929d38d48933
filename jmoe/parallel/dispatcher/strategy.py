"""The user's options for the token dispatcher."""

import dataclasses
import math
import numbers
from typing import Literal, get_args

from jmoe.core import validation

Method = Literal["gather_weights", "gather_tokens", "exchange_tokens"]


@dataclasses.dataclass(frozen=True)
class Strategy:
    """How a layer on a mesh dispatches tokens to experts. No setting changes the result.

    Attributes:
        method: `"exchange_tokens"` is an all-to-all, which sends each token to the devices of its
            experts. `"gather_tokens"` all-gathers the tokens, and `"gather_weights"` the experts.
            None selects the one that sends the fewest bytes.
        chunks: the number of independent parts of the tokens, so that XLA can overlap one part's
            communication with another's computation.
        devices_per_host: makes the all-to-all hierarchical; see `exchange`.
        slack: the buffer capacity factor, relative to balanced routing. At 1 or more, small buffers
            also get a margin for random variation. Tokens that do not fit are not dropped, but
            processed in smaller overflow rounds.
        fp8: whether to dispatch tokens in FP8, at half the bytes. It is for experts with
            `fp8=True`, which round them identically. Outputs and gradients keep their dtype.
        redundant_experts: R, the replica slots on each device. Each call copies the most
            loaded experts into them, and divides their tokens among the copies. With
            `devices_per_host`, copies stay on their host. Not for experts that mix tokens.

    Example:
        >>> jmoe.Strategy("exchange_tokens", chunks=2, devices_per_host=8).slack
        1.25
    """

    method: Method | None = None
    _: dataclasses.KW_ONLY
    chunks: int = 1
    devices_per_host: int | None = None
    slack: float = 1.25
    fp8: bool = False
    redundant_experts: int = 0

    def __post_init__(self) -> None:
        validation.check_option("strategy", self.method, (None, *get_args(Method)))
        validation.check_size("chunks", self.chunks)
        validation.check_option("fp8", self.fp8, (True, False))
        if not isinstance(self.redundant_experts, numbers.Integral) or self.redundant_experts < 0:
            raise ValueError(
                "redundant_experts must be a Python integer of at least 0, "
                f"got {self.redundant_experts!r}."
            )
        if self.devices_per_host is not None:
            validation.check_size("devices_per_host", self.devices_per_host)
        if not isinstance(self.slack, numbers.Real) or not 0 < self.slack < math.inf:
            raise ValueError(f"slack must be a finite Python number above 0, got {self.slack!r}.")


def as_strategy(strategy: Strategy | Method | None) -> Strategy:
    """Converts a `strategy` argument, which may be just a method's name."""
    return strategy if isinstance(strategy, Strategy) else Strategy(strategy)
