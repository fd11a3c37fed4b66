"""The grad and autocast modes that an op ran under, so that a cut may fall inside a region."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    """`autocast` is the type that is cast to, or None where it is off."""

    grad: bool
    autocast: torch.dtype | None

    @staticmethod
    def now(device: torch.device) -> "Modes":
        """This thread's modes for the device."""
        kind = device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return Modes(torch.is_grad_enabled(), torch.get_autocast_dtype(kind) if casts else None)

    @contextmanager
    def instead_of(self, outer: "Modes", device: torch.device) -> Iterator[None]:
        """Switch only what differs from the caller's, as the runner has a say in the rest."""
        with ExitStack() as stack:
            if self.grad != outer.grad:
                stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.autocast != outer.autocast:
                enabled = self.autocast is not None
                stack.enter_context(torch.autocast(device.type, self.autocast, enabled))
            yield
