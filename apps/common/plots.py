"""The figures behind --plot."""

import math
from pathlib import Path
from typing import Any

import numpy as np


def _figure(**options: Any) -> Any:
    from matplotlib.figure import Figure

    return Figure(layout="constrained", **options)


def check(path: Path | None) -> None:
    """Fail before training if the figure could not be drawn after it."""
    if path and path.suffix[1:].lower() not in _figure().canvas.get_supported_filetypes():
        raise ValueError(f"--plot {path}: name a file that ends in .png, .svg or .pdf")


def _curves(axes: Any, title: str, curves: dict[str, np.ndarray]) -> None:
    for label, values in curves.items():
        axes.plot(values, label=label, marker="." if len(values) <= 40 else None)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="epoch", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
    axes.legend()


def regression(path: Path, target: str, history: np.ndarray, baseline: float) -> None:
    figure = _figure(figsize=(6, 4))
    axes = figure.subplots()
    axes.axhline(baseline, color="gray", linestyle="--", label="predicting the mean")
    _curves(axes, f"RMSE of {target}", {"training": history[:, 0], "validation": history[:, 1]})
    figure.savefig(path)


def language_model(path: Path, losses: np.ndarray, validation: float) -> None:
    figure = _figure(figsize=(6, 4))
    axes = figure.subplots()
    axes.axhline(validation, color="gray", linestyle="--", label="validation, at the end")
    _curves(axes, "Loss, in nats per character", {"training": losses})
    axes.set(xlabel="step")
    figure.savefig(path)


def _confusion_matrix(axes: Any, labels: np.ndarray, predictions: np.ndarray, classes: int) -> None:
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (labels, predictions), 1)
    mistakes = counts * (1 - np.eye(classes))
    axes.imshow(mistakes, cmap="Reds", vmin=0, vmax=1.5 * max(mistakes.max(), 1))
    axes.set(title="Confusion matrix, test set", xlabel="predicted", ylabel="true")
    if classes <= 12:
        axes.set(xticks=range(classes), yticks=range(classes))
        for row, column in zip(*counts.nonzero(), strict=True):
            axes.text(column, row, counts[row, column], ha="center", va="center", size=8)


def mnist(
    path: Path, history: np.ndarray, images: np.ndarray, labels: np.ndarray, probs: np.ndarray
) -> None:
    figure = _figure(figsize=(12, 5.6))
    top, bottom = figure.subfigures(2, height_ratios=(2.7, 1))
    loss, error, confusions = top.subplots(1, 3)
    _curves(loss, "Loss", {"training": history[:, 0], "test": history[:, 2]})
    _curves(error, "Error, %", {"training": 100 * history[:, 1], "test": 100 * history[:, 3]})
    predictions = probs.argmax(1)
    _confusion_matrix(confusions, labels, predictions, probs.shape[1])

    bottom.suptitle("The most confident mistakes")
    wrong = np.flatnonzero(predictions != labels)
    worst = wrong[np.lexsort((probs[wrong, labels[wrong]], -probs[wrong].max(1)))]
    pixels = images.shape[1]
    height = max(n for n in range(1, math.isqrt(pixels) + 1) if pixels % n == 0)
    panels = bottom.subplots(1, 12)
    for axes in panels:
        axes.axis("off")
    for axes, i in zip(panels, worst, strict=False):
        axes.imshow(images[i].reshape(height, -1), cmap="gray_r")
        axes.set_title(f"{labels[i]}, taken for {predictions[i]}\n{probs[i].max():.2%}", size=9)
    figure.savefig(path)
