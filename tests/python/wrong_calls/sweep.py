"""Each valid call with one part after another replaced by odd values. Any error will do."""

import contextlib
import math
from functools import partial

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from wrong_calls import targets
from wrong_calls.targets import BODY, VALID


def _as_parameter(tensor):
    with contextlib.suppress(RuntimeError):
        tensor.grad = tensor.clone()
        tensor.requires_grad_()
    return tensor


def _shaped_like(tensor):
    return torch.ones(tensor.shape, dtype=tensor.dtype)


# Each is made from a new tensor like the valid one, so that it is wrong in one way only.
_TENSORS = {
    "meta": lambda t: t.to("meta"),
    "0-dim": lambda t: t.new_ones(()),
    "empty": lambda t: t.new_ones(0, *t.shape[1:]),
    "another shape": lambda t: t.new_ones(5, 1, 2),
    "70 dimensions": lambda t: t.new_ones([1] * 70),
    "expanded": lambda t: t.new_ones(()).expand(t.shape),
    "strided": lambda t: t.new_ones(*t.shape, 3)[..., 1],
    "negative": lambda t: -9 * t,
    "huge values": lambda t: t * 2**40,
    "bool": lambda t: t.bool(),
    "int8": lambda t: t.to(torch.int8),
    "float64": lambda t: t.double(),
    "float8": lambda t: t.to(torch.float8_e4m3fn),
    "conjugate": lambda t: t.cfloat().conj(),
    "bits": lambda t: torch.empty(t.shape, dtype=torch.bits8),
    "sparse": lambda t: t.to_sparse(),
    "compressed": lambda t: torch.atleast_2d(t).to_sparse_csr(),
    "mkldnn": lambda t: torch.atleast_1d(t).float().to_mkldnn(),
    "nested": lambda t: torch.nested.nested_tensor([t, t]),
    "lazy zeros": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "inference": torch.inference_mode()(torch.clone),
    "ticket": lambda t: targets.ops.portal_blue(t)[0],
}
ODD_TENSORS = {
    name: lambda valid, change=change: _as_parameter(change(_shaped_like(valid)))
    for name, change in _TENSORS.items()
}

_INTS = [-(2**63), -1, 0, 1, 3, 200, 2**31, 2**40, 2**63 - 1]
_FLOATS = [-1.0, 0.0, 1e308, math.inf, math.nan]
_TEXTS = ["", "?", "meta", "cuda:99", "cpu:-1", "cpu:999", "cpu:0/1", "xla", "\0é", BODY[:-9]]
_LISTS = {
    "empty": lambda valid: valid[:0],
    "shorter": lambda valid: valid[:-1],
    "doubled": lambda valid: valid * 2,
    "reversed": lambda valid: valid[::-1],
}
_OF_ANY_TYPE = [None, 1, "?"]


def _constants(values):
    return {repr(value)[:30]: lambda _, value=value: value for value in values}


def _odd_values(valid):
    """By name, the functions that give an odd value for a valid one."""
    own = {}
    if isinstance(valid, Tensor):
        own = ODD_TENSORS
    elif isinstance(valid, bool):
        own = _constants([not valid])
    elif isinstance(valid, (int, float, str)):
        own = _constants({int: _INTS, float: _FLOATS, str: _TEXTS}[type(valid)])
    elif isinstance(valid, (list, tuple)):
        own = _LISTS
    elif isinstance(valid, dict):
        own = _constants([{}, {"": 0.0}, {"lr": math.nan}, {"lr": None}])
    elif isinstance(valid, torch.device):
        own = _constants([torch.device("meta"), torch.device("cuda:99"), torch.device("xla")])
    return {"a tensor": lambda _: torch.ones(2), **_constants(_OF_ANY_TYPE), **own}


def _places(values, path=()):
    """The path to each argument, to the members of tuples, and to the ends of lists."""
    for index, value in enumerate(values):
        if not path or isinstance(values, tuple) or index in (0, len(values) - 1):
            yield (*path, index), value
            if isinstance(value, (list, tuple)):
                yield from _places(value, (*path, index))


def _replaced(path, odd, value):
    if not path:
        return odd(value)
    members = list(value)
    members[path[0]] = _replaced(path[1:], odd, members[path[0]])
    return type(value)(members)


def _run(name, change, mode):
    result, instance = targets.call(name, change, mode)
    with contextlib.suppress(Exception):
        targets.backward_from(result)
    if instance is not None:
        targets.go_on_with(name.partition(".")[0], instance)


def calls(name):
    """Pairs of a description and a function of the mode."""
    places = list(_places(VALID[name]()))
    for path, valid in places:
        for label, odd in _odd_values(valid).items():
            change = partial(_replaced, path, odd)
            yield f"argument {list(path)} is {label}", partial(_run, name, change)
    # Tensors that are odd alike get past the checks that compare them.
    if sum(isinstance(valid, Tensor) for _, valid in places) > 1:
        for label, odd in {"None": lambda _: None, **ODD_TENSORS}.items():
            change = partial(pytree.tree_map_only, Tensor, odd)
            yield f"every tensor is {label}", partial(_run, name, change)
