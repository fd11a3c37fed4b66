"""What may go into a pipeline, between its stages, and out."""

import copy
import pickle

import pytest
import torch
import torchscript
from pipeline_tools import (
    CHECKPOINTS,
    WAYS,
    WIDTH,
    Apply,
    Pop,
    Stash,
    assert_trains_like_plain,
    batch,
    gradients,
    linear,
    mlp,
    on_cpu,
    plain_step,
    step,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import crosslane as cl


def test_none_passes_through():
    x = batch()
    assert_close(
        on_cpu(nn.Sequential(nn.Identity(), nn.Identity()), chunks=2)((x, None)), (x, None)
    )


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_pytrees_with_keywords_flags_and_integers(checkpoint):
    def first(x, *, ids, table, gain, flag):
        return {"h": [x * gain, None], "ids": ids, "table": table, "flag": flag}

    def second(value):
        return value["h"][0] + value["table"][value["ids"]], value["ids"] + 1, value["flag"]

    x, table = batch(requires_grad=True), batch(3, requires_grad=True)
    gain = torch.tensor(2.0, requires_grad=True)
    keywords = {"ids": torch.tensor([0, 1, 2, 2, 1, 1]), "gain": gain, "flag": True}
    pipe = on_cpu(nn.Sequential(Apply(first), Apply(second)), chunks=4, checkpoint=checkpoint)
    actual = pipe(x, table=cl.NoChunk(table), **keywords)
    expected = second(first(x, table=table, **keywords))
    assert_close(actual, expected)
    assert_close(
        *(
            torch.autograd.grad(out[0].square().sum(), [x, table, gain])
            for out in (actual, expected)
        )
    )


@pytest.mark.parametrize(("rows", "sizes"), [(7, [2, 2, 2, 1]), (2, [1, 1]), (0, [0])])
def test_a_batch_may_be_uneven_or_small(rows, sizes):
    seen, x = [], batch(rows)
    model = nn.Sequential(linear(), Apply(lambda x: seen.append(len(x)) or x))
    assert_close(on_cpu(model, chunks=4)(x), model[0](x))
    assert seen == sizes


def test_shapes_change_between_calls():
    model = mlp()
    pipe = on_cpu(model, chunks=3)
    for shape in (5, WIDTH), (2, 3, WIDTH), (9, 1, 2, WIDTH):
        x = torch.randn(shape, dtype=torch.float64)
        assert_close(pipe(x), model(x))


@pytest.mark.parametrize(
    "make",
    [lambda: batch(12)[::2], lambda: batch(1).expand(6, -1), lambda: batch(4).t()],
    ids=["strided", "expanded", "transposed"],
)
def test_inputs_of_any_layout(make):
    model, x = mlp(), make().requires_grad_()
    wanted = [x, *model.parameters()]
    assert_close(
        torch.autograd.grad(on_cpu(model, chunks=2)(x).square().sum(), wanted),
        torch.autograd.grad(model(x).square().sum(), wanted),
    )


def test_a_packed_sequence_crosses_a_cut():
    model = nn.Sequential(
        Apply(lambda x: pack_padded_sequence(x, [3] * len(x), batch_first=True)),
        nn.GRU(WIDTH, WIDTH),
        Apply(lambda out: pad_packed_sequence(out[0], batch_first=True)[0]),
    )
    x = torch.randn(4, 3, WIDTH)
    assert_close(on_cpu(model, chunks=2)(x), model(x))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("frozen", [0, 2, 4])
def test_a_frozen_stage(frozen, way):
    model, x, target = mlp(), batch(), batch()
    model[frozen].requires_grad_(False)
    plain = copy.deepcopy(model)
    step(on_cpu(model, way=way, chunks=2), way, x, target)
    plain_step(plain, 1, x, target)
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("way", WAYS)
def test_a_stage_that_detaches_stops_the_gradient(way):
    assert_trains_like_plain(nn.Sequential(linear(), Apply(torch.Tensor.detach), linear()), way=way)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("way", WAYS)
def test_cuts_before_in_place_layers(way, checkpoint):
    double = Apply(lambda x: x.mul_(2))
    model = nn.Sequential(double, linear(), nn.Flatten(), double, nn.ReLU(inplace=True), linear())
    assert_trains_like_plain(model, way=way, checkpoint=checkpoint)


def test_a_write_to_what_an_earlier_stage_saved_is_autograds_error():
    pipe = on_cpu(
        nn.Sequential(linear(), nn.Sigmoid(), Apply(lambda x: x.mul_(2))), checkpoint="never"
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pipe(batch()).sum().backward()


def test_a_write_to_an_input_that_is_also_the_target_is_refused():
    pipe, x = on_cpu(nn.Sequential(nn.ReLU(inplace=True), linear()), chunks=2), batch()
    with pytest.raises(RuntimeError, match="modifies in place"):
        step(pipe, "1f1b", x, x)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("way", WAYS)
def test_tied_weights_and_a_shared_layer(way, checkpoint):
    shared = linear()
    model = nn.Sequential(shared, nn.Tanh(), linear(), shared)
    model[2].weight = shared.weight
    assert len([*on_cpu(model).parameters()]) == 3
    assert_trains_like_plain(model, way=way, checkpoint=checkpoint)


def test_outputs_that_cannot_be_joined_are_refused():
    with pytest.raises(ValueError, match="differs between micro-batches"):
        on_cpu(nn.Sequential(Apply(len)), chunks=2)(batch(3))
    with pytest.raises(ValueError, match="differ in structure"):
        on_cpu(nn.Sequential(Apply(list)), chunks=2)(batch(3))


def test_the_state_dict_is_the_plain_models():
    pipe, other, x = on_cpu(mlp()), mlp(), batch()
    assert list(pipe.state_dict()) == list(other.state_dict())
    pipe.load_state_dict(other.state_dict())
    assert_close(pipe(x), other(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_works_by_itself(clone):
    pipe, x = on_cpu(nn.Sequential(linear(), Stash(), linear(), Pop()), chunks=2), batch()
    expected = pipe(x)
    twin = clone(pipe)
    nn.init.zeros_(pipe.module[0].weight)
    assert_close(twin(x), expected)
    twin.train_step(x, loss_fn=torch.mean)
    assert all(grad is not None for grad in gradients(twin).values())
    assert all(grad is None for grad in gradients(pipe).values())


@pytest.mark.filterwarnings("ignore:.*BatchNorm")
def test_torchscript_layers():
    plain, x, target = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH).double()), batch(), batch()
    model = nn.Sequential(*map(torchscript.script, copy.deepcopy(plain)))
    step(on_cpu(model, chunks=2, checkpoint="always"), "1f1b", x, target)
    plain_step(plain, 2, x, target)
    assert_close([gradients(model), model.state_dict()], [gradients(plain), plain.state_dict()])


def test_a_pipeline_is_a_stage_of_another():
    inner, x = mlp(), batch()
    pipe = on_cpu(nn.Sequential(on_cpu(inner, [2, 3], chunks=2), nn.Tanh()), chunks=2)
    assert_close(
        torch.autograd.grad(pipe(x).sum(), [*inner.parameters()]),
        torch.autograd.grad(inner(x).tanh().sum(), [*inner.parameters()]),
    )
