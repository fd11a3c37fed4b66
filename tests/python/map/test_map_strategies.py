"""How a map chooses to run, and what it keeps."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from map_oracle import Reversed, assert_like_loop, at_once, every_path, leaf
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import crosslane as cl


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def wide(x, centres):
    return (x - centres).square().sum()


def test_explanations(device):
    xs = leaf(5, 3, device=device)
    whole = cl.explain_map(torch.sin, xs)
    assert (whole.vectorised, whole.chunk_size) == (True, 5)
    assert "backward replays each chunk" in cl.explain_map(torch.sin, xs, chunk_size=2).reason
    assert "histc cannot be batched" in cl.explain_map(torch.histc, xs.detach()).reason
    branching = cl.explain_map(lambda x: x if x.sum() > 0 else -x, xs)
    assert (branching.vectorised, branching.chunk_size) == (False, 1)
    assert str(branching).startswith("looped: ")
    assert "data-dependent control flow" in branching.reason
    assert not cl.explain_map(Reversed.apply, xs).vectorised


def test_large_job_runs_in_the_memory_of_a_chunk(one_thread, device):
    xs, centres = leaf(256, 16, device=device), leaf(1024, 16, device=device)
    asked = None if device.type == "cpu" else 16  # An accelerator splits only jobs of gigabytes.
    chunk = cl.explain_map(wide, xs, centres, chunk_size=asked).chunk_size
    assert 1 < chunk <= 32
    saved = []
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            got = cl.map(wide, xs, centres, chunk_size=asked)
        got.sum().backward()
    assert largest.elements == chunk * centres.numel()
    assert [one.shape for one in saved] == [xs.shape, centres.shape]
    assert_close(xs.grad, 2 * (1024 * xs - centres.sum(0)))


@pytest.mark.accelerator
def test_an_accelerator_takes_chunks_64_times_those_of_one_thread(one_thread, device):
    def chunk_size_on(device):
        xs = leaf(1, 16, device=device).expand(2**16, 16)
        return cl.explain_map(wide, xs, leaf(1024, 16, device=device)).chunk_size

    assert chunk_size_on(device) // 64 == chunk_size_on("cpu") > 1


def test_strategy_of_a_small_job_is_not_used_for_a_large_one(one_thread):
    xs = leaf(256, 16)
    cl.map(wide, xs, leaf(2, 16))
    with LargestTensor() as largest:
        cl.map(wide, xs, leaf(1024, 16))
    assert largest.elements <= 32 * 1024 * 16


def test_body_that_changes_between_calls(device):
    def body(x, kind):
        if kind == "branch":
            return x if x.sum() > 0 else -x
        if kind == "temporary":
            return torch.zeros(3, dtype=x.dtype, device=device).add_(x)
        return (x.sin(), x.cos()) if kind == "pair" else x * kind

    for kind in (2, 3, "branch", 2, "temporary", "pair", 2):
        assert_like_loop(at_once, body, leaf(5, 3, device=device), kind)


def test_probed_body_is_called_once(device):
    calls = []

    def body(x):
        calls.append(1)
        return x.sin()

    cl.map(body, leaf(50, 3, device=device))
    calls.clear()
    cl.map(body, leaf(70, 3, device=device)).sum().backward()
    assert len(calls) == 1


@every_path
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_result(run, backward, device):
    def use():
        xs, w = leaf(5, 3, device=device), leaf(3, device=device)

        def body(x):
            return (x * w).sin()

        got = run(body, xs)
        if backward:
            got.sum().backward()
        return [weakref.ref(one) for one in (xs, w, body, got, got.untyped_storage())]

    gc.disable()
    try:
        assert [reference() for reference in use()] == [None] * 5
    finally:
        gc.enable()


@every_path
def test_threads(run, device):
    def work(scale):
        for _ in range(10):
            xs = torch.ones(5, 64, device=device, requires_grad=True)
            got = run(lambda x: torch.dropout(x, 0.5, True) * scale, xs)
            got.sum().backward()
            assert_close(xs.grad, got)
            assert got.unique().tolist() == [0, 2 * scale]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
