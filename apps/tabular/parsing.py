"""Reads a column of text as numbers, dates or times. A cell that is not one becomes NaN."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

_MARKERS = ["", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "\\N", "NaN", "NaT"]
_MARKERS += ["na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "missing"]
MISSING = {spell(marker) for marker in _MARKERS for spell in (str, str.upper, str.title)}

LARGEST = 1e100  # whose square can still be summed
SIGNS = "$€£¥₹₩₽%"
NUMERIC = re.compile(r"[\W_]*\d[\d\W]*([eET][\d\W]+Z?)?")  # like a number or a date, not a name

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_GROUPED = r"[1-9]\d{0,2}((,\d\d)*,\d{3}|([,\s'\u2019]\d{3})+)(\.\d*)?"
_MONTH = r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_CLOCK = r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?"
_YEAR_FIRST = r"\d{4}[-/.](0?\d|1[0-2])[-/.]\d\d?([ t].*)?|\d{4}[-/]\d\d|\d{8}t\d{4}.*"
_PERIOD = r"\d\d?[-/.](19|20)\d\d|(19|20)\d\d-?q[1-4]"  # a month or a quarter
_PACKED = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
_SPELLED = rf"(?=.*{_MONTH})(?=.*(\d{{4}}|\d\D+\d\d)).{{6,40}}"
_YEAR_LAST = r"^(\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d))(?:,? (.*))?$"


class Parsed(NamedTuple):
    values: pd.Series
    ambiguity: str = ""  # names a cell that has two readings, and the flag that chooses
    order: str | None = None  # of day, month and year, if the cells show it


def _ambiguity(cells: pd.Series, question: str) -> str:
    return f"has {cells.iloc[0]!r} on line {cells.index[0]}, {question}" if len(cells) else ""


def numbers(cells: pd.Series, decimal: str | None, separator: str) -> Parsed:
    """The decimal mark is the one that reads the most cells. `decimal` settles a tie."""
    if decimal and (values := _numbers(cells, decimal)).notna().all():
        return Parsed(values)
    point, comma = (_numbers(cells, mark) for mark in ".,")
    if point.count() != comma.count():
        return Parsed(max(point, comma, key=pd.Series.count))
    if decimal:
        return Parsed(point if decimal == "." else comma)
    unclear = cells[(point - comma).abs() > 0]
    # Points are decimal except between semicolons, and dollars and pounds always have them.
    usual = unclear.str.contains("[$£]") | (~unclear.str.contains(",") & (separator != ";"))
    question = "which could be a decimal or thousands: give --decimal . or --decimal ,"
    return Parsed(point, _ambiguity(unclear[~usual], question))


def decimal_mark(cells: pd.Series) -> str | None:
    """The mark that some of these cells need, if none needs the other."""
    point, comma = (_numbers(cells, mark).notna() for mark in ".,")
    needed = [mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()]
    return needed[0] if len(needed) == 1 else None


def _numbers(cells: pd.Series, decimal: str) -> pd.Series:
    if decimal == ",":
        cells = cells.str.replace(".", "\0").str.replace(",", ".").str.replace("\0", ",")
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    if values.hasnans:
        plain = cells[values.isna()].map(_strip_formatting)
        values = values.fillna(pd.to_numeric(plain, errors="coerce").astype(float))
    return values.where(values.abs() < LARGEST)


def _strip_formatting(cell: str) -> str:
    """'($1,200.50)' becomes '-1200.50', and an accountant's '$ -' becomes '0'."""
    if re.fullmatch(rf"[{SIGNS}]\s*-|-\s*[{SIGNS}]", cell):
        return "0"
    cell = cell.replace("\N{MINUS SIGN}", "-")
    cell = re.sub(rf"^([-+(]?)[{SIGNS}]\s*|\s*[{SIGNS}](\)?)$", r"\1\2", cell, count=1)
    cell = re.sub(r"^\((.*)\)$", r"-\1", cell)
    return re.sub(r"[^-.\d]", "", cell) if re.fullmatch(f"[-+]?{_GROUPED}", cell) else cell


