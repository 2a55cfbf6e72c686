"""What `setup`, `train` and `test` do, on every system.

The launchers run this with the first Python 3 that they find, which may be too old for needle. So
it keeps to Python 3.6 and the standard library, and looks for a better Python itself.
"""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Union

WINDOWS = os.name == "nt"
ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if WINDOWS else "bin/python")

IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 11))"
FIND_HEADERS = "import sysconfig; print(sysconfig.get_path('include'))"
FIND_VERSION = "from importlib import metadata; print(metadata.version('needle-autograd'))"
RENEW_ACTIVATE = """import sys, venv
builder = venv.EnvBuilder()
builder.setup_scripts(builder.ensure_directories(sys.prefix))"""

Argument = Union[str, Path]


def say(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def succeeds(*command: Argument) -> bool:
    null = subprocess.DEVNULL
    try:
        return subprocess.call(list(map(str, command)), stdin=null, stdout=null, stderr=null) == 0
    except OSError:
        return False


def run(*command: Argument, **environment: str) -> str:
    """Return what the command prints, or exit if it fails."""
    arguments, env = list(map(str, command)), {**os.environ, **environment}
    result = subprocess.run(arguments, cwd=ROOT, env=env, stdout=subprocess.PIPE)
    output = result.stdout.decode(errors="replace").strip()
    if result.returncode != 0:
        sys.exit(output or result.returncode)
    return output


def find_python() -> str:
    chosen = os.environ.get("PYTHON")
    if chosen:
        candidates = [shutil.which(chosen)]
    else:
        versions = [f"python3.{minor}" for minor in range(11, 20)]
        names = ["py", "python", "python3"] if WINDOWS else ["python3", *versions, "python"]
        folders = os.get_exec_path()
        candidates = [shutil.which(name, path=folder) for name in names for folder in folders]
    # Each is tried, since Windows has a `python` that only points to the Microsoft Store.
    for python in filter(None, candidates):
        if succeeds(python, "-c", f"import ensurepip; {IS_RECENT}"):
            return os.path.abspath(python)
    sys.exit(
        "needle needs Python 3.11 or later, with venv (python3-venv on Debian and Ubuntu), and "
        f"found none at {chosen or 'any place on the PATH'}. "
        "Install one, or set PYTHON to its path."
    )


def make_venv() -> None:
    python = find_python()
    if os.path.lexists(VENV):
        names = (ROOT / f".venv.old{number}" for number in itertools.count(1))
        old = next(name for name in names if not os.path.lexists(name))
        say(f"Moving .venv, whose Python is too old or is gone, to {old.name}.")
        VENV.rename(old)
    say(f"Making .venv from {python}.")
    run(python, "-m", "venv", VENV)


def follow_move(old_root: str) -> None:
    """After the clone is moved or copied, `activate`, `pip` and the like name the old place."""
    run(PYTHON, "-c", RENEW_ACTIVATE)
    old, new = os.fsencode(Path(old_root, ".venv")), os.fsencode(VENV)
    for script in PYTHON.parent.iterdir():
        text = script.read_bytes() if script.is_file() and not script.is_symlink() else b""
        if text.startswith(b"#!"):
            for start in b"#!", b'"':  # If the path has a space, pip quotes it on the second line.
                text = text.replace(start + old, start + new)
            script.write_bytes(text)


def checksums(*patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return "".join(f"{zlib.crc32(path.read_bytes())} {path.name}\n" for path in paths)


def build_inputs() -> str:
    """Describe all that the build depends on. The first line is the place of the clone."""
    tools = [
        *map(shutil.which, ["c++", "g++", "clang++"]),
        succeeds("xcode-select", "-p"),  # On a Mac, c++ is there before the developer tools are.
        Path(run(PYTHON, "-c", FIND_HEADERS), "Python.h").exists(),
    ]
    packaging = checksums("setup.py", "pyproject.toml", "CMakeLists.txt", "*.cmake")
    sources = checksums("needle/backend_cpu/**/*.cpp", "needle/backend_cpu/**/*.h")
    toolchain = checksums("needle/backend_cpu/toolchain.py")
    return f"{ROOT}\n{tools}\n{packaging}{toolchain}{sources}"


def build_outputs() -> str:
    return checksums("needle/backend_cpu/_native*.so", "needle/backend_cpu/_native*.pyd")


def show_progress(text: str) -> None:
    """Rewrite one line of the terminal."""
    if sys.stderr.isatty():
        say(f"\r  {text:70.70}\r", end="")


def pip_install(*arguments: str) -> None:
    if not succeeds(PYTHON, "-c", "import pip"):
        run(PYTHON, "-m", "ensurepip", "--default-pip")
    command = [str(PYTHON), "-m", "pip", "install", "--verbose", *arguments]
    pip = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert pip.stdout
    log = VENV / "pip.log"
    with log.open("wb", buffering=0) as file:
        for line in pip.stdout:
            file.write(line)
            text = line.decode(errors="replace").strip()
            if re.match(r"\[\d+/\d+\]", text):
                show_progress(f"Compiling {text.split()[0]}")
            elif text.startswith(("Collecting", "Installing")):
                show_progress(text.partition(" (from")[0])
    show_progress("")
    if pip.wait() != 0:
        sys.stderr.buffer.write(log.read_bytes())
        sys.exit(f"The install failed. pip's log is above, and in {log.relative_to(ROOT)}.")


def check_extras(extras: str) -> None:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    table = project.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    for extra in filter(None, extras.split(",")):
        if f"\n{extra} = " not in table:
            sys.exit(f"needle has no extra '{extra}'; docs/install.md lists them.")


def setup(*names: str) -> None:
    """Install needle into .venv, editable, with the named extras, unless that is already done."""
    extras = ",".join(names)
    check_extras(extras)
    if not succeeds(PYTHON, "-c", IS_RECENT):
        make_venv()

    # A stamp records the build that it belongs to. There is one for needle, and one for each list
    # of extras that has been added to it.
    inputs = build_inputs()
    for stamp in list(VENV.glob("installed-*")):
        record = os.fsdecode(stamp.read_bytes())
        place = record.partition("\n")[0]
        if place != str(ROOT):
            follow_move(place)
        if record != inputs + build_outputs():
            stamp.unlink()

    stamp = VENV / "installed-needle"
    if not stamp.exists():
        say("Installing needle. Compiling its C++ can take a few minutes.")
        say("If you have no compiler, pip downloads one for this build.")
        pip_install("--editable", ".")
        stamp.write_bytes(os.fsencode(inputs + build_outputs()))

    stamp = VENV / f"installed-{extras}"
    if extras and not stamp.exists():
        say(f"Installing the packages for: {extras}.")
        # Given needle's name and not its folder, pip does not build it again. Given the version
        # too, it does not look for another needle if a package is unavailable.
        pip_install(f"needle-autograd[{extras}]=={run(PYTHON, '-Ic', FIND_VERSION)}")
        stamp.write_bytes(os.fsencode(inputs + build_outputs()))


def exec_python(*arguments: str) -> None:
    command = [str(PYTHON), *arguments]
    if WINDOWS:  # where exec would return to the prompt at once, and lose the exit code
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The child gets Ctrl-C too, and handles it.
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def train(*arguments: str) -> None:
    setup()
    exec_python(str(ROOT / "apps/mnist_mlp.py"), *arguments)


def test(*arguments: str) -> None:
    setup(os.environ.get("EXTRAS") or "test")
    run(PYTHON, "-c", "import needle", NEEDLE_BACKEND="cpu")  # The tests need the extension.
    os.chdir(ROOT)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    options = ["-q", "-n", "2", "--dist", "worksteal", "-m", "not slow"]
    exec_python("-m", "pytest", *options, *arguments)


if __name__ == "__main__":
    tasks = {"setup": setup, "train": train, "test": test}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit("usage: launch.py {setup,train,test} [arguments]")
    try:
        tasks[sys.argv[1]](*sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(130)
