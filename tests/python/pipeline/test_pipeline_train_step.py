"""How train_step weighs, scales and reports."""

import copy

import pytest
import torch
from pipeline_tools import (
    CHECKPOINTS,
    Apply,
    batch,
    gradients,
    linear,
    mlp,
    on_cpu,
    plain_step,
)
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close


def scaled(module, factor):
    return {name: grad * factor for name, grad in gradients(module).items()}


def test_a_loss_without_a_target_gets_only_the_output():
    model, x = mlp(), batch(7)
    loss = on_cpu(model, chunks=3).train_step(x, loss_fn=torch.mean)
    assert_close(loss, model(x).mean())
    assert not loss.requires_grad


@pytest.mark.parametrize("way", ["1f1b", "gpipe"])
def test_weights_make_a_masked_mean_right_and_zero_adds_no_nan(way):
    model, x = mlp(), batch()
    plain = copy.deepcopy(model)
    labels = torch.tensor([0, -100, -100, -100, 3, 1])
    loss = on_cpu(model, way=way, chunks=3).train_step(
        x, target=labels, loss_fn=cross_entropy, weight_fn=lambda part: (part != -100).sum()
    )
    expected = cross_entropy(plain(x), labels)
    expected.backward()
    assert_close(loss, expected)
    assert_close(gradients(model), gradients(plain))


def test_a_batch_with_no_weight_at_all_changes_nothing():
    model = mlp()
    loss = on_cpu(model, chunks=2).train_step(
        batch(), target=torch.full((6,), -100), loss_fn=cross_entropy, weight_fn=lambda _: 0
    )
    assert loss == 0
    assert all(grad is None for grad in gradients(model).values())


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf")])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(ValueError, match="finite and not negative"):
        on_cpu(mlp()).train_step(
            batch(), target=batch(), loss_fn=mse_loss, weight_fn=lambda _: weight
        )


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_extras_come_back_detached_and_in_order(checkpoint):
    model, x = mlp(), batch()
    _, extras = on_cpu(model, chunks=3, checkpoint=checkpoint).train_step(
        x, loss_fn=lambda out: (out.mean(), {"out": out, "rows": len(out)})
    )
    assert_close(extras, [{"out": part, "rows": 2} for part in model(x).split(2)])
    assert not any(extra["out"].requires_grad for extra in extras)


@pytest.mark.parametrize("scale", [8, 8.0, torch.tensor(8.0), torch.tensor([8])])
def test_a_scale_applies_to_this_steps_gradients_only(scale):
    model, x, target = mlp(), batch(), batch()
    pipe = on_cpu(model, chunks=2)
    loss = pipe.train_step(x, target=target, loss_fn=mse_loss)
    expected = scaled(model, 9)
    assert_close(pipe.train_step(x, target=target, loss_fn=mse_loss, loss_scale=scale), loss)
    assert_close(gradients(model), expected)


def test_no_output_or_loss_is_kept_while_the_step_goes_on():
    storages, all_freed = [], []

    def loss_fn(out, target):
        all_freed.append(all(storage.expired() for storage in storages))
        loss = mse_loss(out, target)
        storages.extend(StorageWeakRef(one.untyped_storage()) for one in (out, loss))
        return loss

    on_cpu(mlp(), chunks=3).train_step(batch(), target=batch(), loss_fn=loss_fn)
    assert all_freed == [True] * 3


def test_a_grad_scaler_steps_and_backs_off():
    model, x, target = mlp().float(), batch().float(), batch().float()
    plain = copy.deepcopy(model)
    plain_step(plain, 1, x, target)
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    pipe, scaler = on_cpu(model, chunks=2), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
    for targets, next_scale in (target, 1024), (target * float("inf"), 512):
        optimizer.zero_grad()
        pipe.train_step(x, target=targets, loss_fn=mse_loss, loss_scale=scaler)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == next_scale
        assert_close(model.state_dict(), plain.state_dict())


def test_model_kwargs_carry_names_that_clash():
    model = nn.Sequential(Apply(lambda x, target, gain: x * gain + target), linear())
    x, offset = batch(), batch()
    loss = on_cpu(model, chunks=2).train_step(
        x, gain=3, loss_fn=torch.mean, model_kwargs={"target": offset}
    )
    assert_close(loss, model[1](x * 3 + offset).mean())


def test_a_target_and_a_loss_with_parameters_get_gradients():
    model, head, x, target = mlp(), linear(), batch(), batch(requires_grad=True)
    expected = torch.autograd.grad(mse_loss(head(model(x)), target), [target, head.weight])
    on_cpu(model, chunks=3).train_step(
        x, target=target, loss_fn=lambda out, y: mse_loss(head(out), y)
    )
    assert_close((target.grad, head.weight.grad), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_it_only_measures(mode):
    model, x, target = mlp(), batch(), batch()
    with mode():
        loss = on_cpu(model, chunks=4).train_step(x, target=target, loss_fn=mse_loss)
    assert_close(loss, mse_loss(model(x), target))
    assert all(grad is None for grad in gradients(model).values())


@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (lambda out: out, ValueError, "one element"),
        (lambda out: 1.0, TypeError, "returned a float"),
        (lambda out: out.detach().mean(), RuntimeError, "does not require grad"),
    ],
)
def test_a_bad_loss_is_refused(loss_fn, error, message):
    with pytest.raises(error, match=message):
        on_cpu(mlp(), chunks=2).train_step(batch(), loss_fn=loss_fn)
