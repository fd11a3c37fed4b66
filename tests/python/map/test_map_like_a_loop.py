"""Where vmap's rule is not the op's, map gives the loop's answer."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import crosslane as cl

SLICES, SAMPLES = 3, 6
# Of a sample's tensors, those that are mapped. The others are shared.
ALL, FIRST, LAST = slice(None), slice(1), slice(-1, None)


def looped(f, xs):
    rows = [
        f(pytree.tree_map(lambda x, at=at: x[at], xs))
        for at in range(len(pytree.tree_leaves(xs)[0]))
    ]
    return pytree.tree_map(lambda *column: torch.stack(column), *rows)


def outcome(run, f, xs, shared=()):
    xs = pytree.tree_map(lambda x: x.detach().requires_grad_(x.is_floating_point()), xs)
    outputs = pytree.tree_leaves(run(f, xs))
    roots = [one for one in outputs if one.requires_grad]
    sources = [one for one in (*pytree.tree_leaves(xs), *shared) if one.requires_grad]
    probes = [
        torch.arange(one.numel(), device=one.device).cos().view(one.shape).to(one) for one in roots
    ]
    grads = torch.autograd.grad(roots, sources, probes, materialize_grads=True) if roots else ()
    return outputs, [one.to_dense() for one in grads]


@pytest.mark.parametrize("op", [torch.max, torch.min, torch.median, torch.nanmedian])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_ties_share_the_gradient(op, chunk_size, device):
    rows = [[1, 1, 1], [0.1, 0.1, -7], [math.inf, math.inf, 0], [math.nan, 1, math.nan], [1, 2, 3]]
    xs = torch.tensor(rows, device=device)
    assert cl.explain_map(op, xs).vectorised
    mapped = outcome(lambda f, xs: cl.map(f, xs, chunk_size=chunk_size), op, xs)
    assert_close(mapped, outcome(looped, op, xs), equal_nan=True, rtol=0, atol=1e-7)


@pytest.mark.parametrize("op", [torch.max, torch.min, torch.median])
def test_a_tie_of_zeros_keeps_its_sign(op, device):
    xs = torch.tensor([[-0.0, -0.0], [0.0, 0.0]], device=device, requires_grad=True)
    assert cl.map(op, xs).signbit().tolist() == [True, False]


def test_more_ties_than_a_half_can_count():
    xs = torch.ones(2, 70_000, dtype=torch.float16, requires_grad=True)
    (1000 * cl.map(torch.max, xs)).sum().backward()
    assert_close(xs.grad, torch.full_like(xs, 1000 / 70_000))


def test_an_embedding_counts_each_slices_own_indices(device):
    table = nn.Embedding(2, 1, scale_grad_by_freq=True, device=device)
    cl.map(table, torch.zeros(4, 1, dtype=torch.long, device=device)).sum().backward()
    assert table.weight.grad.flatten().tolist() == [4, 0]


@pytest.mark.parametrize("chunk_size", [None, 100])
def test_gradients_are_summed_in_grad_dtype(chunk_size):
    weight, ones = (
        torch.ones((), dtype=torch.bfloat16, requires_grad=True),
        torch.ones(1001).bfloat16(),
    )
    for grad_dtype in (torch.bfloat16, torch.float32):  # The first leaves a strategy in the cache.
        weight.grad, weight.grad_dtype = None, grad_dtype
        cl.map(torch.mul, ones, weight, chunk_size=chunk_size).sum().backward()
    assert weight.grad.item() == 1001


def test_a_loop_holds_its_output_once():
    def body(x):
        return (x if x > 0 else -x).expand(2**16) + 1

    xs = torch.randn(50, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        ys = cl.map(body, xs)
    held = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda one: one.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    assert ys.nbytes <= peak < 1.1 * ys.nbytes
    assert_close(torch.autograd.grad(ys.sum(), xs)[0], xs.sign() * 2**16)


def test_slices_of_several_dtypes_are_promoted_as_by_stack():
    def body(x):
        return x.square() if x < 2 else x.double().sin()

    assert_close(outcome(cl.map, body, torch.arange(4.0)), outcome(looped, body, torch.arange(4.0)))


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def slices_like(tensor):
    """As it is; with ties or repeated indices; and in another order."""
    flat = tensor.detach().flatten()
    tied = (
        flat[torch.arange(len(flat)) // 2 * 2]
        if tensor.is_floating_point()
        else flat[:1].expand(len(flat))
    )
    return torch.stack([flat, tied, flat.flip(0)]).view(SLICES, *tensor.shape)


def differences_in(op, sample, which):
    """Nothing for a sample that a loop refuses, or on which it does not repeat itself."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, one in enumerate(leaves) if is_tensor(one) and one.layout == torch.strided]
    mapped = places[which]
    for at in places:
        leaves[at] = leaves[at].double() if leaves[at].is_floating_point() else leaves[at]
    if not places or (which != ALL and len(places) == 1):
        return None
    for at in set(places) - set(mapped):
        leaves[at] = leaves[at].detach().requires_grad_(leaves[at].is_floating_point())
    shared = [leaves[at] for at in places if at not in mapped]

    def body(slices):
        given = dict(zip(mapped, slices, strict=True))
        first, args, kwargs = spec.unflatten([given.get(at, one) for at, one in enumerate(leaves)])
        return [one for one in pytree.tree_leaves(op(first, *args, **kwargs)) if is_tensor(one)]

    try:
        xs = [slices_like(leaves[at]) for at in mapped]
        expected = outcome(looped, body, xs, shared)
        assert_close(outcome(looped, body, xs, shared), expected, equal_nan=True)
        assert expected[0]
    except Exception:
        return None
    try:
        assert_close(
            outcome(cl.map, body, xs, shared), expected, equal_nan=True, rtol=1e-6, atol=1e-7
        )
    except Exception as error:
        is_refused = "would mutate" in str(error)
        return (
            "" if is_refused else f"{op.name} {op.variant_test_name}: {sample.summary()}: {error}"
        )
    return ""


