"""Chooses a table's target, rows and columns, and reads the same columns from a test table."""

from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import pandas as pd

from needle.apps.tabular.columns import Column, Reader
from needle.apps.tabular.tables import Table

MIN_ROWS = 5
FEW_CATEGORIES = 10  # which are no identifiers, even in a column that is nearly all missing


@dataclass
class Dataset:
    target: np.ndarray
    target_name: str
    target_label: str
    columns: list[Column]  # the training table's rows, and then the test table's
    summary: list[str]


def load(options: Namespace) -> Dataset:
    table = Table(options.train, options)
    train = Reader(table, options)
    dropped, labels = (
        {i for name in names for i in table.find(name)}
        for names in (options.drop, options.categories)
    )
    kept = [i for i in range(len(table.names)) if i not in dropped]
    kept = [i for i in kept if (table.has_header and table.names[i]) or any(table.cells[i])]
    target = table.find(options.target)[-1] if options.target else max(kept, default=0)
    if target not in kept or len(kept) < 2:
        raise ValueError(
            f"{table.path} needs a target and another column that are not dropped or empty; "
            f"it has {len(table.names)} {table.layout()} (--separator)"
        )
    y = _read_target(train, target)
    for i in sorted(dropped):
        train.note("dropped", i)
    read = {i: _read_input(train, i, i in labels) for i in kept if i != target}
    columns = {i: column for i, column in read.items() if column}
    _note_leaks(train, columns, y)

    readers = [train]
    if options.predict:
        test = Table(options.predict, options, like=table)
        readers.append(Reader(test, options))
        _add_test_rows(readers[1], train, columns, target)
    if errors := [f"{x.table.path}: {'; '.join(x.errors)}" for x in readers if x.errors]:
        advice = "A word can be declared --missing, and a column --categories, or you can --drop it"
        raise ValueError(". ".join(errors) + f". {advice}" * ("should hold" in str(errors)))
    if not columns:
        raise ValueError(" ".join([*train.summary(), "; no column is left to predict from"]))
    name = table.names[target] if table.has_header else ""
    summary = [line for reader in readers for line in reader.summary()]
    return Dataset(y, name or "prediction", table.label(target), [*columns.values()], summary)


def _read_target(train: Reader, target: int) -> np.ndarray:
    """Read the target, and skip the rows that have none to learn from."""
    cells, path = train.cells[target], train.table.path
    train.skip(list(cells.index[train.is_missing(cells)]), "they have no target")
    if len(train.cells) < MIN_ROWS:
        raise ValueError(
            f"{path} has {len(train.cells)} rows with a value in {train.table.label(target)}, "
            f"and training needs {MIN_ROWS}"
        )
    y = train.read(target, "numbers").values
    top, others = y.argmax(), np.delete(y, y.argmax())
    if np.isnan(y).mean() > 0.5:
        train.errors = []
        example = train.cells[target][np.isnan(y)].iloc[0][:40]
        train.error(target, f"is text, such as {example!r}; name a --target that holds numbers")
    elif (y == y[0]).all():
        train.error(target, "is the target, but is the same in every row")
    elif len(y) > MIN_ROWS and y[top] > 2 * abs(others).max() and np.isclose(y[top], others.sum()):
        train.skip([train.cells.index[top]], "a total of the others")
        return others
    elif len(y) > 20 and (squares := (y - y.mean()) ** 2).max() > squares.sum() / 2:
        line = train.cells.index[squares.argmax()]
        train.notes["kept, though its target outweighs all the others"].append(f"line {line}")
    return y


def _read_input(train: Reader, i: int, is_label: bool) -> Column | None:
    column = train.read(i, "categories" if is_label else None)
    missing = _missing(column)
    distinct = len(pd.unique(column.values[~missing]))
    if distinct + missing.any() < 2:
        train.note("left out, as empty or constant", i)
        return None
    few = max(2, min(len(missing) / 2, FEW_CATEGORIES))
    if column.kind == "categories" and not is_label and distinct > max(few, (~missing).sum() / 2):
        train.note("left out, as identifiers or free text", i)
        return None
    train.note(column.kind, i)
    train.note("missing values", i, missing.sum())
    return column


def _note_leaks(train: Reader, columns: dict[int, Column], y: np.ndarray) -> None:
    """Point out what may make the held-out rows easier to predict than new ones."""
    rows = pd.DataFrame({"target": y} | {i: column.values for i, column in columns.items()})
    if repeats := rows.duplicated().sum():
        train.notes["kept, though they repeat an earlier row"].append(f"{repeats} rows")
    for i, column in columns.items():
        if column.kind != "numbers":
            continue
        if (np.diff(column.values) == 1).mean() > 0.9:  # Some rows may have been skipped.
            train.note("kept, though it counts the rows", i)
        with np.errstate(all="ignore"):
            if abs(np.corrcoef(column.values, y)[0, 1]) > 0.9999:
                train.note("kept, though it is nearly a copy of the target", i)


def _missing(column: Column) -> np.ndarray:
    return column.values == "" if column.kind == "categories" else np.isnan(column.values)


def _add_test_rows(test: Reader, train: Reader, columns: dict[int, Column], target: int) -> None:
    if test.table.separator == train.table.separator:
        test.decimal = test.decimal or train.decimal
    if not test.table.has_header and _looks_shifted(test.table, train.table, target):
        test.errors.append("its columns seem to be one place off, as with a missing or extra id")
        return
    for i, column in columns.items():
        try:
            j = test.table.counterpart(train.table, i, target)
        except ValueError as error:
            test.errors += {str(error)} - set(test.errors)
            continue
        new = test.read(j, column.kind, like=column)
        known, missing = column.values[~_missing(column)], _missing(new)
        if not missing.all() and _differ(new.signs, column.signs):
            test.error(j, f"is in {_unit(new)} here, and in {_unit(column)} for training")
        test.note("missing values", j, missing.sum())
        if column.kind == "categories":
            test.note("new categories", j, (~pd.Series(new.values[~missing]).isin(known)).sum())
        else:
            distance = np.abs(new.values - (known.max() + known.min()) / 2)
            test.note("far outside the training values", j, (distance > 1.5 * np.ptp(known)).sum())
        column.values = np.concatenate([column.values, new.values])


def _differ(signs: set[str], others: set[str]) -> bool:
    """5 may stand for $5, but perhaps not for 5%."""
    return signs != others and (bool(signs and others) or "%" in signs | others)


def _unit(column: Column) -> str:
    return "".join(column.signs) or "plain numbers"


def _looks_shifted(test: Table, train: Table, target: int) -> bool:
    """Whether the values fit better without the first column of one table or the other.

    Widths cannot show this: an id that is missing and a target that is not add up to the same.
    """
    ours, theirs = (
        x.cells.apply(pd.to_numeric, errors="coerce").astype(float) for x in (test, train)
    )
    middles = ours.median().to_numpy()
    lows, highs = theirs.min().to_numpy(), theirs.max().to_numpy()

    def misfits(middles: np.ndarray, columns: list[int]) -> int:
        return np.sum((middles < lows[columns]) | (middles > highs[columns]))

    everything = list(range(len(lows)))
    inputs = [i for i in everything if i != target]
    if len(middles) == len(everything):
        return misfits(middles[1:], inputs) < misfits(middles[inputs], inputs)
    if len(middles) == len(inputs):
        return misfits(middles, everything[1:]) < misfits(middles, inputs)
    return False
