"""Modules that the user has compiled run in micro-batches, if their rows allow it."""

import pytest
import torch
from automatic_oracle import Model, assert_whole, chain, modules_by_stage, used, whole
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
    with pytest.warns(UserWarning, match="mean runs along the rows"):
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


def test_a_reduction_that_the_first_batch_hides(lanes):
    def normalised(h, mask):
        return h * mask / mask.mean()

    model, plain = whole(lanes, Model(lambda m, x, mask: chain(m, m.part(x, mask))))
    model.part, plain.part = torch.compile(normalised), normalised
    with pytest.warns(UserWarning, match="a scalar that comes from all rows"):
        for mask in torch.ones(8, 1), torch.arange(8.0)[:, None]:
            assert_whole(model, plain, lanes.device, torch.randn(8, 4), mask)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_weight_that_grows_inside(kind, lanes):
    def mixing(block, x):
        return x + block.mix * x[torch.arange(len(x) - 1, -1, -1, device=x.device)]

    model, plain = compiled(lanes, "inductor", mixing)
    with pytest.warns(UserWarning, match="depends on the other rows"):
        for mix in (0.0, 1e-9, 1.1e-9, 0.4):
            model[1].mix = plain[1].mix = kind(mix)
            assert_whole(model, plain, lanes.device, torch.randn(16, 4))
            assert ("" in used(model)) == (mix < 0.4)


def test_a_compiled_loss_is_the_whole_batchs(lanes):
    model, plain = whole(lanes, Model(lambda m, x, mask: chain(m, x).mean() * m.part(mask)))
    model.part, plain.part = torch.compile(lambda mask: mask.sin().mean()), lambda k: k.sin().mean()
    with pytest.warns(UserWarning, match="compiled code reduces the rows"):
        for mask in torch.ones(8, 1), torch.arange(8.0)[:, None]:
            assert_whole(model, plain, lanes.device, torch.randn(8, 4), mask)


def test_compiled_dropout_is_no_coupling(lanes):
    model, _ = compiled(lanes, "inductor", lambda _, x: nn.functional.dropout(x))
    output = model(torch.randn(16, 4, device=lanes.device))
    assert used(model) == {"": 8} and 0 < output.count_nonzero() < output.numel()
