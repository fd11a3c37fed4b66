"""crosslane.compat.Pipe."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from crosslane.compat import NoChunk, Pipe, WithDevice


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])
def test_the_result_holds_the_plain_output(checkpoint, device):
    model = nn.Sequential(nn.Linear(3, 3), WithDevice(nn.Tanh(), device), nn.Linear(3, 2))
    pipe, x = Pipe(model.to(device), 3, checkpoint), torch.randn(7, 3, device=device)
    result, plain = pipe(x), model(x)
    assert result.to_here() is result.local_value()
    assert_close(result.local_value(), plain)
    assert_close(
        torch.autograd.grad(result.local_value().square().sum(), list(pipe.parameters())),
        torch.autograd.grad(plain.square().sum(), list(model.parameters())),
    )
    assert pipe.devices == [device] * (3 if device.type == "cpu" else 1)


def test_sequentials_and_with_device_are_unwrapped():
    first, tanh, last = nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3, bias=False)
    pipe = Pipe(nn.Sequential(nn.Sequential(tanh, first), WithDevice(last, "cpu")))
    assert list(pipe.state_dict()) == ["partitions.0.1.weight", "partitions.1.0.weight"]
    assert list(pipe) == [tanh, first, last] and len(pipe) == 3 and pipe[-1] is last


def test_a_sequential_with_its_own_forward_stays_whole():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model, x = nn.Sequential(Residual(nn.Tanh())), torch.randn(4, 3)
    assert_close(Pipe(model, 2)(x).local_value(), model(x))


def test_tuples_become_arguments_and_only_bare_tensors_are_cut():
    model = nn.Sequential(
        nn.Sequential(
            Apply(lambda x, whole, listed, factor: (x @ whole + listed[0], factor)),
            Apply(lambda x, factor: [x * factor, x]),
        ),
        Apply(torch.add),
    )
    x, bias = torch.randn(4, 3), torch.randn(2)
    whole = torch.randn(3, 2, requires_grad=True)
    output = Pipe(model, 2)(x, NoChunk(whole), [bias], 5).local_value()
    plain = (x @ whole + bias) * 6
    assert_close(output, plain)
    assert_close(*(torch.autograd.grad(one.sum(), whole) for one in (output, plain)))


def test_other_outputs_are_listed_by_micro_batch():
    x = torch.randn(5, 3)
    pipe = Pipe(nn.Sequential(Apply(lambda x: (x * 2, len(x), None))), 2)
    doubled, *others = pipe(x).local_value()
    assert_close(doubled, x * 2)
    assert others == [[3, 2], [None, None]]


def test_layers_may_share_a_parameter():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    weight = model[1].weight = model[0].weight
    outputs = Pipe(model, 2)(x).local_value(), model(x)
    assert_close(*(torch.autograd.grad(one.sum(), weight) for one in outputs))


def adding():
    return Pipe(nn.Sequential(Apply(torch.add)), 2)


def on_two_devices():
    return nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta")))


@pytest.mark.parametrize(
    ("error", "make"),
    [
        (TypeError, lambda: Pipe(nn.Tanh())),
        (ValueError, lambda: Pipe(nn.Sequential(nn.Tanh()), chunks=-1)),
        (ValueError, lambda: Pipe(nn.Sequential(nn.Tanh()), checkpoint="sometimes")),
        (ValueError, lambda: Pipe(on_two_devices())),
        (TypeError, lambda: NoChunk(3)),
        (TypeError, lambda: adding()(1, 2)),
        (TypeError, lambda: adding().cpu()),
        (ValueError, lambda: adding()(torch.ones(2, device="meta"), 2)),
        (RuntimeError, lambda: adding()(torch.ones(4), torch.ones(1))),
    ],
)
def test_refusals_keep_their_types(error, make):
    with pytest.raises(error, match="crosslane"):
        make()
