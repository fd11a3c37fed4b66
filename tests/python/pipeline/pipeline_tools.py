"""Small layers, and the plain model run over micro-batches, which is the oracle."""

import copy

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import crosslane as cl

WIDTH = 4
CHECKPOINTS = ["always", "except_last", "never"]
WAYS = ["autograd", "1f1b", "gpipe"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class InBackward(nn.Module):
    """Passes its input on, and applies a function to the gradient."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        y = x.clone()
        y.register_hook(self.function)
        return y


@cl.skippable(stash=["skip"])
class Stash(nn.Module):
    def __init__(self, function=None):
        super().__init__()
        self.function = function

    def forward(self, x):
        yield cl.stash("skip", x if self.function is None else self.function(x))
        return x


@cl.skippable(pop=["skip"])
class Pop(nn.Module):
    def __init__(self, function=torch.add):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, (yield cl.pop("skip")))


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)


def batch(rows=6, **options):
    return torch.randn(rows, WIDTH, dtype=torch.float64, **options)


def mlp():
    return nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh(), linear())


def on_cpu(model, balance=None, lanes=None, way="1f1b", **options):
    """A pipeline on CPU lanes, by default with a stage and a lane for each layer."""
    balance = balance or [1] * len(model)
    devices = [f"cpu:{lane}" for lane in lanes or range(len(balance))]
    schedule = "1f1b" if way == "autograd" else way
    return cl.Pipeline(model, balance, devices=devices, schedule=schedule, **options)


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def step(pipe, way, x, target):
    if way != "autograd":
        return pipe.train_step(x, target=target, loss_fn=mse_loss)
    loss = mse_loss(pipe(x), target)
    loss.backward()
    return loss.detach()


def plain_step(model, chunks, x, target):
    parts = x.tensor_split(min(chunks, len(x)))
    loss = mse_loss(torch.cat([model(part.clone()) for part in parts]), target)
    loss.backward()
    return loss.detach()


def assert_trains_like_plain(model, balance=None, way="1f1b", chunks=3, rows=7, **options):
    """Compares losses, gradients and buffers over two steps."""
    plain = copy.deepcopy(model)
    pipe = on_cpu(model, balance, way=way, chunks=chunks, **options)
    for _ in range(2):
        x, target = batch(rows, requires_grad=True), batch(rows)
        plain_x = x.detach().clone().requires_grad_()
        assert_close(step(pipe, way, x, target), plain_step(plain, chunks, plain_x, target))
        assert_close(x.grad, plain_x.grad)
        assert_close(gradients(pipe), gradients(plain))
        assert_close(pipe.state_dict(), plain.state_dict())
