"""Reads the collectives of a compiled program."""

import math
import re
from typing import NamedTuple

KINDS = "all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute|collective-broadcast"
_CALL = re.compile(rf" = (.*?) ({KINDS})(-start)?\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    result_bytes: int  # On each device.
    on_overflow: bool  # Whether it is in a loop, as those of overflow rounds are.
    operation_name: str  # The name stack of the JAX operation that it comes from.


def parse_collectives(compiled):
    results = []
    for types, kind, is_async, rest in _CALL.findall(compiled.as_text()):
        sizes = [
            int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bits, shape in _ARRAY.findall(types)
        ]
        if is_async:  # Its type lists the operands first.
            sizes = sizes[len(sizes) // 2 :]
        name = "".join(re.findall(r'op_name="([^"]*)"', rest))
        results.append(Collective(kind, sum(sizes), "while/" in rest, name))
    return results


def count_collective_bytes(compiled, overflow_round_count=0):
    """The result bytes of the collectives, in a call with that many overflow rounds."""
    totals = {}
    for kind, size, on_overflow, _ in parse_collectives(compiled):
        totals[kind] = totals.get(kind, 0) + size * (overflow_round_count if on_overflow else 1)
    return totals
