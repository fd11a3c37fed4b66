"""Under Inductor, a large map's chunks are compiled."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import crosslane as cl

pytestmark = pytest.mark.real_device


def body(x, centres, scale):
    distances = (x - centres).square().sum(-1) * scale
    return distances.softmax(0) @ centres, distances.argmin(), distances.max()


def mapped(xs, centres, scale):
    return cl.map(body, xs, centres, scale, chunk_size=4)


def outcome(f, xs, centres):
    xs, centres = xs.detach().requires_grad_(), centres.detach().requires_grad_()
    mixed, nearest, farthest = f(xs, centres, torch.full((), 0.5, device=xs.device))
    return mixed, nearest, farthest, torch.autograd.grad(mixed.sin().sum(), [xs, centres])


def softmaxes_in(f, *inputs):
    with torch.profiler.profile() as profile:
        outcome(f, *inputs)
    return sum(event.name == "aten::_softmax" for event in profile.events())


def test_chunks_are_fused_and_give_the_eager_answer(device):
    compiled = torch.compile(mapped, fullgraph=True)
    centres = torch.randn(3, 7, device=device).T
    for rows in (40, 43):
        xs = torch.randn(rows, 3, device=device)
        assert_close(outcome(compiled, xs, centres), outcome(mapped, xs, centres))
    assert softmaxes_in(compiled, xs, centres) < 10 < softmaxes_in(mapped, xs, centres)


def test_other_backends_keep_the_op_that_needs_no_python():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    torch.compile(lambda *inputs: mapped(*inputs), backend=backend)(
        torch.ones(9, 3), torch.ones(7, 3), torch.ones(())
    )
    assert "crosslane.map" in graphs[0] and "fused" not in graphs[0]


@pytest.mark.parametrize("block", [torch.autograd.graph.save_on_cpu, torch.autograd.detect_anomaly])
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_backward_where_no_chunk_can_be_compiled(block):
    def waves(xs):
        return cl.map(torch.sin, xs, chunk_size=4)

    xs = torch.randn(16, 3, requires_grad=True)
    total = torch.compile(waves, fullgraph=True)(xs).sum()
    with block():
        total.backward()
    assert_close(xs.grad, xs.cos())


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_an_op_with_no_batching_rule_is_not_unrolled(chunk_size):
    def counts(xs):
        return cl.map(lambda x: torch.histc(x, 4, -2, 2), xs, chunk_size=chunk_size)

    xs = torch.randn(16, 3)
    found, (code,) = run_and_get_code(torch.compile(counts, fullgraph=True), xs)
    assert_close(found, counts(xs))
    assert "crosslane.map" in code and "histc.default" not in code


def test_a_chunk_stores_no_difference_of_each_slice_from_each_centre():
    def weighed(x, centres, values):
        return (-(x - centres).square().sum(-1)).softmax(0) @ values

    def total(*inputs):
        return cl.map(weighed, *inputs, chunk_size=8).square().sum()

    shapes = (32, 24), (40, 24), (40, 2)
    inputs = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes]
    compiled = torch.compile(total, fullgraph=True)
    grads, codes = run_and_get_code(lambda: torch.autograd.grad(compiled(*inputs), inputs))
    assert_close(grads, torch.autograd.grad(total(*inputs), inputs))
    assert any("empty_strided_cpu((8, 40)," in code for code in codes)
    assert not any("empty_strided_cpu((8, 40, 24)," in code for code in codes)
