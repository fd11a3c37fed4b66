"""The same U-Net and its gradients, written with crosslane."""

import torch
from torch.nn import functional as F

import crosslane as cl
from unet import UNet, psnr

MICRO_BATCHES = 2


class PortalUNet(UNet):
    """Its skips travel by portal, so nothing between an encoder and its decoder holds them."""

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        features = noisy - 0.5
        portals = []
        for encoder in self.encoders:
            # Two uses of one tensor: their gradients will meet in an input buffer.
            features, skip = cl.fan_out(encoder(features), 2)
            portals.append(cl.Portal(skip))
            features = F.avg_pool2d(cl.join(features, portals[-1].blue()), 2)
        features = self.middle(features)
        for decoder in self.decoders:
            features, phony = cl.fork(features)
            features = decoder(features, portals.pop().orange(phony))
        return noisy + self.head(features)


def backpropagate(model: PortalUNet, noisy: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
    """Sets each parameter's gradient for raising the batch's mean PSNR. Returns each patch's."""
    parameters = list(model.parameters())
    gradients = cl.InputBuffer(len(parameters))
    scores = []
    for inputs, targets in zip(noisy.chunk(MICRO_BATCHES), clean.chunk(MICRO_BATCHES), strict=True):
        # psnr is written for one patch, and map runs it over all of them at once.
        score = cl.map(lambda pair: psnr(*pair), (model(inputs), targets))
        loss = -score.sum() / len(noisy)
        for slot, gradient in enumerate(torch.autograd.grad(loss, parameters)):
            gradients.add(slot, gradient)
        scores.append(score.detach())
    for parameter, gradient in zip(parameters, gradients.variables(), strict=True):
        parameter.grad = gradient
    return torch.cat(scores)
