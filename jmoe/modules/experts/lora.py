"""Low-rank adapters for the projections of MLP experts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.modules.common.parameter_sharding import get_arrays, shard_weights
from jmoe.modules.common.partitioning import SHARDING_KEY, copy_partitioning
from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions
from jmoe.modules.experts.mlp import GatedMLPExperts, MLPExperts
from jmoe.modules.experts.quantized_mlp import FrozenExperts, map_experts
from jmoe.ops.common.quantization import Quantized
from jmoe.ops.mlp.api import NamedParameters
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.sharding.rules import WeightSpec

BaseExperts = MLPExperts | GatedMLPExperts | FrozenExperts


class Adapter(nnx.Module):
    """Holds one projection's adapter for every expert: `lora_a [E, I, R]`, `lora_b [E, R, O]`."""

    def __init__(self, kernel: "_KernelLayout", rank: int, param_dtype: DTypeLike, rngs: nnx.Rngs):
        (num_experts, d_in, d_out), metadata = kernel.spec.shape, kernel.metadata
        shapes = (num_experts, d_in, rank), (num_experts, rank, d_out)
        bound = d_in**-0.5  # As in PEFT, so that its learning rates carry over.
        a = jax.random.uniform(
            rngs.params(), kernel.layer_shape + shapes[0], param_dtype, -bound, bound
        )
        b = jnp.zeros(kernel.layer_shape + shapes[1], param_dtype)
        self.lora_a = nnx.LoRAParam(a, **_remove_axis_name(metadata, -1))
        self.lora_b = nnx.LoRAParam(b, **_remove_axis_name(metadata, -2))

        def make_spec(shape: tuple[int, ...], axis: int) -> WeightSpec:
            # One matrix has the kernel's H. Each tensor-parallel device needs all of the other.
            has_hidden = kernel.spec.hidden_axis == axis
            hidden_axis = axis if has_hidden else None
            return dataclasses.replace(
                kernel.spec, shape=shape, hidden_axis=hidden_axis, is_factor=not has_hidden
            )

        self.weight_specs = ("lora_a", make_spec(shapes[0], 1)), ("lora_b", make_spec(shapes[1], 2))


class LoRAExperts(RoutedExperts):
    """MLP experts with a low-rank adapter for each expert and projection.

    A projection computes `x @ kernel + (alpha / rank) * x @ lora_a @ lora_b`. `lora_b` starts at
    zero, so the output starts as that of `experts`.

    The adapters are `up.lora_a [E, D, R]` and `up.lora_b [E, R, H]`, `gate`'s likewise,
    `down.lora_a [E, H, R]` and `down.lora_b [E, R, O]`. They are `nnx.LoRAParam`s: pass that filter
    to `nnx.Optimizer` and `nnx.DiffState` to train nothing else.

    Args:
        experts: `MLPExperts`, `GatedMLPExperts` or `FrozenExperts`. They are not copied.
        rank: R.
        alpha: the adapters' outputs are multiplied by `alpha / rank`. By default, `rank`.
        param_dtype: the dtype of the adapters. They are computed in the dtype of `experts`.
        rngs: the source of `lora_a`'s random values.

    Attributes:
        base: the wrapped `experts`.
        dtype: theirs.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = jmoe.MoE(jmoe.Router(16, 4, rngs=rngs), jmoe.MLPExperts(16, 32, 4, rngs=rngs))
        >>> layer.experts = jmoe.LoRAExperts(layer.experts, rank=2, rngs=rngs)
        >>> layer.experts.up.lora_a.shape, layer.experts.up.lora_b.shape
        ((4, 16, 2), (4, 2, 32))
    """

    compacts_assignments = True
    has_adapters = True

    def __init__(
        self,
        experts: BaseExperts,
        rank: int,
        *,
        alpha: float | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ):
        if not isinstance(experts, BaseExperts):
            is_adapted = isinstance(experts, LoRAExperts)
            raise TypeError(
                "experts must be jmoe.MLPExperts, GatedMLPExperts or FrozenExperts, such as "
                f"layer.experts; got {type(experts).__name__}. "
                + ("Pass their merge() or base." if is_adapted else _CUSTOM_EXPERTS_HINT)
            )
        validation.check_size("rank", rank)
        alpha = rank if alpha is None else alpha
        validation.check_positive(alpha=alpha)
        validation.check_float_dtypes(param_dtype=param_dtype)
        self.base = experts
        self.rank, self.alpha = int(rank), float(alpha)
        self.d_model, self.num_experts = experts.d_model, experts.num_experts

        adapters = {
            name: Adapter(kernel, self.rank, param_dtype, rngs)
            for name, kernel in _describe_kernels(experts).items()
        }
        self.gate = nnx.data(adapters.get("gate"))
        self.up, self.down = adapters["up"], adapters["down"]
        for adapter in adapters.values():
            shard_weights(adapter)

    @property
    def dtype(self) -> DTypeLike | None:  # type: ignore[override]
        return self.base.dtype

    @property
    def is_quantized(self) -> bool:
        return self.base.is_quantized

    @property
    def operand_dtype(self) -> DTypeLike | None:
        return self.base.operand_dtype

    def get_adapters(self) -> dict[str, Adapter]:
        """The gate's if there is one, then up's and down's, by name."""
        named = {"gate": self.gate, "up": self.up, "down": self.down}
        return {name: adapter for name, adapter in named.items() if adapter is not None}

    def get_compute_weights(self) -> dict[str, jax.Array]:
        # The adapters keep their dtype, so that `lora_b` is rounded once, after it is scaled.
        base_weights = self.base.get_compute_weights()
        return get_arrays(self) | {f"base.{name}": array for name, array in base_weights.items()}

    def compute_outputs(
        self, tokens: RoutedTokens, expert_args: Arguments, options: RunOptions
    ) -> jax.Array:
        adapters: NamedParameters = {}
        for name, (a, b) in self._get_scaled_factors().items():
            adapters |= {f"{name}_lora_a": a, f"{name}_lora_b": b}
        return self.base.compute_outputs(tokens, expert_args, options, adapters)

    def merge(self, dtype: DTypeLike | None = None) -> MLPExperts | GatedMLPExperts:
        """Returns new experts whose kernels include the adapters. Frozen ones are dequantized.

        Args:
            dtype: of their parameters. By default, that of `base`'s. Each sum is rounded to it
                once, which loses any update that is below its precision.
        """
        validation.check_float_dtypes(dtype=dtype)
        base, factors = self.base, self._get_scaled_factors()
        if isinstance(base, FrozenExperts):
            dtype = jnp.dtype(base.param_dtype if dtype is None else dtype)
            kernels = _merge_kernels(base.get_quantized_weights(), factors, dtype)
            return base.make_dense_experts(kernels)
        dtype = jnp.dtype(base.up.kernel.dtype if dtype is None else dtype)
        merged = nnx.clone(base)
        projections = merged.get_projections()
        kernels = {name: projection.kernel[...] for name, projection in projections.items()}
        for name, kernel in _merge_kernels(kernels, factors, dtype).items():
            projections[name].kernel.set_value(kernel)
            if (bias := projections[name].bias) is not None:
                bias.set_value(jnp.astype(bias[...], dtype, copy=True))
        shard_weights(merged)
        return merged

    def _get_scaled_factors(self) -> dict[str, tuple[jax.Array, jax.Array]]:
        """Each projection's `lora_a`, and its `lora_b` times `alpha / rank`."""
        factors, reason = {}, f"for rank={self.rank} and the shape of the kernel"
        for name, kernel in _describe_kernels(self.base).items():
            adapter = self.get_adapters()[name]
            a, b = adapter.lora_a[...], adapter.lora_b[...]
            *leading, d_in, d_out = kernel.layer_shape + kernel.spec.shape
            validation.check_shape(f"{name}.lora_a", a, (*leading, d_in, self.rank), reason)
            validation.check_shape(f"{name}.lora_b", b, (*leading, self.rank, d_out), reason)
            b = b.astype(jnp.promote_types(b.dtype, jnp.float32))
            factors[name] = a, b * (self.alpha / self.rank)
        return factors


