"""Running commands, and the few things that every ./dev command shares."""

import fcntl
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"


class DevError(Exception):
    """A failure that is shown as a message, with no traceback."""


def run(
    *command: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path = ROOT,
    quiet: bool = False,
) -> None:
    """Runs a command and raises if it fails. A quiet one shows its output only then."""
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=cwd, env=env, capture_output=quiet, text=True, check=False)
    if result.returncode != 0:
        output = f"\n{result.stdout}{result.stderr}" if quiet else ""
        shown = shlex.join(words[:8]) + (" ..." if len(words) > 8 else "")
        raise DevError(f"{shown} failed with status {result.returncode}{output}")


def announce(step: str) -> None:
    print(f"== {step}", flush=True)


def run_all(steps: Mapping[str, Callable[[], None]]) -> None:
    """Runs every step even if one fails, so that one run shows all that is wrong."""
    failed = []
    for name, step in steps.items():
        announce(name)
        try:
            step()
        except DevError as error:
            print(error, flush=True)
            failed.append(name)
    if failed:
        raise DevError(f"failed: {', '.join(failed)}")


def job_count() -> int:
    """How many compilers to run at once. Each takes over 1 GiB, so no more than there are cores."""
    return int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other ./dev processes out of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            announce("waiting for another ./dev to finish")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text() == text
