"""Builds needle: its C++ extension through CMake, if there is a compiler, and its apps."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

FAILURE = """needle's C++ extension did not build. It needs a C++20 compiler, and Python's headers,
which on Debian and Ubuntu are in python3-dev. To do without it, and run on the slower numpy
backend, install again with NEEDLE_NO_EXTENSION=1 in the environment."""


def has_compiler() -> bool:
    """Look for a compiler, but do not try it: one that is there and fails must be an error."""
    if os.environ.get("CXX"):
        return True
    if sys.platform == "darwin":  # where c++ is a stub until the developer tools are installed
        return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode == 0
    return any(shutil.which(name) for name in ("c++", "g++", "clang++"))


def wants_extension() -> bool:
    if os.environ.get("NEEDLE_NO_EXTENSION", "") not in ("", "0"):
        return False
    return sys.platform != "win32" and has_compiler()  # The C++ needs POSIX and GCC's vectors.


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        destination = Path(self.get_ext_fullpath(extension.name)).parent.resolve()
        options = [
            "-GNinja",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DNEEDLE_DESTINATION={destination}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        try:
            subprocess.run(["cmake", "-S", ".", "-B", self.build_temp, *options], check=True)
            subprocess.run(["cmake", "--build", self.build_temp], check=True)
        except subprocess.CalledProcessError as error:
            raise CompileError(FAILURE) from error


class BuildWithApps(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:  # An editable install finds apps/ through needle/apps.
            apps = Path(self.build_lib, "needle", "apps")
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree("apps", apps, ignore=ignore, dirs_exist_ok=True)
        elif not self.distribution.ext_modules:  # It would import an earlier build's extension.
            suffix = sysconfig.get_config_var("EXT_SUFFIX")
            Path(f"needle/backend_cpu/_native{suffix}").unlink(missing_ok=True)


extensions, build_requirements = [], []
if wants_extension():
    extensions = [Extension("needle.backend_cpu._native", sources=[])]
    build_requirements = ["cmake>=3.21", "ninja", "pybind11>=3.0.2", "numpy>=2.2.5"]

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
