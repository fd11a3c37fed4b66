"""Edges that order the backward pass and carry no data."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from crosslane._native import ops
from crosslane._portal import TAKES_MAIL, eagerly

_phony_of = ops._phony_of.default
_join = ops.join.default
# The same ops without their Python wrappers, which only Dynamo needs.
_eager_phony_of = _phony_of.op
_eager_join = _join.op


def fork(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return `tensor` and an empty phony.

    In backward, whatever made `tensor` waits for whatever used the phony.
    """
    if is_scripting():
        return torch.ops.crosslane.fork(tensor)
    return tensor, (_phony_of if is_dynamo_compiling() else _eager_phony_of)(tensor)


def join(tensor: Tensor, phony: Tensor) -> Tensor:
    """Return a view of `tensor` that uses `phony`."""
    if is_scripting():
        return torch.ops.crosslane.join(tensor, phony)
    if not is_dynamo_compiling():
        return _eager_join(tensor, phony)
    if hasattr(phony, TAKES_MAIL):
        return eagerly(_join, tensor, phony)
    return _join(tensor, phony)
