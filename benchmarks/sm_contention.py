"""Holds some SMs with a kernel on another stream, as NCCL does during a collective.

JAX launches on one stream, so this calls the CUDA driver, in the primary context that JAX uses.
"""

import contextlib
import ctypes
import functools
import time

KERNEL_NAME = "hold_sm"
TIMEOUT_SECONDS = 2  # The kernel exits by itself after this long.
SMEM_BYTES = 200 * 1024  # An SM fits no second such CTA, and no CTA of a GEMM.
THREAD_COUNT = 512
CLUSTER_SIZE = 4  # NCCL's default.

# Thread 0 polls a flag in host memory. The other threads wait for it at the barrier.
PTX = f"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry {KERNEL_NAME}(.param .u64 flag_address)
.explicitcluster .reqnctapercluster {CLUSTER_SIZE}, 1, 1 {{
    .reg .pred waits, idle; .reg .b32 thread, flag; .reg .b64 address, deadline, now;
    ld.param.u64 address, [flag_address];
    mov.u32 thread, %tid.x; setp.ne.u32 idle, thread, 0;
    mov.u64 deadline, %globaltimer; add.u64 deadline, deadline, {TIMEOUT_SECONDS * 10**9};
    @idle bra DONE;
POLL:
    nanosleep.u32 100000;
    ld.volatile.u32 flag, [address]; mov.u64 now, %globaltimer;
    setp.eq.u32 waits, flag, 0; setp.lt.and.u64 waits, now, deadline, waits;
    @waits bra POLL;
DONE:
    barrier.sync 0;
    ret;
}}
"""
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _STREAM_NON_BLOCKING = 8, 1  # Values of cuda.h's enums.


@contextlib.contextmanager
def hold_sms(sm_count):
    """Occupies `sm_count` SMs of GPU 0 for the body, which may take up to `TIMEOUT_SECONDS`."""
    if sm_count <= 0 or sm_count % CLUSTER_SIZE:
        raise ValueError(f"sm_count must be a positive multiple of {CLUSTER_SIZE}, got {sm_count}.")
    kernel, stream, flag = _load_kernel()
    flag[0], start = 0, time.perf_counter()
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(flag))
    dimensions = sm_count, 1, 1, THREAD_COUNT, 1, 1
    _call_driver("cuLaunchKernel", kernel, *dimensions, SMEM_BYTES, stream, arguments, None)
    try:
        yield
    finally:
        flag[0], seconds = 1, time.perf_counter() - start
        _call_driver("cuStreamSynchronize", stream)
    if seconds > TIMEOUT_SECONDS:
        raise TimeoutError(
            f"The SMs were released after {TIMEOUT_SECONDS} s, but the body took {seconds:.1f} s. "
            "Time a smaller shape."
        )


@functools.cache
def _load_kernel():
    context, module, kernel, stream = (ctypes.c_void_p() for _ in range(4))
    flag = ctypes.POINTER(ctypes.c_uint32)()
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call_driver("cuCtxSetCurrent", context)
    _call_driver("cuModuleLoadData", ctypes.byref(module), PTX.encode())
    _call_driver("cuModuleGetFunction", ctypes.byref(kernel), module, KERNEL_NAME.encode())
    _call_driver("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, SMEM_BYTES)
    _call_driver("cuStreamCreate", ctypes.byref(stream), _STREAM_NON_BLOCKING)
    _call_driver("cuMemAllocHost_v2", ctypes.byref(flag), ctypes.c_size_t(4))
    return kernel, stream, flag


def _call_driver(name, *arguments):
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUresult {status}.")
