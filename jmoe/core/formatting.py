"""Text formatting of routing results and statistics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Array = np.ndarray | jax.Array

MAX_TABLE_ROWS = 16
BAR_WIDTH = 24


def format_record(record: Any, describe: Callable[[Any], list[str]]) -> str:
    """Returns a dataclass's `repr`: `describe`'s lines if its arrays are concrete, else fields."""
    leaves, name = jax.tree.leaves(record), type(record).__name__
    if leaves and all(map(_is_fetchable, leaves)):
        try:
            return f"{name}: " + "\n".join(describe(jax.device_get(record)))
        except (TypeError, ValueError, IndexError, AttributeError):
            pass  # `jax.tree.map` can put any arrays in it, and a `repr` must not fail.
    fields = (
        f"{field.name}={getattr(record, field.name)!r}" for field in dataclasses.fields(record)
    )
    return f"{name}({', '.join(fields)})"


def format_load_table(counts: Array, dropped: Array | None = None) -> list[str]:
    """Returns a table row and a bar per expert, given `counts [E]` and `dropped [E]`."""
    total, max_count = max(counts.sum(), 1), max(counts.max(), 1)
    lines = ["expert  assignments  fraction" + ("" if dropped is None else "  dropped")]
    order = list(range(len(counts)))
    if len(order) > MAX_TABLE_ROWS:  # Only the highest and the lowest loads.
        order = np.argsort(-counts, kind="stable").tolist()
        order[MAX_TABLE_ROWS // 2 : -MAX_TABLE_ROWS // 2] = [-1]
    for expert in order:
        if expert < 0:
            lines.append(f"   ... {len(counts) - MAX_TABLE_ROWS} more, in order of load")
            continue
        count, drop_count = counts[expert], 0 if dropped is None else dropped[expert]
        bar = "█" * round(BAR_WIDTH * ((count - drop_count) / max_count))
        bar = bar.ljust(round(BAR_WIDTH * (count / max_count)), "░")
        drop_column = "" if dropped is None else f"{drop_count:9d}"
        lines.append(f"{expert:6d} {count:12d} {count / total:9.1%}{drop_column}  {bar}".rstrip())
    return lines


def format_drop_rate(dropped: Array, counts: Array) -> str:
    """Returns text such as "3 of 64 assignments dropped (4.7%)"."""
    drop_count, total = int(dropped.sum()), int(counts.sum())
    return f"{drop_count} of {total} assignments dropped ({drop_count / max(total, 1):.1%})"


def _is_fetchable(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    if isinstance(leaf, jax.Array):
        return not leaf.is_deleted() and (leaf.is_fully_addressable or leaf.is_fully_replicated)
    return isinstance(leaf, np.ndarray | np.generic)
