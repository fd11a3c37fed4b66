"""tanh(x @ w + b) over 1024 x 32, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
from torch._higher_order_ops.map import map as stock_map

import crosslane as cl
from benchmarks.contender import Step, forward_and_backward
from benchmarks.harness import Bench


def body(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x @ w + b)


def loop(xs: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.stack([body(x, w, b) for x in xs])


def step_of(function: Callable[..., torch.Tensor], device: torch.device) -> Step:
    xs = torch.randn(1024, 32, device=device)
    w = torch.randn(32, 32, device=device) / 32**0.5
    b = torch.randn(32, device=device)
    return forward_and_backward(function, *(t.requires_grad_() for t in (xs, w, b)))


def run(bench: Bench) -> None:
    seconds = bench.time(
        {
            "cl.map": partial(step_of, partial(cl.map, body)),
            "stock map": partial(step_of, partial(stock_map, body)),
            "Python loop": partial(step_of, loop),
            "torch.vmap": partial(step_of, torch.vmap(body, in_dims=(0, None, None))),
            "batched by hand": partial(step_of, body),
        }
    )
    bench.target("speed against stock map", seconds["stock map"], seconds["cl.map"], at_least=100)
    bench.target("speed against torch.vmap", seconds["torch.vmap"], seconds["cl.map"], at_least=1)
