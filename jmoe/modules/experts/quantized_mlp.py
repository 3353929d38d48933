"""MLP experts whose kernels are stored quantized, and are not trained."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.modules.common.parameter_sharding import get_arrays, shard_weights
from jmoe.modules.common.partitioning import SHARDING_KEY, copy_partitioning
from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions, check_builtin_input
from jmoe.modules.experts.linear import Projection
from jmoe.modules.experts.mlp import GatedMLPExperts, MLPExperts
from jmoe.ops.common.quantization import FP8_COMPUTE_DTYPE, Quantized
from jmoe.ops.common.weight_formats import FORMAT_NAMES, WeightFormat, quantize_weights
from jmoe.ops.mlp.api import NamedParameters, run_mlp
from jmoe.ops.mlp.fp8_emulation import quantize_kernels
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens
from jmoe.parallel.sharding.mesh import find_mesh, use_mesh
from jmoe.parallel.sharding.rules import WeightSpec
from jmoe.parallel.sharding.weights import stack_experts
from pallas_kernels.interface.mlp_operands import WeightOnlyKernels

# For each array of a weight-only `Quantized`, the attribute that holds it by projection.
ATTRIBUTES = {
    "data": "kernels",
    "scales": "scales",
    "zero_points": "zero_points",
    "global_scales": "global_scales",
    "global_divisors": "global_divisors",
}


class Frozen(nnx.Variable):
    """An array that is saved with a model, but not trained."""


class FrozenExperts(RoutedExperts):
    """A copy of MLP experts with their kernels quantized once, to 8 or 4 bits for each weight.

    Gradients pass through it to x and the router, but it has no parameters of its own.

    With `"fp8"`, it computes what the original does with `fp8=True`. The other formats quantize
    only the weights, and activations keep the layer's dtype.

    Its variables are `kernels["up"] [E, H, D]`, `kernels["gate"]` likewise, and
    `kernels["down"] [E, O, H]`, with the last axis halved in 4-bit formats; and `biases` and
    `scales`, under the same names. `"fp8"` has `up_scales [E]`, for the gate too, and
    `down_scales [E]` in place of `scales`. docs/quantization.md lists every format's variables.

    Args:
        experts: `MLPExperts` or `GatedMLPExperts`.
        format: `"fp8"`, `"block_fp8"`, `"mxfp4"`, `"int4"`, `"nvfp4"`, or a `WeightFormat`.

    Attributes:
        format: the format's name.
        weight_format: its `WeightFormat`, or None for `"fp8"`.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = jmoe.MoE(jmoe.Router(16, 4, rngs=rngs), jmoe.MLPExperts(16, 32, 4, rngs=rngs))
        >>> layer.experts = jmoe.FrozenExperts(layer.experts)
        >>> layer(jnp.ones((5, 16)))[0].shape, layer.experts.kernels["up"].dtype.name
        ((5, 16), 'float8_e4m3fn')
    """

    compacts_assignments = True
    is_quantized = True
    kernels: dict[str, Frozen]
    biases: dict[str, Frozen]

    def __init__(
        self, experts: MLPExperts | GatedMLPExperts, *, format: str | WeightFormat = "fp8"
    ):
        if not isinstance(experts, MLPExperts | GatedMLPExperts):
            raise TypeError(
                "experts must be jmoe.MLPExperts or jmoe.GatedMLPExperts, such as layer.experts; "
                f"got {type(experts).__name__}. For FrozenExperts pass their dequantize(), and for "
                "LoRAExperts their merge()."
            )
        if isinstance(format, WeightFormat):
            self.weight_format: WeightFormat | None = format
        else:
            validation.check_option("format", format, ("fp8", *FORMAT_NAMES))
            self.weight_format = None if format == "fp8" else WeightFormat(format)
        self.format = self.weight_format.name if self.weight_format else "fp8"
        self.fp8 = self.weight_format is None
        self.d_model, self.num_experts = experts.d_model, experts.num_experts
        self.activation = experts.activation
        self.dtype, self.param_dtype = experts.dtype, experts.up.kernel.dtype

        projections = experts.get_projections()
        kernels = {name: projection.kernel[...] for name, projection in projections.items()}
        self._create_variables(projections, _quantize_projections(kernels, self.weight_format))
        shard_weights(self)

    def _create_variables(
        self, projections: dict[str, Projection], weights: dict[str, Quantized]
    ) -> None:
        """Stores the arrays of `weights` and the biases, and describes them in `weight_specs`."""
        variables: dict[str, dict[str, Frozen]] = {"biases": {}}
        specs: dict[str, WeightSpec] = {}
        for name, projection in projections.items():
            kernel_spec, bias_spec = (spec for _, spec in projection.weight_specs)
            metadata = copy_partitioning(projection.kernel, transpose=True)
            for field, attribute in ATTRIBUTES.items():
                array = getattr(weights[name], field)
                if array is None or (self.fp8 and field == "scales"):
                    continue
                is_matrix = not field.startswith("global")
                shape = (self.num_experts, *(array.shape[-2:] if is_matrix else ()))
                hidden_axis = (2 if kernel_spec.hidden_axis == 1 else 1) if is_matrix else None
                specs[f"{attribute}.{name}"] = WeightSpec(shape, hidden_axis, not is_matrix)
                names = metadata if field == "data" else _keep_expert_axis(metadata, is_matrix)
                variables.setdefault(attribute, {})[name] = Frozen(array, **names)
            if (bias := projection.bias) is not None:
                specs[f"biases.{name}"] = bias_spec
                variables["biases"][name] = Frozen(bias[...], **copy_partitioning(bias))
        for attribute, by_projection in variables.items():
            setattr(self, attribute, nnx.data(by_projection))
        if self.weight_format is None:
            self.up_scales, self.down_scales = (Frozen(weights[n].scales) for n in ("up", "down"))
            scales_spec = WeightSpec((self.num_experts,), is_factor=True)
            specs |= {"up_scales": scales_spec, "down_scales": scales_spec}
        else:
            block_count = _count_hidden_blocks(weights["up"].shape[-2], self.weight_format)
            specs = {
                name: dataclasses.replace(spec, hidden_block_count=block_count)
                for name, spec in specs.items()
            }
        self.weight_specs = tuple(specs.items())

    def get_quantized_weights(self) -> dict[str, Quantized]:
        """Returns each projection's weight, `[E, outputs, inputs]`, over the stored arrays."""
        weights = {}
        for name, kernel in self.kernels.items():
            if self.weight_format is None:
                scales = self.down_scales if name == "down" else self.up_scales
                weights[name] = Quantized(kernel[...], scales[...])
                continue
            arrays = {
                field: getattr(self, attribute)[name][...]
                for field, attribute in ATTRIBUTES.items()
                if hasattr(self, attribute)
            }
            # H is read from an array, because a tensor axis gives each device a part of it.
            d_in = self.kernels["up"].shape[-2] if name == "down" else self.d_model
            weights[name] = self.weight_format.make_weight((kernel.shape[-2], d_in), **arrays)
        return weights

    def dequantize(self, param_dtype: DTypeLike | None = None) -> MLPExperts | GatedMLPExperts:
        """Returns trainable experts with these weights, and `fp8=False`.

        Args:
            param_dtype: the dtype of their parameters. By default, that of the original experts.
        """
        validation.check_float_dtypes(param_dtype=param_dtype)
        dtype = jnp.dtype(self.param_dtype if param_dtype is None else param_dtype)
        return self.make_dense_experts(_dequantize_projections(self.get_quantized_weights(), dtype))

    def make_dense_experts(self, kernels: dict[str, jax.Array]) -> MLPExperts | GatedMLPExperts:
        """Returns experts with these biases and options, and `kernels [E, inputs, outputs]`."""
        (d_hidden, d_out), dtype = kernels["down"].shape[-2:], kernels["down"].dtype
        make_experts = functools.partial(
            GatedMLPExperts if "gate" in kernels else MLPExperts,
            self.d_model,
            d_hidden,
            self.num_experts,
            d_out=d_out,
            activation=self.activation,
            use_bias=bool(self.biases),
            dtype=self.dtype,
            param_dtype=dtype,
        )
        experts = nnx.eval_shape(lambda: make_experts(rngs=nnx.Rngs(0)))
        for name, projection in experts.get_projections().items():
            metadata = copy_partitioning(self.kernels[name], transpose=True)
            projection.kernel = nnx.Param(kernels[name], **metadata)
            if (bias := self.biases.get(name)) is not None:
                projection.bias = nnx.Param(bias[...].astype(dtype), **copy_partitioning(bias))
        shard_weights(experts)
        return experts

    def compute_outputs(
        self,
        tokens: RoutedTokens,
        expert_args: Arguments,
        options: RunOptions,
        adapters: NamedParameters | None = None,
    ) -> jax.Array:
        x = check_builtin_input(tokens, expert_args, self.d_model)
        dtype = self.dtype or jnp.result_type(x, self.param_dtype)
        frozen = jax.lax.stop_gradient(self)  # For `jax.grad` of a whole layer.
        kernels = {
            name: Quantized(w.data.mT, w.scales) if self.fp8 else WeightOnlyKernels(w)
            for name, w in frozen.get_quantized_weights().items()
        }
        biases = {f"{name}_bias": bias[...] for name, bias in frozen.biases.items()}
        y = run_mlp(
            x.astype(FP8_COMPUTE_DTYPE if self.fp8 else dtype),
            tokens.expert_ids,
            tokens.weights,
            kernels | biases | (adapters or {}),
            activation=self.activation,
            weight_inputs=options.weight_inputs,
            fp8=self.fp8,
            implementation=options.implementation,
            max_assignment_count=options.max_assignment_count,
        )
        return y.astype(dtype)

    def get_compute_weights(self) -> dict[str, jax.Array]:
        return get_arrays(self)


