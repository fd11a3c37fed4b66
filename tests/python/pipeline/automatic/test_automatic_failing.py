"""After an error, Ctrl-C or a forgotten output, no thread waits and no memory is held."""

import gc
import itertools
import os
import signal
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from automatic_oracle import Model, assert_whole, chain, outcome, paired, whole
from pipeline_tools import assert_same
from torch import nn

import crosslane as cl
from crosslane._pipeline import compiling


class Script:
    """What the model does between its stages. It is out of reach of a trial's undoing."""

    __slots__ = ("act", "alive", "inside")

    def __init__(self):
        self.act, self.alive, self.inside = lambda: None, weakref.WeakSet(), weakref.WeakSet()

    def forward(self, m, x):
        self.inside.add(frame := Frame())
        first = m.a(x).tanh()
        self.alive.add(first.untyped_storage())
        y = m.c(m.b(first).tanh())
        self.act()
        return m.d(y) + first, frame is None


class Frame:
    """Lives as long as a forward pass has not returned or been unwound."""


def pair(lanes, kind, script):
    model = Model(script.forward)
    plain = Model(Script().forward)
    plain.load_state_dict(model.state_dict())
    if kind == "parallelize":
        return whole(lanes, model, 3)[0], plain
    return cl.Pipeline(model, devices=lanes.first(3), chunks=8), plain


def on_pass(number, action):
    passes = itertools.count()
    return lambda: action() if next(passes) == number else None


def fail():
    raise KeyError("from the model")


@pytest.fixture(autouse=True)
def _with_ctrl_c():
    """A process that was started in the background ignores the signal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.3)


each_kind = pytest.mark.parametrize("kind", ["parallelize", "Pipeline"])


@each_kind
@pytest.mark.parametrize(("action", "error"), [(fail, KeyError), (interrupt, KeyboardInterrupt)])
@pytest.mark.parametrize("number", [0, 2])
def test_a_call_that_stops_halfway(kind, action, error, number, lanes, no_collector):
    script, x = Script(), torch.randn(8, 4)
    model, plain = pair(lanes, kind, script)
    assert_whole(model, plain, lanes.device, x)
    script.act = on_pass(number, action)
    with pytest.raises(error) as caught:
        model(x.to(lanes.device))
    if error is KeyError:
        lines = [frame.line for frame in traceback.extract_tb(caught.tb)]
        assert lines[-3] == "self.act()"
    del caught
    gc.collect()  # A traceback holds the frames that hold it.
    assert not script.inside and not script.alive
    assert torch.cond.__module__.startswith("torch")
    assert_whole(model, plain, lanes.device, x)


@each_kind
def test_an_error_in_the_first_call(kind, lanes):
    script, x = Script(), torch.randn(8, 4)
    model, plain = pair(lanes, kind, script)
    script.act = fail
    with pytest.raises(KeyError) as caught:
        model(x.to(lanes.device))
    assert traceback.extract_tb(caught.tb)[-2].line == "self.act()"
    script.act = lambda: None
    assert_whole(model, plain, lanes.device, x)
    assert nn.Module.__setattr__.__module__.startswith("torch")


@each_kind
def test_a_forward_whose_backward_never_comes(kind, lanes, no_collector):
    script, x = Script(), torch.randn(8, 4)
    model, plain = pair(lanes, kind, script)
    for _ in range(2):
        output = model(x.to(lanes.device))
        assert not script.inside and script.alive
        del output
        assert not script.alive
    assert_whole(model, plain, lanes.device, x)


def test_a_model_that_holds_its_own_output_is_freed(lanes):
    model, _ = whole(lanes, Model(chain))
    model.last = model(torch.randn(8, 4, device=lanes.device))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_an_error_in_an_op_shows_the_models_line(lanes):
    # The host raises this one. An index out of range would end the process's use of a GPU.
    pipe, _ = paired(lanes, Model(lambda m, x: m.a(torch.linalg.cholesky(m.b(x) * 0))), chunks=1)
    with pytest.raises(torch.linalg.LinAlgError) as caught:
        pipe(torch.randn(4, 4, device=lanes.device))
    assert "cholesky(m.b(x) * 0)" in traceback.extract_tb(caught.tb)[-1].line


def test_two_threads_may_call_two_models(lanes):
    pairs = [whole(lanes, Model(chain).double()) for _ in range(2)]
    batches = torch.randn(6, 8, 4).double()

    def train(model):
        return [outcome(model, x.to(next(model.parameters()).device)) for x in batches]

    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(train, [model for model, _ in pairs]))
    assert_same(actual, [train(plain) for _, plain in pairs])


def test_a_cancelled_pass_unwinds_among_the_patches_that_it_ran_with(lanes, monkeypatch):
    """On torch 2.11, a compiled call that ends outside them changes every later compile."""
    owner, seen, script = Frame(), [], Script()
    owner.is_patched = False
    monkeypatch.setattr(compiling, "patches_for_lanes", lambda: [(owner, "is_patched", True)])

    def watched(m, x):
        try:
            return script.forward(m, x)
        except RuntimeError:
            seen.append(owner.is_patched)
            raise

    def fail_when_others_wait():
        time.sleep(0.3)
        fail()

    pipe = cl.Pipeline(Model(watched), devices=lanes.first(3), chunks=8)
    x = torch.randn(16, 4, device=lanes.device)
    pipe(x)
    script.act = fail_when_others_wait
    with pytest.raises(KeyError):
        pipe(x)
    assert seen and all(seen) and not owner.is_patched
