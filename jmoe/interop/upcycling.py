"""Upcycling: initializes every expert of an MoE layer from one dense MLP."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core import meta
from jax.typing import ArrayLike, DTypeLike

from jmoe.core import validation
from jmoe.interop.weights import get_weights, load_weights, make_abstract_module
from jmoe.modules import GatedMLPExperts, MLPExperts, MoE, Router
from jmoe.ops.mlp.activations import Activation

Dense = nnx.Linear | Mapping[str, ArrayLike]


def upcycle(
    *,
    up: Dense,
    down: Dense,
    gate: Dense | None = None,
    activation: Activation,
    num_experts: int,
    top_k: int = 2,
    dtype: DTypeLike | None = None,
    rngs: nnx.Rngs,
    **router_options: Any,
) -> MoE:
    """Makes a layer whose experts are all copies of one MLP, with a new router.

    A token's weights sum to 1 and nothing is dropped, so the layer starts with the MLP's output.

    Args:
        up: an `nnx.Linear` from D to H, or a dict of its `kernel [D, H]` and any `bias [H]`.
        down: the same, from H to O.
        gate: like `up`, for an MLP that computes `down(activation(gate(x)) * up(x))`.
        activation: the MLP's.
        num_experts: E.
        top_k: K.
        dtype: the dtype of the computation. By default, that of `up`, if it is an `nnx.Linear`.
        rngs: for the router's initial values.
        **router_options: for `Router`, such as `score` or `balancing_bias`.

    Example:
        >>> rngs, x = nnx.Rngs(0), jnp.ones((5, 16))
        >>> up, down = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)
        >>> moe = jmoe.interop.upcycle(
        ...     up=up, down=down, activation=jax.nn.gelu, num_experts=4, rngs=rngs
        ... )
        >>> moe.experts.up.kernel.shape
        (4, 16, 32)
    """
    validation.check_callable("activation", activation, "jax.nn.gelu")  # Experts would accept None.
    dense = _get_arrays("up", up) | _get_arrays("down", down)
    dense |= {} if gate is None else _get_arrays("gate", gate)
    if dtype is None and isinstance(up, nnx.Linear):
        dtype = up.dtype
    d_model, d_hidden = dense["up.kernel"].shape
    router = Router(d_model, num_experts, top_k, dtype=dtype, rngs=rngs, **router_options)
    _check_weights_sum_to_one(router)
    experts = make_abstract_module(
        MLPExperts if gate is None else GatedMLPExperts,
        d_model,
        d_hidden,
        num_experts,
        d_out=dense["down.kernel"].shape[1],
        activation=activation,
        use_bias=any(name.endswith("bias") for name in dense),
        dtype=dtype,
    )
    moe, copies = MoE(router, experts), {}
    for path, weight in get_weights(moe).items():
        if (name := path.removeprefix("experts.")) != path:
            value = dense.get(name, np.zeros(weight.shape[1:], dense["up.kernel"].dtype))
            if value.shape != weight.shape[1:]:
                raise ValueError(f"{name} has shape {value.shape}, but needs {weight.shape[1:]}.")
            copies[path] = np.broadcast_to(value, weight.shape)
    dtypes: dict[str, DTypeLike] = {path: jnp.result_type(copy) for path, copy in copies.items()}
    load_weights(moe, {path: copy.__getitem__ for path, copy in copies.items()}, dtypes)  # type: ignore[misc]
    return moe


def _get_arrays(name: str, dense: Dense) -> dict[str, np.ndarray]:
    parameters = nnx.to_pure_dict(nnx.state(dense)) if isinstance(dense, nnx.Linear) else dense
    parameters = meta.unbox(parameters)  # Linen boxes parameters that have named axes.
    if not isinstance(parameters, Mapping) or parameters.keys() - {"bias"} != {"kernel"}:
        raise TypeError(f'{name} must be an nnx.Linear, or a dict of its "kernel" and any "bias".')
    arrays = {
        f"{name}.{k}": validation.as_floats(f"{name}.{k}", value) for k, value in parameters.items()
    }
    validation.check_rank(f"{name}.kernel", arrays[f"{name}.kernel"], "inputs", "outputs")
    return {key: np.asarray(array) for key, array in arrays.items()}


def _check_weights_sum_to_one(router: Router) -> None:
    if router.scale != 1 or not router.normalize:
        raise ValueError("scale and normalize=False would change the MLP's output. Omit them.")
    if router.top_k == 1 and router.normalize != "always":
        raise ValueError(
            "With top_k=1, the output stays the same only if the one weight is always 1, and then "
            'only the balance loss trains the router. Pass top_k=2, or normalize="always" for that.'
        )
