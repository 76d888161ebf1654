"""Plots the figures of `make bench` for the 8B shape beside those of other systems.

peers.py FIGURES OUTPUT
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

OURS, BASELINE, QUOTED = "#1f77b4", "#555555", "#bbbbbb"
LEGEND = {OURS: "libcommitllm, measured", BASELINE: "measured in the same run", QUOTED: "not from this run"}


class Bar(NamedTuple):
    name: str
    value: float
    colour: str


def panels(measured: dict[str, float]) -> dict[str, list[Bar]]:
    """docs/performance.md gives the source of each quoted figure."""

    def ours(measure: str, name: str = "libcommitllm") -> Bar:
        return Bar(name, measured[measure], OURS)

    return {
        "Extra decode time, %": [
            ours("decode"),
            Bar("EigenAI, at most", 2, QUOTED),
            Bar("CommitLLM paper, before finalising", 12, QUOTED),
            Bar("INVAR, exact mode", 200, QUOTED),
        ],
        "Verifying a response, ms": [
            ours("verify", "libcommitllm, routine, 1,000 positions"),
            Bar("CommitLLM code, full", 2200, QUOTED),
            Bar("TOPLOC, Token-DiFR: their prefill", measured["recompute"], BASELINE),
        ],
        "What the verifier holds, MB": [
            ours("key"),
            Bar("CommitLLM code", 525, QUOTED),
            Bar("TOPLOC, Token-DiFR: the weights", measured["weights"], BASELINE),
        ],
        "Kept per token, KiB": [
            Bar("TOPLOC", 258 / 32 / 1024, QUOTED),
            ours("kept"),
            Bar("CommitLLM paper, without KV", 642, QUOTED),
            Bar("CommitLLM code", 1290, QUOTED),
        ],
    }


def plot(figures: Path, output: str) -> None:
    rows = map(json.loads, figures.read_text("utf-8").splitlines())
    shown = panels({row["measure"]: row["value"] for row in rows if row["subject"].startswith("8B")})

    page = Figure(figsize=(8, 6), layout="constrained")
    grid = page.add_gridspec(len(shown), height_ratios=[len(bars) for bars in shown.values()])
    for index, (title, bars) in enumerate(shown.items()):
        names, values, colours = zip(*bars, strict=True)
        axes = page.add_subplot(grid[index], xlim=(0, 1.12 * max(values)), xticks=[])
        drawn = axes.barh(names, [max(value, 0) for value in values], color=colours)
        axes.bar_label(drawn, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.invert_yaxis()
        for side in ("top", "right", "bottom"):
            axes.spines[side].set_visible(False)
    handles = [Patch(color=colour, label=label) for colour, label in LEGEND.items()]
    page.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers"}):
        page.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    match sys.argv[1:]:
        case [figures, output]:
            plot(Path(figures), output)
        case _:
            sys.exit(__doc__)
