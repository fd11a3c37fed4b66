"""Saying where in the user's code a warning or an exception arose."""

import inspect
import warnings


def warn(message: str) -> None:
    """Warn from the first frame that is neither ours nor torch's."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("crosslane", "torch"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def add_note(error: BaseException, note: str) -> None:
    """Do what BaseException.add_note does, which Python 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined,unused-ignore]
