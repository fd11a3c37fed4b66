"""The command line of ./dev."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from tools import gpu, lint, testing, workspace
from tools.shell import ROOT, DevError


def _build(arguments: list[str]) -> None:
    """Build the library and install it into the Python package in this tree."""
    parser = argparse.ArgumentParser(prog="./dev build", description=_build.__doc__)
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="target",
        help="also build crosslane_tests, crosslane_sim, a C++ program by its name, or everything",
    )
    targets = parser.parse_args(arguments).targets
    workspace.local().build(*targets)


def _test(arguments: list[str]) -> None:
    """Build everything and run the tests. Arguments go to pytest, and leave GoogleTest out."""
    parser = argparse.ArgumentParser(
        prog="./dev test",
        usage="%(prog)s [pytest arguments]",
        description=_test.__doc__,
        allow_abbrev=False,
    )
    _, pytest_arguments = parser.parse_known_args(arguments)
    testing.run_suites(workspace.local("models"), pytest_arguments)


def _lint(arguments: list[str]) -> None:
    """Run clang-format, ruff, mypy and clang-tidy."""
    parser = argparse.ArgumentParser(prog="./dev lint", description=_lint.__doc__)
    parser.add_argument("--fix", action="store_true", help="format, and apply ruff's safe fixes")
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: all)")
    options = parser.parse_args(arguments)
    lint.run_linters(workspace.local("lint"), options.paths, fix=options.fix)


def _demo(arguments: list[str]) -> None:
    """Train a small U-Net to denoise photographs: [--images DIR]."""
    space = workspace.local()
    space.build()
    # Run from the caller's folder, where a relative --images means what they typed.
    space.run_python(ROOT / "examples" / "denoise.py", *arguments, cwd=Path.cwd())


def _bench(arguments: list[str]) -> None:
    """Measure crosslane against its peers: [name ...]."""
    space = workspace.local("peers", "models")
    space.build()
    space.run_python("-m", "benchmarks", *arguments)


def _gpu(arguments: list[str]) -> None:
    """Build, test and measure with the Python and torch already installed, with no network."""
    parser = argparse.ArgumentParser(prog="./dev gpu", description=_gpu.__doc__, allow_abbrev=False)
    parser.add_argument("step", nargs="?", choices=gpu.STEPS, help="one step (default: all)")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="targets, pytest arguments or benchmark names"
    )
    options = parser.parse_args(arguments)
    gpu.run_steps([options.step] if options.step else list(gpu.STEPS), options.arguments)


_COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "demo": _demo,
    "test": _test,
    "bench": _bench,
    "lint": _lint,
    "build": _build,
    "gpu": _gpu,
}


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in _COMMANDS:
        print("usage: ./dev COMMAND [--help]\n")
        for name, command in _COMMANDS.items():
            print(f"  {name:6} {command.__doc__}")
        return 0 if arguments in (["-h"], ["--help"]) else 2
    try:
        _COMMANDS[arguments[0]](arguments[1:])
    except DevError as error:
        print(f"dev: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