def signs(cells: pd.Series) -> set[str]:
    """The currency and percent signs that these cells have."""
    text = "".join(cells.tolist())
    return {sign for sign in SIGNS if sign in text}


def categories(cells: pd.Series) -> pd.Series:
    """Case and spacing do not make another category, nor does writing 1 as 001, 1.0 or True."""
    words = cells.str.normalize("NFKC").str.casefold().str.replace(r"\s+", " ", regex=True)
    return words.str.replace(r"^0*(\d+)(\.0+)?$", r"\1", regex=True).replace(_TRUTHS)


def times(cells: pd.Series) -> pd.Series:
    """Hours, from 14:30, 14:30:00 or 2:30 pm."""
    parts = cells.str.lower().str.extract(f"^{_CLOCK}$")
    hours, minutes, seconds = (parts[i].astype(float) for i in range(3))
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * (parts[3] == "p"))
    # Beside 1:02:03, 59:30 is in minutes, and must not pass for hours.
    hours = hours.mask(seconds.isna() & seconds.notna().any() & (hours > 24))
    return hours + minutes / 60 + seconds.fillna(0) / 3600


def are_dates_in_digits(cells: pd.Series) -> bool:
    """Whether these are like 20240131 or 01.2024, which would pass for numbers."""
    if not all(re.fullmatch(rf"{_PACKED}|(0[1-9]|1[0-2])\.(19|20)\d\d", cell) for cell in cells):
        return False
    return not cells.str.match(r"1\d\.").all()  # 10.2024 alone may well be a number


def dates(cells: pd.Series, order: str | None) -> Parsed:
    """Days since 1970. The order of day and month is the one that reads the most, or `order`."""
    clear = cells[cells.str.fullmatch(f"{_YEAR_FIRST}|{_PERIOD}|{_PACKED}|{_SPELLED}", case=False)]
    days = _days(clear, "ISO8601").fillna(_days(clear, "%m.%Y"))
    days = days.fillna(_days(clear[days.isna()], "mixed")).reindex(cells.index)

    parts = cells.str.extract(_YEAR_LAST).dropna(subset=0)
    if parts.empty:
        return Parsed(days, _ambiguous_century(cells, days))
    digits, clock = parts[0].str.replace("[/.]", "-", regex=True), parts[1].fillna("0:00")
    orders = {"dmy": "%d-%m-%y", "mdy": "%m-%d-%y"}
    if order == "ymd" or parts[0].str.contains("-").all():
        orders["ymd"] = "%y-%m-%d"
    readings = {
        name: _days(digits, form).fillna(_days(digits, form.replace("y", "Y")))
        for name, form in orders.items()
    }
    most = max(reading.count() for reading in readings.values())
    best = [name for name, reading in readings.items() if reading.count() == most]
    if order in best:
        best = [order]
    unclear = pd.DataFrame({name: readings[name] for name in best}).std(axis=1) > 0
    question = "an ambiguous date: give " + " or ".join(f"--dates {name}" for name in best)
    days = days.fillna(readings[best[0]] + times(clock) / 24)
    ambiguity = _ambiguity(cells[parts.index][unclear], question) or _ambiguous_century(cells, days)
    return Parsed(days, ambiguity, best[0] if len(best) == 1 else None)


def _ambiguous_century(cells: pd.Series, days: pd.Series) -> str:
    """Two-digit years wrap round, so births in 68 and 69 may come out 99 years apart."""
    late = cells[days > days.min() + 90 * 365]
    return _ambiguity(late[~late.str.contains(r"\d{4}")], "whose year needs four digits")


def _days(cells: pd.Series, form: str) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):  # of time zones that pandas does not know
        stamps = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    moments = stamps.dt.tz_localize(None).to_numpy("datetime64[ms]")
    return pd.Series((moments - np.datetime64("1970")) / np.timedelta64(1, "D"), cells.index)
