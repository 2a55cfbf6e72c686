"""needle without its extension, the commands in its hints, and `scripts/setup`."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pytest

from needle import backend_cpu
from needle.utils.installation import require
from tests.helpers import ROOT, fails_in_one_line, python

TRAINING = """import needle as ndl
from needle import nn
ndl.manual_seed(0), ndl.set_num_threads(2)
model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
optimizer = ndl.optim.Adam(model.parameters())
@ndl.jit
def step(x, y):
    (loss := nn.SoftmaxLoss()(model(x), y)).backward()
    optimizer.step()
    return loss
x, y = ndl.randn(5, 1, 4, 4), ndl.randint(3, (5,))
print(x.device, [step(x, y).item() for _ in range(4)])"""


def copy_of_needle(folder):
    unbuilt = shutil.ignore_patterns("_native*", "*.gz")
    shutil.copytree(ROOT / "needle", folder / "needle", ignore=unbuilt)
    return folder / "needle/backend_cpu" / f"_native{EXTENSION_SUFFIXES[0]}"


@pytest.fixture
def unbuilt(tmp_path):
    """Runs a program that can import numpy and an unbuilt needle, but no installed one."""
    copy_of_needle(tmp_path / "source")
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / "source" / path.name).symlink_to(path)
    path = f"{tmp_path / 'source'}{os.pathsep}{tmp_path / 'installed'}"
    return lambda program, backend="": python(
        "-SPc", program, PYTHONPATH=path, NEEDLE_BACKEND=backend
    )


def test_without_the_extension_needle_trains_on_numpy_and_says_so_once(unbuilt):
    result = unbuilt(TRAINING)
    assert result.returncode == 0, result.stderr
    assert result.stdout == python("-c", TRAINING, NEEDLE_BACKEND="cpu_numpy").stdout
    assert result.stderr.count("Warning") == 1
    assert shlex.join([sys.executable, "-m", "pip", "install", "-e", "."]) in result.stderr


def test_without_the_extension_cpu_means_numpy(unbuilt):
    program = "import needle as n, needle.torch; print(n.ones(1, device='cpu').device, n.cpu())"
    result = unbuilt(program, "cpu_numpy")
    assert (result.stdout.split(), result.stderr) == (["cpu_numpy"] * 2, "")


def test_the_extension_can_be_insisted_on(unbuilt):
    result = unbuilt("import needle", "cpu")
    assert result.returncode != 0 and "C++ backend is not built" in result.stderr


def test_an_extension_that_fails_to_load_is_an_error(unbuilt, tmp_path):
    (tmp_path / "source/needle/backend_cpu" / f"_native{EXTENSION_SUFFIXES[0]}").write_text("bad")
    result = unbuilt("import needle")
    assert result.returncode != 0 and "_native" in result.stderr.splitlines()[-1]


def test_source_that_hides_an_installed_needle_is_named(unbuilt, tmp_path):
    copy_of_needle(tmp_path / "installed").symlink_to(backend_cpu.native.__file__)
    error = unbuilt("import needle").stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: needle was imported from the source in {tmp_path}")
    assert f"hides the needle installed in {tmp_path / 'installed'}" in error


def test_a_missing_extra_gives_a_command_for_this_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    monkeypatch.setattr(sys, "executable", "/my files/python")
    with pytest.raises(ImportError, match=r"run: '/my files/python' -m pip install pillow$"):
        require("PIL.Image", "images")


# Stands for a Python, so that nothing is really installed. It notes each call of venv and pip.
FAKE_PYTHON = """#!/bin/sh
case "$1 $2" in
"-c import sys"*) exec {real} -Sc "import sys; sys.version_info = (3, {minor}); $2" ;;
"-m venv") mkdir -p .venv/bin; cp -n "$0" .venv/bin/python; touch .venv/bin/pip
  echo venv {minor} ;;
