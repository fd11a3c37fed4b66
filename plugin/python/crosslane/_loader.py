"""Finds libcrosslane.so and loads it into torch."""

from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parent
_LIB = _PACKAGE / "lib"

library_path: str = str(_LIB / "libcrosslane.so")
"""The library, for `torch.ops.load_library` or `dlopen`."""

cmake_prefix_path: str = str(_LIB / "cmake")
"""The entry of CMAKE_PREFIX_PATH that makes `find_package(crosslane)` work."""


def load() -> None:
    """Registers crosslane's ops and classes with torch, or raises ImportError that says why not."""
    version_file = _LIB / "crosslane-torch-version.txt"
    for path in (Path(library_path), version_file):
        if not path.is_file():
            raise ImportError(f"crosslane: {path} is missing. Build it with:\n{_rebuild_command()}")

    # Checked first, because a library built for another torch may load and then corrupt memory.
    built_for = version_file.read_text().strip()
    running = str(torch.__version__)
    if built_for != running:
        raise ImportError(
            f"crosslane was built for torch {built_for}, but this is torch {running}. "
            f"Rebuild it with:\n{_rebuild_command()}"
        )

    try:
        torch.ops.load_library(library_path)
    except OSError as error:
        raise ImportError(
            f"crosslane: could not load {library_path}: {error.__cause__ or error}\n"
            "Likely causes:\n"
            f"  - it was built for another build of torch {running} (pip or conda, CPU or CUDA)\n"
            "  - it was built with a newer compiler than this process's libstdc++ supports\n"
            "  - it was built for another kind of machine, or the file is damaged\n"
            f"Rebuild it here with:\n{_rebuild_command()}"
        ) from error


def _rebuild_command() -> str:
    if _PACKAGE.parts[-3:-1] == ("plugin", "python"):
        return f"    {_PACKAGE.parents[2] / 'dev'} build"
    # Without --no-cache-dir, pip would reinstall the wheel that it built for the old torch.
    return (
        "    pip install --force-reinstall --no-deps --no-cache-dir "
        "<crosslane's folder, source archive or git URL>"
    )
