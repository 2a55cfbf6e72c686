"""Reads numbers from a CSV file. Whatever is not plainly a number is an error that says where."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

MAX_CELLS = 50_000_000
_THOUSANDS = r"[-+]?[1-9]\d{0,2}%s\d{3}"


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


def _is_number(text: str) -> bool:
    return text.lstrip("+-.")[:1].isdigit() and not text.lower().strip("+-.,e0123456789")


class Table:
    """Text cells under their column names. Without a header, the names are "1", "2" and so on."""

    def __init__(self, path: Path) -> None:
        import pandas

        self.path, self.pandas = path, pandas
        cells = self._read_cells()
        filled = (cells != "").to_numpy()
        cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
        # A title is text in the first cell of a line of its own, above a table of several columns.
        is_wide = (cells.iloc[:, 1:] != "").to_numpy().any(axis=1)
        start = int(is_wide.argmax()) if len(cells) else 0
        while start and _is_number("".join(cells.iloc[start - 1])):
            start -= 1
        cells = cells.iloc[start:]
        self.has_header = len(cells) > 0 and not self._is_data(cells)
        if self.has_header:
            self.names = list(cells.iloc[0])
            self.header_line, cells = cells.index[0] + 1, cells.iloc[1:]
        else:
            self.names = [str(i + 1) for i in range(cells.shape[1])]
        if len(cells) == 0:
            raise ValueError(f"{path} has no rows of data")
        if len(self.names) == 1:  # a blank line among the rows is then an empty cell
            cells = cells.reindex(range(cells.index[0], cells.index[-1] + 1), fill_value="")
        self.cells = cells

    def _read_cells(self) -> Any:
        try:
            text = self.path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path} is not UTF-8 text; save it as CSV UTF-8") from error
        if "\0" in text:
            raise ValueError(f"{self.path} is not UTF-8 text; save it as CSV UTF-8")
        lines = text.split("\n")
        # Commas come last, since the others' files may have one in every number.
        self.separator = max("\t;|,", key=lambda s: sum(s in line for line in lines[:1000]))
        width = max(line.count(self.separator) for line in lines) + 1
        if width * len(lines) > MAX_CELLS:
            raise ValueError(f"{self.path} is past the limit of {MAX_CELLS:,} cells")
        try:
            cells = self.pandas.read_csv(
                io.StringIO(text),
                sep=self.separator,
                names=range(width),
                index_col=False,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except ValueError as error:
            raise ValueError(f"{self.path} is not a CSV file: {error}") from error
        return cells.map(str.strip)

    def _is_data(self, cells: Any) -> bool:
        """A first row with numbers is still a header if it has a word above a number."""
        numbers = [_is_number(cell) for cell in cells.iloc[0]]
        if len(numbers) > 2 and list(cells.iloc[0]) == [str(i) for i in range(len(numbers))]:
            raise ValueError(
                f"{self.path}, line {cells.index[0] + 1}: 0, 1, 2 and so on could be a header or "
                "data; give the columns names that are not numbers"
            )
        if any(numbers) and not all(numbers) and len(cells) > 1:
            below = [_is_number(cell) for cell in cells.iloc[1]]
            named = [
                c for c, a, b in zip(cells.iloc[0], numbers, below, strict=True) if b and not a
            ]
            return not any(
                c[:1].isalpha() and _key(c) not in ("nan", "na", "n/a", "null", "inf")
                for c in named
            )
        return all(numbers)

    def find(self, name: str) -> int:
        """The position of a column. Letter case and spacing count only to break a tie."""
        matches = [i for i, own in enumerate(self.names) if _key(own) == _key(name)]
        if len(matches) > 1:
            matches = [i for i in matches if self.names[i] == name] or matches
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} columns named {name!r}")
        if not matches:
            listed = ", ".join(map(repr, self.names[:12])) + ", ..." * (len(self.names) > 12)
            raise ValueError(f"{self.path} has no column {name!r}; it has {listed}")
        return matches[0]

    def numbers(self, columns: Iterable[int]) -> np.ndarray:
        """These columns as a (rows, columns) array of finite float64."""
        columns = list(columns)
        for column in (column for column in columns if not self.names[column]):
            line = (self.cells.iloc[:, column] != "").idxmax() + 1
            raise ValueError(
                f"{self.path}, line {line}: column {column + 1} has a value, but no name in the "
                f"header on line {self.header_line}; if it numbers the rows, use --drop ''"
            )
        text = self.pandas.Series(self.cells.iloc[:, columns].to_numpy().ravel(), dtype=object)

        def fail(bad: np.ndarray, problem: str) -> NoReturn:
            row, column = divmod(first := int(bad.argmax()), len(columns))
            where = f"line {self.cells.index[row] + 1}, column {self.names[columns[column]]!r}"
            what = f"{text[first][:40]!r} {problem}" if text[first] else "the cell is empty"
            raise ValueError(f"{self.path}, {where}: {what}")

        commas, points = (text.str.contains(mark, regex=False).to_numpy(bool) for mark in ",.")
        values = self.pandas.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(float)
        if not np.isfinite(values).all():
            fail(~np.isfinite(values), "is not a number; mend it, or --drop the column")
        advice = "save the numbers with decimal points and no thousands separators"
        if commas.any() and points.any():
            rare, usual = sorted((commas, points), key=np.sum)
            fail(rare, f"and {text[usual.argmax()]!r} differ in their decimal mark; {advice}")
        # Semicolons go with decimal commas, and the other separators with decimal points.
        marked, mark = (points, r"\.") if self.separator == ";" else (commas, ",")
        if marked.any() and text[marked].str.fullmatch(_THOUSANDS % mark).all():
            fail(marked, f"could be a decimal or thousands; {advice}, between commas")
        return values.reshape(-1, len(columns))
