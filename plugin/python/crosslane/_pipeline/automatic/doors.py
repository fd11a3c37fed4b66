"""Being told when a module is called, with no hook that the model, a copy or Dynamo would see.

A door takes the slot in which `Module.compile` puts its function. It hands the call to the keeper
of this thread, or else to the pipeline that owns the module.
"""

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from crosslane._lane import Lane
from crosslane._native import classes
from crosslane._pipeline.compiling import Clearance, call_block, eager_cond, patches_for_graphs
from crosslane._pipeline.patches import patched, stock

_SLOT = "_compiled_call_impl"
_enter = classes._Walk.enter
_lock = threading.RLock()


class _Current(threading.local):
    keeper: "Keeper | None" = None


current = _Current()


def arguments_in(value: Any) -> list[Tensor]:
    """The tensors that may be moved. A list or dict must stay the one that the caller holds."""
    if type(value) is tuple:
        return [tensor for item in value for tensor in arguments_in(item)]
    return [value] if type(value) is Tensor else []


def _with_arguments(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) is tuple:
        return tuple([_with_arguments(item, tensors) for item in value])
    return next(tensors) if type(value) is Tensor else value


def enter_with(stage: int, tensors: list[Tensor]) -> list[Tensor]:
    """Go on to a stage, and return the tensors as they are on its device."""
    return _enter(stage, tensors)


def enter(stage: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same for a call's arguments."""
    given = args, tuple(kwargs.values())
    tensors = arguments_in(given)
    moved = _enter(stage, tensors)
    if all(new is old for new, old in zip(moved, tensors, strict=True)):
        return args, kwargs
    args, values = _with_arguments(given, iter(moved))
    return args, dict(zip(kwargs, values, strict=True))


class Keeper:
    """Takes each module that has a stage there. Modules are known by their ids."""

    def __init__(
        self, members: Container[int], stages: Mapping[int, int], lanes: Sequence[Lane]
    ) -> None:
        self.members = members
        self.stages = stages
        # Of the latest door, where one thread walks the model.
        self.stage = 0
        # Those that run as compiled code.
        self.blocks: Container[int] = ()
        self.clearance: Clearance | None = None
        devices = dict.fromkeys(lane.device for lane in lanes)
        self.on_each_device = [torch.empty(0, device=one) for one in devices if one.type != "cpu"]

    def call(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`inner` is the module's own call, hooks included."""
        if (stage := self.stages.get(id(module))) is not None:
            self.stage = stage
            args, kwargs = enter(stage, args, kwargs)
            if id(module) in self.blocks:
                return call_block(module, args, kwargs, self.clearance)
        return inner(*args, **kwargs)

    @contextmanager
    def at_doors(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Keep this thread's doors, with one at each of these modules at least."""
        with _lock:
            doors = [_door_of(module) for module in modules]
            for door in doors:
                door.users += 1
        outer, current.keeper = current.keeper, self
        try:
            with patched([*_PATCHES, *patches_for_graphs()]):
                yield
        finally:
            current.keeper = outer
            with _lock:
                for door in doors:
                    door.users -= 1
                    door.remove_if_idle()


def _get_device_states(*args: Any) -> Any:
    """A checkpoint notes the generators of its arguments' devices, and they are yet to move."""
    others = () if current.keeper is None else current.keeper.on_each_device
    return stock(torch.utils.checkpoint, "get_device_states")(*args, *others)


def _cond(*args: Any, **kwargs: Any) -> Any:
    """The op traces both branches on each call, which two lanes cannot do at once."""
    return (stock(torch, "cond") if current.keeper is None else eager_cond)(*args, **kwargs)


_PATCHES = [
    (torch.utils.checkpoint, "get_device_states", _get_device_states),
    (torch, "cond", _cond),
]


class _Door:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.compiled = vars(module).get(_SLOT)
        self.users = 0
        self.owner: Callable[[], Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        inner = self.compiled or module._call_impl
        if torch.compiler.is_dynamo_compiling():
            return inner(*args, **kwargs)
        keeper = current.keeper
        if keeper is not None and id(module) in keeper.members:
            return keeper.call(module, inner, args, kwargs)
        if self.owner is not None and (owner := self.owner()) is not None:
            return owner._call_from_outside(module, inner, args, kwargs)
        return inner(*args, **kwargs)

    def remove_if_idle(self) -> None:
        module = self.module()
        is_idle = not self.users and self.owner is None
        if is_idle and module is not None and vars(module).get(_SLOT) is self:
            del vars(module)[_SLOT]
            if self.compiled is not None:
                vars(module)[_SLOT] = self.compiled

    def __reduce__(self) -> Any:
        # An RNN, unlike other modules, keeps the slot in its state.
        return type(None), ()


def _door_of(module: nn.Module) -> _Door:
    door = vars(module).get(_SLOT)
    # A shallow copy of a module's attributes holds the other's door.
    if not isinstance(door, _Door) or door.module() is not module:
        if isinstance(door, _Door):
            del vars(module)[_SLOT]
        door = vars(module)[_SLOT] = _Door(module)
    return door


def own(modules: Iterable[nn.Module], owner: Any, *, unless_owned: bool = False) -> None:
    """Have calls that no keeper takes go to `owner._call_from_outside`, while it lives."""
    reference = weakref.ref(owner)
    with _lock:
        for module in modules:
            door = _door_of(module)
            if not (unless_owned and door.owner is not None and door.owner() is not None):
                door.owner = reference


def disown(modules: Iterable[nn.Module]) -> None:
    """Undo `own`."""
    with _lock:
        for module in modules:
            door = _door_of(module)
            door.owner = None
            door.remove_if_idle()
