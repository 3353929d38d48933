"""A file lock that lets processes compile concurrently and then time on the GPU one at a time.

Compilation holds the lock in shared mode, because autotuning runs kernels that would skew a timing.
"""

import fcntl
import functools
import subprocess
import sys


def run_cases_in_parallel(module, options, cases, job_count):
    """Runs each case in a process of its own, `job_count` at a time. Returns those that failed."""
    command, failed = [sys.executable, "-m", module, *options], []
    for first in range(0, len(cases), job_count):
        batch = {
            case: subprocess.Popen([*command, case]) for case in cases[first : first + job_count]
        }
        failed += [case for case, process in batch.items() if process.wait()]
    return failed


def acquire_shared_gpu_lock():
    fcntl.flock(_open_lock_file(), fcntl.LOCK_SH)


def acquire_gpu_lock():
    """Holds the lock exclusively until this process exits and so frees its GPU memory."""
    fcntl.flock(_open_lock_file(), fcntl.LOCK_UN)
    fcntl.flock(_open_lock_file(), fcntl.LOCK_EX)


@functools.cache
def _open_lock_file():
    return open(__file__)
