"""needle without its extension, the commands in its hints, and `setup.py`."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pytest

from needle import backend_cpu
from needle.utils.installation import pip_install, require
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
    packages = str(Path(np.__file__).parents[1])
    prelude = f"import sys; sys.path.append({packages!r}); import numpy; sys.path.pop()\n"
    path = f"{tmp_path / 'source'}{os.pathsep}{tmp_path / 'installed'}"
    return lambda program, backend="": python(
        "-SPc", prelude + program, PYTHONPATH=path, NEEDLE_BACKEND=backend
    )


def test_without_the_extension_needle_trains_on_numpy_and_says_so_once(unbuilt):
    result = unbuilt(TRAINING)
    assert result.returncode == 0, result.stderr
    assert result.stdout == python("-c", TRAINING, NEEDLE_BACKEND="cpu_numpy").stdout
    assert result.stderr.count("Warning") == 1
    assert pip_install("-e", ".") in result.stderr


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


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac refuses a library that was edited")
@pytest.mark.parametrize("loops", ["missing", "stale"])
def test_loops_that_are_missing_or_from_another_build_are_an_error(unbuilt, tmp_path, loops):
    folder = tmp_path / "source/needle/backend_cpu"
    shutil.copy(backend_cpu.native.__file__, folder)
    name = backend_cpu.instruction_set
    if loops == "stale":
        module = Path(sys.modules[f"needle.backend_cpu._native_{name}"].__file__)
        label = f"{name} [0-9a-f]{{40}}".encode()
        stale = re.sub(label, f"{name} {'0' * 40}".encode(), module.read_bytes())
        (folder / module.name).write_bytes(stale)
    result = unbuilt("import needle")
    fails_in_one_line(result, f"cannot load its {name} loops")
    assert ("another build" in result.stderr) == (loops == "stale")


def test_source_that_hides_an_installed_needle_is_named(unbuilt, tmp_path):
    shutil.copy(backend_cpu.native.__file__, copy_of_needle(tmp_path / "installed"))
    error = unbuilt("import needle").stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: needle was imported from the source in {tmp_path}")
    assert f"hides the needle installed in {tmp_path / 'installed'}" in error


def test_a_missing_extra_gives_a_command_for_this_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    monkeypatch.setattr(sys, "executable", "/my files/python")
    quoted = '"/my files/python"' if sys.platform == "win32" else "'/my files/python'"
    with pytest.raises(ImportError, match=f"run: {quoted} -m pip install pillow$"):
        require("PIL.Image", "images")


@pytest.fixture
def project(tmp_path):
    """A copy of what setup.py needs, with a stand-in for the extension of an earlier build."""
    (extension := copy_of_needle(tmp_path)).touch()
    extension.with_name(f"_native_baseline{EXTENSION_SUFFIXES[0]}").touch()
    shutil.copytree(ROOT / "apps", tmp_path / "apps")
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "needle/data/mnist/images.gz").touch()
    (tmp_path / "bin").mkdir()
    return tmp_path


def backend(project, call, prelude="", **environment):
    """Call a hook of the build backend, as pip does, with only the project's bin/ on the PATH."""
    program = f"{prelude}\nfrom setuptools import build_meta; print(build_meta.{call})"
    env = {"PATH": str(project / "bin"), "SYSTEMROOT": os.getenv("SYSTEMROOT", "")} | environment
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)


def built(project, hook, **environment):
    result = backend(project, f"{hook}('dist')", **environment)
    assert result.returncode == 0, result.stderr
    return project / "dist" / result.stdout.split()[-1]


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="finds compilers by the PATH")
NO_HEADERS = "import sysconfig; sysconfig.get_path = lambda *_, **__: 'nowhere'"
NO_ZIGLANG = "import platform; platform.machine = lambda: 'loongarch64'"


@linux_only
@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, True), ({"CXX": "c++"}, False), ({"CXX": "c++", "NEEDLE_ZIG": "1"}, True)],
)
def test_zig_is_fetched_if_there_is_no_compiler_or_it_is_asked_for(project, environment, expected):
    requirements = backend(project, "get_requires_for_build_wheel()", **environment).stdout
    assert "'ninja'" in requirements and ("'ziglang" in requirements) == expected


@linux_only
@pytest.mark.parametrize(
    ("system", "advice"), [(NO_HEADERS, "python3-dev"), (NO_ZIGLANG, "a C++20 compiler")]
)
def test_what_a_build_lacks_is_named_at_install_and_at_import(project, unbuilt, system, advice):
    result = backend(project, "get_requires_for_build_wheel()", system)
    assert result.stdout.split()[-1] == "[]" and advice in result.stderr
    result = unbuilt(f"import os; os.environ.update(PATH='', CXX=''); {system}; import needle")
    assert result.returncode == 0 and advice in result.stderr


def test_without_the_extension_a_wheel_is_pure_python_and_has_the_apps_and_mnist(project):
    wheel = built(project, "build_wheel", NEEDLE_NO_EXTENSION="1")
    assert wheel.name.endswith("-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    apps = {f"needle/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "apps").rglob("*.py")}
    assert apps | {"needle/py.typed", "needle/data/mnist/images.gz"} <= names
    assert [name for name in names if name.endswith((".so", ".pyd", ".cpp", ".pyc"))] == []


def test_an_editable_install_is_a_plain_path_and_can_leave_the_extension_out(project):
    wheel = zipfile.ZipFile(built(project, "build_editable", CXX="c++", NEEDLE_NO_EXTENSION="1"))
    paths = [wheel.read(name).decode().strip() for name in wheel.namelist() if ".pth" in name]
    assert paths == [str(project)] and list(project.rglob(f"_native*{EXTENSION_SUFFIXES[0]}")) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs `false`")
@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_a_failed_build_is_an_error_that_names_the_way_round_it(project, hook):
    (project / "bin/cmake").symlink_to(shutil.which("false"))
    result = backend(project, f"{hook}('dist')", CXX="c++")
    assert result.returncode != 0 and "NEEDLE_NO_EXTENSION=1" in result.stderr
