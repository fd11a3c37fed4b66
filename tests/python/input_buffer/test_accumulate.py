"""`accumulate`, and `fan_out`, whose backward it is."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from odd_tensors import DTYPES, ODD_TENSORS, small_integers
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import crosslane as cl

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def check_bit_for_bit(dtype, device):
    """Sizes on both sides of a vector's and a thread's share, against a chain of wide adds."""
    wide = torch.promote_types(dtype, torch.float32)
    every_count = [(count, 67) for count in range(1, 26)]  # Each has its own unrolled loop.
    for count, size in [(1, 33), (2, 1), (3, 15), (3, 16), (300, 35), (3, 70_001), *every_count]:
        terms = torch.randn(count, size + 1, device=device).to(dtype)[:, 1:].unbind()
        terms[0][0] = torch.inf
        terms[-1][size // 2] = torch.nan
        expected = sum(term.to(wide) for term in terms).to(dtype)
        assert_close(cl.accumulate(terms), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_sum_is_rounded_once(dtype, device):
    check_bit_for_bit(dtype, device)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_kernel_for_any_processor(capability):
    script = (
        "import torch, test_accumulate as t\n"
        f"assert torch.backends.cpu.get_cpu_capability() == {capability.upper()!r}\n"
        "for dtype in t.FLOATS: t.check_bit_for_bit(dtype, 'cpu')"
    )
    folders = [Path(__file__).parent, Path(__file__).parents[1], Path(cl.__file__).parents[1]]
    path = os.pathsep.join(map(str, folders))
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": capability, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048), (torch.float8_e4m3fn, 32)]
)
@pytest.mark.parametrize("shape", [(), (37,)])
def test_small_terms_are_not_lost(dtype, large, shape, device):
    terms = [torch.full(shape, float(v), device=device).to(dtype) for v in (large, 1, 1, 1, 1)]
    total = cl.accumulate(terms)
    assert total.dtype == dtype
    assert_close(total.float(), torch.full(shape, large + 4.0, device=device), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype, device):
    a, b, c = small_integers((3, 37), dtype, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(cl.accumulate([a, b, c]), a + b + c)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("make", ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_odd_tensors_in_any_place(make, mode, device):
    odd = make(device)
    clean = torch.randn(odd.shape, dtype=odd.dtype, device=device)
    for terms in ([odd], [odd, make(device)], [odd, clean, odd], [clean, odd]):
        with mode():
            assert_close(cl.accumulate(terms), sum(terms))


def test_the_sum_lies_as_the_first_term_does(device):
    first = ODD_TENSORS["channels_last"](device)
    for term in (first, first.long()):
        assert cl.accumulate([term, term.contiguous()]).stride() == first.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [1, 2])
def test_the_sum_is_a_new_tensor(dtype, count, device):
    x = torch.ones(3, dtype=dtype, device=device)
    cl.accumulate([x] * count).zero_()
    assert x.tolist() == [1] * 3


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: cl.accumulate([a * b, a, torch.ones_like(a), b, a]) ** 2,
        lambda a, b: cl.accumulate([a]).mul_(b),
        lambda a, b: [use**power * b for power, use in enumerate(cl.fan_out(a, 3), 1)],
        lambda a, b: cl.fan_out(a * b, 3)[1].sin(),
        lambda a, b: cl.accumulate(cl.fan_out(a * b, 3)) ** 2,
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_to_second_order(function, dtype, device):
    def stacked(a, b):
        return torch.cat(list(torch.atleast_2d(function(a, b))))

    inputs = [torch.randn(3, dtype=dtype, device=device, requires_grad=True) for _ in range(2)]
    assert gradcheck(stacked, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(stacked, inputs, check_fwd_over_rev=True)


def test_each_term_gets_a_gradient_of_its_own(device):
    a, b = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
    (cl.accumulate([a, b]) * 2).sum().backward()
    a.grad.zero_()
    assert b.grad.tolist() == [2] * 3


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([], "tensors is empty"),
        ([torch.ones(2), torch.ones(1)], r"tensors\[1\] is float32 \[1\]"),
        ([torch.ones(2), torch.ones(2).half()], r"tensors\[1\] is float16"),
        ([torch.ones(2), torch.ones(2, device="meta")], r"tensors\[1\] .* on meta"),
    ],
)
def test_terms_that_do_not_fit(terms, message):
    with pytest.raises(ValueError, match="crosslane.accumulate: " + message):
        cl.accumulate(terms)


@pytest.mark.parametrize("make", ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_fan_out_copies_nothing(make, device):
    x = make(device)
    uses = cl.fan_out(x, 2)
    assert_close(uses, [x, x])
    assert [(use.data_ptr(), use.stride()) for use in uses] == [(x.data_ptr(), x.stride())] * 2


def test_fan_out_sums_half_gradients_in_float32(device):
    x = torch.ones(3, dtype=torch.bfloat16, device=device, requires_grad=True)
    grads = [torch.full_like(x, value) for value in (1, 1, 256, 1, 1)]
    torch.autograd.backward(cl.fan_out(x, 5), grads)
    assert x.grad.tolist() == [260] * 3


def test_fan_out_counts(device):
    x = torch.ones(2, device=device, requires_grad=True)
    assert cl.fan_out(x, 0) == []
    cl.fan_out(x, 1)[0].sum().backward()
    assert x.grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match="crosslane.fan_out: n is -1"):
        cl.fan_out(x, -1)


@pytest.mark.parametrize("written", ["use", "source"])
def test_a_write_under_fan_out_is_an_error_and_not_a_wrong_gradient(written, device):
    source = torch.ones(2, device=device, requires_grad=True) * 2
    first, second = cl.fan_out(source, 2)
    with pytest.raises(RuntimeError, match="is a view and .* modified inplace"):
        (first if written == "use" else source).mul_(3)
        second.sum().backward()
