"""One handle for a variable that has a component on each of several lanes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from crosslane._lane import Lane, LaneLike, name_of
from crosslane._native import classes, ops
from crosslane._torchscript import ScriptArgument, script_as

_STATE_VERSION = 1
_Self = TypeVar("_Self", bound="_Component")


class _Picker:
    """Picks the component each time that `picked` is read.

    Dynamo does not trace a property whose getter is a builtin. It makes the value an input of the
    graph, read again on every call, so one graph serves every lane.
    """

    picked = property(next)

    def __init__(self, native: Any) -> None:
        self._value = native.value

    def __next__(self) -> Tensor:
        component: Tensor = self._value()
        return component


class _Component(ScriptArgument):
    """What a pack and its pinned views share: they stand for one component at a time."""

    def __init__(self, native: Any) -> None:
        self._c = native
        self._picker = _Picker(native)
        self.name: str = native.name
        self._label = f"the component of '{self.name}'"

    def value(self) -> Tensor:
        """The component itself, not a copy."""
        component: Tensor = self._picker.picked
        return component

    @property
    def shape(self) -> torch.Size:
        """The shape of each component."""
        return torch.Size(self._c.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of each component."""
        dtype: torch.dtype = self._c.get_var_on_device(self._c.devices[0]).dtype
        return dtype

    @property
    def requires_grad(self) -> bool:
        """Whether any component requires grad."""
        return bool(self._c.requires_grad)

    def is_initialized(self) -> bool:
        """Whether every component has data, which one on the meta device has not."""
        return bool(self._c.is_initialized())

    def assign(self: _Self, value: Any) -> _Self:
        """Overwrite the component."""
        return self._assign("assign", value)

    def assign_add(self: _Self, delta: Any) -> _Self:
        """Add to the component."""
        return self._assign("assign_add", delta)

    def assign_sub(self: _Self, delta: Any) -> _Self:
        """Subtract from the component."""
        return self._assign("assign_sub", delta)

    def scatter_add(self: _Self, indices: Any, updates: Any) -> _Self:
        """Add to the rows `indices`. As in all scatters, a repeated index counts each time."""
        return self._scatter("scatter_add", indices, updates)

    def scatter_sub(self: _Self, indices: Any, updates: Any) -> _Self:
        """Subtract from the rows `indices`."""
        return self._scatter("scatter_sub", indices, updates)

    def scatter_mul(self: _Self, indices: Any, updates: Any) -> _Self:
        """Multiply the rows `indices`."""
        return self._scatter("scatter_mul", indices, updates)

    def scatter_div(self: _Self, indices: Any, updates: Any) -> _Self:
        """Divide the rows `indices`. Integers round toward zero."""
        return self._scatter("scatter_div", indices, updates)

    def scatter_min(self: _Self, indices: Any, updates: Any) -> _Self:
        """Lower the rows `indices` to at most `updates`."""
        return self._scatter("scatter_min", indices, updates)

    def scatter_max(self: _Self, indices: Any, updates: Any) -> _Self:
        """Raise the rows `indices` to at least `updates`."""
        return self._scatter("scatter_max", indices, updates)

    def scatter_update(self: _Self, indices: Any, updates: Any) -> _Self:
        """Overwrite the rows `indices`. Of a repeated index, the last wins."""
        return self._scatter("scatter_update", indices, updates)

    def _assign(self: _Self, how: str, value: Any) -> _Self:
        component = self.value()
        ops._packed_assign(component, how, _as_values(value, component), self._who())
        return self

    def _scatter(self: _Self, how: str, indices: Any, updates: Any) -> _Self:
        component = self.value()
        if not isinstance(indices, Tensor):
            indices = torch.tensor(indices, dtype=torch.long if indices == [] else None)
        ops._packed_scatter(component, how, indices, _as_values(updates, component), self._who())
        return self

    def _who(self) -> str:
        if torch.compiler.is_dynamo_compiling():
            return "the component"
        return f"{self._label} on {self._c.device}"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, named = pytree.tree_map(_as_tensor, (args, kwargs or {}))
        return func(*args, **named)


