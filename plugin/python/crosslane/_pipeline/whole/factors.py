"""The numbers under which rows have been checked. A small one may have hidden a coupling."""

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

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


class Factors:
    """Those of the first call are taken as checked."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, tuple[float, float]] = {}
        self._checks = 0
        self._reads: dict[str, tuple[weakref.ref[Tensor], int, float]] = {}

    def held_in(self, tensors: Mapping[str, Tensor]) -> Iterator[Factor]:
        """The observer reads only the host's. A read here waits, so it is kept until a write."""
        for name, one in tensors.items():
            if one.requires_grad or one.is_cpu or one.numel() != 1 or not one.is_floating_point():
                continue
            version, read = -1 if one.is_inference() else one._version, self._reads.get(name)
            if read is None or read[0]() is not one or read[1] != version:
                read = self._reads[name] = weakref.ref(one), version, abs(one.item())
            yield Factor(name, read[2], read[2])

    def cover(self, factors: Sequence[Factor]) -> bool:
        """Whether the checks so far hold for these too."""
        for place, least, greatest in factors if self._checks else ():
            if (known := self._ranges.get(place)) is None:
                if self._checks <= _MOST_CHECKS_FOR_PLACES:
                    return False
                self._ranges[place] = least, greatest
            elif least * _SLACK < known[0] or greatest > known[1] * _SLACK:
                return False
        if not self._checks:
            self.add(factors)
        return True

    def add(self, factors: Sequence[Factor]) -> None:
        """A check has passed under these."""
        self._checks += not self._checks or any(one[0] not in self._ranges for one in factors)
        for place, least, greatest in factors:
            known = self._ranges.get(place, (least, greatest))
            self._ranges[place] = min(least, known[0]), max(greatest, known[1])
