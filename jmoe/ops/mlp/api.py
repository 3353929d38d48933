"""The dropless expert MLP, for use with any router."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.core.backend import Implementation, check_implementation
from jmoe.core.eager import compile_eager_calls
from jmoe.ops.common.quantization import FP8_COMPUTE_DTYPE
from jmoe.ops.matmul import weight_only
from jmoe.ops.mlp import primitives as fused_mlp
from jmoe.ops.mlp.activations import Activation, apply_activation, check_activation
from jmoe.ops.mlp.biases import sum_biases
from jmoe.ops.mlp.xla import unfused_fp8_mlp, unfused_mlp
from jmoe.routing.permutation import Permutation
from jmoe.routing.ranking import sanitize_expert_ids
from pallas_kernels.interface import activation_tracing
from pallas_kernels.interface.mlp_operands import (
    Adapter,
    Adapters,
    MLPParameters,
    Weight,
    WeightOnlyKernels,
)
from pallas_kernels.interface.quantization import Quantized

NamedParameters = dict[str, Weight]  # Keyed by argument name, without those that are None.


@compile_eager_calls
def expert_mlp(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    *,
    up: ArrayLike,
    down: ArrayLike,
    gate: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: Activation = jax.nn.silu,
    weight_inputs: bool = False,
    fp8: bool = False,
    implementation: Implementation = None,
    _max_assignment_count: int | None = None,  # An unchecked bound, for `jmoe.parallel` only.
    _keep_dtype: bool = False,  # Whether to compute in x's dtype. For `jmoe.modules` only.
) -> jax.Array:
    """Runs each token through its chosen experts' MLPs and sums the results. Nothing is dropped.

    An expert computes `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if there
    is no gate. Time and memory are proportional to T·K, whatever E is.

    On Hopper, 16-bit inputs with an elementwise activation run on fused kernels, which save only
    the pre-activations for the backward pass.

    Args:
        x: `[..., D]`, the tokens. One with no expert gives zero, and may hold NaN.
        expert_ids: integers `[..., K]`. An id outside `[0, E)` means "no expert".
        weights: `[..., K]`, the weight of each choice.
        up: `[E, D, H]`.
        down: `[E, H, O]`.
        gate: `[E, D, H]`.
        up_bias: `[E, H]`.
        gate_bias: `[E, H]`.
        down_bias: `[E, O]`.
        activation: a function that maps each row of `[R, H]` independently, or a
            `GatedActivation`.
        weight_inputs: whether to weight the experts' inputs and not their outputs.
        fp8: whether all matmuls, in both passes, round their operands to FP8. Other devices than
            Hopper emulate that. It has no forward-mode or second derivatives.
        implementation: `"pallas"`, `"xla"`, or None for the fastest that can run.

    Returns:
        `[..., O]`, in the dtype that `x` and the parameters promote to.

    Example:
        >>> up, down = jnp.ones((4, 8, 16)), jnp.ones((4, 16, 8))
        >>> ids, weights = jnp.array([[0, 3], [2, -1]]), jnp.full((2, 2), 0.5)
        >>> y = jmoe.expert_mlp(
        ...     jnp.ones((2, 8)), ids, weights, up=up, down=down, activation=jax.nn.relu
        ... )
        >>> y[:, 0].tolist()
        [128.0, 64.0]
    """
    x, weights = validation.as_floats("x", x), validation.as_floats("weights", weights)
    expert_ids = validation.as_integers("expert_ids", expert_ids)
    _check_choices(x, expert_ids, weights)
    parameters = _check_parameters(
        x.shape[-1],
        up=up,
        down=down,
        gate=gate,
        up_bias=up_bias,
        gate_bias=gate_bias,
        down_bias=down_bias,
    )
    check_activation(activation, gated="gate" in parameters)
    validation.check_option("fp8", fp8, (True, False))
    check_implementation(implementation)
    return run_mlp(
        x if _keep_dtype else x.astype(jnp.result_type(x, *parameters.values())),
        expert_ids,
        weights,
        parameters,
        activation=activation,
        weight_inputs=weight_inputs,
        fp8=fp8,
        implementation=implementation,
        max_assignment_count=_max_assignment_count,
    )


def run_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    named: NamedParameters,
    *,
    activation: Activation,
    weight_inputs: bool,
    fp8: bool,
    implementation: Implementation,
    max_assignment_count: int | None,
) -> jax.Array:
    """`expert_mlp` for checked arguments, in x's dtype.

    The kernels may be `Quantized` with `fp8`, and `WeightOnlyKernels` without it. A projection
    such as `up` may have an adapter: `up_lora_a [E, in, rank]` and `up_lora_b [E, rank, out]`.
    """
    shape, dtype = x.shape[:-1], x.dtype
    x, expert_ids, weights = (jax.lax.collapse(a, 0, -1) for a in (x, expert_ids, weights))
    x = x.astype(FP8_COMPUTE_DTYPE) if fp8 else x
    parameters = _make_parameters(named)
    num_experts, d_hidden, d_out = parameters.down.shape
    if expert_ids.dtype != jnp.int32:  # Both sorts skip invalid ids, so this would cost a launch.
        expert_ids = sanitize_expert_ids(expert_ids, num_experts)
    max_assignment_count = min(max_assignment_count or expert_ids.size, expert_ids.size)

    def activate(*ups: jax.Array) -> jax.Array:
        return apply_activation(activation, *ups)

    has_kernels = not weight_inputs and all(
        weight_only.has_kernels(kernels, x.dtype)
        for kernels in (*parameters.ups, parameters.down)
        if parameters.is_weight_only
    )
    has_kernels = has_kernels and not (fp8 and parameters.adapters)
    fusable = has_kernels and x.size and fused_mlp.BACKENDS.expect_pallas(implementation, x.dtype)
    hidden_shape = expert_ids.size, d_hidden
    if fusable and (traced := trace_activation(activate, len(parameters.ups), hidden_shape)):
        inputs = fused_mlp.Inputs(x, weights, _cast_parameters(parameters, x.dtype))
        config = fused_mlp.MLPConfig(traced, fp8)
        y = fused_mlp.fused_mlp(inputs, expert_ids, config, implementation, max_assignment_count)
    else:
        order = Permutation.from_indices(expert_ids, num_experts, max_assignment_count)
        unfused = unfused_fp8_mlp if fp8 else unfused_mlp
        parameters = _cast_parameters(parameters, x.dtype) if fp8 else parameters
        y = unfused(x, weights, parameters, order, activate, implementation, weight_inputs)
    if "down_bias" in named:
        bias_weights = jnp.ones_like(weights) if weight_inputs else weights
        expert_ids = sanitize_expert_ids(expert_ids, num_experts)
        y += sum_biases(named["down_bias"].astype(x.dtype), expert_ids, bias_weights)
    return y.reshape(*shape, d_out).astype(dtype)


def _make_parameters(named: NamedParameters) -> MLPParameters:
    names = ("gate", "up") if "gate" in named else ("up",)
    biases = tuple(named.get(f"{name}_bias") for name in names)
    parameters = MLPParameters(tuple(named[name] for name in names), biases, named["down"])

    def get_adapter(name: str) -> Adapter | None:
        a, b = f"{name}_lora_a", f"{name}_lora_b"
        return Adapter(named[a], named[b]) if a in named or b in named else None

    adapters = Adapters(tuple(map(get_adapter, names)), get_adapter("down"))
    return parameters._replace(adapters=adapters) if jax.tree.leaves(adapters) else parameters


def _cast_parameters(parameters: MLPParameters, dtype: DTypeLike) -> MLPParameters:
    def is_quantized(node: object) -> bool:
        return isinstance(node, Quantized | WeightOnlyKernels)

    return jax.tree.map(
        lambda p: p if is_quantized(p) else p.astype(dtype), parameters, is_leaf=is_quantized
    )


def trace_activation(
    activate: Callable[..., jax.Array], num_inputs: int, shape: tuple[int, int]
) -> activation_tracing.TracedActivation | None:
    """Returns None unless the kernels can run `activate`, including on zero padding."""
    traced = activation_tracing.TracedActivation.trace(activate, num_inputs, shape)
    if traced is None:
        return None
    # Evaluated now, and outside any `shard_map` that the caller is in.
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(no_mesh):
        at_zero = _compute_activation_vjp(traced, *[np.float32(0)] * (1 + num_inputs))
    return traced if all(map(math.isfinite, at_zero)) else None


# Without `jit`, each of its operations would be compiled as a program.
_compute_activation_vjp = jax.jit(activation_tracing.TracedActivation.compute_vjp, static_argnums=0)


def _check_choices(x: jax.Array, expert_ids: jax.Array, weights: jax.Array) -> None:
    validation.check_axes("x", x, "D")
    validation.check_axes("expert_ids", expert_ids, "K")
    choices = (*x.shape[:-1], expert_ids.shape[-1])
    validation.check_shape("expert_ids", expert_ids, choices, "K choices for each token of x")
    validation.check_shape("weights", weights, choices, "like expert_ids")


def _check_parameters(d_model: int, **arguments: ArrayLike | None) -> NamedParameters:
    parameters = {
        name: validation.as_floats(name, p) for name, p in arguments.items() if p is not None
    }
    if "gate_bias" in parameters and "gate" not in parameters:
        raise ValueError("gate_bias was given without gate. Pass gate too, or leave both out.")
    validation.check_rank("up", parameters["up"], "E", "D", "H")
    validation.check_rank("down", parameters["down"], "E", "H", "O")
    (num_experts, _, d_hidden), d_out = parameters["up"].shape, parameters["down"].shape[-1]
    sizes = {"E": num_experts, "D": d_model, "H": d_hidden, "O": d_out}
    axes = dict(up="EDH", gate="EDH", down="EHO", up_bias="EH", gate_bias="EH", down_bias="EO")
    for name, value in parameters.items():
        shape = tuple(sizes[axis] for axis in axes[name])
        validation.check_shape(name, value, shape, f"which is [{', '.join(axes[name])}]")
    return parameters
