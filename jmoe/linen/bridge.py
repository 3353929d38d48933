"""Linen modules that store an NNX module's variables, and run its code.

`nnx.bridge.ToLinen` runs the initializers at every `apply`, names collections after variable types,
and discards a stored box's axis names, from which the layer takes its parallelism axes.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx, traverse_util
from jax.typing import ArrayLike, DTypeLike

from jmoe import modules
from jmoe.core import validation
from jmoe.core.backend import Implementation
from jmoe.core.eager import cache_eager_result
from jmoe.linen.axes import LogicalAxes
from jmoe.linen.boxes import apply_box, is_box, make_boxes
from jmoe.linen.parts import CallInfo, Part, reject_nnx_module
from jmoe.linen.template import Build, ModuleTemplate, get_variables
from jmoe.modules.experts.base import CapacityScope, RoutedExperts
from jmoe.modules.experts.qwix_rules import check_linen_shared, check_qwix_rules
from jmoe.modules.experts.shared import add_shared
from jmoe.parallel.dispatcher.strategy import Method, Strategy
from jmoe.routing.capacity import Priority

PyTree = Any


class MoE(nn.Module):
    """`jmoe.MoE` for Linen. Its `"params"` have the same paths, and its options the same meaning.

    A balancing bias is in the collection `"balancing"`. Noise and dropout use the `"dropout"` key.
    The adapters of `LoRAExperts` are in `"lora"`, and the wrapped experts keep their own paths.

    Attributes:
        router: `jmoe.linen.Router(...)` or `ExpertChoiceRouter(...)`.
        experts: such as `jmoe.linen.GatedMLPExperts(...)`. `Experts` and `SequenceExperts` take a
            Linen module as the expert.
        shared: `jmoe.linen.SharedExperts(...)`, or any Linen module from `[..., D]` to `[..., O]`.
        latent: `jmoe.linen.LatentProjection(...)`.
        extra_experts: `jmoe.linen.IdentityExperts(...)` or `NullExperts(...)`.
        logical_axes: True boxes the parameters as `nn.with_logical_partitioning` does, with the
            names `"expert"`, `"embed"`, `"mlp"` and `"heads"`. A dict such as
            `{"experts.up.kernel": ("exp", "embed", "mlp")}` does too, and replaces those it names.

    Example:
        >>> layer = jmoe.linen.MoE(jmoe.linen.Router(16, 4), jmoe.linen.GatedMLPExperts(16, 32, 4))
        >>> variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((5, 16)))
        >>> variables["params"]["experts"]["up"]["kernel"].shape
        (4, 16, 32)
    """

    router: Part
    experts: Part
    shared: Part | nn.Module | None = None
    capacity_factor: float | None = None
    capacity: int | None = None
    priority: Priority = "position"
    capacity_scope: CapacityScope = "sequence"
    weight_inputs: bool = False
    token_ndim: int = 1
    implementation: Implementation = None
    strategy: Strategy | Method | None = None
    logical_axes: LogicalAxes = False
    latent: Part | None = None
    extra_experts: Part | None = None

    def __call__(
        self, x: ArrayLike, *, deterministic: bool = False, **kwargs: Any
    ) -> tuple[Any, ...]:
        """As `jmoe.MoE.__call__`. `deterministic=True` disables the router's noise."""
        call = functools.partial(_describe_call, self, x, self.token_ndim, kwargs)
        y, *others = self._build_layer(call, deterministic)(x, **kwargs)
        return self._add_linen_shared(y, x, kwargs.get("mask")), *others

    def init_cache(
        self, batch_shape: Sequence[int], max_len: int, dtype: DTypeLike | None = None
    ) -> modules.KVCache:
        """As `jmoe.MoE.init_cache`."""
        layer = self._build_layer(_reject_linen_expert, deterministic=True)
        return layer.init_cache(batch_shape, max_len, dtype)

    def decode_step(
        self, x: ArrayLike, cache: modules.KVCache, **kwargs: Any
    ) -> tuple[jax.Array, modules.KVCache]:
        """As `jmoe.MoE.decode_step`, with no noise."""
        layer = self._build_layer(_reject_linen_expert, deterministic=True)
        y, cache = layer.decode_step(x, cache, **kwargs)
        return self._add_linen_shared(y, x, kwargs.get("mask")), cache

    def merge_adapters(self, dtype: DTypeLike | None = None) -> dict[str, Any]:
        """Returns the `"params"` of `jmoe.LoRAExperts.merge`, for the same layer without LoRA."""
        _check_parts(experts=self.experts)
        if not issubclass(self.experts.module_type, modules.LoRAExperts):
            raise TypeError(
                "merge_adapters needs experts=jmoe.linen.LoRAExperts(...), got "
                f"{self.experts.module_type.__name__}."
            )
        layer = self._build_layer(_reject_linen_expert, deterministic=True)
        assert isinstance(layer.experts, modules.LoRAExperts)
        merged = nnx.to_pure_dict(nnx.state(layer.experts.merge(dtype)))
        return {**self.variables["params"], "experts": merged}

    def _add_linen_shared(self, y: jax.Array, x: ArrayLike, mask: ArrayLike | None) -> jax.Array:
        """A Linen module owns its variables, so it runs outside the NNX layer."""
        if not isinstance(self.shared, nn.Module):
            return y
        x = jnp.asarray(x)
        mask = validation.as_token_mask(mask, x.shape[: -self.token_ndim])
        return add_shared(y, self.shared, x, mask)

    @nn.compact
    def _build_layer(self, call: Callable[[], CallInfo], deterministic: bool) -> modules.MoE:
        _check_parts(router=self.router, experts=self.experts)
        _check_parts(**{n: p for n in ("latent", "extra_experts") if (p := getattr(self, n))})
        reject_nnx_module("shared", self.shared)
        names = {field.name for field in dataclasses.fields(self)}
        options = {n: getattr(self, n) for n in names - {"parent", "name", "logical_axes"}}
        if isinstance(self.shared, nn.Module):
            del options["shared"]

        def build(rngs: nnx.Rngs) -> modules.MoE:
            parts = {n: p.build(rngs, call) for n, p in sorted(options.items()) if type(p) is Part}
            return modules.MoE(**options | parts)

        return _bind_variables(self, build, options, self.logical_axes, deterministic)


