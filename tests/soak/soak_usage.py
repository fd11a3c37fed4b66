"""What the process holds, and how far each figure may rise in a run without a leak."""

import ctypes
import gc
import os
import re
import sys
import time
from pathlib import Path

import torch

# Whatever the number of steps, so that a longer run finds a smaller leak.
ALLOWED_GROWTH = {
    "threads": 0,
    "tensors": 0,
    "Python blocks": 1000,
    "malloc KiB": 64,
    "resident KiB": 4096,
}

_libc = ctypes.CDLL(None)


def measure():
    gc.collect()
    _libc.malloc_trim(0)
    (resident,) = re.findall(r"VmRSS:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {
        "threads": _threads(),
        "tensors": sum(issubclass(type(one), torch.Tensor) for one in gc.get_objects()),
        "Python blocks": sys.getallocatedblocks(),
        "malloc KiB": _malloc_bytes() // 1024,
        "resident KiB": int(resident),
    }


def rises(before, after):
    return [
        f"{name} rose from {before[name]} to {after[name]}, by more than {allowed}"
        for name, allowed in ALLOWED_GROWTH.items()
        if after[name] - before[name] > allowed
    ]


def _threads():
    time.sleep(0.1)  # A thread that has been joined stays in the list for a moment.
    return len(os.listdir("/proc/self/task"))


def _malloc_bytes():
    """The bytes in use in all of glibc's heaps, which, unlike resident memory, counts no holes."""
    is_wide = hasattr(_libc, "mallinfo2")

    class Info(ctypes.Structure):
        _fields_ = (("figures", (ctypes.c_size_t if is_wide else ctypes.c_uint) * 10),)

    mallinfo = _libc.mallinfo2 if is_wide else _libc.mallinfo
    mallinfo.restype = Info
    _, _, _, _, mapped, _, _, in_heaps, _, _ = mallinfo().figures
    return mapped + in_heaps
