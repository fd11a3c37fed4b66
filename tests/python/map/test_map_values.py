"""A map equals the loop, whichever way it runs."""

from collections import namedtuple

import pytest
import torch
from map_oracle import assert_like_loop, every_body, every_path, leaf, loop
from torch import nn
from torch.testing import assert_close

import crosslane as cl


@every_path
@every_body
def test_bodies(run, body, device):
    assert_like_loop(run, body, leaf(5, 4, device=device), leaf(4, 4, device=device))


@every_path
def test_pytrees_none_integers_and_plain_arguments(run):
    Pair = namedtuple("Pair", "value index")

    def body(x, options, power):
        y = x["a"] * x["b"][0] * options["w"] + x["b"][1]
        return {"y": y**power, "none": None, "pair": Pair(y.max(), y.argmax()), "up": [y > 0]}

    xs = {"a": leaf(5, 3), "b": (leaf(5), torch.arange(5))}
    assert_like_loop(run, body, xs, {"w": leaf(3), "name": "unused"}, 2)


@every_path
@pytest.mark.parametrize("result", [None, (), {"a": None}])
def test_no_tensor_outputs(run, result):
    assert run(lambda x: result, leaf(5, 3)) == result


@every_path
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.ReLU(inplace=True)), (4,)),
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2).eval()), (1, 2, 3, 3)),
        (lambda: nn.GRU(4, 3), (2, 4)),
        (lambda: nn.LSTM(4, 3), (2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), (3, 4)),
        (
            lambda: (
                nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
            ),
            (1, 3, 4),
        ),
    ],
    ids=["dense", "conv", "gru", "lstm", "attention", "frozen attention"],
)
def test_modules(run, make, shape):
    module = make().double()
    assert_like_loop(run, module, leaf(5, *shape), closed_over=module.parameters())


@every_path
@pytest.mark.parametrize(
    "make",
    [
        lambda: leaf(4, 5).t(),
        lambda: leaf(10, 8)[::2, ::2],
        lambda: leaf(1, 4).expand(5, 4),
        lambda: leaf(5, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        lambda: leaf(5),
        lambda: leaf(1, 4),
        lambda: leaf(5, 0),
        lambda: leaf(5, 4, dtype=torch.bfloat16),
        lambda: torch.arange(10).view(5, 2),
    ],
    ids=[
        "transposed",
        "strided",
        "expanded",
        "channels_last",
        "scalars",
        "one",
        "hollow",
        "bfloat16",
        "integer",
    ],
)
def test_tensors_as_users_bring_them(run, make):
    xs = make().detach()
    xs.requires_grad_(xs.is_floating_point())
    assert_like_loop(run, lambda x: (x * 2).contiguous().view(-1), xs)
    assert run(lambda x: x * 2, xs).is_contiguous()


@every_path
def test_outputs_are_copies(run):
    xs, w = torch.ones(3, 2), torch.ones(2)
    same, again, shared = run(lambda x: (x, x, w), xs)
    same.zero_()
    shared[0] = 0
    assert_close((xs, again, w, shared[1:]), (torch.ones(3, 2),) * 2 + (torch.ones(2), xs[1:]))


@every_path
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(run, mode):
    xs, w = leaf(5, 4), leaf(4, 4)
    with mode():
        got = run(lambda x: (x @ w).relu_(), xs.clone())
    assert not got.requires_grad
    assert_close(got, (xs @ w).relu())


@every_path
def test_inference_tensors_beside_parameters(run):
    with torch.inference_mode():
        xs = torch.randn(5, 4)
    w = leaf(4)
    assert_like_loop(run, lambda x: (x + w).sin(), xs, closed_over=[w])


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_branch_on_a_value(chunk_size):
    xs = torch.tensor([1.0, -3.0], requires_grad=True)
    got = cl.map(lambda x: 2 * x if x > 0 else -x, xs, chunk_size=chunk_size)
    got.sum().backward()
    assert (got.tolist(), xs.grad.tolist()) == ([2, 3], [2, -1])


@every_path
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[x > 0].sum(),
        lambda x: x * x.tolist()[0],
        lambda x: x * torch.from_numpy(x.detach().numpy() * 2),
        lambda x: x * x.data,
        lambda x: x * torch.tensor([x[0].detach(), 1, 2]),
        lambda x: x * torch.histc(x.detach(), 3),
        lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
        lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
        lambda x: torch.vmap(torch.sin)(x),
        lambda x: cl.map(lambda y: y * 2 if y > 0 else -y, x),
    ],
    ids=[
        "mask",
        "tolist",
        "numpy",
        "data",
        "literal",
        "unbatched",
        "autograd",
        "grad",
        "vmap",
        "nested_branch",
    ],
)
def test_awkward_bodies(run, body):
    assert_like_loop(run, body, leaf(5, 3))


@every_path
@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: x * w,
        lambda x, w: w.clamp(min=x),
        lambda x, w: torch.where(w > 0, x, w),
        lambda x, w: x.roll(1) + w,
    ],
    ids=["mul", "clamp", "where", "roll"],
)
def test_slices_with_no_dimensions_behave_as_scalars(run, body):
    assert_like_loop(run, body, leaf(5), torch.randn(3))


@every_path
def test_maps_nest_three_deep(run):
    xs, w = leaf(3, 3, 3, 2), leaf(2)

    def nest(mapper):
        return mapper(
            lambda a: mapper(lambda b: mapper(lambda c: (c * w).sin() * a[0] + b, b), a), xs
        )

    got, expected = nest(run), nest(loop)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), (xs, w)) for y in (got, expected)))


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (lambda x, w: (x * w).sum(), (0,)),
        (lambda x, w: (x * w).reshape(-1, 1), (0, 3, 1)),
        (lambda x, w: torch.conv1d(x[None], w[None, None]), (0, 1, 1)),
        (lambda x, w: torch.dropout(x * w, 0.5, True), (0, 3)),
        (lambda x, w: cl.map(lambda y: y * w, x), (0, 3, 3)),
    ],
)
def test_zero_slices(body, shape, chunk_size):
    xs, w = leaf(0, 3), leaf(3)
    got = cl.map(body, xs, w, chunk_size=chunk_size)
    assert (got.shape, got.dtype) == (shape, xs.dtype)
    got.sum().backward()
    assert w.grad is None or not w.grad.any()
