"""Runs in the peers' environment. Draws the times on stdin, by title and name, to a PNG."""

import json
import statistics
import sys

import matplotlib.pyplot as plt

groups = json.load(sys.stdin)
heights = [len(times) + 1 for times in groups.values()]
figure, axes = plt.subplots(
    len(groups), figsize=(8, 0.33 * sum(heights)), height_ratios=heights, layout="constrained"
)
for plot, (title, times) in zip(axes, groups.items(), strict=True):
    medians = {name: statistics.median(each) for name, each in times.items()}
    names = sorted(medians, key=medians.get, reverse=True)
    colours = ["#1a6fb5" if name.startswith("ours") else "#9aa0a6" for name in names]
    bars = plot.barh(names, [medians[name] for name in names], color=colours)
    plot.bar_label(bars, [f" {medians[name]:.3g} ms" for name in names], fontsize=9)
    plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
    plot.set(xticks=[], xlim=(0, 1.15 * max(medians.values())))
    plot.spines[["top", "right", "bottom"]].set_visible(False)
    plot.tick_params(length=0, labelsize=9)
figure.supxlabel("Medians; shorter is better. Each group has its own scale.", fontsize=8)
figure.savefig(sys.argv[1], dpi=110, metadata={"Software": None})
