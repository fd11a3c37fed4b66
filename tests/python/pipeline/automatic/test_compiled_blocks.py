"""`compile=True`, which compiles the repeated blocks."""

import pytest
import torch
from automatic_oracle import Model, assert_same_step, assert_whole, paired, used, whole
from backends import simulator
from pipeline_tools import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import crosslane as cl
from crosslane._pipeline import compiling

pytestmark = pytest.mark.compiled_lanes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, shifts=None):
        return x + self.linear(x).tanh() * (1 if shifts is None else shifts[0])


class Other(Block):
    def forward(self, x, shifts=None):
        return x * self.linear(x).sigmoid()


def body(m, x):
    shifts = (x := m.a(x)).sin(), None
    for block in m.blocks:
        x = block(x, shifts=shifts)
    return m.d(x)


def model_of(forward=body):
    return Model(forward, blocks=nn.ModuleList(kind() for kind in [Block, Other] * 4))


class Graphs(list):
    runs = 0


@pytest.fixture
def graphs(monkeypatch):
    """Those that have been compiled, and how often any has run."""
    found = Graphs()

    def backend(graph, inputs):
        found.append(graph)
        compiled = torch._dynamo.lookup_backend("eager" if simulator else "aot_eager")(
            graph, inputs
        )

        def counted(*args):
            found.runs += 1
            return compiled(*args)

        return counted

    monkeypatch.setattr(compiling, "_BACKEND", backend)
    compiling._compiled_for.cache_clear()
    yield found
    compiling._compiled_for.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize("mode", ["never", "except_last"])
def test_each_kind_of_block_is_compiled_once_on_a_device(mode, graphs, lanes):
    model, plain = whole(lanes, model_of(), compile=True, checkpoint=mode)
    for _ in range(3):
        assert_whole(model, plain, lanes.device, torch.randn(8, 4))
    assert used(model) == {"": 8} and graphs.runs >= 8 * 8
    assert len(graphs) == 2 * len({one.device for one in model.parameters()})


@pytest.mark.real_device
def test_a_pipeline_with_the_real_compiler(lanes):
    pipe, plain = paired(lanes, model_of(), chunks=4, compile=True)
    for _ in range(2):
        assert_same_step(pipe, plain, torch.randn(8, 4, device=lanes.device))


def test_new_sizes_stop_causing_compiles(graphs, lanes):
    pipe, plain = paired(lanes, model_of(), compile=True)
    counts = []
    for rows in (4, 6, 9, 14, 21):
        assert_same_step(pipe, plain, torch.randn(rows, 4, device=lanes.device))
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


def test_a_block_with_a_list_or_a_shared_weight_is_still_right(graphs, lanes):
    def with_lists(m, x):
        shifts = [x := m.a(x)]
        for number, block in enumerate(m.blocks):
            x = block(x, shifts if number % 4 else None)
        return x

    model = model_of(with_lists)
    model.blocks[4].linear.weight = model.blocks[0].linear.weight
    model, plain = whole(lanes, model, 3, compile=True)
    for _ in range(2):
        assert_whole(model, plain, lanes.device, torch.randn(6, 4))


def test_the_layers_of_a_sequential_that_is_cut_by_hand(graphs, lanes):
    model = nn.Sequential(nn.Linear(4, 4), *[Block() for _ in range(4)])
    pipe, plain = paired(lanes, model, balance=[3, 2], compile=True)
    assert_same_step(pipe, plain, torch.randn(8, 4, device=lanes.device))
    assert len(graphs) == len({one.device for one in model.parameters()})


def test_dropout_in_a_block_has_the_gradient_of_its_forward(graphs, lanes):
    blocks = nn.Sequential(*[nn.Sequential(nn.PReLU(50), nn.Dropout(0.2)) for _ in range(4)])
    model = cl.parallelize(blocks, lanes.first(2), compile=True)
    x = (torch.rand(8, 50, device=lanes.device) + 1).requires_grad_()
    model(x)
    (output := model(x)).sum().backward()
    assert_same(x.grad, output / x)
    assert graphs.runs and not torch.equal(x.grad[0], x.grad[4])


class Switched(Block):
    """Does something more once it is switched on."""

    def __init__(self, more):
        super().__init__()
        self.more, self.is_on = more, False
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        x = super().forward(x)
        return self.more(self, x) if self.is_on else (x, None)


def with_penalties(m, x):
    penalties = []
    for block in m.blocks:
        x, penalty = block(x)
        penalties.append(penalty)
    return x, penalties


def averages(block, x):
    block.average.lerp_(x.detach().mean(0), 0.5)
    return x, None


@pytest.mark.parametrize(
    "more",
    [lambda _, x: (x, x.square().mean()), lambda _, x: (x - x.mean(0) / 2, None), averages],
    ids=["a scalar", "a coupling", "a write"],
)
@pytest.mark.parametrize("start", [0, 2])
def test_what_a_block_does_with_the_rows_is_seen(more, start, graphs, lanes):
    blocks = nn.ModuleList(Switched(more) for _ in range(4))
    model, plain = whole(lanes, Model(with_penalties, blocks=blocks), compile=True)
    for step in range(start + 2):
        for block in (*model.blocks, *plain.blocks):
            block.is_on = step >= start
        assert_whole(model, plain, lanes.device, torch.randn(8, 4))
    assert bool(graphs.runs) == bool(start)


def test_a_hook_inside_one_block_runs(graphs, lanes):
    model, plain = whole(lanes, model_of(), compile=True)
    for step in range(4):
        for one in (model, plain) if step == 2 else ():
            one.blocks[2].linear.register_forward_hook(lambda _, inputs, output: 2 * output)
        graphs.runs = 0
        assert_whole(model, plain, lanes.device, torch.randn(8, 4))
    assert graphs.runs == 8 * 8


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("together", [1, 3])
def test_a_checkpoint_finds_a_block_as_it_ran(graphs, lanes, together, forgets):
    def checkpointed(m, x):
        for first in range(0, len(m.blocks), together):
            x = checkpoint(nn.Sequential(*m.blocks[first:][:together]), x, use_reentrant=False)
        return x

    model, plain = whole(lanes, model_of(checkpointed), compile=True)
    if forgets:
        model.register_forward_hook(lambda *_: torch.compiler.reset() if graphs.runs else None)
    for _ in range(2):
        assert_whole(model, plain, lanes.device, torch.randn(8, 4))
    assert graphs.runs


def test_a_block_that_is_no_one_graph_stays_eager(graphs, lanes):
    class Branching(Block):
        def forward(self, x):
            return self.linear(x) if self.linear.weight[0, 0] > 0 else self.linear(-x)

    model = nn.Sequential(*[Branching() for _ in range(4)])
    pipe, plain = paired(lanes, model, compile=True)
    with pytest.warns(UserWarning, match="a Branching is not one graph"):
        assert_same_step(pipe, plain, torch.randn(8, 4, device=lanes.device))
    assert not graphs.runs
