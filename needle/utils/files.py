"""Replaces a file in one step, by writing a hidden temporary file beside it and renaming that."""

import glob
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MAX_NAME = 60  # characters of the file's name, so that the temporary one fits in 255 bytes


def _lock(file: BinaryIO) -> None:
    """Raises OSError if another holds the lock. Closing the file frees it, and so does a kill."""
    if sys.platform != "win32":  # where an open file cannot be removed in any case
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _remove_abandoned_files(target: Path) -> None:
    """A writer locks its file before the first byte, so one with bytes and no lock is abandoned."""
    for temporary in target.parent.glob(
        f".{glob.escape(target.name[:MAX_NAME])}.{'[0-9a-f]' * 8}.tmp"
    ):
        with suppress(OSError):
            if temporary.stat().st_size:
                with open(temporary, "rb") as file:
                    _lock(file)
                temporary.unlink()


def replace_file(target: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """If this fails or is killed, the old file is still there."""
    _remove_abandoned_files(target)
    temporary = target.with_name(f".{target.name[:MAX_NAME]}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # a file system without locks keeps its drafts
                _lock(file)
            # Windows' only mode is read-only, which would keep the temporary file for good.
            if target.exists() and sys.platform != "win32":
                temporary.chmod(target.stat().st_mode)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
