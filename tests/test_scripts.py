"""`scripts/setup`, `scripts/train` and `scripts/test`."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, fails_in_one_line

# Stands for a Python, so that nothing is really installed. It notes each call of venv, and of pip,
# which either builds needle or adds extras to it.
FAKE_PYTHON = """#!/bin/sh
case "$*" in
"-c import sys"*) exec {real} -Sc "import sys; sys.version_info = (3, {minor}); $2" ;;
"-m venv"*) mkdir -p .venv/bin; cp -n "$0" .venv/bin/python; touch .venv/bin/pip
  echo venv {minor} >>calls ;;
"-m pip"*--editable*) echo build >>calls; echo "pip's log"; test ! -e broken ;;
"-m pip"*) echo extras >>calls ;;
esac
"""
TOOLS = "bash cat cksum cp dirname find grep mkdir mv rm sort tee touch"


class Clone:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "my bin"
        for name in (
            "scripts/setup",
            "setup.py",
            "pyproject.toml",
            "CMakeLists.txt",
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        (folder / "needle/backend_cpu").mkdir(parents=True)
        (folder / "needle/backend_cpu/view.h").write_text("// a header")
        self.bin.mkdir()
        for tool in TOOLS.split():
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
    assert clone.setup() == ["venv 12", "build"]


def test_setup_keeps_each_old_environment(clone):
    clone.add_python("my bin/python3", 12)
    for number in "1", "2":
        clone.add_python(".venv/bin/python", 9)
        (clone.folder / ".venv/installed by the user").write_text(number)
        assert clone.setup() == ["venv 12", "build"] and f".venv.old{number}" in clone.result.stderr
    for number in "1", "2":
        assert (clone.folder / f".venv.old{number}/installed by the user").read_text() == number


def test_setup_installs_again_only_when_something_has_changed(clone):
    clone.add_python("my bin/python3", 11)
    assert clone.setup() == ["venv 11", "build"] and "pip's log" not in clone.result.stderr
    assert [clone.setup("test"), clone.setup("test"), clone.setup()] == [["extras"], [], []]
    (clone.bin / "g++").touch(0o755)
    assert [clone.setup(), clone.setup()] == [["build"], []]

    header = clone.folder / "needle/backend_cpu/view.h"
    before = header.read_text()
    header.write_text("// another branch")
    assert clone.setup("test") == ["build", "extras"]
    header.write_text(before)
    assert clone.setup() == ["build"]

    (clone.folder / "needle/backend_cpu/_native.so").write_text("built by someone else")
    assert [clone.setup(), clone.setup()] == [["build"], []]


def test_setup_takes_several_extras_and_refuses_an_unknown_one(clone):
    clone.add_python("my bin/python3", 11)
    assert clone.setup("csv", "plots") == []
    fails_in_one_line(clone.result, "no extra 'plots'")
    assert clone.setup("csv", "plot") == ["venv 11", "build", "extras"]
    assert clone.setup("csv,plot") == []


def test_setup_renews_the_environment_of_a_clone_that_has_moved(tmp_path):
    clone = Clone(tmp_path / "before")
    clone.add_python("my bin/python3", 11)
    clone.setup()
    (clone.folder / ".venv/bin/tool").write_text(f"#!{clone.folder}/.venv/bin/python\nrun()\n")
    clone.folder = clone.folder.rename(tmp_path / "after")
    clone.bin = clone.folder / "my bin"
    assert [clone.setup(), clone.setup()] == [["venv 11", "build"], []]
    tool = (clone.folder / ".venv/bin/tool").read_text()
    assert tool == f"#!{clone.folder}/.venv/bin/python\nrun()\n"


def test_setup_tries_again_after_a_failed_build(clone):
    clone.add_python("my bin/python3", 11)
    (clone.folder / "broken").touch()
    assert clone.setup() == ["venv 11", "build"] and clone.result.returncode != 0
    assert "pip's log" in clone.result.stderr.splitlines()
    (clone.folder / "broken").unlink()
    assert clone.setup() == ["build"] and clone.result.returncode == 0
