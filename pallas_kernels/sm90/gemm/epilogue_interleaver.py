"""Issues a tile's K iterations between the fragments of the previous tile's epilogue."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

_FRACTION_BITS = 8  # Positions are fixed-point integers, so they use the GPU's uniform datapath.


@dataclasses.dataclass
class EpilogueInterleaver:
    """An epilogue calls `advance_to` between its fragments, to keep the tensor cores busy.

    Attributes:
        issue_mma: issues the WGMMAs of the K iteration with a given index.
        k_iterations: the number of K iterations that may be issued.
        overlap_length: how many of them, after the first, should overlap the epilogue.
        next_iteration: the first K iteration that has not been issued.
        _origin: in a `run_loop` body, its starting position, in fixed-point K iterations.
    """

    issue_mma: Callable[[Array], None] | None
    k_iterations: Array
    overlap_length: float
    next_iteration: Array | int = 0
    _origin: Array | int = 0

    @classmethod
    def make_idle(cls) -> "EpilogueInterleaver":
        """One that issues nothing, for fragments that run before the next tile starts."""
        return cls(None, jnp.int32(0), 0)

    @property
    def is_idle(self) -> bool:
        return self.issue_mma is None

    def advance_to(self, fraction: float) -> None:
        """Issues the K iterations up to `fraction` of the epilogue, or of a `run_loop` body.

        `fraction` is from 0 to 1, and may not decrease between calls.
        """
        start = self.next_iteration
        end = 1 + (
            (self._origin + _to_fixed_point(fraction * self.overlap_length)) >> _FRACTION_BITS
        )
        is_empty = isinstance(end, int) and isinstance(start, int) and start == end
        if self.issue_mma is not None and not is_empty:
            pl.loop(start, jnp.minimum(end, self.k_iterations))(self.issue_mma)
            self.next_iteration = end

    def advance_by(self, iteration_count: int) -> None:
        """Issues the next `iteration_count` K iterations. No `advance_to` may follow."""
        assert self.issue_mma is not None
        start, self.next_iteration = self.next_iteration, self.next_iteration + iteration_count
        pl.loop(start, jnp.minimum(self.next_iteration, self.k_iterations))(self.issue_mma)

    def run_loop[Carry](
        self,
        count: int,
        body: Callable[["EpilogueInterleaver", Array | int, Carry], Carry],
        carry: Carry,
        start_fraction: float = 0,
    ) -> Carry:
        """Runs `body(interleaver, i, carry)` `count` times, from `start_fraction` to the end.

        A loop compiles faster than an unrolled epilogue.
        """
        origin = self._origin + _to_fixed_point(start_fraction * self.overlap_length)
        length = (1 - start_fraction) * self.overlap_length / count

        def run_body(i: Array | int, state: tuple[Array | int, Carry]) -> tuple[Array | int, Carry]:
            start = origin + i * _to_fixed_point(length)
            inner = EpilogueInterleaver(self.issue_mma, self.k_iterations, length, state[0], start)
            carry = body(inner, i, state[1])
            return inner.next_iteration, carry

        if count == 1:
            self.next_iteration, carry = run_body(0, (self.next_iteration, carry))
        else:
            state = jnp.int32(self.next_iteration), carry
            self.next_iteration, carry = lax.fori_loop(0, count, run_body, state)
        return carry

    def divide_remainder(self, step_count: Array) -> Callable[[Array | int], None]:
        """Returns `issue_step(i)`, which must be called for each `i < step_count`, in order.

        The remaining K iterations are divided into `step_count + 1` equal steps. The last is left.
        """
        first, issue_mma = jnp.minimum(self.next_iteration, self.k_iterations), self.issue_mma
        assert issue_mma is not None
        stride = lax.div((self.k_iterations - first) << _FRACTION_BITS, step_count + 1)

        def get_start(step: Array | int) -> Array:
            return first + ((step * stride) >> _FRACTION_BITS)

        self.next_iteration = get_start(step_count)
        return lambda step: pl.loop(get_start(step), get_start(step + 1))(issue_mma)


def _to_fixed_point(iterations: float) -> int:
    return int(iterations * 2**_FRACTION_BITS)
