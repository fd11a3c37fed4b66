"""The numbers under which rows have been checked. A small one may have hidden a coupling."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# How far a number may move from those that were checked.
_SLACK = 2
# Each expert of a model that is first used late would else be checked.
_MOST_CHECKS_FOR_PLACES = 16


class Factor(NamedTuple):
    """The magnitudes of the numbers at one place in forward, or in one tensor."""

    place: Hashable
    least: float
    greatest: float


def _has_a_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_meta


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Factors:
    """Those of the first call are taken as checked."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, tuple[float, float]] = {}
        self._checks_for_places = 0
        self._reads: dict[str, tuple[weakref.ref[Tensor], int, float]] = {}
        self._stamp: int | None = None
        self._changes = 0

    def held_in(self, state: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> list[Factor]:
        """Of the tensors that get no gradient, which would show a coupling at any value.

        Scalars are read. For the others, the number of calls that found them changed stands in.
        """
        trains = torch.is_grad_enabled()
        fixed = {name: one for name, one in state.items() if not (trains and one.requires_grad)}
        stamp = hash(tuple((id(one), _version_of(one)) for one in fixed.values()))
        self._changes += self._stamp not in (None, stamp)
        self._stamp = stamp
        factors = [Factor("changes", self._changes, self._changes)]
        for name, one in (*fixed.items(), *inputs.items()):
            if isinstance(one, Tensor) and one.numel() == 1 and _has_a_float(one):
                factors.append(Factor(name, size := self._read(name, one), size))
        return factors

    def _read(self, name: str, tensor: Tensor) -> float:
        """On a device it waits, so the number is kept until a write."""
        version, read = _version_of(tensor), self._reads.get(name)
        if read is None or read[0]() is not tensor or read[1] != version:
            read = self._reads[name] = weakref.ref(tensor), version, abs(tensor.item())
        return read[2]

    def need_check(self, factors: Sequence[Factor]) -> bool:
        """Whether any has moved too far, or is at a new place. Else the new ones count as seen."""
        new = [one for one in factors if one[0] not in self._ranges]
        if new and self._ranges and self._checks_for_places < _MOST_CHECKS_FOR_PLACES:
            self._checks_for_places += 1
            return True
        self.add(new)
        return any(
            least * _SLACK < self._ranges[place][0] or greatest > self._ranges[place][1] * _SLACK
            for place, least, greatest in factors
        )

    def add(self, factors: Sequence[Factor]) -> None:
        """A check has passed under these."""
        for place, least, greatest in factors:
            known = self._ranges.get(place, (least, greatest))
            self._ranges[place] = min(least, known[0]), max(greatest, known[1])
