"""Reads a CSV file as text cells under column names, and finds columns in it."""

import csv
import io
import re
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from needle.apps.common import text_files
from needle.apps.tabular import parsing

MAX_CELLS = 100_000_000
SAMPLE = 200  # rows that show how a file is laid out
MAX_HEADER_ROWS = 4  # that are recognized without a flag
# A tie goes to the first, since the others' files may have commas and spaces in every row.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_YEAR = re.compile(r"(19|20)\d\d")
_DECIMAL_COMMAS = re.compile(r" *-?\d+(,\d+)?( +-?\d+(,\d+)?)+ *")  # such as 1,5 2,25

csv.field_size_limit(2**31 - 1)  # One cell may hold a whole document.


class Table:
    """`cells` has a row for each row of data, indexed by its line in the file.

    Without a header, `names` are "1", "2" and so on. What is not given is read from the file.
    A test table is `like` its training table.
    """

    def __init__(self, path: Path, options: Namespace, like: "Table | None" = None) -> None:
        self.path, separator = path, options.separator
        header = like.has_header if like else bool(options.header_rows) or options.header
        lines = self._read_lines(options.encoding)
        # A single column has no separator to find, only the one in 2,5 or New York.
        if like and (lines[0].strip('"') in like.names if header else len(like.names) == 2):
            separator = like.separator
        self.separator: str = separator or max(
            SEPARATORS, key=lambda s: _evenness(lines[:SAMPLE], s)
        )
        cells, widths = self._split(lines)
        self.wrapped = list(cells.index[np.diff([*cells.index, len(lines) + 1]) > 1])
        width = int(widths[widths > 0].mode().max())
        # R's write.table starts each row with a quoted name, and has no header cell for it.
        quoted = all(lines[start - 1].startswith('"') for start in cells.index)
        if header is not False and widths[1] == width - 1 and quoted and cells[0].is_unique:
            cells.loc[1], widths[1] = cells.loc[1].shift(fill_value=""), width
        text = (cells != "").to_numpy()
        used = np.flatnonzero(text[widths == width].any(axis=0)).max(initial=0) + 1

        # Titles and footnotes are words that are alone on their line, or comments.
        wordy = ~cells[0].str.fullmatch(parsing.NUMERIC)
        alone = (text.sum(axis=1) <= 1) & ~text[:, used - 1]
        comment = cells[0].str.startswith("#") & (widths != width)
        remark = (wordy & alone & (widths < width)) | comment | (widths == 0)
        body = remark.index[~remark]
        if len(body) == 0:
            raise ValueError(f"{path} has no rows of data")
        # Above a header, they may also be padded to the full width, or have a few cells.
        top = (remark | (wordy & (alone | (widths < used - 1)))).idxmin()
        self.has_header: bool = self._is_header(cells.loc[top:]) if header is None else header
        keep = (cells.index >= (top if self.has_header else body[0])) & (cells.index <= body[-1])
        self.remarks = list(cells.index[~keep & text.any(axis=1)])

        if width > 1:  # with one column, a blank line is an empty cell
            keep &= widths > 0
            uneven = keep & ((widths < used) | text[:, width:].any(axis=1))
            self._check_even(widths[uneven], width)
        self.cells = cells.loc[keep, : width - 1]
        self.names: list[str] = [str(i + 1) for i in range(width)]
        if self.has_header and not (like or options.header_rows):
            self._check_single_header(options.missing)
        self.header_rows = options.header_rows or int(self.has_header)
        headings, self.cells = (
            self.cells.iloc[: self.header_rows],
            self.cells.iloc[self.header_rows :],
        )
        if self.header_rows > 1 and any(line < top for line in self.remarks):
            self._check_not_data(headings)
        if self.has_header:
            self.names = [" ".join(filter(None, headings[i])) for i in headings]
        if len(self.cells) == 0:
            raise ValueError(f"{path} has no rows of data")
        self.exact: dict[str, list[int]] = defaultdict(list)
        self.loose: dict[str, list[int]] = defaultdict(list)
        for i, name in enumerate(self.names):
            self.exact[name].append(i)
            # A column is also found by any one row of its header.
            for spelling in set(map(_loosely, [name, *filter(None, headings[i])])):
                self.loose[spelling].append(i)

    def _read_lines(self, encoding: str) -> list[str]:
        text = text_files.read(self.path, encoding, "CSV UTF-8")
        if not text.strip():
            raise ValueError(f"{self.path} has no rows of data")
        return [line if line.strip(" ") else "" for line in text.rstrip("\n").split("\n")]

    def _split(self, lines: list[str]) -> tuple[pd.DataFrame, pd.Series]:
        """The cells, and how many each row has: pandas pads a short row without a sign."""
        lines = _tidy(lines, self.separator)
        rows = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        starts, widths = [1], []
        try:
            for row in rows:
                widths.append(len(row))
                starts.append(rows.line_num + 1)
            if max(widths) * len(widths) > MAX_CELLS:
                raise ValueError(f"it is past the limit of {MAX_CELLS:,} cells")
            cells = pd.read_csv(
                io.BytesIO("\n".join([*lines, ""]).encode()),
                sep=self.separator,
                names=range(max(widths)),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            ).set_axis(starts[:-1])
        except csv.Error as error:
            problem = f"{error}; check its quotes, and --separator"
            raise ValueError(f"{self.path}, line {starts[-1]}: {problem}") from error
        except ValueError as error:
            raise ValueError(f"cannot read {self.path}: {error}") from error
        stripped = np.frompyfunc(str.strip, 1, 1)(cells.to_numpy())
        return pd.DataFrame(stripped, cells.index, dtype=object), pd.Series(widths, cells.index)

    def _check_even(self, uneven: pd.Series, width: int) -> None:
        if len(uneven):
            found = listed([f"line {line} has {count}" for line, count in uneven.items()])
            raise ValueError(
                f"{self.path}: most lines have {width} cells {self.layout()}, but {found}; "
                "fix them, or name the --separator"
            )

    def _is_header(self, cells: pd.DataFrame) -> bool:
        """A header has words above columns of numbers."""
        sample = cells.iloc[:SAMPLE]
        is_number = sample.map(lambda cell: bool(parsing.NUMERIC.fullmatch(cell)))
        words = ~is_number & ~sample.isin(parsing.MISSING)
        numeric = is_number.iloc[1:].sum() > words.iloc[1:].sum()
        named = (words.iloc[0] & numeric).sum()
        numbers = pd.to_numeric(sample.iloc[0][is_number.iloc[0]], errors="coerce").to_numpy(float)
        steps = np.diff(numbers)
        if named >= len(numbers) or (named and (steps > 0).all()):
            return True
        counting = len(numbers) > (2 if 0 in numbers else 4) and (steps == 1).all()
        is_year = sample.iloc[:2].map(lambda cell: bool(_YEAR.fullmatch(cell)))
        years = (is_year.iloc[0] & ~is_year.iloc[-1]).sum() > 1
        if named or counting or years:
            raise ValueError(
                f"{self.path}, line {cells.index[0]}: this could be a header or data; "
                "say which with --header or --no-header"
            )
        return False

    def _check_single_header(self, missing: list[str]) -> None:
        """A further row of the header has words or years above columns of other numbers."""
        sample = self.cells.iloc[:SAMPLE]
        is_number = sample.map(lambda cell: bool(parsing.NUMERIC.fullmatch(cell))).to_numpy()
        years = sample.map(lambda cell: bool(_YEAR.fullmatch(cell))).to_numpy()
        words = ~is_number & ~sample.isin([*parsing.MISSING, *missing]).to_numpy()
        for rows in range(min(MAX_HEADER_ROWS, len(sample) - 1), 1, -1):
            numeric = is_number[rows:].any(axis=0) & ~words[rows:].any(axis=0)
            lone_years = years[1:rows] & ~years[rows:].any(axis=0) & numeric
            lone_years &= lone_years.sum(axis=1, keepdims=True) > 1
            named = (words[1:rows] & numeric | lone_years).sum(axis=1)
            data = (is_number[1:rows] & numeric & ~lone_years).sum(axis=1)
            if named[-1] > data[-1] and (named >= data).all():
                raise ValueError(
                    f"{self.path}: the header seems to take up {rows} rows, lines "
                    f"{sample.index[0]} to {sample.index[rows - 1]}; give --header-rows {rows}, "
                    f"or --header-rows 1 if line {sample.index[1]} is data"
                )

    def _check_not_data(self, headings: pd.DataFrame) -> None:
        """What was skipped as a title may have been counted in --header-rows."""
        last = headings.iloc[-1]
        if (last.str.fullmatch(parsing.NUMERIC) & ~last.str.fullmatch(_YEAR)).any():
            raise ValueError(
                f"{self.path}: line {last.name} looks like data; --header-rows counts from line "
                f"{headings.index[0]}, below the title"
            )

    def layout(self) -> str:
        return f"between {SEPARATORS.get(self.separator, repr(self.separator))}"

    def label(self, column: int) -> str:
        """How to speak of a column: by its name if that is its own, and else by its number."""
        name = self.names[column]
        if not (self.has_header and name):
            return f"column {column + 1}"
        return repr(name) + f" (column {column + 1})" * (len(self.exact[name]) > 1)

    def find(self, name: str) -> list[int]:
        """The columns of this name; or else of this name in another case; or else this number."""
        if found := self.exact[name] or self.loose[_loosely(name)]:
            return found
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return [int(name) - 1]
        hint = "" if self.has_header else ", and no header, unless you give --header"
        raise ValueError(
            f"{self.path} has no column {name!r}: {self.layout()} (--separator), "
            f"it has {listed([repr(own[:40]) for own in self.names], 12)}{hint}"
        )

    def counterpart(self, train: "Table", column: int, target: int) -> int:
        """Where this test table has a column of `train`. It may have the target or lack it."""
        if not self.has_header:
            groups = [(list(range(len(train.names))), list(range(len(self.names))))]
        else:
            name = train.names[column]
            groups = [(train.exact[name], self.exact[name])]
            groups += [(train.loose[_loosely(name)], self.loose[_loosely(name)])]
        for theirs, ours in groups:
            for expected in theirs, [i for i in theirs if i != target]:
                if len(expected) == len(ours):
                    return ours[expected.index(column)]
        if self.has_header and not ours:
            raise ValueError(f"it has no column {name!r}")
        what = f"columns named {name!r}" if self.has_header else "columns and no header"
        raise ValueError(
            f"it has {len(ours)} {what}, and {train.path} has {len(theirs)}: "
            "they can be matched in order only if none but the target is missing"
        )


def listed(items: list[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)


def _loosely(name: str) -> str:
    return " ".join(name.casefold().split())


def _tidy(lines: list[str], separator: str) -> list[str]:
    """Columns that are aligned by blanks may be indented, and have tabs among the spaces."""
    return [re.sub(r"\s+", " ", line.strip()) for line in lines] if separator == " " else lines


def _evenness(lines: list[str], separator: str) -> int:
    """How many of the lines a separator splits into the same number of cells, if that is not 1."""
    if separator == "," and all(map(_DECIMAL_COMMAS.fullmatch, filter(None, lines))):
        return 0
    rows = csv.reader(_tidy(lines, separator), delimiter=separator, skipinitialspace=True)
    try:
        widths = Counter(len(row) for row in rows if row)
    except csv.Error:
        return 0
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    return widths[width] if width > 1 else 0
