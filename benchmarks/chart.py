"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Score, milliseconds

Results = dict[str, dict[str, Score]]

MODELS = {"gpt": "GPT", "lstm": "LSTM", "resnet": "ResNet", "pinn": "physics-informed network"}
NETWORKS_IN_A_ROW = 3


def draw(networks: Results, models: Results, hardware: str, path: Path) -> None:
    """A panel for every race that was run."""
    rows = [("a step", {MODELS.get(name, name): scores for name, scores in models.items()})]
    for first in range(0, len(networks), NETWORKS_IN_A_ROW):
        rows.append(("an epoch", dict(list(networks.items())[first : first + NETWORKS_IN_A_ROW])))
    rows = [(unit, panels) for unit, panels in rows if panels]
    figure = Figure(figsize=(10, 2.3 * len(rows) + 0.4), layout="constrained")
    figure.suptitle(f"Training time on {hardware}")
    strips = figure.subfigures(len(rows), squeeze=False).flat
    for strip, (unit, panels) in zip(strips, rows, strict=True):
        grid = strip.subplots(1, len(panels), sharey=True, squeeze=False)
        for axes, (title, scores) in zip(grid.flat, panels.items(), strict=True):
            times = {who: score.seconds * 1e3 for who, score in reversed(scores.items())}
            colours = ["#1f6fb4" if who.startswith("needle") else "#b4b8bd" for who in times]
            bars = axes.barh(list(times), list(times.values()), color=colours)
            axes.bar_label(bars, [milliseconds(scores[who]) for who in times], padding=3)
            axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(times.values())))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        strip.supxlabel(f"milliseconds {unit}; shorter is faster", size=10)
    figure.savefig(path, dpi=110)
