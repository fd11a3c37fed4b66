"""torchgpipe.skip, in which a skip has exactly one reader."""

from torch import nn

from crosslane._pipeline.skip import Namespace, check_skips, pop, skippable, stash

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]


def verify_skippables(module: nn.Sequential) -> None:
    """Raise TypeError unless each skip is stashed once, and popped by one later layer."""
    check_skips(module, one_reader=True)
