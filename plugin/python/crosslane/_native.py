"""The loaded library, and the modes in which a call to it may find itself."""

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from crosslane import _loader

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
