"""Peak memory of one step, in a fresh process where no other contender has shaped the heap."""

import ctypes
import gc
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.contender import Contender, prepare


def peak_bytes(contender: Contender, device: torch.device) -> int:
    """How far one warm step raises the memory in use: resident on the CPU, allocated on a GPU."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, contender, device).result()


def _measure(contender: Contender, device: torch.device) -> int:
    step = prepare(contender, device)
    step()  # The first call also loads code and runs compilers.
    gc.collect()

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before

    # Heap that the first call freed would otherwise be used again without being counted.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
    before = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
