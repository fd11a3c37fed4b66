"""Compiling one chunk of a large map, forward or backward. ops/map/fusing.cpp runs the loop."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from crosslane import _torch_private
from crosslane._native import callbacks, ops

# A chunk's largest values are broadcast from small ones: cheaper to compute twice than to store.
_OPTIONS: dict[str, Any] = {"realize_reads_threshold": 8}


def _is_inductor_compiling() -> bool:
    """For this process, and not ahead of time."""
    if _torch_private.INDUCTOR_MODULE not in sys.modules:
        return False
    state = _torch_private.inductor_state
    is_tracing = isinstance(state.fake_mode, _torch_private.FakeTensorMode)
    return is_tracing and state.aot_compilation is not True


def _chunk(
    body: str,
    xs: list[Tensor],
    args: list[Tensor],
    grads: list[Tensor],
    outputs: list[int],
    inputs: list[int],
) -> list[Tensor]:
    """A map that is asked to run as one chunk is inlined."""
    given, size = xs + args, len(xs[0])
    if not grads:
        results: list[Tensor] = ops.map(body, xs, args, size)
        return results

    def picked(*wanted: Tensor) -> list[Tensor]:
        all_inputs = [
            wanted[inputs.index(at)] if at in inputs else one for at, one in enumerate(given)
        ]
        results = ops.map(body, all_inputs[: len(xs)], all_inputs[len(xs) :], size)
        return [results[at] for at in outputs]

    return list(torch.func.vjp(picked, *[given[at] for at in inputs])[1](grads))


@functools.lru_cache(maxsize=256)
def _compiled_for(*_kind: Any) -> Callable[..., list[Tensor]]:
    # Dynamo keeps only a few versions of each code object.
    own = FunctionType(_chunk.__code__.replace(), _chunk.__globals__)
    return torch.compile(own, dynamic=False, fullgraph=True, options=_OPTIONS)


def _run_chunk(
    body: str,
    xs: list[Tensor],
    args: list[Tensor],
    grads: list[Tensor],
    outputs: list[int],
    inputs: list[int],
) -> list[Tensor]:
    xs, args = [one.detach() for one in xs], [one.detach() for one in args]
    kinds = [(one.shape, one.stride(), one.dtype, one.device) for one in xs + args]
    compiled = _compiled_for(body, *kinds, tuple(outputs), tuple(inputs))
    return compiled(body, xs, args, grads, outputs, inputs)


callbacks.impl("_is_inductor_compiling", _is_inductor_compiling, "CPU")
callbacks.impl("_run_chunk", _run_chunk, "CPU")