# Slices draw other numbers than a loop. The others give values that are unset, that depend on where
# a slice lies in memory, or that are one of many, as the factor of a singular matrix is.
RANDOM = (
    "rand",
    "dropout",
    "bernoulli",
    "multinomial",
    "normal",
    "uniform",
    "cauchy",
    "geometric",
    "exponential",
    "rrelu",
    "fractional",
    "lowrank",
)
UNSPECIFIED = ("empty", "as_strided", "resize", "linalg.polar")
OPS = [
    op
    for op in op_db
    if torch.float64 in op.dtypes and not any(one in op.name for one in RANDOM + UNSPECIFIED)
]
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_pytorchs_own_samples(part, one_thread):
    """Threads would race for a repeated index, as in max_unpool."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in OPS[part::PARTS]:
            samples = list(op.sample_inputs("cpu", torch.float64))
            for sample in samples[:: max(1, len(samples) // SAMPLES)]:
                found += [differences_in(op, sample, which) for which in (ALL, FIRST, LAST)]
    assert found.count("") > 200
    assert not any(found), "\n".join(one[:400].replace("\n", " ") for one in found if one)


@pytest.mark.parametrize(
    "op", [torch.eq, torch.gt, torch.le, torch.mul, torch.div, torch.remainder]
)
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(torch.float64, torch.float32), (torch.float32, torch.float16), (torch.int64, torch.uint8)],
)
def test_a_scalar_slice_that_is_wider_than_the_other_operand(op, wide, narrow):
    xs = torch.tensor([1.1, 2.3, 7.7, 65_537], dtype=torch.float64).to(wide)
    shared = torch.tensor([1.1, 2.3, 7.7, 0.001], dtype=torch.float64).to(narrow)
    assert_close(*(outcome(run, lambda x: op(shared, x), xs) for run in (cl.map, looped)))


def test_strides_into_slices_that_overlap():
    def body(x):
        return x.as_strided((2,), (1,))

    xs = torch.randn(4).expand(3, 4)
    assert_close(outcome(cl.map, body, xs), outcome(looped, body, xs))


@pytest.mark.parametrize("op", ["flip", "index_fill"])
def test_compiled_where_vmap_cannot_be_traced(op):
    xs, value = torch.randn(4, 3), torch.randn((), requires_grad=True)
    index = torch.tensor([0, 0, 2])

    def body(x):
        return x[0].flip(0) * value if op == "flip" else x.index_fill(0, index, value)

    compiled = torch.compile(lambda f, xs: cl.map(f, xs), backend="aot_eager")
    assert_close(outcome(compiled, body, xs, [value]), outcome(looped, body, xs, [value]))
