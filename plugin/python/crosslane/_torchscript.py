"""Letting a Python class of ours be an argument of a scripted function.

TorchScript has no public way to do this, so all that is private to it stays in this file.
"""

from typing import Any

from torch.jit import _state


class ScriptArgument:
    """An object whose `_c` is what a scripted function gets in its place."""

    _c: Any

    @property
    def capsule(self) -> Any:
        """The one attribute of a C++ class, which TorchScript reads to convert an argument."""
        return self._c.capsule


def script_as(python_class: type, example: Any) -> None:
    """Make `python_class`, as an annotation, mean the C++ class of which `example` is one."""
    _state._add_script_class(python_class, example._type())
