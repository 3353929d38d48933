"""A binomial model that sizes the dispatcher's buffers.

Shapes are static, so every buffer has the size of the fullest, and one overflow makes every device
run an overflow round. Even under balanced routing, the maximum over many buffers is well above the
mean, especially with few tokens in each.
"""

import bisect
import dataclasses
import itertools
import math

from scipy.special import bdtr

MAX_OVERFLOW_PROBABILITY = 0.05  # Of any buffer in a call, under uniformly random routing.
OVERFLOW_FRACTION = 1 / 8  # An overflow round's capacity, relative to all the regular rounds'.
MIN_OVERFLOW_ROWS = 16  # Smaller rounds would take no less time.


@dataclasses.dataclass(frozen=True)
class BufferCapacity:
    """The limits of one round for one destination.

    Attributes:
        token_count: the buffer's rows. A token takes one, however many of its experts are there.
        assignment_count: those tokens' assignments to the experts there. At least K.
    """

    token_count: int
    assignment_count: int


@dataclasses.dataclass(frozen=True)
class RoundPlan:
    """The rounds of a call.

    Attributes:
        regular: the capacity of each round that always runs.
        regular_count: the number of those rounds. They are independent, so XLA can overlap them.
        overflow: the capacity of each round that processes the remainder.
    """

    regular: BufferCapacity
    regular_count: int
    overflow: BufferCapacity


@dataclasses.dataclass(frozen=True)
class BinomialLoad:
    """Independent buffers, each of which receives Binomial(`trial_count`, `probability`) rows."""

    trial_count: int
    probability: float
    buffer_count: int

    def compute_overflow_probability(self, capacity: int) -> float:
        """The probability that some buffer receives more than `capacity` rows."""
        fits = bdtr(min(capacity, self.trial_count), self.trial_count, self.probability)
        return 1 - float(fits) ** self.buffer_count

    def compute_capacity(self, slack: float = 1) -> int:
        """`slack` times the mean. If `slack >= 1`, also enough for `MAX_OVERFLOW_PROBABILITY`."""
        requested = math.ceil(slack * self.trial_count * self.probability)
        if slack < 1:
            return requested
        quantile = bisect.bisect(
            range(self.trial_count),
            False,
            key=lambda rows: self.compute_overflow_probability(rows) < MAX_OVERFLOW_PROBABILITY,
        )
        return min(max(requested, quantile), self.trial_count)


@dataclasses.dataclass(frozen=True)
class BufferSizeModel:
    """The distribution of a call's tokens over devices, under uniformly random routing.

    Attributes:
        token_count: N, on each device.
        top_k: K.
        num_experts: E.
        destination_count: P, the number of devices that have different experts.
        device_count: the number of devices that synchronize on each other's overflow rounds.
        has_redundant_experts: whether assignments are balanced by replicating experts.
    """

    token_count: int
    top_k: int
    num_experts: int
    destination_count: int
    device_count: int
    has_redundant_experts: bool = False

    @property
    def token_load(self) -> BinomialLoad:
        """The number of tokens that a device sends to a destination."""
        top_k = min(self.top_k, self.num_experts)
        other_experts = self.num_experts - self.num_experts // self.destination_count
        probability = 1 - math.comb(other_experts, top_k) / math.comb(self.num_experts, top_k)
        buffer_count = self.device_count * self.destination_count
        return BinomialLoad(self.token_count, probability, buffer_count)

    def plan_all_to_all(self, slack: float, chunks: int) -> RoundPlan:
        """The rounds in which a device sends its tokens to their destinations."""
        rows = self.token_load.compute_capacity(slack)
        assignments = slack * self.token_count * self.top_k / self.destination_count
        regular = self._make_capacity(math.ceil(rows / chunks), math.ceil(assignments / chunks))
        if self.has_redundant_experts:
            # Balanced assignments do not balance tokens: a device may get just one from each.
            token_count = min(math.ceil(self.token_count / chunks), regular.assignment_count)
            regular = BufferCapacity(token_count, regular.assignment_count)
        return RoundPlan(regular, chunks, self._make_capacity(_count_overflow_rows(rows)))

    def plan_all_gather(self, slack: float) -> RoundPlan:
        """The rounds in which a device computes its local assignments, given all N tokens."""
        trial_count, probability = self.token_count * self.top_k, 1 / self.destination_count
        rows = BinomialLoad(trial_count, probability, self.device_count).compute_capacity(slack)
        regular, overflow = (
            BufferCapacity(self.token_count, max(count, self.top_k))
            for count in (rows, _count_overflow_rows(rows))
        )
        return RoundPlan(regular, 1, overflow)

    def estimate_sent_rows(self, plan: RoundPlan) -> float:
        """The expected number of rows that an all-to-all sends to a destination, in all rounds."""
        regular, overflow = plan.regular_count * plan.regular.token_count, plan.overflow.token_count
        capacities = itertools.count(regular, overflow)
        probabilities = map(self.token_load.compute_overflow_probability, capacities)
        return regular + overflow * sum(itertools.takewhile(bool, probabilities))

    def _make_capacity(self, token_count: int, min_assignment_count: int = 0) -> BufferCapacity:
        """A full buffer has one assignment for each token, and a binomial number of others."""
        load, other_choices = self.token_load, self.top_k - 1
        per_token = self.top_k / (self.destination_count * load.probability)
        probability = min(max(per_token - 1, 0) / max(other_choices, 1), 1)
        others = BinomialLoad(token_count * other_choices, probability, load.buffer_count)
        count = max(token_count + others.compute_capacity(), min_assignment_count, self.top_k)
        return BufferCapacity(token_count, min(count, token_count * self.top_k))


def _count_overflow_rows(regular_rows: int) -> int:
    return min(regular_rows, max(math.ceil(regular_rows * OVERFLOW_FRACTION), MIN_OVERFLOW_ROWS))
