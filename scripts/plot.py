"""Plots the honest error, the bound and each cheat, from the figures of `make soak`.

plot.py FIGURES OUTPUT
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

LOWEST, HIGHEST = 1e-3, 1e7
CHECKS = {
    "rounding": "matmul inputs",
    "kv": "K and V",
    "attention": "attention outputs",
    "residual": "checkpoints",
    "tail": "logits",
}


def plot(figures: Path, output: str) -> None:
    honest: defaultdict[str, list[float]] = defaultdict(list)
    cheats: defaultdict[str, list[float]] = defaultdict(list)
    for figure in map(json.loads, figures.read_text("utf-8").splitlines()):
        if "honest" in figure:
            for check, name in CHECKS.items():
                honest[f"honest {name}"].append(figure["shares"][check])
        elif "cheat" in figure:
            cheats[figure["cheat"]].append(figure["share"])
    rows = [*honest.items(), *sorted(cheats.items(), key=lambda row: min(row[1]))]

    page = Figure(figsize=(8, 0.23 * len(rows) + 1), layout="constrained")
    axes = page.add_subplot(xscale="log", xlim=(LOWEST / 2, HIGHEST * 2), ylim=(len(rows) - 0.5, -1.5))
    for row, (name, shares) in enumerate(rows):
        shown = [min(max(share, LOWEST), HIGHEST) for share in shares]
        colour = "#1f77b4" if name in honest else "#d62728"
        axes.plot(shown, [row] * len(shown), "o", color=colour, alpha=0.6, markersize=5)
    axes.axvline(1, color="black", linewidth=1)
    axes.text(0.8, -0.8, "verified", ha="right", va="center")
    axes.text(1.25, -0.8, "rejected", ha="left", va="center")
    axes.set_yticks(range(len(rows)), [name for name, _ in rows])
    axes.set_xlabel(f"error ÷ bound, one dot an audit (cut off at {LOWEST:g} and {HIGHEST:,.0f})")
    axes.grid(alpha=0.25)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bounds"}):
        page.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    match sys.argv[1:]:
        case [figures, output]:
            plot(Path(figures), output)
        case _:
            sys.exit(__doc__)
