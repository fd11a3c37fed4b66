"""A recompute sees what the first run saw, and leaves no trace."""

import copy
import random
import time

import pytest
import torch
from pipeline_tools import (
    WIDTH,
    Apply,
    InBackward,
    Pop,
    Stash,
    assert_trains_like_plain,
    batch,
    gradients,
    linear,
    mlp,
    on_cpu,
    step,
)
from torch import nn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import crosslane as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*BatchNorm")


@pytest.mark.parametrize(
    ("checkpoint", "phases"),
    [("always", "cccrrr"), ("except_last", "cc-rr"), ("never", "---")],
)
def test_which_micro_batches_run_twice(checkpoint, phases):
    seen = []

    def note(x):
        seen.append("c" if cl.is_checkpointing() else "r" if cl.is_recomputing() else "-")
        return x * 2

    pipe = on_cpu(nn.Sequential(linear(), Apply(note)), chunks=3, checkpoint=checkpoint)
    pipe(batch()).sum().backward()
    assert "".join(seen) == phases
    with torch.no_grad():
        pipe(batch())
    assert "".join(seen) == phases + "---"


@pytest.mark.parametrize("checkpoint", ["always", "except_last"])
def test_a_backward_pass_is_neither_run(checkpoint):
    seen = []

    def note(_):
        seen.append((cl.is_checkpointing(), cl.is_recomputing()))

    model = nn.Sequential(linear(), InBackward(note))
    on_cpu(model, chunks=3, checkpoint=checkpoint)(batch()).sum().backward()
    assert seen == [(False, False)] * 3


def assert_replays(layers, x):
    """For layers that multiply by noise, the gradient at ones is the output."""
    x.requires_grad_()
    pipe = on_cpu(nn.Sequential(*layers), chunks=4, checkpoint="always")
    out = pipe(x)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(out[:2], out[2:4])
    assert not torch.equal(out, pipe(x))


@pytest.mark.parametrize(
    "noise",
    [
        dropout,
        lambda x: x * torch.rand_like(x),
        lambda x: x * torch.randn(x.shape),
        lambda x: x * torch.randint(9, x.shape),
        lambda x: x * torch.randperm(x.shape[1]),
        lambda x: torch.native_dropout(x, 0.5, True)[0],
        lambda x: -torch.rrelu(-x, training=True),
        lambda x: x * torch.distributions.Gamma(2.0, 1.0).sample(x.shape),
    ],
)
def test_random_numbers_are_replayed_while_other_lanes_draw(noise):
    assert_replays([Apply(noise) for _ in range(3)], torch.ones(8, 64))


def test_a_layers_own_generator_is_replayed_and_advances_once():
    generator, expected = (torch.Generator().manual_seed(1) for _ in range(2))
    assert_replays(
        [Apply(lambda x: x * torch.rand(x.shape, generator=generator))], torch.ones(8, 9)
    )
    for _ in range(8):
        torch.rand(2, 9, generator=expected)
    assert torch.equal(generator.get_state(), expected.get_state())


def test_a_compiled_layer_is_replayed():
    def noisy(x):
        return dropout(x) * torch.empty_like(x).uniform_()

    assert_replays(
        [Apply(torch.compile(noisy, backend="aot_eager")), nn.Dropout()], torch.ones(8, 64)
    )


def test_the_same_seed_gives_the_same_bits_however_threads_interleave():
    def dawdle(x):
        time.sleep(random.random() / 1000)
        return dropout(x, 0.2)

    noisy_gradient = InBackward(lambda grad: grad + torch.randn_like(grad))
    model = nn.Sequential(
        linear(),
        Stash(),
        Apply(dawdle),
        Pop(),
        noisy_gradient,
        Apply(dawdle),
        noisy_gradient,
        Pop(),
        linear(),
    )
    model[-1].weight = model[0].weight
    x, target = batch(12), batch(12)

    def run(seed, **options):
        torch.manual_seed(seed)
        pipe = on_cpu(copy.deepcopy(model), chunks=6, **options)
        return [step(pipe, "1f1b", x, target) for _ in range(2)], gradients(pipe)

    first = run(1)
    for options in {}, {}, {"checkpoint": "never"}, {"lanes": [0, 1, 2, 2, 1, 0, 0, 1, 2]}:
        assert_close(run(1, **options), first, rtol=0, atol=0)
    assert run(2)[0][0] != first[0][0]


def test_noise_in_backward_differs_between_steps():
    pipe = on_cpu(nn.Sequential(InBackward(torch.randn_like)))
    x = batch(requires_grad=True)
    assert not torch.equal(*(torch.autograd.grad(pipe(x).sum(), x)[0] for _ in range(2)))


