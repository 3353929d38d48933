"""Checks and conversions of arguments, with errors that name the argument and the fix."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

MAX_ROWS = 2**31 - 1  # Row maps are int32.


def check_size(name: str, value: object, minimum: int = 1) -> None:
    """Requires a Python integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be a Python int, got {value!r}. Under jax.jit, mark it as static."
        )
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")


def check_sizes(**sizes: object) -> None:
    """Requires each keyword argument to be a positive Python integer."""
    for name, value in sizes.items():
        check_size(name, value)


def check_positive(*, or_zero: bool = False, **values: object) -> None:
    """Requires each other keyword argument to be a finite Python number above 0."""
    for name, value in values.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a Python number, got {value!r}.")
        if not (0 < float(value) < math.inf or (or_zero and value == 0)):
            expected = "0 or more" if or_zero else "above 0"
            raise ValueError(f"{name} must be finite and {expected}, got {value}.")


def check_instance(name: str, value: object, expected_type: type) -> None:
    """Requires an optional argument to be an instance of one of jmoe's classes."""
    if value is not None and not isinstance(value, expected_type):
        raise TypeError(f"{name} must be a jmoe.{expected_type.__name__} or None, got {value!r}.")


def check_option(name: str, value: object, options: Collection[object]) -> None:
    """Requires `value` to be one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")


def check_float_dtypes(**dtypes: DTypeLike | None) -> None:
    """Requires each keyword argument to be a floating-point dtype, or None."""
    for name, dtype in dtypes.items():
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"{name} must be floating point, such as jnp.bfloat16; got {jnp.dtype(dtype)}."
            )


def check_axes(name: str, array: jax.Array, *axes: str) -> None:
    """Requires at least the named trailing axes, as in `check_axes("x", x, "T", "D")`."""
    if array.ndim < len(axes):
        raise ValueError(
            f"{name} must have shape [..., {', '.join(axes)}], got {array.shape}. "
            f"Add the missing axis, as in {name}[None]."
        )


def check_rank(name: str, array: jax.Array, *axes: str) -> None:
    """Requires exactly the named axes, as in `check_rank("rows", rows, "R", "D")`."""
    if array.ndim != len(axes):
        raise ValueError(
            f"{name} must have shape [{', '.join(axes)}], got {array.shape}. "
            "Reshape it, or use jax.vmap for a batch."
        )


def check_shape(name: str, array: jax.Array, expected: tuple[int, ...], reason: str) -> None:
    """Requires an exact shape. `reason` says where it comes from, as in "like expert_ids"."""
    if array.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)}, {reason}; got {array.shape}.")


def check_row_count(name: str, count: int) -> None:
    """Requires a number of rows or assignments that int32 can index."""
    if count > MAX_ROWS:
        raise ValueError(
            f"{name} needs {count} rows, but row indices are int32, so there must be fewer than "
            "2**31. Split the tokens into smaller batches."
        )


def check_callable(name: str, value: object, example: str) -> None:
    """Requires a callable. `example` names a valid one in the error message."""
    if not callable(value):
        raise TypeError(f"{name} must be a function or a module, such as {example}; got {value!r}.")


def check_top_k(top_k: int, num_experts: int) -> None:
    """Requires between 1 and `num_experts` choices per token."""
    check_size("top_k", top_k)
    if top_k > num_experts:
        raise ValueError(
            f"top_k={top_k} is above the number of experts, {num_experts}. "
            f"Pass top_k={num_experts} or less."
        )


def as_arguments(name: str, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Converts optional keyword arguments to a dict."""
    if arguments is not None and not isinstance(arguments, Mapping):
        raise TypeError(
            f"{name} must be a dict of keyword arguments, got {type(arguments).__name__}. "
            f'Name each one, as in {name}={{"scale": scale}}.'
        )
    return dict(arguments or {})


def as_floats(name: str, array: ArrayLike) -> jax.Array:
    """Converts to a floating-point array of at least 16 bits per element."""
    array = jnp.asarray(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} must be floating point, got {array.dtype}. "
            f"Cast it, as in {name}.astype(jnp.float32)."
        )
    if array.dtype.itemsize < 2:
        raise TypeError(
            f"{name} is {array.dtype}, which can be moved but not weighted, summed or multiplied. "
            "Dequantize it to bfloat16 or wider first."
        )
    return array


def as_integers(name: str, array: ArrayLike) -> jax.Array:
    """Converts ids or sizes to an array of integers."""
    array = _as_array(array)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must hold integers, got {array.dtype}. "
            f"Cast it, as in {name}.astype(jnp.int32)."
        )
    return array


def as_exact_array(name: str, array: ArrayLike) -> jax.Array:
    """`jnp.asarray`, but refuses 64-bit NumPy integers that JAX's 32 bits would change."""
    result = _as_array(array)
    if overflows_jax_integer(array):
        raise ValueError(
            f"{name} has values outside the range of {result.dtype}, to which JAX narrows it. "
            "Renumber them, or enable jax_enable_x64."
        )
    return result


def as_token_labels(name: str, labels: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """Converts `segment_ids` or `positions` to integers `shape`. One row `[T]` is broadcast."""
    labels = as_integers(name, as_exact_array(name, labels))
    if labels.shape not in (shape[-1:], (*[1] * len(shape[:-1]), shape[-1])):
        check_shape(name, labels, shape, "one for each token")
    return jnp.broadcast_to(labels, shape)


def as_expert_ids(expert_ids: ArrayLike, token_axes: tuple[int, ...]) -> jax.Array:
    """Converts `expert_ids` to integers `[*token_axes, K]`, with K at least 1."""
    expert_ids = as_integers("expert_ids", expert_ids)
    check_axes("expert_ids", expert_ids, "T", "K")
    shape = (*token_axes, max(1, expert_ids.shape[-1]))
    check_shape("expert_ids", expert_ids, shape, "K choices for each token of x")
    return expert_ids


def as_booleans(name: str, array: ArrayLike) -> jax.Array:
    """Converts a boolean or integer array to booleans."""
    array = _as_array(array)
    # A float mask is often additive, with 0 for "keep": casting it to bool would invert it.
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{name} must be boolean or integer, got {array.dtype}. "
            f"Pass a comparison, such as {name} > 0."
        )
    return array.astype(bool)


def as_token_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """Converts an optional `mask` argument to one boolean for each token."""
    if mask is None:
        return None
    mask = as_booleans("mask", mask)
    check_shape("mask", mask, shape, "one flag for each token")
    return mask


def as_tokens(x: ArrayLike, d_model: int) -> jax.Array:
    """Converts a module's input to a floating-point array `[..., T, d_model]`."""
    x = as_floats("x", x)
    check_axes("x", x, "T", "D")
    check_shape("x", x, (*x.shape[:-1], d_model), f"since the module has d_model={d_model}")
    return x


def overflows_jax_integer(array: Any) -> bool:
    """Whether `array` is a NumPy integer array whose values JAX's narrower dtype would change."""
    return _is_numpy_integer(array) and not np.array_equal(_saturate(array), array)


def _as_array(array: ArrayLike) -> jax.Array:
    """`jnp.asarray`, but 64-bit integers saturate where JAX would wrap 2**32 around to 0."""
    return jnp.asarray(_saturate(array) if _is_numpy_integer(array) else array)


def _is_numpy_integer(array: ArrayLike) -> TypeGuard[np.ndarray]:
    return isinstance(array, np.ndarray) and np.issubdtype(array.dtype, np.integer)


def _saturate(array: np.ndarray) -> np.ndarray:
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return array.clip(limits.min, limits.max)
