"""softmax(-((x - c)**2).sum(-1) / 64) @ v over 2048 x 64 with 1024 c, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops.map import map as stock_map

import crosslane as cl
from benchmarks.contender import Step, forward_and_backward
from benchmarks.harness import Bench

CHUNK = 16


def body(x: torch.Tensor, c: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch.softmax(-((x - c) ** 2).sum(-1) / 64, dim=-1) @ v


def batched(xs: torch.Tensor, c: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return body(xs.unsqueeze(1), c, v)


def with_crosslane(*inputs: torch.Tensor, chunk_size: int | None = None) -> torch.Tensor:
    return cl.map(body, *inputs, chunk_size=chunk_size)


def with_vmap(*inputs: torch.Tensor, chunk_size: int | None = None) -> torch.Tensor:
    return torch.vmap(body, in_dims=(0, None, None), chunk_size=chunk_size)(*inputs)


def with_stock_map(*inputs: torch.Tensor) -> torch.Tensor:
    return stock_map(body, *inputs)


class ChunkedRecompute(torch.autograd.Function):
    """What an expert would write for this one body."""

    @staticmethod
    def forward(ctx: Any, xs: torch.Tensor, c: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(xs, c, v)
        output = xs.new_empty(len(xs), v.shape[1])
        for chunk, rows in zip(xs.split(CHUNK), output.split(CHUNK), strict=True):
            rows.copy_(batched(chunk, c, v))
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        xs, c, v = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
        grad_xs = torch.empty_like(xs)
        for start in range(0, len(xs), CHUNK):
            rows = slice(start, start + CHUNK)
            chunk = xs[rows].detach().requires_grad_()
            with torch.enable_grad():
                batched(chunk, c, v).backward(grad[rows])
            grad_xs[rows] = chunk.grad
        return grad_xs, c.grad, v.grad


def by_hand(*inputs: torch.Tensor) -> torch.Tensor:
    return ChunkedRecompute.apply(*inputs)


def step_of(function: Callable[..., torch.Tensor], device: torch.device) -> Step:
    shapes = ((2048, 64), (1024, 64), (1024, 8))
    inputs = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    return forward_and_backward(function, *inputs)


def run(bench: Bench) -> None:
    contenders = {
        "cl.map": partial(step_of, with_crosslane),
        "torch.vmap": partial(step_of, with_vmap),
        f"torch.vmap in chunks of {CHUNK}": partial(step_of, partial(with_vmap, chunk_size=CHUNK)),
        "stock map": partial(step_of, with_stock_map),
        "chunked recompute by hand": partial(step_of, by_hand),
    }
    seconds = bench.time(contenders)
    peaks = bench.peak_memory(contenders)
    bench.target("speed against torch.vmap", seconds["torch.vmap"], seconds["cl.map"], at_least=4)
    bench.target("less memory than torch.vmap", peaks["torch.vmap"], peaks["cl.map"], at_least=20)
