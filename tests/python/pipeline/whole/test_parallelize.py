"""A parallelized model is the model, whatever a library does with it."""

import copy
import functools
import inspect
import io
import pickle
import types

import pytest
import torch
from automatic_oracle import Model, assert_whole, chain, outcome, used, whole
from pipeline_tools import assert_same, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import crosslane as cl

pytestmark = pytest.mark.filterwarnings("error:crosslane.Pipeline")


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.body = nn.Sequential(*[one for _ in range(6) for one in (nn.Linear(4, 4), nn.Tanh())])
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids=None, scale=2, embedded=None):
        """Logits."""
        return self.head(self.body(self.table(ids) if embedded is None else embedded)) * scale


def ids(rows=8):
    return torch.randint(9, (rows, 3))


def test_it_is_the_same_object(lanes):
    model = Headed()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    signature, text = inspect.signature(model.forward), repr(model)
    assert cl.parallelize(model, lanes.first(2)) is model
    assert (type(model), repr(model), list(model.state_dict())) == (Headed, text, keys)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert inspect.signature(model.forward) == signature
    assert model.forward.__name__ == "forward"
    assert {one.device for one in parameters} == {lanes.device, lanes.device_of(1)}
    assert isinstance(cl.pipeline_of(model), cl.Pipeline)
    assert "stage 1 on" in str(cl.pipeline_of(model))


def test_it_takes_all_accelerators_or_else_two_cpu_lanes(device):
    pipe = cl.pipeline_of(cl.parallelize(Headed()))
    count = torch.accelerator.device_count() if device.type != "cpu" else 2
    assert [lane.device.type for lane in pipe.devices] == [device.type] * count


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero_bubble"])
@pytest.mark.parametrize("mode", ["auto", "always", "never"])
def test_it_trains_as_the_plain_model(schedule, mode, lanes):
    model, plain = whole(lanes, Headed().double(), 3, schedule=schedule, checkpoint=mode)
    optimizers = [torch.optim.AdamW(one.parameters()) for one in (model, plain)]
    for rows in (8, 13, 1, 2):
        assert_whole(model, plain, lanes.device, ids(rows))
        assert used(model) == ({"": min(rows, 12)} if rows > 1 else {})
        for optimizer in optimizers:
            optimizer.step()


def test_outputs_go_to_where_the_inputs_are(lanes):
    model, _ = whole(lanes, Headed())
    for device in (torch.device("cpu"), lanes.device, lanes.device_of(1)):
        for rows in (8, 1):
            assert model(ids(rows).to(device)).device == device


def wrapped(model, calls):
    inner = model.forward

    @functools.wraps(inner)
    def forward(*args, **kwargs):
        calls.append(len(args[0]))
        return inner(*args, **kwargs) + 1

    model.forward = forward


def rebound(model, calls):
    inner = model.forward.__func__

    def forward(self, *args, **kwargs):
        calls.append(len(args[0]))
        return inner(self, *args, **kwargs) + 1

    model.forward = types.MethodType(forward, model)


def hooked(model, calls):
    model.register_forward_hook(lambda _, args, output: calls.append(len(output)) or output + 1)


@pytest.mark.parametrize("wrap", [wrapped, rebound, hooked])
def test_a_wrapper_sees_the_whole_batch_once(wrap, lanes):
    (model, plain), calls = whole(lanes, Headed()), []
    wrap(model, calls)
    wrap(plain, [])
    assert_whole(model, plain, lanes.device, ids())
    assert (calls, used(model)) == ([8], {"": 8})


def test_a_forward_that_replaces_ours_is_pipelined(lanes):
    model, plain = whole(lanes, Headed())
    for one in (model, plain):
        one.forward = types.MethodType(lambda self, x: self.body(self.table(x)).mean(), one)
    assert_whole(model, plain, lanes.device, ids())
    assert used(model) == {"": 8}


class Wrapper(nn.Module):
    def __init__(self, call, inner):
        super().__init__()
        self.call, self.inner = call, inner

    def forward(self, x):
        return self.call(self.inner, x)


def test_forward_may_be_called_by_name(lanes):
    model, plain = whole(lanes, Headed())
    wrappers = [Wrapper(lambda inner, x: inner.forward(x), one) for one in (model, plain)]
    assert_whole(*wrappers, lanes.device, ids())
    assert used(wrappers[0]) == {"": 8}


@pytest.mark.parametrize("use_body", [False, True])
def test_submodules_may_be_called_directly(use_body, lanes):
    def by_parts(inner, x):
        embedded = inner.table(x)
        return inner.head(inner.body(embedded)) if use_body else inner(embedded=embedded)

    model, plain = whole(lanes, Headed())
    wrappers = [Wrapper(by_parts, one) for one in (model, plain)]
    for _ in range(2):
        assert_whole(*wrappers, lanes.device, ids())
    assert used(model) == {"body" if use_body else "": 8}


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.is_on = base, True
        self.extra = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return self.base(x) + x @ self.extra if self.is_on else self.base(x)


