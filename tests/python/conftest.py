"""Which tests run on which backend, and the fixtures that give them lanes."""

import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from backends import BACKEND, DEVICE_COUNT, IS_FREE_THREADED, PLACINGS, simulator

# Each mark, whether a test with it can run here, and what it says.
NEEDS = {
    "accelerator": (BACKEND != "cpu", "needs streams: the simulator or CUDA"),
    "several_devices": (DEVICE_COUNT > 1, "needs two devices: the simulator, or several GPUs"),
    "simulator": (BACKEND == "sim", "reads the simulator's counters, or needs its four devices"),
    "real_device": (BACKEND != "sim", "needs what the simulator lacks, such as a compiler"),
    "compiled_lanes": (not IS_FREE_THREADED, "needs compiled code to run on a lane's thread"),
    "cuda": (BACKEND == "cuda", "needs CUDA itself"),
}


def pytest_configure(config):
    for mark, (_, meaning) in NEEDS.items():
        config.addinivalue_line("markers", f"{mark}: {meaning}")


def runs_here(item):
    marks = {mark.name for mark in item.iter_markers()} & set(NEEDS)
    takes_lanes = not {"lanes", "device"}.isdisjoint(item.fixturenames)
    # A test that asks for no lane would only repeat on an accelerator what it does on the CPU.
    is_wanted = BACKEND == "cpu" or takes_lanes or bool(marks - {"compiled_lanes"})
    return is_wanted and all(NEEDS[mark][0] for mark in marks)


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
    others = {item for item in ours if not runs_here(item)}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def pytest_collection_finish():
    gc.freeze()  # The simulator collects garbage after a test, and need not walk the modules.


@pytest.fixture(scope="session", autouse=True)
def gil_stays_off():
    """Importing an extension that needs the GIL turns it on for the rest of the process."""
    yield
    if IS_FREE_THREADED:
        assert not sys._is_gil_enabled()


def pytest_generate_tests(metafunc):
    if "lanes" in metafunc.fixturenames:
        apart = metafunc.definition.get_closest_marker("several_devices") and DEVICE_COUNT > 1
        metafunc.parametrize("lanes", ["devices"] if apart else list(PLACINGS), indirect=True)


@pytest.fixture
def lanes(request):
    """CPU lanes; on an accelerator, once streams of one device and once several devices."""
    return PLACINGS[request.param]


@pytest.fixture
def device():
    """The device of the first lane, for a test that needs no other."""
    return next(iter(PLACINGS.values())).device


@pytest.fixture(autouse=True)
def _seeded_and_checked_for_races():
    torch.manual_seed(0)
    with simulator.checked() if simulator else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("CROSSLANE_BUILD_DIR", Path(__file__).parents[2] / "build"))


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
