"""Checks for what ./dev cannot install itself."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys

from tools.shell import DevError

_COMPILER_ADVICE = (
    "Install g++ 11 or later (apt install g++, or dnf install gcc-c++), or name another in CXX."
)


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def require_compiler() -> None:
    command = compiler()
    if not shutil.which(command[0]):
        raise DevError(f"there is no C++ compiler called {command[0]}. {_COMPILER_ADVICE}")
    probe = subprocess.run(
        [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"],
        input=b"#include <concepts>\nstatic_assert(std::integral<int>);\n",
        capture_output=True,
        check=False,
    )
    if probe.returncode != 0:
        raise DevError(f"{command[0]} cannot compile C++20. {_COMPILER_ADVICE}")


def require_venv_module() -> None:
    # Debian ships venv with Python but keeps ensurepip, which it needs, in another package.
    if not all(importlib.util.find_spec(name) for name in ("venv", "ensurepip")):
        package = f"python3.{sys.version_info.minor}-venv"
        raise DevError(f"this Python cannot make environments. Install it: apt install {package}")
