"""Edges that order the backward pass and carry no data."""

import torch
from torch import Tensor

from crosslane import _native  # noqa: F401 (TorchScript needs the ops by their full names)


def fork(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a view of `tensor` and an empty phony.

    In backward, whatever made `tensor` waits for whatever used the phony.
    """
    forked, phony = torch.ops.crosslane.fork(tensor)
    return forked, phony


def join(tensor: Tensor, phony: Tensor) -> Tensor:
    """Return a view of `tensor` that uses `phony`."""
    joined: Tensor = torch.ops.crosslane.join(tensor, phony)
    return joined
