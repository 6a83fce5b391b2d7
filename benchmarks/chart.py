"""Draws the README's chart."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = "#1f6feb", "#e8a33d", "#9aa0a6"


def draw(path, by_model, engines, rows, machine):
    """`by_model` is {model: {engine or "bound": {row: tokens/s}}}. Each row is scaled to its own bound."""
    figure = Figure(figsize=(5.2 * len(by_model), 4.6), layout="constrained")
    panels = figure.subplots(1, len(by_model), sharey=True, squeeze=False)[0]
    places, height = np.arange(len(rows)), 0.8 / len(engines)
    for panel, (model, results) in zip(panels, by_model.items(), strict=True):
        for index, (engine, colour) in enumerate(zip(engines, COLOURS, strict=True)):
            shares = [100 * results[engine][row] / results["bound"][row] for row in rows]
            bars = panel.barh(places + (index - 1) * height, shares, height, color=colour, label=engine)
            panel.bar_label(bars, [f"{results[engine][row]:.0f}" for row in rows], padding=3, fontsize=8)
        panel.set(title=model, xlim=(0, 100), xlabel="% of the machine's limit; the labels are tokens/s")
        panel.spines[["top", "left"]].set_visible(False)
    panels[0].set_yticks(places, rows)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"16-bit weights on {machine}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "runner-core"}):
        figure.savefig(path, metadata={"Date": None})
