"""Times calls that queue work on the GPU, whether they come from JAX or from PyTorch."""

import collections
import contextlib
import pathlib
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import jax


class Timing(NamedTuple):
    """Milliseconds for one call."""

    wall: float
    kernels: dict[str, float]

    @property
    def gpu(self):
        return sum(self.kernels.values())

    @property
    def best(self):
        """Excludes host overhead, which would count against PyTorch's eager calls."""
        # With some CUDA versions the profiler records no kernels, and their sum is 0.
        return min(self.wall, self.gpu) if self.kernels else self.wall


def time_interleaved(calls, round_count=5, burst_seconds=0.1, contexts=None):
    """Maps names to `Timing`s: medians of interleaved bursts, so all see the same GPU clock.

    The GPU throttles near its power limit, so each burst follows a warm-up of half its length.
    `contexts` maps some names to a function whose context manager surrounds each of their bursts.
    """
    contexts = dict.fromkeys(calls, contextlib.nullcontext) | (contexts or {})
    repeats = {name: _get_repeat_count(burst_seconds, call) for name, call in calls.items()}
    wall_times, profiles = collections.defaultdict(list), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as trace_directory:
        for _ in range(round_count):
            for name, call in calls.items():
                with contexts[name]():
                    _time_burst(call, repeats[name] // 2)
                    wall_times[name].append(_time_burst(call, repeats[name]))
        with jax.profiler.trace(trace_directory, profiler_options=_make_profiler_options()):
            for _ in range(round_count):
                for name, call in calls.items():
                    with contexts[name]():
                        _time_burst(call, repeats[name] // 2)
                        with jax.profiler.TraceAnnotation(f"burst {name}"):
                            _time_burst(call, repeats[name])
        for name, kernels in _read_kernel_times(trace_directory):
            profiles[name].append(kernels)

    def summarize_bursts(name):
        bursts = sorted(profiles[f"burst {name}"], key=lambda kernels: kernels.total())
        kernels = {k: ms / repeats[name] for k, ms in bursts[len(bursts) // 2].most_common()}
        return Timing(statistics.median(wall_times[name]), kernels)

    return {name: summarize_bursts(name) for name in calls}


def _time_burst(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def _get_repeat_count(seconds, call):
    _time_burst(call, 1)
    return min(max(int(seconds * 1e3 / _time_burst(call, 2)), 4), 100)


def _make_profiler_options():
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    return options


def _read_kernel_times(trace_directory):
    """Yields each burst's name, and the milliseconds of each kernel that ran during it."""
    [path] = pathlib.Path(trace_directory).rglob("*.xplane.pb")
    bursts, kernels = [], []
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        for line in plane.lines:
            if plane.name.startswith("/host"):
                bursts += [event for event in line.events if event.name.startswith("burst ")]
            elif line.name.startswith("Stream"):
                kernels += [
                    (e.start_ns + e.duration_ns / 2, e.duration_ns, e.name) for e in line.events
                ]
    for burst in bursts:
        totals = collections.Counter()
        for midpoint, duration, name in kernels:
            if burst.start_ns <= midpoint < burst.end_ns:
                totals[name.removesuffix("_mosaic_gpu_kernel")] += duration / 1e6
        yield burst.name, totals
