"""What the apps' command lines share."""

import argparse
import io
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

EXTRAS = {"pandas": "csv", "matplotlib": "plot"}  # the apps import these when they need them


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        self.add_argument("--seed", type=seed, default=0, help="fixes all randomness")
        self.add_argument(
            "--device", help="cpu, cpu_numpy, cuda or cuda:N; NEEDLE_BACKEND sets the default"
        )
        self.add_argument("--no-jit", action="store_true", help="run every step eagerly")
        self.add_argument(
            "--bf16", action="store_true", help="train with bfloat16 products, where that is faster"
        )
        self.add_argument(
            "--plot", type=output_file, metavar="FILE", help="draw the run to this image"
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^32 - 1, not {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number above 0, not {text}")
    return float(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number from 0 up, not {text}")
    return abs(float(text))  # numpy takes -0.0 for negative


def output_file(text: str) -> Path:
    """Checked at the start, so that a long run does not fail at its end."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise argparse.ArgumentTypeError(f"cannot write {path}: {problem}")
    return path


def check_distinct(**files: Path | None) -> None:
    """Refuse to let one file serve twice, which would overwrite it."""
    seen: dict[object, str] = {}
    for role, path in files.items():
        if path is not None:
            key = (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
            if (other := seen.setdefault(key, role)) != role and role in ("out", "plot"):
                raise ValueError(f"--{role} would overwrite the {other} file, {path}")


def run(main: Callable[[], None]) -> None:
    """Run an app. What a user can put right ends it with one line, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The input may have letters that it cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if extra := EXTRAS.get(package):
            join = subprocess.list2cmdline if os.name == "nt" else shlex.join
            fix = "run: " + join([sys.executable, "-m", "pip", "install", package])
            _fail(f"error: this needs {package}, from needle's extra '{extra}'; {fix}", 1)
        _fail(f"error: {_one_line(error)}", 1)
    except (OSError, ValueError, RuntimeError, MemoryError, ArithmeticError) as error:
        _fail(f"error: {_one_line(error)}", 1)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).splitlines()) or type(error).__name__


def _fail(message: str, status: int) -> NoReturn:
    print(f"{Path(sys.argv[0]).name}: {message}", file=sys.stderr)
    if (job := sys.modules.get("needle.distributed")) and job.world_size > 1:
        job.abort(status)
    sys.exit(status)
