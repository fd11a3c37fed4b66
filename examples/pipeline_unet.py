"""The same U-Net as a row of layers with declared skips, cut into a pipeline on two CPU lanes."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import crosslane as cl
from unet import Decoder, UNet, psnr

Commands = Generator[Any, Tensor, Tensor]


@cl.skippable(stash=["noisy"])
class Centre(nn.Module):
    def forward(self, noisy: Tensor) -> Commands:
        yield cl.stash("noisy", noisy)
        return noisy - 0.5


@cl.skippable(stash=["detail"])
class Down(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, features: Tensor) -> Commands:
        # Two uses of one tensor: their gradients will meet in an input buffer.
        features, detail = cl.fan_out(self.encoder(features), 2)
        yield cl.stash("detail", detail)
        return F.avg_pool2d(features, 2)


@cl.skippable(pop=["detail"])
class Up(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, features: Tensor) -> Commands:
        detail = yield cl.pop("detail")
        return self.decoder(features, detail)


@cl.skippable(pop=["noisy"])
class Correct(nn.Module):
    def forward(self, correction: Tensor) -> Commands:
        noisy = yield cl.pop("noisy")
        return noisy + correction


def pipeline_of(unet: UNet) -> cl.Pipeline:
    """A pipeline that shares the U-Net's parameters."""
    fine, coarse = cl.Namespace(), cl.Namespace()
    layers = nn.Sequential(
        Centre(),
        Down(unet.encoders[0]).isolate(fine),
        Down(unet.encoders[1]).isolate(coarse),
        unet.middle,
        Up(unet.decoders[0]).isolate(coarse),
        Up(unet.decoders[1]).isolate(fine),
        unet.head,
        Correct(),
    )
    # The model is small, so recomputing would cost time and save nothing that matters.
    return cl.Pipeline(layers, [4, 4], devices=["cpu:0", "cpu:1"], chunks=4, checkpoint="never")


def loss_and_scores(denoised: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
    # psnr is written for one patch, and map runs it over all of them at once.
    scores = cl.map(lambda pair: psnr(*pair), (denoised, clean))
    return -scores.mean(), scores


def backpropagate(pipe: cl.Pipeline, noisy: Tensor, clean: Tensor) -> Tensor:
    """Sets each parameter's gradient for raising the batch's mean PSNR. Returns each patch's."""
    pipe.zero_grad()
    _, scores = pipe.train_step(noisy, target=clean, loss_fn=loss_and_scores)
    return torch.cat(scores)
