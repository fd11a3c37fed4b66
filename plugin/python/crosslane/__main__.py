"""`python -m crosslane`: what is installed, and what it can run on."""

import platform

import torch

from crosslane._lane import Lane
from crosslane._loader import cmake_prefix_path, library_path
from crosslane._native import ops


def _lanes() -> list[str]:
    threads = torch.get_num_threads()
    names = "cpu:0" if threads == 1 else f"cpu:0 to cpu:{threads - 1}"
    lanes = [f"{names} (a thread each; further CPU lanes take turns)"]
    for index in range(torch.accelerator.device_count() if _has_accelerator() else 0):
        lane = Lane(index)
        describe = getattr(torch.get_device_module(lane.device), "get_device_name", None)
        lanes.append(f"{lane} ({describe(index)})" if describe else str(lane))
    return lanes


def _has_accelerator() -> bool:
    return Lane(0).device.type != "cpu"


def _main() -> None:
    build = ops._build_info()
    rows = [
        ("crosslane", build["version"]),
        ("torch", torch.__version__),
        ("Python", platform.python_version()),
        ("built by", build["compiler"]),
        ("library", library_path),
        ("CMake prefix", cmake_prefix_path),
        ("vector instructions", build["vector instructions"]),
        ("CUDA kernels", build["CUDA kernels"]),
        *(("" if index else "lanes", lane) for index, lane in enumerate(_lanes())),
    ]
    for label, value in rows:
        print(f"{label:20} {value}")


if __name__ == "__main__":
    _main()
