"""Reads a text file in the encoding that the user names."""

import io
from pathlib import Path

# How files that are often mistaken for text begin. No --encoding would read them.
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook, a document or another zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook or a document of an older Office",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF-": "a PDF document",
    b"PAR1\x15": "a Parquet file",
}


def read(path: Path, encoding: str, save_as: str) -> str:
    """The text, with no BOM and with \\n for line ends. `save_as` names the format to advise."""
    data = path.read_bytes()
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise ValueError(f"{path} is {kind}, not text; save its contents as {save_as}")
    problem = (
        f"{path} is not {encoding} text; name its --encoding, such as cp1252, shift_jis or "
        f"utf-16, or save it as {save_as}"
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a text encoding") from error
    except UnicodeError as error:
        raise ValueError(problem) from error
    if "\0" in text:
        raise ValueError(problem)
    return text.removeprefix("\ufeff")
