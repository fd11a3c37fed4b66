"""The command line of ./dev."""

import argparse
import sys
from collections.abc import Callable

from tools import workspace
from tools.shell import DevError


def build(arguments: list[str]) -> None:
    """Build the library and install it into the Python package in this tree."""
    parser = argparse.ArgumentParser(prog="./dev build", description=build.__doc__)
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="target",
        help="also build crosslane_tests, crosslane_sim, a C++ program by its name, or everything",
    )
    targets = parser.parse_args(arguments).targets
    workspace.local().build(*targets)


_COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "build": build,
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