_CUSTOM_EXPERTS_HINT = "In an expert module of your own, use nnx.LoRALinear."


@dataclasses.dataclass(frozen=True)
class _KernelLayout:
    """Describes a projection's kernel as `[*layer_shape, E, I, O]`, however it is stored."""

    layer_shape: tuple[int, ...]
    spec: WeightSpec
    metadata: dict[str, Any]


def _describe_kernels(experts: BaseExperts) -> dict[str, _KernelLayout]:
    shapes: dict[str, tuple[int, ...]]
    if isinstance(experts, FrozenExperts):
        *leading, d_hidden, _ = experts.kernels["up"].shape
        metadata = {n: copy_partitioning(k, transpose=True) for n, k in experts.kernels.items()}
        shapes = {name: (*leading, experts.d_model, d_hidden) for name in experts.kernels}
        shapes["down"] = (*leading, d_hidden, experts.kernels["down"].shape[-2])
        block_count = dict(experts.weight_specs)["kernels.up"].hidden_block_count
    else:
        kernels = {name: p.kernel for name, p in experts.get_projections().items()}
        metadata = {name: copy_partitioning(kernel) for name, kernel in kernels.items()}
        shapes, block_count = {name: kernel.shape for name, kernel in kernels.items()}, None
    return {
        name: _KernelLayout(
            shape[:-3],
            WeightSpec(shape[-3:], 1 if name == "down" else 2, hidden_block_count=block_count),
            metadata[name],
        )
        for name, shape in sorted(shapes.items())  # A transformation may have reordered them.
    }


def _remove_axis_name(metadata: dict[str, Any], axis: int) -> dict[str, Any]:
    """A kernel's sharding metadata for a matrix that has the rank in place of `axis`."""
    if not metadata:
        return {}
    names = list(metadata[SHARDING_KEY])
    names[axis] = None
    return metadata | {SHARDING_KEY: tuple(names)}


@functools.partial(jax.jit, static_argnums=2)
def _merge_kernels(
    kernels: dict[str, Any], factors: dict[str, tuple[jax.Array, jax.Array]], dtype: DTypeLike
) -> dict[str, jax.Array]:
    """Adds `a @ b` to each kernel `[..., E, I, O]`, or each `Quantized` `[..., E, O, I]`."""
    sum_dtype = jnp.promote_types(dtype, jnp.float32)

    def merge_kernel(kernel: jax.Array | Quantized, a: jax.Array, b: jax.Array) -> jax.Array:
        kernel = kernel.dequantize(sum_dtype).mT if isinstance(kernel, Quantized) else kernel
        update = jnp.matmul(a.astype(sum_dtype), b.astype(sum_dtype), precision="highest")
        return (kernel + update).astype(dtype)

    def merge_expert(operands: dict[str, tuple]) -> dict[str, jax.Array]:
        return {name: merge_kernel(*arrays) for name, arrays in operands.items()}

    operands = {name: (kernel, *factors[name]) for name, kernel in kernels.items()}
    return map_experts(merge_expert, operands, factors["up"][0].ndim - 3)
