"""Defers SIGTERM and SIGINT to the end of a step, where all hosts can save together."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from jmoe.parallel.multihost import all_gather_hosts


class Interrupted(Exception):
    """A signal stopped the run before its last step."""

    def __init__(self, signal_number: int, step: int):
        super().__init__(f"Stopped by {signal.Signals(signal_number).name} after step {step}.")
        self.exit_status = 128 + signal_number


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Yields a collective function that returns the signal that any host has received, or 0.

    JAX's preemption service would do the same only for SIGTERM, and only on several hosts.
    """
    received = 0

    def record_signal(signal_number: int, _frame: object) -> None:
        nonlocal received
        received = signal_number

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
        yield lambda: int(all_gather_hosts([received]).max())
