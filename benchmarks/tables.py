"""Compares the CSV app with scikit-learn's gradient boosting, and times it on large tables."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.harness import table
from needle.apps import csv_regression
from needle.apps.tabular import dataset
from needle.apps.tabular.columns import Column

MAX_CATEGORIES = 255  # the most that the boosting takes


def _for_boosting(column: Column) -> pd.Series:
    """The column as the app read it. Boosting deals with gaps and categories in its own way."""
    values = pd.Series(column.values)
    if column.kind != "categories":
        return values
    common = values.value_counts().index[:MAX_CATEGORIES]
    return values.where(values.isin(common)).astype("category")


def errors(path: Path, target: str | None, seeds: int) -> np.ndarray:
    """For each seed, the RMSE of the app and of boosting, which share both sets of rows."""
    options = csv_regression.parse([str(path)])
    options.target = target
    data = dataset.load(options)
    X = pd.DataFrame({str(i): _for_boosting(column) for i, column in enumerate(data.columns)})
    y, results = data.target, []
    for options.seed in range(seeds):
        held_out, used = csv_regression.split(len(y), options.seed)
        ours = csv_regression.train(data, used, options)[0][held_out]
        boosting = HistGradientBoostingRegressor(random_state=options.seed)
        theirs = boosting.fit(X.iloc[used], y[used]).predict(X.iloc[held_out])
        results.append([csv_regression.rmse(guess, y[held_out]) for guess in (ours, theirs)])
    return np.array(results)


def compare(paths: list[Path], targets: dict[str, str], seeds: int) -> None:
    means = np.array([_geometric_mean(errors(x, targets.get(x.name), seeds)) for x in paths])
    ratios = means[:, 0] / means[:, 1]
    rows = [
        [path.name, f"{ours:.4g}", f"{theirs:.4g}", f"{ours / theirs:.2f}"]
        for path, (ours, theirs) in zip(paths, means, strict=True)
    ]
    rows.append(["geometric mean", "", "", f"{_geometric_mean(ratios):.2f}"])
    table(f"RMSE on held-out rows, over {seeds} seeds", ["file", "app", "boosting", "ratio"], rows)


def _geometric_mean(values: np.ndarray) -> np.ndarray:
    return np.exp(np.log(values).mean(axis=0))


def generate(rows: int) -> pd.DataFrame:
    """Twenty columns to predict from: 16 of numbers, with gaps, three of categories and a date."""
    rng = np.random.default_rng(0)
    x, kinds = rng.normal(size=(rows, 16)), rng.integers([3, 10, 30], size=(rows, 3))
    days = rng.integers(1000, size=rows)
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + kinds[:, 1] % 3 + days / 500
    frame = pd.DataFrame(x).add_prefix("x").mask(rng.random(x.shape) < 0.01)
    frame[["a", "b", "c"]] = np.char.add("kind ", kinds.astype(str))
    return frame.assign(date=np.datetime64("2020-01-01") + days, y=y + rng.normal(0, 0.3, rows))


def timing(sizes: list[int]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            path = Path(folder, "table.csv")
            generate(size).to_csv(path, index=False, float_format="%.4f")
            command = [sys.executable, "-m", "needle.apps.csv_regression", str(path)]
            start = time.perf_counter()
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            seconds = time.perf_counter() - start
            rows.append([f"{size:,}", f"{seconds:.1f}", output.splitlines()[-1]])
    table("The CSV app on 20 columns, start to finish", ["rows", "seconds", "last line"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="CSV files, or folders of them")
    parser.add_argument(
        "--targets", nargs="+", default=[], metavar="FILE=COLUMN", help="if not the last column"
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="FILE", help="files to leave out")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--time", nargs="*", type=int, metavar="ROWS", help="or 50000 and 500000")
    options = parser.parse_args()
    paths = [p for x in options.paths for p in (sorted(x.glob("*.csv")) if x.is_dir() else [x])]
    targets = dict(pair.partition("=")[::2] for pair in options.targets)
    if unknown := {*targets, *options.skip} - {path.name for path in paths}:
        parser.error(f"there is no file {unknown.pop()} among those given")
    if not paths and options.time is None:
        parser.error("give CSV files, a folder of them, or --time")
    if paths:
        compare([x for x in paths if x.name not in options.skip], targets, options.seeds)
    if options.time is not None:
        timing(options.time or [50_000, 500_000])
