import pytest
import torch

import crosslane as cl


class NativePortal:
    """torch.classes.crosslane.Portal, whose getters are methods, with cl.Portal's properties."""

    def __init__(self, *args):
        self._native = torch.classes.crosslane.Portal(*args)

    def __getattr__(self, name):
        method = getattr(self._native, name)
        return method() if name in ("tensor", "tensor_life", "grad") else method


@pytest.fixture(params=[cl.Portal, NativePortal], ids=["python", "native"])
def new_portal(request):
    return request.param


@pytest.fixture
def leaf(device):
    def make(*shape):
        return torch.randn(shape or (3,), dtype=torch.float64, device=device, requires_grad=True)

    return make


@pytest.fixture
def trip(new_portal):
    """Sends a skip past the main flow, and returns both."""

    def run(main, skip):
        portal = new_portal(skip)
        main, phony = cl.fork(cl.join(main, portal.blue()))
        return main, portal.orange(phony)

    return run
