"""Decides what each column of a table holds, reads it, and keeps an account of what it did."""

import re
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from needle.apps.tabular import parsing
from needle.apps.tabular.parsing import Parsed
from needle.apps.tabular.tables import Table, listed

# Whole numbers under such a name are labels, not amounts.
LABEL_NAME = re.compile(
    r"(?i:^(|index|unnamed: 0|row ?names)$|(^|[\W_])(id|zip|(zip|post|postal).?code)$)|[a-z]I[dD]$"
)


@dataclass
class Column:
    kind: str  # numbers, dates, times or categories
    values: np.ndarray  # floats, NaN if missing; or for categories, text, "" if missing
    signs: set[str]
    order: str | None


class Reader:
    """Reads one table's columns. Errors are collected, so that one run can name them all."""

    def __init__(self, table: Table, options: Namespace) -> None:
        self.table, self.cells, self.order = table, table.cells, options.dates
        self.missing = options.missing
        sample = pd.Series(pd.unique(table.cells.to_numpy().flat[:5000]), dtype=object)
        self.decimal = options.decimal or parsing.decimal_mark(sample)
        self.errors: list[str] = []
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.skip(table.remarks, "titles or footnotes")
        if table.wrapped:  # Two stray quotes can make one row of many.
            self.notes["lines where a quoted cell runs on to the next"] += map(str, table.wrapped)

    def is_missing(self, cells: pd.Series) -> pd.Series:
        missing = cells.isin([*parsing.MISSING, *self.missing])
        codes = pd.to_numeric(pd.Series(self.missing), errors="coerce").dropna()
        if len(codes):  # -999 may be written -999.0
            missing |= self._parse(cells, "numbers", None).values.isin(codes)
        return missing

    def skip(self, lines: list[int], reason: str) -> None:
        if lines:
            self.cells = self.cells.drop(lines, errors="ignore")
            self.notes[f"lines skipped, as {reason}"] += map(str, lines)

    def note(self, what: str, column: int, count: int | None = None) -> None:
        if count != 0:
            self.notes[what].append((f"{count} in " if count else "") + self.table.label(column))

    def error(self, column: int, problem: str) -> None:
        self.errors.append(f"{self.table.label(column)} {problem}")

    def read(self, column: int, kind: str | None = None, like: Column | None = None) -> Column:
        """Read a column as `kind`, or as what it seems to hold. A test column is `like` another."""
        codes, texts = pd.factorize(self.cells[column].to_numpy())
        _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
        # Each text is read once, and known by the first line that has it.
        distinct = pd.Series(texts, self.cells.index[firsts], dtype=object)
        filled = ~self.is_missing(distinct).to_numpy()
        cells, order = distinct[filled], (like and like.order) or self.order
        if kind is None and self._holds_labels(column, cells):
            kind = "categories"
        elif kind is None and parsing.are_dates_in_digits(cells):
            kind = "dates"
        for tried in [kind] if kind else ["numbers", "dates", "times", "categories"]:
            parsed = self._parse(cells, tried, order)
            if _mostly_read(tried, parsed.values.notna().to_numpy(), counts[filled]):
                break

        strays = cells[parsed.values.isna()]
        if len(strays):
            found = listed([f"{cell[:40]!r} on line {line}" for line, cell in strays.items()])
            self.error(column, f"should hold {tried}, but has {found}")
        if parsed.ambiguity:
            self.error(column, parsed.ambiguity)
        signs = self._signs(column, cells) if tried == "numbers" else set()
        if tried == "categories":
            parsed = self._parse(distinct[filled | self._is_category(distinct, like)], tried, None)
        values = parsed.values.reindex(distinct.index)
        values = values.fillna("") if tried == "categories" else values.astype(float)
        return Column(tried, values.to_numpy()[codes], signs, parsed.order)

    def _is_category(self, cells: pd.Series, like: Column | None) -> np.ndarray:
        """Whether each would be missing among numbers, but names a category among words.

        `none` always does. NA (Namibia) and a minus sign do if missing values are empty cells.
        """
        words = cells.str.casefold()
        meant = words.isin(like.values) if like else (cells == "").any()
        is_word = (words == "none") | (words.isin(["na", "-"]) & meant)
        return (is_word & ~cells.isin(self.missing)).to_numpy()

    def _holds_labels(self, column: int, cells: pd.Series) -> bool:
        named = LABEL_NAME.search(self.table.names[column])
        return bool(named and cells.str.fullmatch(r"[-\d]+(\.0)?").all())

    def _parse(self, cells: pd.Series, kind: str, order: str | None) -> Parsed:
        if kind == "categories":
            return Parsed(parsing.categories(cells))
        if kind == "dates":
            return parsing.dates(cells, order)
        if kind == "times":
            return Parsed(parsing.times(cells))
        return parsing.numbers(cells, self.decimal, self.table.separator)

    def _signs(self, column: int, cells: pd.Series) -> set[str]:
        signs = parsing.signs(cells)
        if len(signs) > 1:
            self.error(column, f"mixes {' and '.join(sorted(signs))}")
        elif signs == {"%"} and len(bare := cells[~cells.str.contains("%") & (cells != "0")]):
            self.error(column, f"has percentages, but {bare.iloc[0]!r} on line {bare.index[0]}")
        return signs

    def summary(self) -> list[str]:
        table = self.table
        shape = f"{len(table.cells)} rows of {len(table.names)} columns {table.layout()}"
        header = {0: "no header", 1: "a header"}.get(
            rows := table.header_rows, f"{rows} header rows"
        )
        lines = [f"{table.path}: {shape}, with {header}"]
        for what, items in self.notes.items():
            lines.append(f"  {what}: {listed(items, 50 if 'left out' in what else 6)}")
        return lines


def _mostly_read(kind: str, read: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the texts that were not read are strays, rather than a sign of another kind."""
    if read.all():
        return True
    share, words = np.average(read, weights=counts), counts[~read]
    is_scale = len(counts) <= 12 and words.min() >= 5  # such as 0, 1, 2 and 3+
    is_code = kind == "numbers" and len(words) > 5 and share < 0.8  # such as 113803 and PC 17599
    return (share >= 0.5 or read.mean() > 0.5) and not (is_scale or is_code)
