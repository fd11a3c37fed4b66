"""A call that reads its lane's component, given one pack of 8 or the 8 tensors singly."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.jit import _script

import crosslane as cl
from benchmarks.contender import Step
from benchmarks.harness import Bench

COUNT = 8
Prepare = Callable[[Any], Any]


def with_pack(pack: cl.PackedVariable, x: Tensor) -> Tensor:
    return pack.value() + x


def with_tensors(
    a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor, g: Tensor, h: Tensor,
    lane: int, x: Tensor,
) -> Tensor:  # fmt: skip
    return [a, b, c, d, e, f, g, h][lane] + x


def scripted(function: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _script.script(function)


def step_of(prepare: Prepare, packed: bool, device: torch.device) -> Step:
    *tensors, x = (torch.randn(16, device=device) for _ in range(COUNT + 1))
    home = cl.Lane(device)
    others = [f"cpu:{i}" if device.type == "cpu" else f"{home}/{i}" for i in range(1, COUNT)]
    function = prepare(with_pack if packed else with_tensors)
    args = (cl.PackedVariable(tensors, [home, *others]), x) if packed else (*tensors, 0, x)

    def step() -> Sequence[Tensor]:
        return [function(*args)]

    return step


def run(bench: Bench) -> None:
    ways: dict[str, Prepare] = {
        "eager": lambda function: function,
        "scripted": scripted,
        "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True),
    }
    for way, prepare in ways.items():
        bench.time(
            {
                f"{way}, one pack": partial(step_of, prepare, True),
                f"{way}, 8 tensors": partial(step_of, prepare, False),
            }
        )
