"""Files that an earlier release wrote still open and train."""

from pathlib import Path

import pytest
import torch
import torchscript
from torch.testing import assert_close

import crosslane  # noqa: F401

FOLDER = Path(__file__).parent
OPS = "map portal_blue portal_copy portal_orange _phony_of join fan_out input_buffer_add accumulate"


def plain(xs, weight):
    scale = xs.detach().abs().amax(1, keepdim=True)
    main = torch.tanh(xs @ weight.t()) * torch.tensor([1.0, 2.0, 3.0, 4.0]) / (scale + 1.5)
    return main + xs @ weight + main.sin()


@pytest.mark.parametrize(
    "load",
    [
        lambda: torchscript.load(FOLDER / "format1.pt"),
        lambda: torch.export.load(FOLDER / "format1.pt2").module(),
    ],
    ids=["torchscript", "export"],
)
def test_opens_and_trains_like_plain_pytorch(load):
    model = load()
    assert [op for op in OPS.split() if f"crosslane.{op}" not in model.code] == []
    weight = torch.arange(16.0).cos().view(4, 4).requires_grad_()
    optimizer = torch.optim.SGD([*model.parameters(), weight], lr=0.01)
    for slices in (5, 2, 7, 1):
        xs = torch.randn(slices, 4)
        got, expected = model(xs), plain(xs, weight)
        assert_close(got, expected)
        optimizer.zero_grad()
        (got.square().mean() + expected.square().mean()).backward()
        assert_close(model.weight.grad, weight.grad)
        optimizer.step()