@functools.partial(jax.jit, static_argnums=1)
def _quantize_projections(
    kernels: dict[str, jax.Array], weight_format: WeightFormat | None
) -> dict[str, Quantized]:
    """Maps kernels `[..., E, K, N]` to weights `[..., E, N, K]`."""

    def quantize_together(group: list[jax.Array]) -> list[Quantized]:
        if weight_format is not None:
            return quantize_weights([kernel.mT for kernel in group], weight_format)
        rounded = quantize_kernels([kernel.astype(FP8_COMPUTE_DTYPE) for kernel in group])
        return [Quantized(kernel.data.mT, kernel.scales) for kernel in rounded]

    def quantize_expert(kernels: dict[str, jax.Array]) -> dict[str, Quantized]:
        ups = {name: kernel for name, kernel in kernels.items() if name != "down"}
        weights = quantize_together(list(ups.values())) + quantize_together([kernels["down"]])
        return dict(zip([*ups, "down"], weights, strict=True))

    return map_experts(quantize_expert, kernels, kernels["up"].ndim - 3)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize_projections(
    weights: dict[str, Quantized], dtype: DTypeLike
) -> dict[str, jax.Array]:
    def dequantize_expert(weights: dict[str, Quantized]) -> dict[str, jax.Array]:
        return {name: weight.dequantize(dtype).mT for name, weight in weights.items()}

    return map_experts(dequantize_expert, weights, len(weights["up"].shape) - 3)


def map_experts(function: Callable[[Any], Any], arrays: Any, expert_axis: int) -> Any:
    """Maps `function` over E, on the device that owns each expert. Layer axes may precede E."""
    swap_axes = functools.partial(jax.tree.map, lambda array: array.swapaxes(0, expert_axis))
    with use_mesh(find_mesh(arrays)):
        return swap_axes(stack_experts(function, swap_axes(arrays)))


def _keep_expert_axis(metadata: dict[str, Any], is_matrix: bool) -> dict[str, Any]:
    """A kernel's sharding metadata for its scales, whose other axes may be too short to split."""
    if not metadata:
        return {}
    return metadata | {SHARDING_KEY: (*metadata[SHARDING_KEY][:-2], *[None] * (2 * is_matrix))}


def _count_hidden_blocks(d_hidden: int, weight_format: WeightFormat) -> int:
    """The largest number of equal parts of H that share no scale and no byte."""
    values_per_byte = 8 // jax.dtypes.itemsize_bits(weight_format.value_dtype)
    block_size = math.lcm(
        *(size or d_hidden for size in weight_format.block_shape), values_per_byte
    )
    return 1 if d_hidden % block_size else d_hidden // block_size
