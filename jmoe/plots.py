"""Plots of routing statistics. They need the `plots` extra, and return matplotlib's `Axes`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jmoe.core.extras import import_extra
from jmoe.modules import MoEStats
from jmoe.modules.common.choices import Choices
from jmoe.routing.slots import Routing

Axes = Any
History = Sequence[MoEStats] | MoEStats


def expert_load(
    history: History,
    steps: Sequence[int] | None = None,
    *,
    layer: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots each expert's load per step, relative to a uniform load: blue is lower, red higher.

    Args:
        history: the `stats` of each step, as a list or stacked on a first axis.
        steps: the number of each step. By default, 0, 1, 2 and so on.
        layer: which layer to show, if each step's `stats` are stacked over layers.
        ax: the target `Axes`. By default, those of a new figure.
    """
    counts, _, steps = _read_history(history, steps)
    num_layers, num_experts = counts.shape[1:]
    if layer not in range(num_layers) and (layer is not None or num_layers > 1):
        raise ValueError(f"history has {num_layers} layers. Pass layer=0 to {num_layers - 1}.")
    counts = counts[:, layer or 0]
    load = counts * num_experts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax = _prepare_axes(ax, xlabel="step", ylabel="expert", title="Expert load")
    norm = import_extra("matplotlib.colors", "plots").TwoSlopeNorm(1, 0, max(2, load.max()))
    mesh = ax.pcolormesh(
        _compute_bin_edges(steps),
        _compute_bin_edges(range(num_experts)),
        load.T,
        cmap="RdBu_r",
        norm=norm,
    )
    ax.figure.colorbar(mesh, ax=ax, label="assignments / uniform load")
    ax.set_ylim(num_experts - 0.5, -0.5)
    ax.locator_params(integer=True)
    return ax


def drops(history: History, steps: Sequence[int] | None = None, *, ax: Axes | None = None) -> Axes:
    """Plots the fraction of dropped assignments over training, with a line for each layer.

    Args:
        history: as in `expert_load`.
        steps: as in `expert_load`.
        ax: the target `Axes`. By default, those of a new figure.
    """
    counts, dropped, steps = _read_history(history, steps)
    percent = 100 * dropped / np.maximum(counts.sum(axis=-1), 1)
    ax = _prepare_axes(ax, xlabel="step", ylabel="% of assignments", title="Dropped assignments")
    for layer, line in enumerate(percent.T):
        ax.plot(steps, line, label=f"layer {layer}", marker="o" if len(steps) == 1 else None)
    if percent.shape[1] > 1:
        ax.legend()
    ax.axhline(0, color="gray", linewidth=0.5)  # It keeps zero in view.
    ax.locator_params("x", integer=True)
    return ax


def token_routes(
    choices: Choices | Routing, labels: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plots the routing weights of one sequence, by token and expert. A cross marks a drop.

    Args:
        choices: for `[T]` tokens, from a router or from `top_k_routing` or `route`.
        labels: T strings, such as the tokens' text.
        ax: the target `Axes`. By default, those of a new figure.
    """
    if not isinstance(choices, Choices | Routing):
        raise TypeError(
            f"choices must be a jmoe.Choices or a jmoe.Routing, got {type(choices).__name__}. "
            "For a layer, pass layer.router(x)."
        )
    ids, weights = np.asarray(choices.expert_ids), np.asarray(choices.weights, np.float32)
    if ids.ndim != 2 or not len(ids):
        raise ValueError(
            f"choices must be for one sequence, [T, K] with T > 0, but are {ids.shape}. "
            "Select one with jax.tree.map(lambda leaf: leaf[0], choices)."
        )
    if labels is not None and len(labels) != len(ids):
        raise ValueError(f"There are {len(labels)} labels for {len(ids)} tokens. Pass one each.")
    tokens, choice_ids = np.nonzero(ids >= 0)
    experts, grid = ids[tokens, choice_ids], np.zeros((choices.num_experts, len(ids)))
    np.add.at(grid, (experts, tokens), weights[tokens, choice_ids])

    ax = _prepare_axes(ax, xlabel="token", ylabel="expert", title="Routing weights")
    image = ax.imshow(grid, cmap="Blues", aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="weight")
    ax.locator_params(integer=True)
    if isinstance(choices, Routing) and choices.dropped:
        is_dropped = ~np.asarray(choices.kept)[tokens, choice_ids]
        ax.scatter(
            tokens[is_dropped], experts[is_dropped], marker="x", color="orangered", label="dropped"
        )
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False)
    if labels is not None:
        rotation = 90 if any(len(label) > 2 for label in labels) else 0
        ax.set_xticks(range(len(ids)), labels, rotation=rotation, parse_math=False)
    return ax


def _read_history(
    history: History, steps: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray, Sequence[int]]:
    """Returns counts `[steps, layers, E]`, drops `[steps, layers]`, and the step numbers."""
    history = jax.device_get(history)
    if isinstance(history, MoEStats):
        counts, dropped = np.asarray(history.counts), np.asarray(history.dropped)
    elif all(isinstance(stats, MoEStats) for stats in history):
        counts = np.array([stats.counts for stats in history])
        dropped = np.array([stats.dropped for stats in history])
    else:
        raise TypeError("history must be a list of the jmoe.MoEStats that a layer returns.")
    if counts.ndim < 2 or not counts.size:
        raise ValueError("history must hold the stats of at least one step, as in [stats].")
    if steps is not None and (len(steps) != len(counts) or (np.diff(steps) <= 0).any()):
        raise ValueError(f"steps must be {len(counts)} increasing numbers, one per history entry.")
    counts = counts.reshape(len(counts), -1, counts.shape[-1]).astype(np.float64)
    return counts, dropped.reshape(counts.shape[:2]), range(len(counts)) if steps is None else steps


def _compute_bin_edges(centers: Sequence[int]) -> np.ndarray:
    points = np.asarray(centers)
    return np.concatenate([points[:1] - 0.5, (points[1:] + points[:-1]) / 2, points[-1:] + 0.5])


def _prepare_axes(ax: Axes | None, *, title: str, **labels: str) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plots")
        _, ax = pyplot.subplots(figsize=(7, 3), layout="constrained")
    ax.set(**labels)
    ax.set_title(title, loc="left")
    return ax
