"""`compile=True`: the repeated blocks run as compiled code, and the model itself is not changed."""

import functools
import math
import sys
import sysconfig
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from crosslane import _torch_private
from crosslane._messages import warn
from crosslane._native import classes, is_recording
from crosslane._pipeline.patches import Patch, stock

_CONTAINERS = (nn.ModuleList, nn.Sequential)
# Each device needs code of its own, for each mode and for sizes that are fixed or open.
_MOST_VERSIONS = 128
_BACKEND = "inductor"

# On free-threaded Python, torch.compile's code crashes on any thread but the main one.
RUNS_ON_LANES = not sysconfig.get_config_var("Py_GIL_DISABLED")

Graph = Hashable
"""Compiled code, with the powers of two of the Python floats that it is given."""


def repeated_blocks(modules: Mapping[str, nn.Module]) -> list[str]:
    """The outermost modules with parameters, of which the model's lists hold several of a kind."""
    items = [
        path
        for path, module in modules.items()
        if path
        and isinstance(modules[path.rpartition(".")[0]], _CONTAINERS)
        and not isinstance(module, (nn.ModuleList, nn.ModuleDict))
        and next(module.parameters(), None) is not None
    ]
    kinds = Counter(type(modules[path]) for path in items)
    blocks: list[str] = []
    for path in items:
        if kinds[type(modules[path])] > 1 and not (blocks and path.startswith(f"{blocks[-1]}.")):
            blocks.append(path)
    return blocks


class _NotCleared(Exception):
    """Raised before any of a graph has run."""


class _Gate(threading.local):
    allows: Callable[[Graph], bool] | None = None
    is_in_block = False


_gate = _Gate()
_untraceable: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _gated_backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    # A float that has changed becomes such an input.
    floats = [
        at
        for at, one in enumerate(inputs)
        if isinstance(one, Tensor) and one.is_cpu and one.dim() == 0 and one.is_floating_point()
        if not one.requires_grad
    ]
    compiled = _torch_private.lookup_backend(_BACKEND)(graph, inputs)

    def gated(*args: Any) -> Any:
        if _gate.allows is not None:
            numbers = (args[at].item() for at in floats)
            key = compiled, *(math.frexp(one)[1] if one else None for one in numbers)
            if not _gate.allows(key):
                raise _NotCleared(key)
        return compiled(*args)

    return gated


@functools.cache
def _compiled_for(kind: Any) -> Callable[..., Any]:
    # Dynamo keeps versions, and the sizes that it has seen, by the code object and its name.
    code = _call.__code__.replace(co_name=f"call_{kind.__name__}")
    function = FunctionType(code, _call.__globals__)
    return torch.compile(function, backend=_gated_backend, fullgraph=True)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (Tensor, bool, int, float, str)


class Clearance:
    """Compiled code hides what it does with the rows. So where they are followed, a block runs a
    graph only once it has run the same code in the open, in a call that passed, and with no scalar
    that comes from all rows."""

    def __init__(self, cleared: set[tuple[int, Graph]]) -> None:
        self._cleared = cleared
        # A checkpoint must run a block in backward as it did in forward.
        self._allowed = frozenset(cleared)
        self._met_scalars: dict[tuple[int, Graph], bool] = {}

    def allows(self, module: nn.Module, graph: Graph) -> bool:
        """Whether the block may run as this graph."""
        if (id(module), graph) in self._allowed:
            return True
        # A checkpoint's second run has been compiled afresh, and the first was not in the open.
        is_backward = _torch_private.current_graph_task_id() != -1
        return is_backward and all(watched != id(module) for watched, _ in [*self._met_scalars])

    def watch(self, module: nn.Module, graph: Graph, args: Any, kwargs: Any) -> Any:
        """Run the block in the place of its graph."""
        before = classes._Walk.count_scalars()
        output = module._call_impl(*args, **kwargs)
        if classes._Walk.count_scalars() == before:
            self._met_scalars.setdefault((id(module), graph), False)
        else:
            self._met_scalars[id(module), graph] = True
        return output

    def grant(self) -> None:
        """The call has passed."""
        self._cleared.update(key for key, has_met in self._met_scalars.items() if not has_met)


