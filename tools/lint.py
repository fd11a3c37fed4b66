"""./dev lint: which files each linter sees."""

from collections.abc import Callable
from pathlib import Path

from tools import tidy
from tools.shell import ROOT, DevError, run, run_all
from tools.workspace import INSTALLED_FOLDERS, SOURCE_PACKAGE, Workspace

_CODE = ("benchmarks", "dev", "examples", "ops", "plugin", "tests", "tools")
_CPP_SUFFIXES = (".cpp", ".h", ".cu", ".cuh")


def run_linters(space: Workspace, paths: list[Path], *, fix: bool) -> None:
    for path in paths:
        if not path.exists() or not path.resolve().is_relative_to(ROOT):
            raise DevError(f"{path} is not a file or folder in {ROOT}")
    everything = _source_files()
    wanted = [path.resolve() for path in paths] or [ROOT]
    files = [file for file in everything if any(map(file.is_relative_to, wanted))]
    cpp = [file for file in files if file.suffix in _CPP_SUFFIXES]
    python = [file for file in files if file.suffix == ".py" or file == ROOT / "dev"]
    # A header is checked in the files that include it, and by itself only when it is named.
    to_tidy = [f for f in cpp if f.suffix == ".cpp" or (f.suffix == ".h" and f in wanted)]
    headers = [file for file in everything if file.suffix == ".h"]

    def tool(*command: str | Path) -> Callable[[], None]:
        return lambda: run(*command, env=space.env)

    steps = {}
    if cpp:
        mode = ["-i"] if fix else ["--dry-run", "--Werror"]
        steps["clang-format"] = tool("clang-format", *mode, *cpp)
    if python:
        if fix:
            steps["ruff fixes"] = tool("ruff", "check", "--fix-only", *python)
        steps["ruff format"] = tool("ruff", "format", *([] if fix else ["--diff"]), *python)
        steps["ruff check"] = tool("ruff", "check", *python)
    if any(file.is_relative_to(SOURCE_PACKAGE) for file in python):
        steps["mypy"] = tool("mypy")
    if to_tidy:
        steps["clang-tidy"] = lambda: tidy.check(space, to_tidy, headers)
    run_all(steps)


def _source_files() -> list[Path]:
    installed = [SOURCE_PACKAGE / folder for folder in INSTALLED_FOLDERS]
    candidates = (path for name in _CODE for path in (ROOT / name, *(ROOT / name).rglob("*")))
    return sorted(
        path
        for path in candidates
        if path.is_file() and not any(map(path.is_relative_to, installed))
    )
