"""What the extension can be built with here. setup.py runs this file, so it imports no package."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def has_compiler() -> bool:
    """Look for a compiler, but do not try it: one that is there and fails must be an error."""
    if sys.platform == "win32":  # MSVC lacks GCC's vector types, and GCC misaligns them there.
        return False
    if os.environ.get("CXX"):
        return True
    if sys.platform == "darwin":  # where c++ is a stub until the developer tools are installed
        return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode == 0
    return any(shutil.which(name) for name in ("c++", "g++", "clang++"))


def zig_target() -> str | None:
    """zig's name for this system, if ziglang has a wheel for it and can build needle there."""
    if sys.platform == "win32":
        has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
        return "x86_64-windows-gnu" if sysconfig.get_platform() == "win-amd64" and has_gil else None
    cpu = platform.machine().replace("arm64", "aarch64")
    if cpu not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        return None
    if sys.platform == "darwin":
        version = [int(part) for part in platform.mac_ver()[0].split(".")]
        return f"{cpu}-macos.13.3" if version >= [13, 3] else None
    return "native" if sys.platform == "linux" else None


def missing() -> str | None:
    """What must be installed before the extension can be built, if anything."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev on Debian and Ubuntu, python3-devel on Fedora)"
    if has_compiler() or zig_target():
        return None
    return "the standard x86-64 build of Python" if sys.platform == "win32" else "a C++20 compiler"
