"""A small U-Net that removes noise, in plain PyTorch.

noisy ─┬─ encoder 0 ─┬──────────── skip ─────────────── decoder 0 ── head ── + ── denoised
       │             └─ encoder 1 ─┬─ skip ── decoder 1 ─┘                   │
       │                           └─ middle ──┘                             │
       └─────────────────────────────────────────────────────────────────────┘
"""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.SiLU(),
    )


class Decoder(nn.Module):
    """Doubles the resolution, and takes the fine detail from an encoder's skip."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose2d(inputs, outputs, 2, stride=2)
        self.merge = convolutions(2 * outputs, outputs)

    def forward(self, features: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.merge(torch.cat([self.upsample(features), skip], dim=1))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 48)) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(convolutions(*pair) for pair in pairwise((3, *widths[:-1])))
        self.middle = convolutions(*widths[-2:])
        self.decoders = nn.ModuleList(Decoder(*pair) for pair in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        features = noisy - 0.5
        skips = []
        for encoder in self.encoders:
            features = encoder(features)
            skips.append(features)
            features = F.avg_pool2d(features, 2)
        features = self.middle(features)
        for decoder in self.decoders:
            features = decoder(features, skips.pop())
        return noisy + self.head(features)


def psnr(denoised: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
    """The peak signal-to-noise ratio of one patch, in decibels. Higher is better."""
    return -10 * torch.log10((denoised - clean).square().mean() + 1e-8)