def test_adapters_may_be_added_and_switched(lanes):
    model, plain = whole(lanes, Headed())
    assert_whole(model, plain, lanes.device, ids())
    for one in (model, plain):
        one.requires_grad_(False)
        one.body[0], one.body[10] = Adapter(one.body[0]), Adapter(one.body[10])
    for is_on in (True, False, True):
        model.body[10].is_on = plain.body[10].is_on = is_on
        assert_whole(model, plain, lanes.device, ids())
        assert used(model) == {"": 8}
    assert model.body[10].extra.device == model.body[10].base.weight.device == lanes.device_of(1)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one)), saved_and_loaded,
     lambda one: copy.deepcopy(cl.pipeline_of(one)).module],
)  # fmt: skip
def test_a_copy_is_parallelized_and_runs_its_own_parameters(clone, lanes):
    model, plain = whole(lanes, Headed())
    model(ids().to(lanes.device))
    other = clone(model)
    assert_same(other.body[10](torch.ones(4, device=lanes.device)), plain.body[10](torch.ones(4)))
    assert_whole(other, plain, lanes.device, ids())
    assert used(other) == {"": 8} and cl.pipeline_of(other).module is other
    assert model.table.weight.grad is None


def test_a_copy_of_a_rebound_forward_runs_its_own_parameters(lanes):
    model, plain = whole(lanes, Headed())
    for one in (model, plain):
        rebound(one, [])
    assert_whole(copy.deepcopy(model), plain, lanes.device, ids())
    assert model.table.weight.grad is None


def test_a_later_format_is_refused():
    attachment = cl.parallelize(Headed())._crosslane
    with pytest.raises(RuntimeError, match="stored in format 2.*upgrade crosslane"):
        attachment.__setstate__({**attachment.__getstate__(), "format": 2})


def test_unparallelize_gives_the_plain_model_back(lanes):
    model, plain = whole(lanes, Headed())
    parameters = list(model.parameters())
    assert_whole(model, plain, lanes.device, ids())
    assert cl.unparallelize(model) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert {one.grad.device.type for one in parameters} == {"cpu"}
    for own, other in zip(model.modules(), plain.modules(), strict=True):
        assert vars(own).keys() == vars(other).keys()
    assert b"crosslane" not in pickle.dumps(model)
    assert_whole(model, plain, "cpu", ids())
    with pytest.raises(ValueError, match="is not parallelized"):
        cl.pipeline_of(model)


def test_a_model_may_be_parallelized_again(lanes):
    model, plain = whole(lanes, Headed())
    wrapped(model, [])
    wrapped(plain, [])
    cl.parallelize(model, lanes.first(3), split_at=["body.2", "head"])
    assert_whole(model, plain, lanes.device, ids(12))
    assert used(model) == {"": 2} and len(cl.pipeline_of(model).devices) == 3


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"chunks": 0}, ValueError), ({"schedule": "?"}, ValueError),
     ({"split_at": ["z"]}, ValueError), ({"devices": "cpu"}, TypeError)],
)  # fmt: skip
def test_a_refused_call_changes_nothing(settings, error):
    model = Headed()
    with pytest.raises(error):
        cl.parallelize(model, **settings)
    assert vars(model).keys() == vars(Headed()).keys()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("rows", [1, 8])
def test_checkpoints_inside_and_around(use_reentrant, rows, lanes):
    def inside(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=use_reentrant)
        return x

    blocks = nn.ModuleList(nn.Sequential(nn.PReLU(50), nn.Dropout()) for _ in range(4))
    model = cl.parallelize(nn.Sequential(Model(inside, blocks=blocks)), lanes.first(2))
    for call in (model, functools.partial(checkpoint, model, use_reentrant=use_reentrant)):
        x = torch.ones(rows, 50, device=lanes.device, requires_grad=True)
        output = call(x)
        output.sum().backward()
        assert_same(x.grad, output)


@pytest.mark.parametrize("mode", ["never", "always"])
@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("name", "acd")
def test_a_map_over_the_rows_stays_vectorised(name, chunk_size, mode, lanes):
    answers = set()

    def body(m, x):
        def of_row(row):
            return getattr(m, name)(row / row.abs().sum())

        h = m.c(m.b(m.a(x)))
        answers.add(cl.explain_map(of_row, h).vectorised)
        return m.d(cl.map(of_row, h, chunk_size=chunk_size))

    model, plain = whole(lanes, Model(body), checkpoint=mode)
    for _ in range(2):
        assert_whole(model, plain, lanes.device, torch.randn(16, 4))
    assert used(model) == {"": 8} and answers == {True}


def test_a_transform_gets_the_plain_way(lanes):
    model, plain = whole(lanes, Model(chain))
    x = torch.randn(4, 4)
    assert_same(torch.vmap(model)(x.to(lanes.device)), plain(x))


@pytest.mark.real_device
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_compiled_code(where, dynamic, lanes):
    model, plain = whole(lanes, Headed())
    if where == "inside":
        model.body[2].compile(backend="aot_eager", dynamic=dynamic)
        model.body[8] = torch.compile(model.body[8], backend="aot_eager", dynamic=dynamic)
    call = torch.compile(model, backend="eager", dynamic=dynamic) if where == "around" else model
    x = ids()
    assert_same(outcome(call, x.to(lanes.device))[0], outcome(plain, x)[0])
    assert_same(list(gradients(model).values()), list(gradients(plain).values()))
    assert used(model) == {"": 8}
