"""Cutting any model into stages.

trace ──► steps ──► cuts ──► plan ──► a Cut for the runner
  │         │        │
watch     whole    cost, effects
"""

from crosslane._pipeline.automatic.plan import PortalInfo, StageInfo
from crosslane._pipeline.automatic.stages import AutomaticStages

__all__ = ["AutomaticStages", "PortalInfo", "StageInfo"]
