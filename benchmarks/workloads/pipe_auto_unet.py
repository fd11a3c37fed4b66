"""UNet2DModel, 32 to 64 channels, on 32 x 3 x 32 x 32, 16 chunks, 2 lanes, no recompute."""

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import automatic
from benchmarks.harness import Bench


def make() -> tuple[nn.Module, dict[str, Tensor]]:
    from diffusers import UNet2DModel

    model = UNet2DModel(sample_size=32, block_out_channels=(32, 32, 64, 64), layers_per_block=1)
    return model, {"sample": torch.randn(32, 3, 32, 32), "timestep": torch.randint(1000, (32,))}


def loss(output: Any) -> Tensor:
    return output.sample.square().mean()


def run(bench: Bench) -> None:
    if importlib.util.find_spec("diffusers") is None:
        print("  skipped: diffusers is not installed")
        return
    cuts = ("up_blocks.1", "up_blocks.1.resnets.1", "up_blocks.2", "up_blocks.2.resnets.1")
    automatic.compare(bench, automatic.Job(make, loss, 16, cuts))
