"""Edges that order the backward pass and carry no data."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from crosslane._native import eagerly, ops

_phony_of = ops._phony_of.default
_join = ops.join.default
# The same ops without their Python wrappers, which only Dynamo needs.
_eager_phony_of = _phony_of.op
_eager_join = _join.op

# Marks a phony whose maker must run in backward. A compiled join would cut the edge to it.
KEEP_EDGE = "_crosslane_keep_edge"
_CUTS_EDGE = (
    "crosslane.join: a gradient waits for the maker of this phony, so the join cannot be compiled; "
    "allow graph breaks, or join outside the compiled code"
)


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
    if hasattr(phony, KEEP_EDGE):
        return eagerly(_CUTS_EDGE, _join, tensor, phony)
    return _join(tensor, phony)
