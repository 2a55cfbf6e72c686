"""Learns to predict one column of a CSV file from the others."""

import math
import os
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import needle as ndl
from needle.apps.common import cli, plots
from needle.apps.tabular.ensemble import Ensemble

if TYPE_CHECKING:  # What needs pandas is imported on use, so that its absence gets one line.
    from needle.apps.tabular.dataset import Dataset

HELD_OUT = 0.2


def parse(arguments: list[str] | None = None) -> Namespace:
    flags = cli.Parser(__doc__)
    add = flags.add_argument
    add("train", type=Path, metavar="TRAIN.csv")
    add("--target", metavar="COLUMN", help="what to predict, if not the last column")
    add("--predict", type=Path, metavar="TEST.csv", help="rows to predict for")
    add("--out", type=cli.output_file, metavar="FILE", help="where predictions go")
    add("--hidden", type=cli.count, nargs="+", default=[128, 128], metavar="N", help="layer sizes")
    add("--epochs", type=cli.count, help="passes over the data, if not 20 to 100 by its size")
    for flag, item, meaning in [
        ("--drop", "COLUMN", "columns to ignore"),
        ("--categories", "COLUMN", "columns that hold labels, whatever they look like"),
        ("--missing", "WORD", "more ways to write an empty cell"),
    ]:
        add(flag, nargs="+", action="extend", default=[], metavar=item, help=meaning)
    add("--separator", type=separator, help="one character, or tab or space")
    add("--encoding", default="utf-8", help="such as cp1252 or utf-16")
    add("--header", action=BooleanOptionalAction, help="whether the first row names the columns")
    add("--header-rows", type=cli.count, metavar="N", help="how many rows the names take up")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--dates", choices=["dmy", "mdy", "ymd"], help="the order of day, month and year")
    options = flags.parse_args(arguments)
    if (options.predict is None) != (options.out is None):
        flags.error("--predict and --out go together")
    if options.header_rows and options.header is False:
        flags.error("--header-rows contradicts --no-header")
    return options


def separator(text: str) -> str:
    text = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
    if len(text.encode()) != 1 or text in '"\r\n':
        raise ArgumentTypeError(f"must be one ASCII character, or tab or space, not {text!r}")
    return text


def split(rows: int, seed: int) -> list[np.ndarray]:
    """The rows that are held out, and the rows that train."""
    return np.split(np.random.default_rng(seed).permutation(rows), [round(HELD_OUT * rows)])


def train(data: "Dataset", rows: np.ndarray, options: Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Learn from these rows. Return a prediction for every row, and the learning curves."""
    from needle.apps.tabular import features

    X = features.encode(data.columns, rows, data.target[rows])
    ndl.manual_seed(options.seed)
    model = Ensemble(X.shape[1], options.hidden, options.device)
    with ndl.autocast(options.bf16):
        history = model.fit(X[rows], data.target[rows], options.epochs, jit=not options.no_jit)
    return model.predict(X), history


def rmse(predictions: np.ndarray, y: np.ndarray) -> float:
    return math.sqrt(np.mean((predictions - y) ** 2))


def write_predictions(path: Path, name: str, predictions: np.ndarray) -> None:
    # A spreadsheet would run a name that starts like a formula.
    header = f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
    quoted = '"' + header.replace('"', '""') + '"' if set(header) & set('",;\t\n') else header
    text = "\n".join([quoted, *map(str, predictions.tolist()), ""])
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text, "utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:  # A write that fails leaves the old file whole.
        draft.write_text(text, "utf-8")
        if path.exists() and os.name != "nt":  # where a read-only draft could not be removed
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def main() -> None:
    from needle.apps.tabular import dataset

    options = parse()
    cli.check_distinct(
        training=options.train, test=options.predict, out=options.out, plot=options.plot
    )
    plots.check(options.plot)
    data = dataset.load(options)
    y = data.target
    held_out, used = split(len(y), options.seed)
    print(*data.summary, sep="\n")
    print(
        f"predicting {data.target_label} from {len(data.columns)} columns: "
        f"{len(used)} rows to train, {len(held_out)} to validate"
    )
    predictions, history = train(data, used, options)
    error, baseline = (rmse(p, y[held_out]) for p in (predictions[held_out], y[used].mean()))
    if options.predict:
        write_predictions(options.out, data.target_name, predictions[len(y) :])
    if options.plot:
        plots.regression(options.plot, data.target_name, history, baseline)
    print(f"validation RMSE {error:.6g} (predicting the mean: {baseline:.6g})")


if __name__ == "__main__":
    cli.run(main)
