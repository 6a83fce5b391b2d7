"""Draws the README's chart from dense.py's results."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from harness import US, short_name
from tuning import LLAMA_CPP, OPENVINO

COLOURS = {US: "#1f6feb", LLAMA_CPP: "#e8a33d", OPENVINO: "#9aa0a6"}
TITLES = {
    "decode, 1 request": "Decode, 1 request",
    "decode, 8": "Decode, 8 requests",
    "decode, 32": "Decode, 32 requests",
    "prefill, 8 x 128": "Prefill",
}


def _panel(panel, by_bits, row):
    """Draws a group of bars for each precision."""
    height = 0.84 / len(COLOURS)
    for index, (engine, colour) in enumerate(COLOURS.items()):
        rates = [np.median(found[engine]["rates"][row]) for found in by_bits.values()]
        bars = panel.barh(np.arange(len(rates)) + (index - 1) * height, rates, height, color=colour, label=engine)
        panel.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=9)
    panel.set_yticks(range(len(by_bits)), [f"{bits} bits" for bits in by_bits])
    panel.set(xticks=[], ylim=(len(by_bits) - 0.5, -0.5))
    panel.margins(x=0.22)
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def draw(path, results, machine):
    """`results` is {model: {bits: {engine: {"rates": {row: [tokens/s in each round]}}}}}."""
    figure = Figure(figsize=(10, 0.9 + 2.1 * len(results)), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08)
    grid = figure.subplots(len(results), len(TITLES), sharey="row", squeeze=False)
    for panels, (model, by_bits) in zip(grid, results.items(), strict=True):
        for panel, row in zip(panels, TITLES, strict=True):
            _panel(panel, by_bits, row)
        panels[0].set_ylabel(short_name(model), fontweight="bold")
    for panel, title in zip(grid[0], TITLES.values(), strict=True):
        panel.set_title(title, loc="left", fontsize=11, fontweight="bold")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Tokens per second on {machine}. Each panel has its own scale.", fontsize=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "runner-core"}):
        figure.savefig(path, metadata={"Date": None})
