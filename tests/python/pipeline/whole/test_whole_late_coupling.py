"""A coupling of the rows that begins after the first call is found then."""

import pytest
import torch
from automatic_oracle import Model, assert_whole, chain, used, whole
from torch import nn

from crosslane._pipeline.whole import micro_batches

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot run in micro-batches")


def backwards(h):
    return h[torch.arange(len(h) - 1, -1, -1, device=h.device)]


MIXES = {
    "product": lambda h, mix: (1 - mix) * h + mix * backwards(h),
    "attention": lambda h, mix: h + mix * (h @ h.T).sigmoid() @ h,
    "addmm": lambda h, mix: torch.addmm(h, (h @ h.T).sigmoid(), h, alpha=mix),
    "filled": lambda h, mix: h + h.new_full((1,), mix) * backwards(h),
    "switch": lambda h, mix: torch.where(torch.tensor(mix > 0.1), backwards(h), h),
    "lerp": lambda h, mix: h.lerp(backwards(h), mix),
    "alpha": lambda h, mix: h.add(backwards(h), alpha=mix),
    "quotient": lambda h, mix: h + backwards(h) / (1 / (mix + 1e-12)),
    "tensor": lambda h, mix: h + torch.tensor(mix) * backwards(h),
    "branch": lambda h, mix: h + mix * backwards(h) if mix > 0.1 else h,
}


@pytest.fixture
def checks(monkeypatch):
    """Those after the first."""
    made, check = [], micro_batches.check
    monkeypatch.setattr(micro_batches, "check", lambda *args: made.append(check(*args)))
    return made


@pytest.mark.parametrize("first", [0.0, 1e-8])
@pytest.mark.parametrize("name", MIXES)
def test_a_weight_that_grows(name, first, lanes):
    def body(m, x):
        h = m.a(x)
        h = h + 0.4 * h[torch.arange(len(h), device=h.device)]  # So that no kind of op is new.
        return chain(m, MIXES[name](m.b(h), m.mix))

    model, plain = whole(lanes, Model(body))
    for mix, expected in (first, {"": 8}), (first, {"": 8}), (0.4, {}):
        model.mix = plain.mix = mix
        assert_whole(model, plain, lanes.device, torch.randn(8, 4))
        assert used(model) == expected


@pytest.mark.parametrize("place", ["buffer", "new buffer", "input"])
def test_a_weight_in_a_tensor(place, lanes):
    def body(m, x, mix=None):
        return chain(m, MIXES["product"](m.a(x), m.mix if mix is None else mix))

    model = Model(body)
    model.register_buffer("mix", torch.zeros(()))
    model, plain = whole(lanes, model)
    for mix, expected in (0.0, {"": 8}), (0.0, {"": 8}), (0.4, {}):
        for one in (model, plain) if place != "input" else ():
            one.mix = one.mix.fill_(mix) if place == "buffer" else torch.full_like(one.mix, mix)
        given = [torch.tensor(mix)] * (place == "input")
        assert_whole(model, plain, lanes.device, torch.randn(8, 4), *given)
        assert used(model) == expected


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_gate_that_gets_no_gradient(shape, trains, lanes):
    gate = nn.Parameter(torch.zeros(shape), requires_grad=not trains)
    model, plain = whole(lanes, Model(lambda m, x: chain(m, x + m.gate * backwards(x)), gate=gate))
    for size, expected in (0.0, {"": 8}), (0.4, {}):
        for one in (model, plain):
            one.load_state_dict({"gate": torch.full(shape, size)}, strict=False)
        with torch.set_grad_enabled(trains):
            assert_whole(model, plain, lanes.device, torch.randn(8, 4))
        assert used(model) == expected


def test_a_softmax_over_the_rows_is_seen_at_any_weight(lanes):
    model, plain = whole(lanes, Model(lambda m, x, w: chain(m, x + w * (x @ x.T).softmax(1) @ x)))
    for weights in torch.zeros(8, 1), torch.ones(8, 1):
        assert_whole(model, plain, lanes.device, torch.randn(8, 4), weights)


class Mixing(nn.Linear):
    def forward(self, x):
        return MIXES["product"](super().forward(x), self.mix)


@pytest.mark.compiled_lanes
def test_a_weight_in_a_compiled_block(lanes, monkeypatch):
    monkeypatch.setattr("crosslane._pipeline.compiling._BACKEND", "eager")
    model, plain = whole(lanes, nn.Sequential(Mixing(4, 4), Mixing(4, 4)), compile=True)
    for mix in (0.0, 0.0, 1e-9, 1e-9, 1.1e-9, 1.2e-9, 0.4):
        for block in (*model, *plain):
            block.mix = mix
        assert_whole(model, plain, lanes.device, torch.randn(8, 4))
        assert bool(used(model)) == (mix < 0.4)


def test_a_harmless_ramp_is_checked_once_for_each_doubling(checks, lanes):
    model, plain = whole(lanes, Model(lambda m, x: chain(m, x * m.scale)), chunks=2)
    for step in range(1, 32):
        model.scale = plain.scale = step / 32
        assert_whole(model, plain, lanes.device, torch.randn(4, 4))
    assert used(model) == {"": 2} and len(checks) == len([3, 7, 15, 31])


def test_a_branch_on_more_rows_than_were_checked(lanes):
    model, plain = whole(lanes, Model(lambda m, x: chain(m, x) * (2 if len(x) > 10 else 1)))
    for rows, expected in (8, {"": 8}), (10, {"": 8}), (16, {}):
        assert_whole(model, plain, lanes.device, torch.randn(rows, 4))
        assert used(model) == expected
