"""Pointing at the user's code."""

import linecache
import os
import sys
from collections.abc import Iterable
from types import FrameType

import torch

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, os.path.dirname(os.path.dirname(__file__)))
)
_STANDARD = os.path.dirname(os.__file__)

BY_HAND = "write the model as an nn.Sequential and give a balance"

Line = tuple[str, int] | None


def first_user_line(frames: Iterable[tuple[FrameType, int]]) -> Line:
    """The first of the frames that is neither PyTorch's, ours nor Python's own."""
    for frame, number in frames:
        path = frame.f_code.co_filename
        is_standard = path.startswith(_STANDARD) and "-packages" not in path
        if not path.startswith((*_LIBRARIES, "<eval", "<frozen")) and not is_standard:
            return path, number
    return None


def current_line() -> Line:
    """The line of the user's that is running."""

    def frames() -> Iterable[tuple[FrameType, int]]:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            yield frame, frame.f_lineno
            frame = frame.f_back

    return first_user_line(frames())


def show(line: Line) -> str:
    """The line as a traceback shows it, on lines of its own."""
    if line is None:
        return "\n"
    return f'\n  File "{line[0]}", line {line[1]}\n    {linecache.getline(*line).strip()}\n'
