"""pipe(x) acts as the module does under autograd."""

import copy
import threading

import pytest
import torch
from pipeline_tools import (
    CHECKPOINTS,
    WAYS,
    WIDTH,
    Apply,
    InBackward,
    batch,
    gradients,
    linear,
    mlp,
    on_cpu,
    plain_step,
    step,
)
from torch import nn
from torch.testing import assert_close

import crosslane as cl


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_those_of_the_whole_batch(way, checkpoint, device, two_lanes):
    model = mlp().to(device)
    plain = copy.deepcopy(model)
    schedule = "gpipe" if way == "gpipe" else "1f1b"
    pipe = cl.Pipeline(
        model, [2, 3], devices=two_lanes, chunks=3, schedule=schedule, checkpoint=checkpoint
    )
    x, target = batch(8, device=device), batch(8, device=device)
    assert_close(step(pipe, way, x, target), plain_step(plain, 1, x, target))
    assert_close(gradients(pipe), gradients(plain))


@pytest.mark.parametrize("checkpoint", ["always", "never"])
@pytest.mark.parametrize("way", WAYS)
def test_hooks_see_the_whole_gradient_once(way, checkpoint):
    model = mlp()
    model[4].weight = model[0].weight
    plain = copy.deepcopy(model)
    seen, accumulated = [], []
    model[0].weight.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    model[0].weight.register_post_accumulate_grad_hook(lambda p: accumulated.append(p.grad.clone()))
    x, target = batch(), batch()
    step(on_cpu(model, way=way, chunks=3, checkpoint=checkpoint), way, x, target)
    plain_step(plain, 1, x, target)
    assert_close(seen, [plain[0].weight.grad])
    assert_close(accumulated, [2 * plain[0].weight.grad])


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_autograd_grad_returns_gradients_and_stores_none(checkpoint):
    model, x = mlp(), batch(requires_grad=True)
    pipe = on_cpu(model, chunks=3, checkpoint=checkpoint)
    for wanted in [x], [model[2].bias], [x, *model.parameters()]:
        assert_close(
            torch.autograd.grad(pipe(x).square().sum(), wanted),
            torch.autograd.grad(model(x).square().sum(), wanted),
        )
    assert all(one.grad is None for one in (x, *model.parameters()))


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_retained_graph_runs_again_and_a_freed_one_refuses(checkpoint):
    model = nn.Sequential(linear(), nn.Dropout(), nn.ReLU(inplace=True), linear())
    loss = on_cpu(model, chunks=2, checkpoint=checkpoint)(batch()).square().sum()
    first = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
    assert_close(torch.autograd.grad(loss, [*model.parameters()]), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_pipeline_is_used_twice_inside_a_larger_graph():
    model, around, x = mlp(), linear(), batch()

    def grads(middle):
        loss = around(middle(middle(around(x)))).square().sum()
        return torch.autograd.grad(loss, [*around.parameters(), *model.parameters()])

    assert_close(grads(on_cpu(model, chunks=2)), grads(model))


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_that_a_stage_closes_over_gets_its_gradient(way):
    source, x, target = batch(1, requires_grad=True), batch(), batch()
    scale = source.exp()
    model = nn.Sequential(linear(), Apply(lambda x: x * scale), Apply(lambda x: x + scale))
    expected = torch.autograd.grad((model(x) - target).square().mean(), source, retain_graph=True)
    step(on_cpu(model, way=way, chunks=3), way, x, target)
    assert_close(source.grad, expected[0])


def test_backward_runs_on_the_lanes():
    threads = [set(), set()]
    layers = [InBackward(lambda _, ids=ids: ids.add(threading.get_ident())) for ids in threads]
    on_cpu(nn.Sequential(*layers), chunks=2)(batch(requires_grad=True)).sum().backward()
    assert len({threading.get_ident(), *threads[0], *threads[1]}) == 3


@pytest.mark.parametrize("way", WAYS)
def test_an_unused_parameter_gets_no_gradient_and_no_hook_call(way):
    model, calls = mlp(), []
    model[1].unused = nn.Parameter(torch.ones(1))
    model[1].unused.register_hook(calls.append)
    step(on_cpu(model, way=way, chunks=2), way, batch(), batch())
    assert model[1].unused.grad is None
    assert not calls


def test_an_output_that_is_left_out_of_the_loss_adds_nothing():
    model = nn.Sequential(linear(), Apply(lambda x: (x.sin(), (x * 0).sqrt())))
    x = batch()
    assert_close(
        torch.autograd.grad(on_cpu(model, chunks=2)(x)[0].sum(), [*model.parameters()]),
        torch.autograd.grad(model(x)[0].sum(), [*model.parameters()]),
    )


def test_zero_dim_outputs_are_stacked():
    x = batch()
    sums = on_cpu(nn.Sequential(nn.Identity(), Apply(torch.sum)), chunks=3)(x)
    assert_close(sums, x.view(3, -1).sum(1))


@pytest.mark.parametrize("way", WAYS)
def test_sparse_gradients_stay_sparse(way):
    model = nn.Sequential(nn.Embedding(5, WIDTH, sparse=True).double(), linear())
    plain = copy.deepcopy(model)
    x, target = torch.tensor([0, 1, 1, 4]), batch(4)
    step(on_cpu(model, way=way, chunks=2), way, x, target)
    plain_step(plain, 1, x, target)
    assert model[0].weight.grad.is_sparse
    assert_close(model[0].weight.grad.to_dense(), plain[0].weight.grad.to_dense())


@pytest.mark.parametrize("changed", ["parameter", "input"])
def test_a_write_between_forward_and_backward_is_an_error(changed):
    model, x = mlp(), batch()
    loss = on_cpu(model, chunks=2, checkpoint="always")(x).sum()
    with torch.no_grad():
        (x if changed == "input" else model[2].weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_higher_derivatives_and_transforms_are_refused():
    pipe, x = on_cpu(mlp(), chunks=2), batch(requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(pipe(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda x: pipe(x).sum())(x)


def test_a_tensor_that_leaves_by_an_attribute_cannot_be_differentiated():
    kept = []
    model = nn.Sequential(linear(), Apply(lambda x: kept.append(x * 2) or x))
    on_cpu(model, checkpoint="never")(batch())
    with pytest.raises(RuntimeError, match="side door"):
        kept[0].sum().backward()
