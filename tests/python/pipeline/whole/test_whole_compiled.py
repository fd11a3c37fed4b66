"""Modules that the user has compiled run in micro-batches, if their rows allow it."""

import pytest
import torch
from automatic_oracle import assert_whole, modules_by_stage, used, whole
from torch import nn

import crosslane as cl

pytestmark = [pytest.mark.compiled_lanes, pytest.mark.real_device]


class Block(nn.Module):
    def __init__(self, more=None):
        super().__init__()
        self.up, self.down, self.more = nn.Linear(4, 8), nn.Linear(8, 4), more
        self.seen = torch.zeros(4)

    def forward(self, x):
        x = x + self.down(self.up(x).sin())
        return self.more(self, x) if self.more else x


@pytest.fixture(autouse=True)
def forget_graphs():
    yield
    torch.compiler.reset()


def compiled(lanes, backend, more=None):
    model, plain = whole(lanes, nn.Sequential(Block(), Block(more)))
    for block in model:
        block.compile(backend=backend, dynamic=True)
    return model, plain


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compiled_blocks_are_pipelined(backend, lanes):
    model, plain = compiled(lanes, backend)
    for _ in range(3):
        assert_whole(model, plain, lanes.device, torch.randn(16, 4))
    assert used(model) == {"": 8} and modules_by_stage(cl.pipeline_of(model)) == [["0"], ["1"]]


def test_a_new_graph_is_checked(lanes):
    model, plain = compiled(lanes, "inductor")
    assert_whole(model, plain, lanes.device, torch.randn(16, 4))
    model[1].more = plain[1].more = lambda _, x: x - x.mean(0)
    with pytest.warns(UserWarning, match="depends on the other rows"):
        assert_whole(model, plain, lanes.device, torch.randn(16, 4))


def test_a_write_in_a_compiled_kernel_is_seen(lanes):
    def adding_up(block, x):
        block.seen.add_(x.detach().sum(0))
        return x

    model, plain = compiled(lanes, "inductor", adding_up)
    model[1].seen = model[1].seen.to(model[1].up.weight.device)
    with pytest.warns(UserWarning, match="the model writes to"):
        assert_whole(model, plain, lanes.device, torch.randn(16, 4))
    torch.testing.assert_close(model[1].seen.cpu(), plain[1].seen)