"-m pip") echo pip; test ! -e broken ;;
*) exit ;;
esac >>calls
"""


TOOLS = (
    "bash",
    "cat",
    "cksum",
    "cp",
    "dirname",
    "find",
    "grep",
    "mkdir",
    "mv",
    "rm",
    "sort",
    "touch",
)


class Clone:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "my bin"
        for name in (
            "scripts/setup",
            "pyproject.toml",
            "CMakeLists.txt",
            "needle/backend_cpu/view.h",
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        self.bin.mkdir()
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))

    def add_python(self, name, minor):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FAKE_PYTHON.format(real=shlex.quote(sys.executable), minor=minor))
        path.chmod(0o755)

    def setup(self, *extras, **environment):
        """Return the calls that the script made."""
        (self.folder / "calls").write_text("")
        command, env = [self.folder / "scripts/setup", *extras], {"PATH": self.bin} | environment
        self.result = subprocess.run(command, env=env, capture_output=True, text=True)
        return (self.folder / "calls").read_text().splitlines()


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_setup_refuses_an_old_python_and_leaves_nothing_behind(clone):
    clone.add_python("my bin/python3", 10)
    assert clone.setup() == [] and not (clone.folder / ".venv").exists()
    fails_in_one_line(clone.result, "Python 3.11 or later")


def test_setup_finds_a_newer_python_and_replaces_an_old_environment(clone):
    clone.add_python(".venv/bin/python", 9)
    clone.add_python("my bin/python3", 9)
    clone.add_python("my bin/python3.12", 12)
    assert clone.setup(PYTHON="python3") == [] and (clone.folder / ".venv").exists()
    assert clone.setup() == ["venv 12", "pip"]


def test_setup_keeps_each_old_environment(clone):
    clone.add_python("my bin/python3", 12)
    for number in "1", "2":
        clone.add_python(".venv/bin/python", 9)
        (clone.folder / ".venv/installed by the user").write_text(number)
        assert clone.setup() == ["venv 12", "pip"] and f".venv.old{number}" in clone.result.stderr
    for number in "1", "2":
        assert (clone.folder / f".venv.old{number}/installed by the user").read_text() == number


def test_setup_installs_again_only_when_something_has_changed(clone):
    clone.add_python("my bin/python3", 11)
    assert [clone.setup(), clone.setup("test"), clone.setup()] == [["venv 11", "pip"], ["pip"], []]
    (clone.bin / "g++").touch(0o755)
    assert [clone.setup(), clone.setup()] == [["pip"], []]

    header = clone.folder / "needle/backend_cpu/view.h"
    before = header.read_text()
    header.write_text("// another branch")
    assert clone.setup("test") == ["pip"]
    header.write_text(before)
    assert clone.setup() == ["pip"]


def test_setup_takes_several_extras_and_refuses_an_unknown_one(clone):
    clone.add_python("my bin/python3", 11)
    assert clone.setup("csv", "plots") == []
    fails_in_one_line(clone.result, "no extra 'plots'")
    assert [clone.setup("csv", "plot"), clone.setup("csv,plot")] == [["venv 11", "pip"], []]


def test_setup_renews_the_environment_of_a_clone_that_has_moved(tmp_path):
    clone = Clone(tmp_path / "before")
    clone.add_python("my bin/python3", 11)
    clone.setup()
    (clone.folder / ".venv/bin/tool").write_text(f"#!{clone.folder}/.venv/bin/python\nrun()\n")
    clone.folder = clone.folder.rename(tmp_path / "after")
    clone.bin = clone.folder / "my bin"
    assert [clone.setup(), clone.setup()] == [["venv 11", "pip"], []]
    tool = (clone.folder / ".venv/bin/tool").read_text()
    assert tool == f"#!{clone.folder}/.venv/bin/python\nrun()\n"


def test_setup_tries_again_after_a_failed_build(clone):
    clone.add_python("my bin/python3", 11)
    (clone.folder / "broken").touch()
    assert clone.setup() == ["venv 11", "pip"] and clone.result.returncode != 0
    (clone.folder / "broken").unlink()
    assert clone.setup() == ["pip"] and clone.result.returncode == 0
