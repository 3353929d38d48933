"""The layer with each feature, built through each interface.

A builder takes a `Shape` and a `Feature`, and returns `layer(parameters, x)` and its parameters.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import jmoe

HEAD_DIM = 32


class Feature(NamedTuple):
    """How a layer differs from the plain one, which has dropless float32 SwiGLU experts."""

    experts: str = "built-in"
    use_bias: bool = False
    activation: Callable = jax.nn.silu
    dtype: type | None = None
    score: str = "softmax"
    groups: jmoe.ExpertGroups | None = None
    shared: bool = False
    capacity_factor: float | None = None
    param_dtype: type = jnp.float32
    fp8: bool = False
    expert_choice: bool = False
    losses: bool = False


FEATURES = {
    "Plain": Feature(),
    "Biases": Feature(use_bias=True),
    "GELU": Feature(activation=jax.nn.gelu),
    "Clamped SwiGLU": Feature(activation=jmoe.ClampedSwiGLU()),
    "float32 parameters, bfloat16 compute": Feature(dtype=jnp.bfloat16),
    "Sigmoid router": Feature(score="sigmoid"),
    "Group-limited router": Feature(score="sigmoid", groups=jmoe.ExpertGroups(4, keep=2)),
    "A shared expert": Feature(shared=True),
    "Capacity factor 1.25": Feature(capacity_factor=1.25),
    "Expert choice": Feature(expert_choice=True),
    "Auxiliary losses": Feature(losses=True),
    "FP8": Feature(fp8=True),
    "Custom experts": Feature(experts="custom"),
    "Attention experts": Feature(experts="attention"),
}


def fill_randomly(types, scale=1.0):
    """Fills a pytree of array types. NumPy does so faster than JAX compiles an initializer."""
    values = scale * np.random.default_rng(0).standard_normal(1_000_003, np.float32)

    def fill(abstract):
        return jnp.asarray(
            np.resize(np.roll(values, next(shifts)).astype(abstract.dtype), abstract.shape)
        )

    shifts = itertools.count(0, 1009)
    return jax.tree.map(fill, types)


def make_abstract_array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def build_dense_mlp(shape):
    """One SwiGLU MLP on K copies of each token: the same arithmetic, with no routing."""
    _, d_model, d_hidden, _, top_k = shape

    def layer(kernels, x):
        rows = jnp.concatenate([x + k for k in range(top_k)]).reshape(-1, d_model)
        y = (jax.nn.silu(rows @ kernels[0]) * (rows @ kernels[1])) @ kernels[2]
        return sum(jnp.split(y.reshape(-1, *x.shape[1:]), top_k))

    up, down = make_abstract_array(d_model, d_hidden), make_abstract_array(d_hidden, d_model)
    return layer, fill_randomly([up, up, down], d_model**-0.5)


def build_functional_layer(shape, feature):
    """Returns None for a feature that only the modules have."""
    only_in_modules = feature.groups, feature.shared, feature.expert_choice, feature.losses
    if feature.experts != "built-in" or any(only_in_modules):
        return None
    _, d_model, d_hidden, experts, top_k = shape
    array = functools.partial(make_abstract_array, dtype=feature.param_dtype)
    up, down = array(experts, d_model, d_hidden), array(experts, d_hidden, d_model)
    mlp = {"gate": up, "up": up, "down": down}
    if feature.use_bias:
        mlp |= {f"{name}_bias": array(experts, k.shape[-1]) for name, k in mlp.items()}

    def layer(parameters, x):
        gate, mlp = parameters
        scores = getattr(jax.nn, feature.score)(
            jnp.matmul(x, gate, preferred_element_type=jnp.float32)
        )
        routing = jmoe.top_k_routing(scores, top_k, capacity_factor=feature.capacity_factor)
        x, mlp = jax.tree.map(lambda a: a.astype(feature.dtype or a.dtype), (x, mlp))
        if feature.capacity_factor is None:
            choices = routing.expert_ids, routing.weights
            return jmoe.expert_mlp(
                x, *choices, **mlp, activation=feature.activation, fp8=feature.fp8
            )
        rows = jmoe.encode(x, routing)
        hidden = feature.activation(rows @ mlp["gate"]) * (rows @ mlp["up"])
        return jmoe.decode(hidden @ mlp["down"], routing)

    return layer, fill_randomly((array(d_model, experts), mlp), d_model**-0.5)


def build_nnx_layer(shape, feature):
    def build():
        expert = functools.partial(_Expert, shape.d_model, shape.d_hidden)
        return _build_moe(jmoe, shape, feature, expert, rngs=nnx.Rngs(0))

    def layer(moe, x, expert_ids=None):
        return _add_losses(feature, *moe(x, expert_ids=expert_ids))

    return layer, fill_randomly(nnx.eval_shape(build), shape.d_model**-0.5)


def build_linen_layer(shape, feature):
    moe = _build_moe(jmoe.linen, shape, feature, _LinenExpert(shape.d_hidden))
    variables = jax.eval_shape(moe.init, jax.random.key(0), make_abstract_array(1, shape.d_model))
    parameters = fill_randomly(variables, shape.d_model**-0.5)
    return lambda *args: _add_losses(feature, *moe.apply(*args)), parameters


INTERFACES = {
    "Functions": build_functional_layer,
    "NNX": build_nnx_layer,
    "Linen": build_linen_layer,
}


def _add_losses(feature, y, stats):
    """y, with any losses added to one entry so that they get a gradient."""
    loss = (stats.balance_loss + stats.z_loss).astype(y.dtype)
    return y.at[(0,) * y.ndim].add(loss) if feature.losses else y


def _build_moe(library, shape, feature, expert, **rngs):
    """`library` is `jmoe` or `jmoe.linen`, whose modules differ only in taking `rngs`."""
    _, d_model, d_hidden, expert_count, top_k = shape
    module_options = {"param_dtype": feature.param_dtype, **rngs}
    if feature.experts == "custom":
        experts = library.Experts(expert, expert_count, **rngs)
    elif feature.experts == "attention":
        heads = max(1, round(0.75 * d_hidden / HEAD_DIM))  # As many weights as the MLP has.
        experts = library.AttentionExperts(
            d_model, heads, expert_count, head_dim=HEAD_DIM, **module_options
        )
    else:
        names = "use_bias", "activation", "dtype", "fp8"
        options = {name: getattr(feature, name) for name in names}
        experts = library.GatedMLPExperts(
            d_model, d_hidden, expert_count, **options, **module_options
        )
    if feature.expert_choice:
        router = library.ExpertChoiceRouter(
            d_model, expert_count, capacity_factor=top_k, **module_options
        )
    else:
        options = {"score": feature.score, "groups": feature.groups}
        router = library.Router(d_model, expert_count, top_k, **options, **module_options)
    return library.MoE(
        router,
        experts,
        shared=library.SharedExperts(d_model, d_hidden, **module_options)
        if feature.shared
        else None,
        capacity_factor=feature.capacity_factor,
    )


class _Expert(nnx.Module):
    def __init__(self, d_model, d_hidden, rngs):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.gate, self.up = linear(d_model, d_hidden), linear(d_model, d_hidden)
        self.down = linear(d_hidden, d_model)

    def __call__(self, token):
        return self.down(jax.nn.silu(self.gate(token)) * self.up(token))


class _LinenExpert(nn.Module):
    d_hidden: int

    @nn.compact
    def __call__(self, token):
        gate, up = (nn.Dense(self.d_hidden, use_bias=False)(token) for _ in range(2))
        return nn.Dense(len(token), use_bias=False)(jax.nn.silu(gate) * up)
