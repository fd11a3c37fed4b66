"""Tensors as users bring them. Each maker takes a device."""

import torch

DTYPES = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.int64,
    torch.uint8,
    torch.bool,
]


def _randn(device, *shape, dtype=None):
    return torch.randn(shape, device=device, dtype=dtype)


ODD_TENSORS = {
    "transposed": lambda d: _randn(d, 7, 5).t(),
    "strided": lambda d: _randn(d, 6, 20)[1:, 1::3],
    "offset": lambda d: _randn(d, 40)[3:],
    "expanded": lambda d: _randn(d, 7).expand(5, 7),
    "overlapping": lambda d: _randn(d, 11).unfold(0, 7, 1),
    "channels_last": lambda d: _randn(d, 2, 3, 4, 5).to(memory_format=torch.channels_last),
    "empty": lambda d: _randn(d, 0, 3),
    "zero_dim": lambda d: _randn(d),
    "conjugate": lambda d: _randn(d, 5, dtype=torch.complex64).conj(),
    "negated": lambda d: _randn(d, 5, dtype=torch.complex64).conj().imag,
    "inference": torch.inference_mode()(lambda d: _randn(d, 5)),
}


def small_integers(shape, dtype, device):
    """Values whose sums are exact in every dtype. A third are zero."""
    return torch.randint(3, shape, device=device).to(dtype)
