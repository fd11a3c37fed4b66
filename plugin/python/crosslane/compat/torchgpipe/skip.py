"""torchgpipe.skip, in which a skip has exactly one reader."""

from crosslane._pipeline.skip import Namespace, pop, skippable, stash
from crosslane.compat.torchgpipe._gpipe import verify_skippables

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]
