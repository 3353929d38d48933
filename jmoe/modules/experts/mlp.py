"""The built-in experts: two-layer MLPs, plain or gated, stacked on a leading expert axis."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jmoe.core import validation
from jmoe.modules.common.partitioning import make_output_initializers
from jmoe.modules.experts.base import Arguments, RoutedExperts, RunOptions, check_builtin_input
from jmoe.modules.experts.linear import Projection
from jmoe.ops import expert_mlp
from jmoe.ops.mlp.activations import Activation, check_activation
from jmoe.ops.mlp.api import NamedParameters, run_mlp
from jmoe.parallel.dispatcher.routed_tokens import RoutedTokens


class _MLPExpertsBase(RoutedExperts):
    """What plain and gated experts share."""

    compacts_assignments = True
    _is_gated: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        d_out: int | None = None,
        activation: Activation | None = None,
        use_bias: bool = False,
        fp8: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ):
        d_out = d_model if d_out is None else d_out
        validation.check_sizes(
            d_model=d_model, d_hidden=d_hidden, num_experts=num_experts, d_out=d_out
        )
        validation.check_float_dtypes(dtype=dtype, param_dtype=param_dtype)
        validation.check_option("fp8", fp8, (True, False))
        if activation is None:
            activation = jax.nn.silu if self._is_gated else jax.nn.relu
        check_activation(activation, self._is_gated)
        self.d_model = d_model
        self.num_experts = num_experts
        self.activation = activation
        self.fp8 = fp8
        self.dtype = dtype

        projection = functools.partial(
            Projection,
            num_experts=num_experts,
            use_bias=use_bias,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.gate = projection(d_model, d_hidden, hidden="outputs") if self._is_gated else None
        self.up = projection(d_model, d_hidden, hidden="outputs")
        initializers = make_output_initializers(kernel_init, bias_init)
        self.down = projection(d_hidden, d_out, hidden="inputs", **initializers)

    def compute_outputs(
        self,
        tokens: RoutedTokens,
        expert_args: Arguments,
        options: RunOptions,
        adapters: NamedParameters | None = None,
    ) -> jax.Array:
        x = self.up.cast_input(
            check_builtin_input(tokens, expert_args, self.d_model), self.operand_dtype
        )
        parameters = self._get_parameters()
        settings: dict[str, Any] = {
            "activation": self.activation,
            "weight_inputs": options.weight_inputs,
            "fp8": self.fp8,
            "implementation": options.implementation,
        }
        bound = options.max_assignment_count
        if adapters:  # `LoRAExperts` has checked the shapes.
            settings["max_assignment_count"] = bound
            y = run_mlp(x, tokens.expert_ids, tokens.weights, parameters | adapters, **settings)
        else:
            settings |= {"_max_assignment_count": bound, "_keep_dtype": True}
            y = expert_mlp(x, tokens.expert_ids, tokens.weights, **parameters, **settings)
        return y if self.dtype is None else y.astype(self.dtype)

    def get_projections(self) -> dict[str, Projection]:
        """The gate if there is one, then up and down, by the names that `expert_mlp` gives them."""
        named = {"gate": self.gate, "up": self.up, "down": self.down}
        return {name: projection for name, projection in named.items() if projection is not None}

    def _get_parameters(self) -> dict[str, Any]:
        return {
            name if kind == "kernel" else f"{name}_{kind}": array
            for name, projection in self.get_projections().items()
            for kind, array in projection.get_weights().items()
        }


class MLPExperts(_MLPExpertsBase):
    """Experts that compute `down(activation(up(x)))`.

    The parameters are `up.kernel [E, D, H]` and `down.kernel [E, H, O]`, and with `use_bias`,
    `up.bias [E, H]` and `down.bias [E, O]`.

    Args:
        d_model: D.
        d_hidden: H.
        num_experts: E.
        d_out: O, the output width. By default, D.
        activation: an elementwise function. By default, ReLU.
        use_bias: whether each projection adds a bias.
        fp8: whether the matmuls of both passes round their operands to FP8. The parameters stay
            as they are.
        dtype: the dtype of the computation and the output. By default, the wider of x's and the
            parameters'.
        param_dtype: the dtype of the parameters.
        kernel_init: initializes one expert's 2-D kernel, as in `nnx.Linear`. With
            `nnx.with_partitioning`, it names the axes `(D, H)`, and `down` gets them reversed.
        bias_init: initializes one expert's bias.
        rngs: the source of their random values.
    """

    _is_gated = False


class GatedMLPExperts(_MLPExpertsBase):
    """Experts that compute `down(activation(gate(x)) * up(x))`.

    The arguments and parameters are those of `MLPExperts`, plus `gate.kernel [E, D, H]` and
    `gate.bias [E, H]`. The default activation is SiLU, which makes this SwiGLU. A
    `GatedActivation`, such as GPT-OSS's `ClampedSwiGLU`, gets both `gate(x)` and `up(x)`.
    """

    _is_gated = True
