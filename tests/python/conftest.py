import os
from pathlib import Path

import pytest
import torch

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def two_lanes(device):
    """Two lanes of the device: shares of the cores, or streams of one GPU."""
    return ["cuda:0", "cuda:0/1"] if device.type == "cuda" else ["cpu:0", "cpu:1"]


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("CROSSLANE_BUILD_DIR", Path(__file__).parents[2] / "build"))
