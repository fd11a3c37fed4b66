"""Draws what a run measured: each peer against crosslane, workload by workload."""

from dataclasses import dataclass
from pathlib import Path

_AHEAD, _BEHIND = "#2a7f62", "#c8553d"


@dataclass(frozen=True)
class Comparison:
    """One table of figures. The first contender is crosslane's."""

    workload: str
    figures: dict[str, float]


def draw(comparisons: list[Comparison], quantity: str, path: Path) -> None:
    """A bar for each peer: its figure over ours, so that a bar to the left is a peer that wins."""
    from matplotlib.figure import Figure

    labels, ratios, starts = [], [], []
    for comparison in comparisons:
        (ours, our_figure), *peers = comparison.figures.items()
        if not peers or our_figure <= 0:
            continue
        starts.append(len(labels))
        labels.append(f"{comparison.workload}: {ours}")
        ratios.append(1.0)
        labels.extend(name for name, _ in peers)
        ratios.extend(figure / our_figure for _, figure in peers)
    if not labels:
        return

    figure = Figure(figsize=(8.5, 0.9 + 0.19 * len(labels)), layout="constrained")
    axes = figure.subplots()
    colours = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
    bars = axes.barh(range(len(labels)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    texts = ["" if row in starts else f"{ratio:.3g}" for row, ratio in enumerate(ratios)]
    axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.tick_params(axis="y", length=0)
    for row in starts:
        axes.get_yticklabels()[row].set_fontweight("bold")
        axes.axhline(row - 0.5, color="0.85", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(max(min(ratios), 0.01) / 1.8, max(ratios) * 1.8)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel(f"{quantity} relative to the bold row; left of 1, the other wins")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"wrote {path}")
