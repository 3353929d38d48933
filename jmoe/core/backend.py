"""The only module that selects between the Pallas kernels and plain XLA."""

import dataclasses
import importlib
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jmoe.core import compat
from jmoe.core.identity import make_identity_primitive

Implementation = Literal["pallas", "xla"] | None

_FALLBACK_HINT = 'Pass implementation=None or "xla".'

# The `implementation` of the enclosing layer or router, for the parts that it calls without that
# argument. Elsewhere they are plain JAX, so that a custom expert that holds one can be traced.
layer_implementation = jax.make_user_context("xla")


@dataclasses.dataclass(frozen=True)
class Backends:
    """Two modules that hold the same functions, and the operands that the Pallas one takes.

    Attributes:
        xla: The fallback module. It takes any operands.
        pallas: The name of the Pallas module, which is imported on first use.
        pallas_dtypes: The dtypes that the Pallas module takes.
        pallas_min_width: Rows narrower than this are faster in XLA.
        pallas_max_width: Rows wider than this do not fit in the Pallas kernel.
        xla_gpu: A replacement for `xla` in programs for a GPU, which takes non-empty operands.
            Programs for other devices do not trace it.
    """

    xla: Any
    pallas: str
    pallas_dtypes: tuple[DTypeLike, ...]
    pallas_min_width: int = 1
    pallas_max_width: float = math.inf
    xla_gpu: Any = None

    def choose(
        self,
        implementation: Implementation,
        data: jax.core.ShapedArray,
        ctx: mlir.LoweringRuleContext,
    ) -> Any:
        """Returns the module to run. Called while lowering, since only then is the target known.

        Args:
            implementation: The requested back end.
            data: The type of the main operand, `[rows, width]`.
            ctx: The context of the lowering rule.

        Raises:
            ValueError: If `"pallas"` was requested and cannot run.
        """
        fallback = self.xla_gpu if self.xla_gpu and _targets_gpu(ctx) else self.xla
        if implementation == "xla":
            return fallback
        unsupported_reason = self._find_operand_error(data) or _find_target_error(ctx)
        if implementation == "pallas":
            if unsupported_reason:
                raise ValueError(f'implementation="pallas" {unsupported_reason}. {_FALLBACK_HINT}')
        elif unsupported_reason or not has_hopper() or data.shape[-1] < self.pallas_min_width:
            return fallback
        return importlib.import_module(self.pallas)

    def is_pallas(self, backend: Any) -> bool:
        """Whether `backend`, a result of `choose`, is the Pallas module."""
        return backend is not self.xla and backend is not self.xla_gpu

    def expect_pallas(self, implementation: Implementation, dtype: DTypeLike) -> bool:
        """Whether `choose` is likely to select Pallas, as far as is known while tracing."""
        is_requested = implementation == "pallas" or (implementation is None and has_hopper())
        return is_requested and jnp.dtype(dtype) in self.pallas_dtypes

    def resolve_implementation(self, data: jax.Array, *others: jax.Array | None) -> Implementation:
        """The enclosing layer's implementation, or `"xla"` unless `choose` may select Pallas.

        It is for steps outside a layer's `shard_map`, which XLA partitions if there is a mesh.
        """
        arrays = (array for array in (data, *others) if array is not None)
        meshes = [jax.typeof(array).sharding.mesh for array in arrays]
        is_partitioned = any(
            name in mesh.explicit_axes or (size > 1 and name not in mesh.manual_axes)
            for mesh in (jax.sharding.get_abstract_mesh(), *meshes)
            for name, size in mesh.shape.items()
        )
        if is_partitioned or self._find_operand_error(jax.typeof(data)):
            return "xla"
        requested = layer_implementation.value
        return requested if self.expect_pallas(requested, data.dtype) else "xla"

    def _find_operand_error(self, data: jax.core.ShapedArray) -> str | None:
        if data.shape[-1] > self.pallas_max_width:
            return f"takes up to {self.pallas_max_width} columns here, but got {data.shape[-1]}"
        if data.dtype in self.pallas_dtypes:
            return None
        names = ", ".join(jnp.dtype(dtype).name for dtype in self.pallas_dtypes)
        return f"takes {names} here, but got {data.dtype}"


def check_implementation(implementation: Implementation) -> None:
    """Raises ValueError unless `implementation` is one of its three values."""
    if implementation not in (None, "pallas", "xla"):
        raise ValueError(f'implementation must be None, "pallas" or "xla", got {implementation!r}.')


def relax_implementation(implementation: Implementation) -> Implementation:
    """The implementation for auxiliary operands, whose dtypes the kernels may not support."""
    return None if implementation == "pallas" else implementation


def has_gpu() -> bool:
    """Whether programs run on a GPU by default."""
    return jax.default_backend() == "gpu"


def has_hopper() -> bool:
    """Whether this process has NVIDIA GPUs, and all of them are Hopper."""
    return _get_compute_capabilities() == {"9.0"}


def get_cuda_devices() -> list[Any]:
    """This process's NVIDIA GPUs."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # No CUDA back end.
        return []


def _get_compute_capabilities() -> set[str]:
    return {device.compute_capability for device in get_cuda_devices()}


def _get_platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def _targets_gpu(ctx: mlir.LoweringRuleContext) -> bool:
    return not {"cuda", "rocm"}.isdisjoint(_get_platforms(ctx))


def _find_target_error(ctx: mlir.LoweringRuleContext) -> str | None:
    """Returns the reason why no Pallas kernel can run in this program, if none can."""
    if compat.is_interpreting_pallas():
        return None
    platforms = _get_platforms(ctx)
    if set(platforms) != {"cuda"}:
        return f"needs a Hopper GPU, but this call runs on {' and '.join(platforms)}"
    # A machine with no GPU at all passes, so that it can compile for one.
    if others := _get_compute_capabilities() - {"9.0"}:
        return f"needs a Hopper GPU (compute capability 9.0), but this one has {min(others)}"
    if _count_auto_partitions(ctx.module_context.axis_context) > 1:
        return (
            "cannot be split over devices by XLA, so call a layer under jax.set_mesh(mesh), and a "
            "function inside jax.shard_map"
        )
    return None


def check_unpartitioned(expert_ids: jax.Array, implementation: Implementation) -> jax.Array:
    """Returns `expert_ids`. Lowering them fails if XLA would partition their layer over devices.

    It is for layers with no mesh. The number of devices is unknown until lowering.
    """
    return expert_ids if implementation else _check_unpartitioned_p.bind(expert_ids)


def _lower_partition_check(ctx: mlir.LoweringRuleContext, expert_ids: Any) -> list[Any]:
    if (device_count := _count_auto_partitions(ctx.module_context.axis_context)) > 1:
        raise ValueError(
            f"XLA would partition a jmoe layer over {device_count} devices, which gathers all "
            "tokens and experts on each device and disables the kernels. Call it under "
            "jax.set_mesh(mesh), or jax.device_put its arguments with a NamedSharding. To accept "
            'the cost instead, pass implementation="xla".'
        )
    return [expert_ids]


def _count_auto_partitions(axes: mlir.AxisContext) -> int:
    """The number of devices over which XLA, and not a `shard_map`, partitions the call."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1


_check_unpartitioned_p = make_identity_primitive("check_unpartitioned", _lower_partition_check)
