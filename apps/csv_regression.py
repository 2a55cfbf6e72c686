"""Learns to predict one column of a CSV file from the others."""

import csv
import math
from argparse import Namespace
from pathlib import Path

import numpy as np
from tqdm import tqdm

import needle as ndl
from needle import nn
from needle.apps import cli, plots
from needle.apps.tables import Table

BATCH, LEARNING_RATE, WEIGHT_DECAY = 32, 0.003, 0.03
MIN_ROWS = 5


def parse() -> Namespace:
    flags = cli.Parser(__doc__)
    flags.add_argument("train", type=Path, metavar="TRAIN.csv")
    flags.add_argument("--target", metavar="COLUMN", help="what to predict, if not the last column")
    flags.add_argument(
        "--drop", nargs="+", action="extend", default=[], metavar="COLUMN", help="columns to ignore"
    )
    flags.add_argument("--predict", type=Path, metavar="TEST.csv", help="rows to predict for")
    flags.add_argument("--out", type=cli.output_file, metavar="FILE", help="where predictions go")
    flags.add_argument("--epochs", type=cli.count, default=100, help="passes over the data")
    options = flags.parse_args()
    if (options.predict is None) != (options.out is None):
        flags.error("--predict and --out go together")
    return options


class Scale:
    """Standardises columns by the rows that it was made from. A constant column becomes zeros."""

    def __init__(self, rows: np.ndarray) -> None:
        self.mean = rows.mean(axis=0)
        self.spread = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), 0)

    def apply(self, rows: np.ndarray, device: str | None) -> ndl.Tensor:
        scaled = (rows - self.mean) / np.where(self.spread > 0, self.spread, np.inf)
        return ndl.tensor(scaled, ndl.float32, device)


class Regressor:
    def __init__(self, X: np.ndarray, y: np.ndarray, device: str | None) -> None:
        self.inputs, self.outputs, self.device = Scale(X), Scale(y), device
        self.network = nn.Sequential(
            nn.Linear(X.shape[1], 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 1)
        ).to(ndl.device(device))

    @ndl.no_grad()
    def predict(self, X: np.ndarray) -> np.ndarray:
        scaled = self.network(self.inputs.apply(X, self.device)).numpy()
        return scaled * self.outputs.spread + self.outputs.mean


def rmse(predictions: np.ndarray, y: np.ndarray) -> float:
    return math.sqrt(np.mean((predictions - y) ** 2))


def fit(
    training: tuple[np.ndarray, np.ndarray],
    validation: tuple[np.ndarray, np.ndarray],
    options: Namespace,
) -> tuple[Regressor, np.ndarray]:
    """Return the model as it was after its best epoch, and each epoch's two RMSEs."""
    model = Regressor(*training, options.device)
    network, loss = model.network, nn.MSELoss()
    weights, biases = ([p for p in network.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "weight_decay": WEIGHT_DECAY}, {"params": biases}]
    optimizer = ndl.optim.Adam(groups, LEARNING_RATE)

    def eager_step(X: ndl.Tensor, y: ndl.Tensor) -> None:
        loss(network(X), y).backward()
        optimizer.step()

    step = eager_step if options.no_jit else ndl.jit(eager_step)
    rows = ndl.data.NDArrayDataset(
        model.inputs.apply(training[0], options.device),
        model.outputs.apply(training[1], options.device),
    )
    history, best, best_state = [], math.inf, network.state_dict()
    for _ in tqdm(range(options.epochs), "training", leave=False, disable=None):
        for batch in ndl.data.DataLoader(rows, BATCH, shuffle=True):
            step(*batch)
        history.append([rmse(model.predict(X), y) for X, y in (training, validation)])
        if history[-1][1] < best:
            best, best_state = history[-1][1], network.state_dict()
    network.load_state_dict(best_state)
    return model, np.array(history)


def write_predictions(path: Path, name: str, predictions: np.ndarray) -> None:
    # A spreadsheet would run a name that starts like a formula.
    header = f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([[header], *predictions.tolist()])


def main() -> None:
    options = parse()
    cli.check_distinct(
        training=options.train, test=options.predict, out=options.out, plot=options.plot
    )
    plots.check(options.plot)
    table = Table(options.train)
    dropped = {table.find(name) for name in options.drop}
    kept = [i for i in range(len(table.names)) if i not in dropped]
    target = table.find(options.target) if options.target else max(kept, default=0)
    features = [i for i in kept if i != target]
    if not features or target in dropped:
        raise ValueError(
            f"{options.train} needs a target and at least one other column that are not dropped"
        )
    X, y = np.split(table.numbers([*features, target]), [-1], axis=1)
    if len(X) < MIN_ROWS:
        raise ValueError(f"{options.train} has {len(X)} rows, and training needs {MIN_ROWS}")
    if options.predict:
        test = Table(options.predict)
        if (
            not (table.has_header and test.has_header)
            and len(test.names) != len(table.names)
            and target != len(table.names) - 1
        ):
            raise ValueError(
                f"{options.predict} needs a header, or the same columns as {options.train}"
            )
        X_test = test.numbers(test.find(table.names[i]) for i in features)

    ndl.manual_seed(options.seed)
    held_out, used = np.split(np.random.permutation(len(X)), [round(0.2 * len(X))])
    print(
        f"predicting {table.names[target]!r} from {len(features)} columns: "
        f"{len(used)} rows to train, {len(held_out)} to validate"
    )
    with np.errstate(over="raise", invalid="raise"):
        model, history = fit((X[used], y[used]), (X[held_out], y[held_out]), options)
        error, baseline = (
            rmse(p, y[held_out]) for p in (model.predict(X[held_out]), y[used].mean())
        )
        predictions = model.predict(X_test if options.predict else X[held_out])
    if not (math.isfinite(error) and np.isfinite(predictions).all()):
        raise FloatingPointError(
            "a prediction is not finite: some row is far outside the training data"
        )
    if options.predict:
        write_predictions(
            options.out, table.names[target] if table.has_header else "prediction", predictions
        )
    if options.plot:
        plots.regression(options.plot, table.names[target], history, baseline)
    print(f"validation RMSE {error:.6g} (predicting the mean: {baseline:.6g})")


if __name__ == "__main__":
    cli.run(main)
