import copy

import pytest
import torch
from pipeline_tools import (
    CHECKPOINTS,
    WAYS,
    Apply,
    Pop,
    Stash,
    assert_trains_like_plain,
    batch,
    linear,
    on_cpu,
    step,
)
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import crosslane as cl


def test_skips_work_outside_a_pipeline():
    inner, x = cl.Namespace(), batch()
    model = nn.Sequential(
        Stash(),
        nn.Tanh(),
        Stash().isolate(inner),
        nn.Sigmoid(),
        Pop().isolate(inner),
        Pop(torch.mul),
        Pop(),
    )
    cl.verify_skippables(model)
    assert_close(model(x), (x.tanh().sigmoid() + x.tanh()) * x + x)


@pytest.mark.parametrize("readers", [1, 2])
def test_outside_a_pipeline_a_skip_is_freed_though_a_copy_of_the_model_exists(readers):
    skips = []
    model = nn.Sequential(Stash(watched_sine(skips)), *[Pop() for _ in range(readers)])
    for one in model, copy.deepcopy(model):
        one(batch())
        assert skips[-1].expired()


def watched_sine(skips):
    def make(x):
        skip = x.sin()
        skips.append(StorageWeakRef(skip.untyped_storage()))
        return skip

    return make


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("way", WAYS)
def test_a_skip_feeds_several_later_stages(way, checkpoint):
    model = nn.Sequential(
        linear(), Stash(), Pop(torch.mul), linear(), Pop(), linear(), Pop(torch.sub)
    )
    assert_trains_like_plain(model, [3, 1, 1, 1, 1], way=way, checkpoint=checkpoint)


def test_a_skip_may_be_none_a_pytree_or_unused():
    for stash, pop in [
        (lambda x: None, lambda x, skip: x if skip is None else None),
        (lambda x: {"a": x.sin(), "n": 3}, lambda x, skip: x + skip["a"] * skip["n"]),
        (torch.sin, lambda x, skip: x),
    ]:
        assert_trains_like_plain(nn.Sequential(linear(), Stash(stash), linear(), Pop(pop)))


@pytest.mark.parametrize("way", WAYS)
def test_a_skip_is_freed_after_its_last_reader(way):
    skips, freed = [], []

    def look(x):
        freed.append(skips[len(freed)].expired())
        return x * 2

    model = nn.Sequential(linear(), Stash(watched_sine(skips)), linear(), Pop(), Pop(), Apply(look))
    step(on_cpu(model, way=way, chunks=3, checkpoint="never"), way, batch(), batch())
    assert freed == [True] * 3


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("way", WAYS)
def test_a_stage_may_write_to_a_tensor_that_it_gets_as_skip_and_as_main_value(way, checkpoint):
    model = nn.Sequential(
        linear(), Stash(), nn.ReLU(inplace=True), linear(), Pop(torch.mul), linear()
    )
    assert_trains_like_plain(model, [2, 3, 1], way=way, checkpoint=checkpoint)


@pytest.mark.parametrize("checkpoint", ["always", "never"])
@pytest.mark.parametrize("balance", [[2, 2, 1], [2, 1, 2], [2, 1, 1, 1]])
def test_a_write_that_a_skip_should_carry_further_is_refused(balance, checkpoint):
    model = nn.Sequential(linear(), Stash(), nn.Identity(), nn.ReLU(inplace=True), Pop())
    with pytest.raises(RuntimeError, match="modifies in place a tensor that a skip"):
        on_cpu(model, balance, checkpoint=checkpoint)(batch())


@pytest.mark.parametrize(
    ("layers", "problem"),
    [
        ([Pop], "no earlier layer stashes"),
        ([Pop, Stash], "no earlier layer stashes"),
        ([Stash], "no later layer pops"),
        ([Stash, Stash, Pop], "stashes 'skip' again"),
    ],
)
def test_skips_that_do_not_pair_up_are_refused(layers, problem):
    model = nn.Sequential(*(layer() for layer in layers))
    for check in cl.verify_skippables, on_cpu:
        with pytest.raises(TypeError, match=problem):
            check(model)


def test_names_that_are_no_list_are_refused():
    with pytest.raises(TypeError, match="only is one string"):
        Stash().isolate(cl.Namespace(), only="skip")
    with pytest.raises(TypeError, match="needs the names"):
        cl.skippable(nn.Identity)


@pytest.mark.parametrize(
    ("commands", "error", "problem"),
    [
        ([], RuntimeError, "will stash 'mine', but did not"),
        ([cl.stash("other", None)], RuntimeError, "has not declared 'other'"),
        ([cl.pop("mine")], RuntimeError, "has not declared 'mine'"),
        ([3], TypeError, "yielded a int"),
    ],
)
def test_a_module_must_do_what_it_declares(commands, error, problem):
    @cl.skippable(stash=["mine"])
    class Layer(nn.Module):
        def forward(self, x):
            yield from commands
            return x

    with pytest.raises(error, match=problem):
        Layer()(batch())
