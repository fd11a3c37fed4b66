"""./dev gpu: for a borrowed machine that has its own torch, no network and little time."""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

from tools.shell import BUILD, DevError, announce, run_all
from tools.workspace import Workspace

STEPS = ("build", "test", "bench")

_PRINT_GPU_ARCHITECTURES = """\
import torch
capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
print(";".join(sorted({f"{major}{minor}" for major, minor in capabilities})))
"""


def run_steps(steps: list[str], arguments: list[str]) -> None:
    """Runs the steps. Each starts by bringing the build up to date, so any can be run alone."""
    for module in ("torch", "pytest") if "test" in steps else ("torch",):
        if not importlib.util.find_spec(module):
            raise DevError(
                f"{sys.executable} has no {module}. Install it, or run `PYTHON dev gpu` with a "
                "Python that has it."
            )
    architectures = subprocess.check_output(
        [sys.executable, "-c", _PRINT_GPU_ARCHITECTURES], text=True
    ).strip()
    if not architectures:
        announce("torch sees no GPU, so this runs on the CPU")
    space = _workspace(architectures)

    announce("build")
    space.build(*(arguments if steps == ["build"] else []))

    device = "cuda" if architectures else "cpu"
    commands = {
        "test": ("-m", "pytest", "-p", "tools.device_tests"),
        "bench": ("-m", "benchmarks", "--device", device),
    }
    run_all(
        {s: partial(space.run_python, *commands[s], *arguments) for s in steps if s in commands}
    )


def _workspace(architectures: str) -> Workspace:
    options = ["-DCROSSLANE_GOOGLETEST=OFF"]
    if architectures:
        options.append(f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")
    return Workspace.inside(BUILD / "gpu", Path(sys.executable), tuple(options))
