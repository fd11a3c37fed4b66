"""The interfaces of torchgpipe, and of the Pipe that PyTorch had up to 2.3, over `Pipeline`."""

from crosslane.compat import torchgpipe
from crosslane.compat._pipe import NoChunk, Pipe, WithDevice

__all__ = ["NoChunk", "Pipe", "WithDevice", "torchgpipe"]
