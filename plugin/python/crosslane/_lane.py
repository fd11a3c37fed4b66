"""Lanes, and moving tensors between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Union

import torch
from torch import Tensor

from crosslane._native import classes, ops

LaneLike = Union["Lane", str, int, torch.device, torch.Stream]


class Lane:
    """A place where work runs in order: a device and a stream on it.

    "cuda:1" is that GPU's default stream and "cuda:1/2" one more stream of it. "cpu:0" and "cpu:1"
    share the cores. An int means that accelerator, or a CPU lane where there is none.
    """

    def __init__(self, lane: LaneLike) -> None:
        self.name: str = _full_name(name_of(lane))

    @property
    def device(self) -> torch.device:
        """Where the lane's tensors are: plain "cpu" for every CPU lane."""
        return _device_of(self.name)

    @property
    def stream(self) -> torch.Stream:
        """The stream that the lane's work is queued on."""
        stream_id, device_index, device_type = classes.Lane(self.name)._stream()
        return torch.Stream(stream_id, device_index, device_type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lane) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Lane({self.name!r})"


def name_of(lane: LaneLike) -> str:
    """Name a lane as the ops take it. They check that it exists."""
    if isinstance(lane, Lane):
        return lane.name
    if isinstance(lane, (str, int, torch.device)) and not isinstance(lane, bool):
        return str(lane)
    if isinstance(lane, torch.Stream):
        return _name_of_stream(lane)
    if isinstance(lane, torch.cpu.Stream):
        return "cpu"
    raise TypeError(
        f"crosslane.Lane: a {type(lane).__name__} is not a lane; "
        "pass a string, an int, a torch.device, a torch.Stream or a Lane"
    )


def _name_of_stream(stream: torch.Stream) -> str:
    name: str = classes.Lane._of_stream(stream.device, stream.stream_id)
    return name


def _full_name(name: str) -> str:
    full: str = classes.Lane(name).name()
    return full


def _device_of(name: str) -> torch.device:
    device: torch.device = classes.Lane(name).device()
    return device


# As torch.compiler.assume_constant_result does, without the seconds that importing Dynamo takes.
for _function in (_full_name, _device_of):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


@contextmanager
def on_lane(lane: LaneLike) -> Iterator[Lane]:
    """Make a lane, with its device and stream, current on this thread."""
    current = Lane(lane)
    block = classes._LaneBlock()
    block.enter(current.name)
    try:
        yield current
    finally:
        block.leave()


def copy(tensor: Tensor, prev_stream: LaneLike, next_stream: LaneLike) -> Tensor:
    """Copy a tensor made on `prev_stream` to the device of `next_stream`, and its gradient back."""
    moved: Tensor = ops.copy(tensor, name_of(prev_stream), name_of(next_stream))
    return moved


def wait(tensor: Tensor, prev_stream: LaneLike, next_stream: LaneLike) -> Tensor:
    """Return a view of a tensor made on `prev_stream`, ready for another stream of its device."""
    view: Tensor = ops.wait(tensor, name_of(prev_stream), name_of(next_stream))
    return view
