"""Builds needle: its C++ extension through CMake, and its apps."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

FAILURE = """needle's C++ extension did not build. It needs a C++20 compiler: CXX names the one to
use, and NEEDLE_ZIG=1 fetches one. To do without it, and run on the slower numpy backend, install
again with NEEDLE_NO_EXTENSION=1 in the environment."""
ZIGLANG = "ziglang>=0.17.1,<0.18"
BACKEND = Path("needle", "backend_cpu")
MODULES = "_native*" + sysconfig.get_config_var("EXT_SUFFIX")
toolchain = runpy.run_path(str(BACKEND / "toolchain.py"))


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def wants_extension() -> bool:
    if is_set("NEEDLE_NO_EXTENSION"):
        return False
    if missing := toolchain["missing"]():
        print(f"needle will run on numpy. Its faster C++ backend needs {missing}.", file=sys.stderr)
    return not missing


def zig_target() -> str | None:
    """What zig is to build for, or None if the system's compiler is to build."""
    wants_zig = is_set("NEEDLE_ZIG") or not toolchain["has_compiler"]()
    return toolchain["zig_target"]() if wants_zig else None


def zig_options() -> list[str]:
    if not (target := zig_target()):
        return []
    if not (package := find_spec("ziglang")):  # as under pip's --no-build-isolation
        raise CompileError(f"needle's C++ extension needs a compiler. Install {ZIGLANG}")
    zig = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    return ["--toolchain=zig.cmake", f"-DZIG={zig.as_posix()}", f"-DZIG_TARGET={target}"]


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        destination = Path(self.get_ext_fullpath(extension.name)).parent.resolve()
        options = [
            "-GNinja",
            f"-DPython_EXECUTABLE={Path(sys.executable).as_posix()}",
            f"-DNEEDLE_DESTINATION={destination.as_posix()}",
            *zig_options(),
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # zig would otherwise leave its cache in the user's home, or fail where there is none.
        cache = str(Path(self.build_temp, "zig-cache").resolve())
        env = {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache, **os.environ}
        try:
            for arguments in (
                ["-S", ".", "-B", self.build_temp, *options],
                ["--build", self.build_temp],
            ):
                subprocess.run(["cmake", *arguments], env=env, check=True)
        except subprocess.CalledProcessError as error:
            raise CompileError(FAILURE) from error

    def copy_extensions_to_source(self) -> None:
        """For an editable install. setuptools knows of _native, but not of its loops' modules."""
        for module in (self.build_lib / BACKEND).glob(MODULES):
            self.copy_file(str(module), str(BACKEND / module.name))


class BuildWithApps(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:  # An editable install finds apps/ through needle/apps.
            apps = Path(self.build_lib, "needle", "apps")
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree("apps", apps, ignore=ignore, dirs_exist_ok=True)
        elif not self.distribution.ext_modules:  # It would import an earlier build's extension.
            for module in BACKEND.glob(MODULES):
                module.unlink()


extensions, build_requirements = [], []
if wants_extension():
    extensions = [Extension("needle.backend_cpu._native", sources=[])]
    build_requirements = ["cmake>=3.21", "ninja", "pybind11>=3.0.2", "numpy>=2.2.5"]
    if zig_target():
        build_requirements.append(ZIGLANG)

# In its usual build/, setuptools would keep deleted modules and put them in the next wheel.
with TemporaryDirectory() as build_folder:
    setup(
        packages=find_packages(include=["needle", "needle.*"]),
        # Makes an editable install a plain path, not an import hook, so type checkers follow it.
        package_dir={"": "."},
        package_data={"needle": ["py.typed"], "needle.data": ["mnist/*"]},
        include_package_data=False,
        ext_modules=extensions,
        setup_requires=build_requirements,
        cmdclass={"build_ext": BuildWithCMake, "build_py": BuildWithApps},
        options={"build": {"build_base": build_folder}},
    )
