"""The TorchScript class."""

import pytest
import torch
import torchscript
from torch import optim
from torch.testing import assert_close

import crosslane  # noqa: F401

CapturedOptimizer = torch.classes.crosslane.CapturedOptimizer


class Trainer(torch.nn.Module):
    def __init__(self, kind, options, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 20, device=device).double())
        self.optimizer = CapturedOptimizer(kind, [self.weight], options, 1.0)

    def forward(self, x: torch.Tensor, lr: float):
        self.optimizer.zero_grad()
        (self.weight * x).sin().sum().backward()
        self.optimizer.set_option("lr", lr)
        self.optimizer.step()
        return self.optimizer.grad_norm()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": 1.0, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("RMSprop", {"centered": 1.0, "momentum": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 0.5, "maximize": 1.0}),
    ],
)
def test_a_scripted_trainer_follows_stock_through_saving_and_loading(kind, options, device):
    trainer = torchscript.script(Trainer(kind, options, device))
    weight = trainer.weight.detach().clone().requires_grad_()
    stock = getattr(optim, kind)([weight], **options)
    for step in range(6):
        if step in (0, 3):
            trainer = torchscript.round_trip(trainer)
        if step == 5:
            trainer.weight.data = trainer.weight.data.clone()
        x = torch.randn_like(weight)
        lr = stock.param_groups[0]["lr"] = 0.1 / (step + 1)
        stock.zero_grad()
        (weight * x).sin().sum().backward()
        assert_close(trainer(x, lr), torch.nn.utils.clip_grad_norm_(weight, 1.0))
        stock.step()
        assert_close(trainer.weight, weight)


def test_what_it_cannot_do_is_refused():
    param = torch.ones(3)
    with pytest.raises(ValueError, match="no kind 'Lion'"):
        CapturedOptimizer("Lion", [param], {})
    with pytest.raises(ValueError, match="SGD has no option 'beta1'"):
        CapturedOptimizer("SGD", [param], {"beta1": 0.5})
    with pytest.raises(ValueError, match="a beta is below 1"):
        CapturedOptimizer("Adam", [param], {"beta1": 1.0})
    param.grad = torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="cannot step, as a gradient is sparse"):
        CapturedOptimizer("SGD", [param], {}).step()
    assert param.tolist() == [1, 1, 1]