class Standalone(nn.Module):
    """Makes a Linen module of one part, such as a `Router` or an `ExpertLinear`.

    Attributes:
        part: what to call.
        logical_axes: as in `MoE`, but axes have no names unless a dict gives them.

    Example:
        >>> router, x = jmoe.linen.Standalone(jmoe.linen.Router(16, 4)), jnp.zeros((1, 16))
        >>> router.apply(router.init(jax.random.key(0), x), x).weights.tolist()
        [[0.5, 0.5]]
    """

    part: Part
    logical_axes: LogicalAxes = False

    @nn.compact
    def __call__(self, x: ArrayLike, *args: Any, deterministic: bool = False, **kwargs: Any) -> Any:
        """Calls the part. `deterministic=True` disables any noise."""
        _check_parts(part=self.part)
        call = functools.partial(_describe_call, self, x, 1, kwargs)
        build = functools.partial(self.part.build, call=call)
        module = _bind_variables(self, build, self.part, self.logical_axes, deterministic)
        return module(x, *args, **kwargs)


def update_balancing_bias(balancing: PyTree, counts: ArrayLike, rate: ArrayLike = 1e-3) -> PyTree:
    """As `jmoe.update_balancing_bias`, but returns the new values.

    Args:
        balancing: `variables["balancing"]`, or the part of it that holds one layer's bias.
        counts: integers `[E]`, or `[L, E]` for L scanned layers.
        rate: the step size.
    """
    leaves, structure = jax.tree.flatten(balancing)
    biases = nnx.List(map(modules.BalancingBias, leaves))
    modules.update_balancing_bias(biases, counts, rate)
    return jax.tree.unflatten(structure, [bias[...] for bias in biases])


