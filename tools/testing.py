"""./dev test: the suites, each in a process of its own."""

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.shell import ROOT, DevError, run, run_all
from tools.workspace import Workspace

# They cannot share a process: once loaded, the simulated device is torch's only accelerator.
_PYTEST_SUITES = (ROOT / "tests" / "python", ROOT / "tests" / "sim")
_NO_TESTS_COLLECTED = 5


def run_suites(space: Workspace, arguments: list[str]) -> None:
    """Runs every suite; with pytest arguments, only the Python tests that they select."""
    paths = [
        argument for argument in arguments if any(_within(s, [argument]) for s in _PYTEST_SUITES)
    ]
    options = [argument for argument in arguments if argument not in paths]
    space.build("everything")

    steps: dict[str, Callable[[], None]] = {}
    if not arguments:
        steps["GoogleTest"] = partial(
            run, space.build_dir / "tests" / "crosslane_tests", "--gtest_brief=1", env=space.env
        )
    had_tests: list[bool] = []

    def run_pytest(selection: list[str]) -> None:
        command = [space.python, "-m", "pytest", *selection, *options]
        status = subprocess.run(command, env=space.env, check=False).returncode
        had_tests.append(status != _NO_TESTS_COLLECTED)
        # An option such as -k may well match nothing in one of the suites.
        if status != 0 and not (options and status == _NO_TESTS_COLLECTED):
            raise DevError(f"pytest failed with status {status}")

    for suite in _PYTEST_SUITES:
        selection = _within(suite, paths or [str(suite)])
        if selection and suite.is_dir():
            steps[f"pytest {suite.relative_to(ROOT)}"] = partial(run_pytest, selection)
    run_all(steps)
    if not any(had_tests):
        raise DevError("no test was selected")


def _within(suite: Path, arguments: list[str]) -> list[str]:
    """The parts of a suite that these arguments name, as paths or node ids."""
    selection = []
    for argument in arguments:
        path = Path(argument.partition("::")[0]).resolve()
        if path.is_relative_to(suite) and path.exists():
            selection.append(argument)
        elif argument and suite.is_relative_to(path):
            selection.append(str(suite))
    return selection