def _as_tensor(value: Any) -> Any:
    return value.value() if isinstance(value, _Component) else value


def _as_values(values: Any, component: Tensor) -> Tensor:
    values = _as_tensor(values)
    if isinstance(values, Tensor):
        return values
    # Python's floats are doubles, and must not be rounded to float32 on their way to one.
    exact = component.is_floating_point() or component.is_complex()
    return torch.tensor(values, dtype=component.dtype if exact else None)


def _add_operators(name: str) -> None:
    function = getattr(operator, name)
    setattr(
        _Component, f"__{name}__", lambda self, other: function(self.value(), _as_tensor(other))
    )
    setattr(_Component, f"__r{name}__", lambda self, other: function(other, self.value()))


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    _add_operators(_name)
_Component.__neg__ = lambda self: -self.value()  # type: ignore[attr-defined]
_Component.__getitem__ = lambda self, index: self.value()[index]  # type: ignore[attr-defined]


class PinnedComponent(_Component):
    """A packed variable's view of one component, whatever the current lane is."""

    def __init__(self, pack: "PackedVariable", lane: Lane) -> None:
        super().__init__(pack._c.on_device(lane.name))
        self._pack = pack
        self.device = lane

    def var(self) -> Tensor:
        """The component itself, not a copy."""
        return self.value()

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedVariable.on_device, (self._pack, self.device.name)

    def __repr__(self) -> str:
        return f"{self._pack!r}.on_device({self.device.name!r})"


class PackedVariable(_Component):
    """A variable with a component on each of several lanes, whose values may differ.

    It shares the tensors that it is given. Its updates, and torch functions, take the component of
    the current lane; with none set, that of the current device.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        devices: Sequence[LaneLike] | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(tensors, Tensor):
            raise TypeError("crosslane.PackedVariable: tensors is one tensor; pass a list of them")
        self._tensors = list(tensors)
        for index, tensor in enumerate(self._tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"crosslane.PackedVariable: component {index} is a {type(tensor).__name__}, "
                    "not a tensor"
                )
        lanes = None if devices is None else [name_of(device) for device in devices]
        super().__init__(classes.PackedVariable(self._tensors, lanes, name))
        self.devices = [Lane(lane) for lane in self._c.devices]
        self._by_lane = {
            lane.name: one for lane, one in zip(self.devices, self._tensors, strict=True)
        }

    def get_var_on_device(self, device: LaneLike) -> Tensor:
        """The component on a lane."""
        name = Lane(device).name
        if name not in self._by_lane:
            self._c.get_var_on_device(name)  # Raises the error that lists the lanes.
        return self._by_lane[name]

    def get_var_on_current_device(self) -> Tensor:
        """The component of the current lane; with none set, that of the current device."""
        return self.value()

    def on_device(self, device: LaneLike) -> PinnedComponent:
        """A view that is pinned to the component on a lane."""
        return PinnedComponent(self, Lane(device))

    def broadcast(self, source: LaneLike) -> "PackedVariable":
        """Copy the component on `source` into the others."""
        self._c.broadcast(name_of(source))
        return self

    def all_reduce(self) -> "PackedVariable":
        """Set every component to the sum of all."""
        self._c.all_reduce()
        return self

    def reduce_grads(self) -> "PackedVariable":
        """Set every component's gradient to the sum of all, added in the order of `devices`."""
        self._c.reduce_grads()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        lanes = [lane.name for lane in self.devices]
        return _restore, (_STATE_VERSION, self._tensors, lanes, self.name)

    def __repr__(self) -> str:
        lanes = [lane.name for lane in self.devices]
        return f"PackedVariable({self.name!r}, {list(self.shape)}, {self.dtype}, devices={lanes})"


def _restore(version: int, *state: Any) -> PackedVariable:
    """Pickles name this function, so it stays here under this name."""
    if version != _STATE_VERSION:
        raise ValueError(
            f"crosslane.PackedVariable: this one was saved in format version {version}; "
            "upgrade crosslane"
        )
    return PackedVariable(*state)


script_as(PackedVariable, classes.PackedVariable([torch.empty(0)]))
