"""Plots the times that `benchmarks.layer --json` wrote, as speeds relative to bare cuBLAS."""

import argparse
import json
import pathlib

import matplotlib.pyplot as plt
import numpy as np

COLORS = {"jmoe": "#d1495b", "SonicMoE": "#30638e", "XLA": "#8d99ae", "tokamax": "#c9ced6"}


def plot_speeds(results, path):
    figure, panels = plt.subplots(
        1, 2, figsize=(2 + 2 * len(results), 3.4), sharey=True, layout="constrained"
    )
    names = [name for name in COLORS if all(name in times for times in results.values())]
    for pass_index, (axes, title) in enumerate(
        zip(panels, ["Forward", "With backward"], strict=True)
    ):
        for i, name in enumerate(names):
            speeds = [
                100 * times["cuBLAS"][pass_index] / times[name][pass_index]
                for times in results.values()
            ]
            positions = np.arange(len(results)) + 0.2 * (i - (len(names) - 1) / 2)
            bars = axes.bar(positions, speeds, 0.19, label=name, color=COLORS[name])
            axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set(title=title, xticks=range(len(results)), xticklabels=results)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speed, % of the matmuls alone")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=pathlib.Path)
    parser.add_argument("image", type=pathlib.Path)
    args = parser.parse_args()
    plot_speeds(json.loads(args.json.read_text()), args.image)