def call_block(
    module: nn.Module, args: Any, kwargs: Any, clearance: Clearance | None = None
) -> Any:
    """A cache or a list may hold tensors that are yet to move, so it is run as it is."""
    if module in _untraceable or not _is_plain((args, tuple(kwargs.values()))):
        return module._call_impl(*args, **kwargs)
    kind: Any = type(module)
    graph = None
    _gate.allows = functools.partial(clearance.allows, module) if clearance else None
    block = classes._Walk()
    block.begin_unobserved()
    _gate.is_in_block = True
    try:
        return _compiled_for(kind)(module, args, kwargs)
    except _NotCleared as refusal:
        (graph,) = refusal.args
    except (
        _torch_private.Unsupported,
        _torch_private.UserError,
        _torch_private.FailOnRecompileLimitHit,
    ) as error:
        _untraceable.add(module)
        reason = str(error).partition("\n")[0]
        warn(f"crosslane.Pipeline: a {kind.__name__} is not one graph, so it stays eager: {reason}")
    finally:
        block.end()
        _gate.allows, _gate.is_in_block = None, False
    if clearance is not None and graph is not None:
        return clearance.watch(module, graph, args, kwargs)
    return module._call_impl(*args, **kwargs)


@functools.cache
def _enter_fake_mode_once() -> None:
    # With no GPU, torch 2.11 keeps a pointer into the first thread that does this, past its end.
    with _torch_private.FakeTensorMode():
        pass


@contextmanager
def settings() -> Iterator[None]:
    """For the caller, whose context the lanes get. Blocks of one kind may differ in their hooks."""
    config: Any = _torch_private.dynamo_config
    _enter_fake_mode_once()
    limit = max(config.recompile_limit, _MOST_VERSIONS)
    with config.patch(recompile_limit=limit, skip_nnmodule_hook_guards=False):
        yield


def eager_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """`torch.cond` without Dynamo, unless something is tracing it."""
    if is_recording() or _torch_private.are_transforms_active():
        return stock(torch, "cond")(pred, true_fn, false_fn, operands)
    return (true_fn if pred else false_fn)(*operands)


def _run_graph(graph: Any, inputs: Sequence[Any]) -> Any:
    """Inductor makes its buffers unseen, so a write to one would look like a write to state."""
    run = stock(_torch_private.CompiledFxGraph, "__call__")
    if _gate.is_in_block or _torch_private.current_graph_task_id() != -1:
        return run(graph, inputs)
    classes._Walk.begin_graph(
        id(graph),
        [one for one in inputs if isinstance(one, Tensor)],
        [inputs[at] for at in graph.mutated_input_idxs],
    )
    try:
        return run(graph, inputs)
    finally:
        classes._Walk.end_graph()


def may_have_graphs() -> bool:
    """Whether anything in this process has been given to Inductor."""
    return _torch_private.COMPILED_GRAPH_MODULE in sys.modules


def patches_for_graphs() -> list[Patch]:
    """For what the user has compiled, if anything."""
    return [(_torch_private.CompiledFxGraph, "__call__", _run_graph)] if may_have_graphs() else []


def eager_stance() -> Patch:
    """Compiled code runs as what it was compiled from."""
    frames = _torch_private.eval_frame
    return frames, _torch_private.STANCE, frames.DynamoStance("force_eager")


def patches_for_lanes() -> list[Patch]:
    """Where lanes cannot run compiled code, they run what it was compiled from."""
    if RUNS_ON_LANES:
        return _torch_private.compiler_flags_to_restore()
    # Under that stance, the stock op's backward fails.
    return [eager_stance(), (torch, "cond", eager_cond)]