def test_a_model_that_draws_nothing_leaves_the_generator_alone():
    pipe, x = on_cpu(nn.Sequential(linear(), nn.Dropout(0.0), linear()), chunks=2), batch()
    state = torch.get_rng_state()
    step(pipe, "1f1b", x, x)
    assert torch.equal(torch.get_rng_state(), state)


class Stateful(nn.Module):
    """Multiplies by a buffer, after `update` has changed it."""

    def __init__(self, update, size=WIDTH):
        super().__init__()
        self.update = update
        self.register_buffer("state", torch.ones(size, dtype=torch.float64))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.update(self, x.detach().mean())
        return x * self.state[:WIDTH].clone()


def in_place(layer, mean):
    layer.state.add_(mean)


def through_data(layer, mean):
    layer.state.data.add_(mean)


def replaced(layer, mean):
    layer.state = layer.state + mean


def every_other_call(layer, mean):
    if layer.calls % 2 == 0:
        layer.state.add_(mean)


LARGE = 70_000
STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH).double(),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None).double(),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "in place": lambda: Stateful(in_place),
    "through data": lambda: Stateful(through_data),
    "replaced": lambda: Stateful(replaced),
    "every other call": lambda: Stateful(every_other_call),
    "large": lambda: Stateful(in_place, LARGE),
    "large through data": lambda: Stateful(through_data, LARGE),
}


@pytest.mark.parametrize("checkpoint", ["always", "except_last"])
@pytest.mark.parametrize("way", ["autograd", "1f1b"])
@pytest.mark.parametrize("layer", STATEFUL)
def test_buffers_change_once_and_gradients_are_right(layer, way, checkpoint):
    model = nn.Sequential(linear(), STATEFUL[layer](), linear())
    assert_trains_like_plain(model, way=way, rows=10, checkpoint=checkpoint)


def test_a_large_buffer_that_first_changes_late_is_refused():
    pipe = on_cpu(nn.Sequential(linear(), Stateful(every_other_call, LARGE)), chunks=3)
    with pytest.raises(RuntimeError, match="too large to have been kept"):
        pipe(batch()).sum().backward()


def test_a_buffer_that_two_stages_share_may_be_read_and_not_written():
    reader = Apply(None)
    reader.register_buffer("gain", batch(1))
    reader.function = reader.gain.mul
    assert_trains_like_plain(nn.Sequential(reader, linear(), reader), checkpoint="always")
    writer = Stateful(in_place)
    with pytest.raises(RuntimeError, match="two stages use it"):
        on_cpu(nn.Sequential(writer, linear(), writer), chunks=2)(batch())
    norm = nn.BatchNorm1d(WIDTH)
    with pytest.raises(ValueError, match="running statistics"):
        on_cpu(nn.Sequential(norm, norm), lanes=[0, 0])


def test_eval_before_backward_does_not_change_the_recompute():
    x = torch.ones(4, 32, requires_grad=True)
    pipe = on_cpu(nn.Sequential(nn.Dropout()), chunks=2, checkpoint="always")
    out = pipe(x)
    pipe.eval()
    out.sum().backward()
    assert_close(x.grad, out)
    assert not pipe.module[0].training


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return torch_checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("checkpoint", ["always", "never"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["autograd", "1f1b"])
def test_torch_checkpoint_inside_a_stage(way, reentrant, checkpoint):
    model = nn.Sequential(linear(), Checkpointed(mlp(), reentrant), linear())
    assert_trains_like_plain(model, way=way, checkpoint=checkpoint)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_checkpoint_around_dropout_is_refused(reentrant):
    pipe = on_cpu(nn.Sequential(linear(), Checkpointed(nn.Dropout(), reentrant)))
    with pytest.raises(RuntimeError, match="own checkpoint option"):
        pipe(batch()).sum().backward()


def test_torch_checkpoint_around_attention_is_fine_next_to_dropout():
    def attend(x):
        return scaled_dot_product_attention(*[x[:, None, None]] * 3).flatten(1)

    x = torch.ones(4, 32, requires_grad=True)
    out = on_cpu(nn.Sequential(Checkpointed(attend, False), nn.Dropout()), [2], chunks=2)(x)
    out.sum().backward()
    assert_close(x.grad, out)


def test_a_lazy_module_is_refused():
    with pytest.raises(ValueError, match="run the plain model once"):
        on_cpu(nn.Sequential(nn.LazyLinear(2)))(torch.ones(2, 2))
