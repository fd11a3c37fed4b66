"""The loaded library, and the modes in which a call to it may find itself."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from crosslane import _loader, _torch_private

_loader.load()

ops = torch.ops.crosslane
classes = torch.classes.crosslane

# The functions that C++ calls back are registered here, for as long as this object lives.
callbacks = torch.library.Library("crosslane", "IMPL")
callbacks.impl("_is_exporting", torch.compiler.is_exporting, "CPU")


def is_recording() -> bool:
    """Whether a tracer is writing down the ops that run, and so cannot see into C++ objects."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch.jit.is_tracing()
        or get_proxy_mode() is not None
    )


def eagerly(why: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function outside any graph that Dynamo is building. `why` is the break's message."""
    if torch.compiler.is_dynamo_compiling():
        _torch_private.graph_break(msg=why)
    # Dynamo may have passed over this frame, and would still compile the next.
    if _torch_private.DYNAMO_MODULE in sys.modules:
        function = torch.compiler.disable(function)
    return function(*args)


# Random scopes and observers still see the ops inside.
for _key_name in _torch_private.BORROWED_KEYS:
    _torch_private.let_higher_order_ops_through(_key_name)
_torch_private.let_compiled_backwards_overlap()
