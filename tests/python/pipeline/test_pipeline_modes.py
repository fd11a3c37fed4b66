"""The caller's modes reach every lane, and the lanes leave the caller's settings alone."""

import copy
import threading

import pytest
import torch
from pipeline_tools import (
    CHECKPOINTS,
    Apply,
    Pop,
    Stash,
    batch,
    gradients,
    linear,
    mlp,
    on_cpu,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import crosslane as cl


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_modes_reach_every_lane_and_do_not_stay(mode):
    seen = []
    look = Apply(lambda x: seen.append(modes()) or x)
    model, x = nn.Sequential(look, linear(), look), batch()
    pipe = on_cpu(model, chunks=2)
    with mode():
        out = pipe(x)
        assert set(seen) == {modes()}
        expected = model(x)
    assert_close(out, expected)
    assert (out.requires_grad, out.is_inference()) == (
        expected.requires_grad,
        expected.is_inference(),
    )
    seen.clear()
    pipe(x)
    assert set(seen) == {modes()}


def test_inference_mode_with_skips_and_writes():
    model = nn.Sequential(linear(), Stash(torch.sin), nn.ReLU(inplace=True), Pop())
    with torch.inference_mode():
        x = batch()
        assert_close(on_cpu(model, chunks=2)(x), model(x))


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_autocast_gives_the_plain_models_types_and_gradients(checkpoint):
    model, x = mlp().float(), batch().float()
    plain = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        expected = torch.cat([plain(part) for part in x.chunk(3)])
    with torch.autocast("cpu", torch.bfloat16):
        out = on_cpu(model, chunks=3, checkpoint=checkpoint)(x)
    assert out.dtype == torch.bfloat16
    out.sum().backward()
    expected.sum().backward()
    assert_close(out, expected)
    assert_close(gradients(model), gradients(plain))


def test_train_and_eval_reach_the_layers():
    pipe, x = on_cpu(nn.Sequential(nn.Dropout(), nn.Dropout()), chunks=2), batch()
    assert torch.equal(pipe.eval()(x), x)
    assert not torch.equal(pipe.train()(x), x)


def test_a_dispatch_mode_sees_the_stages():
    model, x = mlp(), batch()

    def flops(module):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            module(x)
        return counter.get_total_flops()

    assert flops(on_cpu(model, chunks=2)) == flops(model) > 0


def test_cpu_lanes_share_the_threads_and_leave_the_settings_alone():
    before, seen, later = torch.get_num_threads(), set(), []
    look = Apply(lambda x: seen.add(torch.get_num_threads()) or x)
    torch.set_num_threads(4)
    try:
        on_cpu(nn.Sequential(look, look))(batch())
        thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert (seen, torch.get_num_threads(), later) == ({2}, 4, [4])
    finally:
        torch.set_num_threads(before)


def test_without_devices_each_stage_gets_a_lane():
    stages = min(torch.accelerator.device_count() or 2, 2)
    pipe = cl.Pipeline(nn.Sequential(*[nn.Tanh()] * stages), [1] * stages)
    assert pipe.devices == [cl.Lane(index) for index in range(stages)]


def test_stages_run_side_by_side():
    both_inside = threading.Barrier(2, timeout=20)

    def meet_at(row):
        return Apply(lambda x: (x.item() == row and both_inside.wait(), x)[1])

    x = torch.arange(2.0)
    assert_close(on_cpu(nn.Sequential(meet_at(1), meet_at(0)), chunks=2)(x), x)


def test_two_threads_may_call_one_pipeline():
    model, results = mlp(), {}
    pipe, inputs = on_cpu(model, chunks=3), [batch(), batch()]

    def grads(module, x):
        return torch.autograd.grad(module(x).sum(), [*model.parameters()])

    def work(index):
        results[index] = [grads(pipe, inputs[index]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {index: [grads(model, x)] * 5 for index, x in enumerate(inputs)})
