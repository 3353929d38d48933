"""Compiles a program's Mosaic GPU kernels concurrently, while the rest of it is being lowered.

XLA compiles one program's kernels serially, but it caches each by hash for the whole process. So a
thread compiles a program that holds only one kernel, and never runs it. It is only an optimization:
on a cache miss, XLA compiles the kernel itself, and reports any error.
"""

import concurrent.futures
import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jmoe.core.backend import get_cuda_devices

_CALL_TARGET = "mosaic_gpu_v2"

_executor = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="jmoe_precompile")
_compilations: dict[bytes, concurrent.futures.Future] = {}  # By kernel hash.


def precompile_kernels(context: mlir.ModuleContext) -> None:
    """Starts to compile each kernel lowered so far that is new to this process, and returns."""
    devices = get_cuda_devices()
    if not devices or context.lowering_parameters.for_export:
        return

    def visit_call(call: Any) -> ir.WalkResult:
        config = call.attributes.get("mhlo.backend_config", ())
        if call.attributes["call_target_name"].value == _CALL_TARGET and "kernel_hash" in config:
            attributes = {entry.name: _get_value(entry.attr) for entry in config}
            if (key := attributes["kernel_hash"]) not in _compilations:
                # Once the main thread has ended, an executor rejects other threads' tasks.
                with contextlib.suppress(RuntimeError):
                    _compilations[key] = _executor.submit(_compile_kernel, attributes, devices[0])
        return ir.WalkResult.ADVANCE

    context.module.operation.walk(visit_call, op_class=stablehlo.CustomCallOp)


def _get_value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def _compile_kernel(attributes: dict[str, Any], device: Any) -> None:
    # XLA does not compare a call's operands and results with the kernel's until it runs.
    placeholder = jax.ShapeDtypeStruct((1,), jnp.float32)

    def precompile_kernel(operand: jax.Array) -> jax.Array:
        return jax.ffi.ffi_call(_CALL_TARGET, placeholder)(operand, **attributes)

    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    jax.jit(precompile_kernel, in_shardings=sharding).lower(placeholder).compile()
