"""Noticing and undoing what a capture does to the Python state of a model and its hooks."""

import functools
import inspect
from collections import OrderedDict, defaultdict, deque
from typing import Any

from torch import nn

_CONTAINERS = (list, dict, set, OrderedDict, defaultdict, deque)
_PLAIN = (bool, int, float, str)


def same(one: Any, other: Any) -> bool:
    """Whether a value is unchanged, without comparing tensors."""
    return one is other or (type(one) is type(other) and type(one) in _PLAIN and one == other)


class Snapshot:
    """Each module's attributes, one container deep, and the containers that its hooks can see."""

    def __init__(self, model: nn.Module) -> None:
        self._saved: dict[int, tuple[Any, Any, nn.Module | None]] = {}
        self._cells: list[tuple[Any, Any]] = []
        for module in model.modules():
            self._save_attributes(module, module)
        for module in model.modules():
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                self._save_reach(hook)

    def changed_modules(self) -> list[nn.Module]:
        """The modules whose attributes differ by now."""
        return [
            owner
            for live, saved, owner in self._saved.values()
            if owner is not None and _differs(live, saved)
        ]

    def restore(self) -> None:
        """Put everything back, in the same containers."""
        for live, saved, _ in self._saved.values():
            if _differs(live, saved):
                live.clear()
                (live.extend if isinstance(live, (list, deque)) else live.update)(saved)
        for cell, value in self._cells:
            cell.cell_contents = value

    def _save(self, value: Any, owner: nn.Module | None) -> None:
        # A subclass may refuse to be cleared, as a frozen configuration does.
        if type(value) in _CONTAINERS and id(value) not in self._saved:
            self._saved[id(value)] = value, value.copy(), owner

    def _save_attributes(self, holder: Any, owner: nn.Module | None) -> None:
        attributes = getattr(holder, "__dict__", {})
        for value in (attributes, *attributes.values()):
            self._save(value, owner)

    def _save_reach(self, hook: Any) -> None:
        reached = [getattr(hook, "__self__", hook)]
        if isinstance(hook, functools.partial):
            reached += [*hook.args, *hook.keywords.values()]
            self._save_reach(hook.func)
        elif inspect.isfunction(hook):
            reached += [hook.__globals__.get(name) for name in hook.__code__.co_names]
            reached += hook.__defaults__ or ()
            for cell in hook.__closure__ or ():
                try:
                    self._cells.append((cell, cell.cell_contents))
                except ValueError:
                    continue
                reached.append(cell.cell_contents)
        for value in reached:
            self._save(value, None)
            if not inspect.ismodule(value) and not inspect.isclass(value):
                self._save_attributes(value, None)


def _differs(live: Any, saved: Any) -> bool:
    if len(live) != len(saved):
        return True
    if isinstance(live, dict):
        return any(key not in live or not same(live[key], value) for key, value in saved.items())
    return live != saved if isinstance(live, set) else not all(map(same, live, saved))
