import gc

import pytest
import simulator
import torch


def _bytes_in_use():
    return sum(map(simulator.memory_allocated, simulator.DEVICES))


@pytest.fixture(autouse=True)
def no_unclaimed_races():
    """Starts each test on idle devices, and fails it if it leaves a race unclaimed.

    A test claims the races that it expects with `simulator.expect_races` or `claim_races`.
    """
    for device in reversed(simulator.DEVICES):
        torch.accelerator.set_stream(simulator.default_stream(device))
    torch.accelerator.set_device_index(0)
    simulator.reset()
    bytes_before = _bytes_in_use()
    yield
    # Blocks are checked as they are freed, so free those that only a cycle still holds.
    if _bytes_in_use() > bytes_before:
        gc.collect()
    simulator.assert_no_races()
