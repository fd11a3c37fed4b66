"""Edges that order the backward pass and carry no data."""

import torch
from torch import Tensor

from crosslane._native import ops

_phony_of = ops._phony_of.default
_join = ops.join.default


def fork(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return `tensor` and an empty phony.

    In backward, whatever made `tensor` waits for whatever used the phony.
    """
    if torch.jit.is_scripting():
        return torch.ops.crosslane.fork(tensor)
    return tensor, _phony_of(tensor)


def join(tensor: Tensor, phony: Tensor) -> Tensor:
    """Return a view of `tensor` that uses `phony`."""
    if torch.jit.is_scripting():
        return torch.ops.crosslane.join(tensor, phony)
    return _join(tensor, phony)
