"""Choosing the module calls that stay whole and run as their own Python.

A call can stay whole if tensors enter only as its arguments and leave only as its result. Where
they take another way, such as an attribute, the module that calls it stays whole in its place.
"""

import enum
import types
from collections.abc import Container
from typing import Any

import torch
from torch import fx, nn

from crosslane._pipeline.automatic import errors
from crosslane._pipeline.automatic.state import slots_of
from crosslane._pipeline.automatic.trace import ModuleCall, Trace

_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum, type),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CODE = (types.FunctionType, types.BuiltinFunctionType, nn.Module)


def is_value(leaf: Any) -> bool:
    """Whether a leaf of a pytree cannot change, and hides no tensor."""
    if isinstance(leaf, (slice, torch.Size)):
        parts = (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else leaf
        return all(map(is_value, parts))
    return isinstance(leaf, _VALUES) or (
        type(leaf).__module__ == "numpy" and getattr(leaf, "base", 0) is None and leaf.ndim == 0
    )


def is_reusable(leaf: Any) -> bool:
    """Whether the leaf that a capture saw will do for later calls."""
    return isinstance(leaf, (fx.Node, *_CODE)) or is_value(leaf)


def name_of(call: ModuleCall) -> str:
    """The module, for a message."""
    kind = type(call.module).__name__
    return f"{call.path} ({kind})" if call.path else f"the model itself ({kind})"


def whole_calls(trace: Trace) -> list[ModuleCall]:
    """The outermost calls that stay whole, in order."""
    causes = {call: call for call in trace.calls if call.needs_python is not None}
    for op in trace.ops:
        if trace.reassigned.intersection(op.node.all_input_nodes) and op.call not in causes:
            op.call.needs_python = "reads a tensor that forward replaces", op.line
            causes[op.call] = op.call

    whole: dict[ModuleCall, None] = {}
    for call, cause in causes.items():
        obstacle = ""
        while call.parent is not None and (found := _obstacle(trace, call)):
            obstacle = obstacle or f" It cannot run by itself, as it {found}."
            call = call.parent
        if call.parent is None:
            reason, line = cause.needs_python or ("", None)
            raise RuntimeError(
                f"crosslane.Pipeline: {name_of(cause)} {reason}, which a captured graph would "
                f"leave out.{obstacle}{errors.show(line)}Move that into a submodule that takes and "
                f"returns all the tensors that it shares, which then stays whole, or "
                f"{errors.BY_HAND}"
            )
        whole[call] = None
    return [call for call in trace.calls if call in whole and not is_inside(call, whole)]


def state_of(trace: Trace, call: ModuleCall) -> list[fx.Node]:
    """The module's own tensors, whether this call used them or not."""
    return [trace.nodes_of_state[id(slot.tensor)] for slot in slots_of(call.module)]


def is_inside(call: ModuleCall, others: Container[ModuleCall]) -> bool:
    """Whether one of the others makes the call."""
    parent = call.parent
    return parent is not None and (parent in others or is_inside(parent, others))


def _obstacle(trace: Trace, call: ModuleCall) -> str | None:
    for leaf in call.arguments.leaves:
        if not is_reusable(leaf) or getattr(leaf, "__closure__", None):
            return f"is given a {type(leaf).__name__}, which is no pytree"
    if call.changes_arguments:
        return "changes a container that it is given"

    inner = {op.node for op in trace.ops[call.start : call.end] if op.node not in trace.open_sizes}
    given = set(call.arguments.nodes())
    own = set(state_of(trace, call))
    read = {source for node in inner for source in node.all_input_nodes}
    for node in read.union(call.output.nodes()) - inner - given:
        if node not in own and node not in trace.constants and node not in trace.open_sizes:
            return "uses a tensor that is neither an argument nor its own"

    later = {node for other in trace.calls if other.start >= call.end for node in _ends(other)}
    parent = call.parent
    while parent is not None:
        later.update(parent.output.nodes())
        parent = parent.parent
    for node in inner.difference(call.output.nodes()):
        users = [user for user in node.users if user not in trace.open_sizes]
        if node in later or not inner.issuperset(users):
            return "hands on a tensor by another way than its result"
    return None


def _ends(call: ModuleCall) -> list[fx.Node]:
    # A call that makes no op shows in no node's users. One inside the whole call does not count.
    return call.arguments.nodes() if call.end > call.start else []
