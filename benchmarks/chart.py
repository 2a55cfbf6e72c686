"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Score

TITLES = {
    "softmax": "softmax, 784-10",
    "mlp": "mlp, 784-400-10",
    "regression": "regression, 117-16-8-1",
}


def draw(results: dict[str, dict[str, Score]], path: Path) -> None:
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3, sharey=True), TITLES.items(), strict=True):
        times = {who: score.seconds * 1e3 for who, score in reversed(results[name].items())}
        colours = ["#1f6fb4" if who.startswith("needle") else "#b4b8bd" for who in times]
        axes.bar_label(
            axes.barh(list(times), list(times.values()), color=colours), fmt="%.3g", padding=3
        )
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(times.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("milliseconds an epoch; shorter is faster", size=10)
    figure.savefig(path, dpi=110)
