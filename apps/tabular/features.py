"""Turns a table's columns into a network's features, using statistics of the training rows."""

import numpy as np
import pandas as pd

from needle.apps.tabular.columns import Column

MAX_CATEGORIES = 64  # that get an input of their own, in each column
CYCLES = {"dates": (365.2425, 7, 1), "times": (24,)}  # in days, and in hours
FOLDS, PRIOR_ROWS = 5, 5
# Fourier features let a network fit sharp changes. With many columns they fit only noise.
OCTAVES, ROWS_PER_FOURIER_COLUMN, MAX_FOURIER_COLUMNS = 3, 50, 32


def encode(columns: list[Column], rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The inputs of every row. Only `rows`, whose targets are `y`, have a say in how."""
    numeric = sum(column.kind != "categories" for column in columns)
    fourier = numeric <= min(len(rows) / ROWS_PER_FOURIER_COLUMN, MAX_FOURIER_COLUMNS)
    blocks = []
    for column in columns:
        if column.kind == "categories":
            inputs = _categories(pd.factorize(column.values)[0], rows, y)
        else:
            inputs = _numbers(column.values, rows, fourier)
        for period in CYCLES.get(column.kind, ()):
            angle = 2 * np.pi * (column.values % period) / period
            inputs += [np.nan_to_num(np.sin(angle)), np.nan_to_num(np.cos(angle))]
        blocks += [x.astype(np.float32) for x in inputs if (x[rows] != x[rows[0]]).any()]
    if not blocks:
        raise ValueError("no column varies among the training rows, so there is nothing to learn")
    return np.ascontiguousarray(np.array(blocks).T)


def _numbers(values: np.ndarray, rows: np.ndarray, fourier: bool) -> list[np.ndarray]:
    missing = np.isnan(values)
    seen = values[rows][~missing[rows]]
    if len(seen) == 0 or seen.min() == seen.max():
        return [missing]
    values = np.where(missing, np.median(seen), values)
    levels, counts = np.unique(seen, return_counts=True)
    if len(levels) == 2:
        return [missing, np.interp(values, levels, [0, 1])]
    standard = (values - seen.mean()) / (seen.std() or 1)
    rank = np.interp(values, levels, (counts.cumsum() - counts / 2) / len(seen))
    # The arcsinh compresses outliers, and the rank tells apart those that an outlier squeezes.
    inputs = [missing, 3 * np.arcsinh(standard / 3), rank - 0.5]
    if fourier and len(levels) > 2**OCTAVES:
        angles = [2 * np.pi * 2**octave * rank for octave in range(OCTAVES)]
        inputs += [wave(angle) / 2 for angle in angles for wave in (np.sin, np.cos)]
    return inputs


def _categories(codes: np.ndarray, rows: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """One-hot, for the common categories. A rare or new one sets none of them."""
    counts = np.bincount(codes[rows])
    common = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    inputs = [codes == code for code in common]
    if np.count_nonzero(counts) > MAX_CATEGORIES:
        inputs.append(_target_encoding(codes, rows, (y - y.mean()) / (y.std() or 1)))
    return inputs


def _target_encoding(codes: np.ndarray, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean target of each row's category, shrunk towards 0 if it is rare.

    A training row gets the out-of-fold mean, or its input would leak its target.
    """
    folds = np.full(len(codes), -1)
    folds[rows] = np.arange(len(y)) % FOLDS
    means = np.zeros(len(codes))
    for fold in range(-1, FOLDS):
        others = folds[rows] != fold
        sums, counts = (
            np.bincount(codes[rows[others]], w, codes.max() + 1) for w in (y[others], None)
        )
        means[folds == fold] = (sums / (counts + PRIOR_ROWS))[codes[folds == fold]]
    return means
