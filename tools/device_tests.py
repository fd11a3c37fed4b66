"""A pytest plugin that keeps only the tests that take the `device` fixture."""

import pytest


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    others = [item for item in items if not _takes_device(item)]
    config.hook.pytest_deselected(items=others)
    items[:] = filter(_takes_device, items)


def _takes_device(item: pytest.Item) -> bool:
    return "device" in getattr(item, "fixturenames", ())
