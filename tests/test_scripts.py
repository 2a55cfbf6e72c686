"""`scripts/setup`, `scripts/train` and `scripts/test`."""

import runpy
import shlex
import shutil
import subprocess
import sys
import venv

import pytest

from tests.helpers import ROOT, fails_in_one_line

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake Python is a shell script")

# Stands for a Python, so that nothing is really installed. It notes each call of venv, and of pip,
# which either builds needle or adds extras to it. As an app or pytest it prints how it was called.
FAKE_PYTHON = """#!/bin/sh
case "$*" in
*launch.py*) exec {real} -S "$@" ;;
*version_info*) test {minor} -ge 11 ;;
*sysconfig*) echo "$PWD/include" ;;
*setup_scripts*) echo activate >>calls ;;
"-m venv"*) mkdir -p .venv/bin; cp "$0" .venv/bin/python; echo venv {minor} >>calls ;;
"-m pip"*--editable*) echo build >>calls; echo "pip's log"; test ! -e broken ;;
"-m pip"*) echo extras >>calls ;;
"-c import needle") test ! -e unbuilt ;;
*mnist_mlp.py* | "-m pytest"*) printf '%s\\n' "$PWD" "$@"; exit 7 ;;
esac
"""


class Clone:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "my bin"
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        for name in "setup.py", "pyproject.toml", "CMakeLists.txt":
            shutil.copy(ROOT / name, folder)
        (folder / "needle/backend_cpu").mkdir(parents=True)
        (folder / "needle/backend_cpu/view.h").write_text("// a header")
        self.bin.mkdir()
        for tool in "cp", "dirname", "mkdir":
            (self.bin / tool).symlink_to(shutil.which(tool))

    def add_python(self, name, minor):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FAKE_PYTHON.format(real=shlex.quote(sys.executable), minor=minor))
        path.chmod(0o755)

    def run(self, script, *arguments, **environment):
        """Run a script from outside the clone's root, and return the calls that it made."""
        (self.folder / "calls").write_text("")
        command, env = [f"../scripts/{script}", *arguments], {"PATH": self.bin} | environment
        self.result = subprocess.run(command, cwd=self.bin, env=env, capture_output=True, text=True)
        return (self.folder / "calls").read_text().splitlines()

    def setup(self, *extras, **environment):
        return self.run("setup", *extras, **environment)


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path / "my clone")


def test_setup_says_so_if_there_is_no_python(clone):
    assert clone.setup() == []
    fails_in_one_line(clone.result, "Python 3.11 or later")


def test_setup_passes_over_a_stub_and_an_old_python_earlier_on_the_path(clone):
    (clone.bin / "python3").symlink_to(shutil.which("false"))
    clone.add_python("my bin/python", 9)
    clone.add_python("later/python3", 13)
    assert clone.setup(PATH=f"{clone.bin}:{clone.folder / 'later'}") == ["venv 13", "build"]


def test_setup_takes_the_python_that_is_named_and_then_needs_only_its_own(clone):
    clone.add_python("elsewhere/python", 13)
    assert clone.setup(PYTHON="../elsewhere/python") == ["venv 13", "build"]
    assert clone.setup("csv") == ["extras"]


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

    (clone.folder / "include").mkdir()
    for name in "include/Python.h", "needle/backend_cpu/_native_avx2.so":
        (clone.folder / name).write_text("put here by someone else")
        assert [clone.setup(), clone.setup()] == [["build"], []]


def test_setup_takes_several_extras_and_refuses_an_unknown_one(clone):
    clone.add_python("my bin/python3", 11)
    assert clone.setup("csv", "plots") == []
    fails_in_one_line(clone.result, "no extra 'plots'")
    assert clone.setup("csv", "plot") == ["venv 11", "build", "extras"]
    assert clone.setup("csv,plot") == []


@pytest.mark.parametrize("header", ["#!{}\n", "#!/bin/sh\n'''exec' \"{}\" \"$0\"\n"])
def test_setup_renews_the_environment_of_a_clone_that_has_moved(tmp_path, header):
    clone = Clone(tmp_path / "before")
    clone.add_python("my bin/python3", 11)
    clone.setup()
    (clone.folder / ".venv/bin/tool").write_text(header.format(clone.folder / ".venv/bin/python"))
    clone.folder = clone.folder.rename(tmp_path / "after")
    clone.bin = clone.folder / "my bin"
    assert [clone.setup(), clone.setup()] == [["activate", "build"], []]
    tool = (clone.folder / ".venv/bin/tool").read_text()
    assert tool == header.format(clone.folder / ".venv/bin/python")


def test_activate_names_the_new_place_of_a_real_environment(tmp_path):
    venv.create(tmp_path / "before/.venv", symlinks=True)
    after = (tmp_path / "before").rename(tmp_path / "the place after")
    (after / "scripts").mkdir()
    launch = runpy.run_path(shutil.copy(ROOT / "scripts/launch.py", after / "scripts"))
    launch["follow_move"](str(tmp_path / "before"))
    command = ["sh", "-c", ". .venv/bin/activate && command -v python"]
    assert subprocess.check_output(command, cwd=after, text=True) == f"{after}/.venv/bin/python\n"


def test_setup_tries_again_after_a_failed_build(clone):
    clone.add_python("my bin/python3", 11)
    (clone.folder / "broken").touch()
    assert clone.setup() == ["venv 11", "build"] and clone.result.returncode != 0
    assert "pip's log" in clone.result.stderr.splitlines()
    (clone.folder / "broken").unlink()
    assert clone.setup() == ["build"] and clone.result.returncode == 0


def test_train_passes_on_its_folder_its_arguments_and_the_exit_code(clone):
    clone.add_python("my bin/python3", 11)
    assert clone.run("train", "--save", "my model") == ["venv 11", "build"]
    expected = [str(clone.bin), str(clone.folder / "apps/mnist_mlp.py"), "--save", "my model"]
    assert (clone.result.stdout.splitlines(), clone.result.returncode) == (expected, 7)


def test_test_runs_pytest_in_the_root_and_only_with_the_extension(clone):
    clone.add_python("my bin/python3", 11)
    assert clone.run("test", "-m", "") == ["venv 11", "build", "extras"]
    lines = clone.result.stdout.splitlines()
    assert (lines[0], lines[-2:], clone.result.returncode) == (str(clone.folder), ["-m", ""], 7)
    (clone.folder / "unbuilt").touch()
    assert clone.run("test") == [] and (clone.result.stdout, clone.result.returncode) == ("", 1)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_checkout_with_autocrlf_changes_no_script_or_fixture(tmp_path):
    for name in "scripts", "tests/fixtures":
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / ".gitattributes", tmp_path)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    for command in "init", "add .", "checkout-index --all --prefix=checkout/":
        git = ["git", "-c", "core.autocrlf=true", *command.split()]
        subprocess.run(git, cwd=tmp_path, check=True, capture_output=True)
    for file in files:
        assert (tmp_path / "checkout" / file).read_bytes() == (ROOT / file).read_bytes(), file
