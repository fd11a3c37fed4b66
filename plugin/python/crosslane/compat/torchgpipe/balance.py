"""torchgpipe.balance."""

from crosslane._pipeline.balance import balance_by_size, balance_by_time

__all__ = ["balance_by_size", "balance_by_time"]