def _bind_variables(
    owner: nn.Module, build: Build, spec: Any, axes: LogicalAxes, deterministic: bool
) -> Any:
    """Returns the NNX module, holding `owner`'s variables, which it creates at `init`.

    `spec` holds the parts and options that `build` reads.
    """
    template = cache_eager_result(functools.partial(ModuleTemplate, build), spec)
    module, variables = template.instantiate()
    is_stacked = isinstance(module, RoutedExperts | modules.ExpertLinear)
    if isinstance(module, modules.MoE):
        check_qwix_rules(module.experts, (*owner.path, "experts"), owner.path)
        check_linen_shared(module.shared, owner.path)
    elif is_stacked:
        check_qwix_rules(module, owner.path)
    boxes = make_boxes(variables, axes, is_stacked=is_stacked)
    # Rules for "expert" apply to a layer's experts even if its parameters are stored unboxed.
    has_expert_rule = any(name == "expert" for name, _ in nn.get_logical_axis_rules())
    default_boxes = boxes
    if axes is False and has_expert_rule:
        named = make_boxes(variables, True, is_stacked=is_stacked)
        default_boxes = {p: box for p, box in named.items() if p.startswith("experts.")} | boxes

    @functools.cache
    def get_initial_values() -> dict[str, Any]:
        initialized = get_variables(build(nnx.Rngs(owner.make_rng("params"))))
        for path, box in default_boxes.items():
            apply_box(initialized[path], box)
        values = {path: variable.get_value() for path, variable in initialized.items()}
        return values | {path: box.replace_boxed(values[path]) for path, box in boxes.items()}

    def get_initial_tree(name: str, paths: list[str]) -> PyTree:
        return traverse_util.unflatten_dict({p: get_initial_values()[p] for p in paths}, ".")[name]

    groups = collections.defaultdict(list)
    for path, collection in template.collections.items():
        groups[collection, path.partition(".")[0]].append(path)
    for (collection, name), paths in groups.items():
        tree = owner.variable(collection, name, get_initial_tree, name, paths, unbox=False).value
        stored = traverse_util.flatten_dict({name: tree}, sep=".")
        values = {p: v.value if is_box(v) else nn.unbox(v) for p, v in stored.items()}
        _check_shapes(owner, values, {path: variables[path] for path in paths})
        for path in paths:
            variables[path].set_value(jnp.asarray(values[path]))
            box = stored[path] if is_box(stored[path]) else default_boxes.get(path)
            if box is not None:
                apply_box(variables[path], box)
    if template.has_streams:
        _seed_streams(owner, module, deterministic)
    if deterministic:
        module.eval()
    return module


def _check_shapes(owner: nn.Module, stored: dict[str, Any], declared: dict[str, Any]) -> None:
    for path in declared | stored:
        found, expected = (
            tree[path].shape if path in tree else None for tree in (stored, declared)
        )
        if found != expected:
            raise ValueError(
                f"{'.'.join((*owner.path, path))} has shape {found} in the variables, but "
                f"{expected} in the module. Pass variables from the same model's init."
            )


def _seed_streams(owner: nn.Module, module: nnx.Module, deterministic: bool) -> None:
    """Linen gives new keys to each call, so the streams keep no state between calls."""
    for _, stream in nnx.iter_graph(module):
        if isinstance(stream, nnx.RngStream):
            unused = deterministic and not owner.has_rng("dropout")
            key = jax.random.key(0) if unused else owner.make_rng("dropout")
            stream.key.set_value(jax.random.split(key, stream.key.shape))
            stream.count.set_value(jnp.zeros(stream.count.shape, stream.count.dtype))


def _describe_call(
    owner: nn.Module, x: ArrayLike, token_ndim: int, kwargs: dict[str, Any]
) -> CallInfo:
    token_axes = jnp.ndim(x) - token_ndim
    per_token = jax.tree.map(
        lambda leaf: jnp.zeros(jnp.shape(leaf)[token_axes:], jnp.result_type(leaf)),
        (x, dict(kwargs.get("token_args") or {})),
    )
    per_sequence = jax.tree.map(
        lambda leaf: jnp.zeros(jnp.shape(leaf)[token_axes - 1 :], jnp.result_type(leaf)),
        dict(kwargs.get("sequence_args") or {}),
    )
    expert_args = dict(kwargs.get("expert_args") or {})
    return CallInfo(per_token, per_sequence, expert_args, owner.has_rng("dropout"))


def _reject_linen_expert() -> CallInfo:
    raise TypeError("A cache needs jmoe.linen.AttentionExperts.")


def _check_parts(**parts: object) -> None:
    for name, part in parts.items():
        if not isinstance(part, Part):
            raise TypeError(
                f"{name} must come from jmoe.linen, as jmoe.linen.Router(...) does; got a "
                f"{type(part).__name__}. Wrap an expert of your own in jmoe.linen.Experts."
            )
