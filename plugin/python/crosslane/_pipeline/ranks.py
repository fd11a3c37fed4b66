"""Talking to the other ranks of a process group, a bucket of tensors at a time."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 25 * 2**20


def buckets_of(
    tensors: Sequence[Tensor], dtype_of: Callable[[Tensor], torch.dtype]
) -> list[list[Tensor]]:
    """Group tensors by dtype, in a way that depends only on their order, dtypes and sizes."""
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        dtype = dtype_of(tensor)
        bucket, size = filling.get(dtype, ([], _BUCKET_BYTES))
        if size >= _BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[dtype] = bucket, size + tensor.numel() * dtype.itemsize
    return buckets


def parts_of(flat: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    """Views of a flat tensor, shaped like the tensors of its bucket."""
    parts = flat.split([tensor.numel() for tensor in bucket])
    return [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)]


def checksum(value: object) -> float:
    """A number that is the same on all ranks where the value prints the same."""
    return float(zlib.crc32(repr(value).encode()))


class Ranks:
    """A process group. All that it sends goes through one device, as NCCL prefers."""

    def __init__(self, group: Any, device: torch.device) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"crosslane.Pipeline: process_group is a {type(group).__name__}; pass a group that "
                "this rank is in, such as torch.distributed.group.WORLD"
            )
        self._group = group
        self._is_lost = False
        self.size: int = group.size()
        self.device = torch.device("cpu") if dist.get_backend(group) == "gloo" else device

    def flat_zeros(self, bucket: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Room for a bucket, on the device from which it is sent."""
        return torch.zeros(sum(one.numel() for one in bucket), dtype=dtype, device=self.device)

    def start_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start summing a tensor over the ranks, in place. The result waits for the sum."""
        with self._talking():
            work: Any = dist.all_reduce(tensor, group=self._group, async_op=True)

        def wait() -> Tensor:
            with self._talking():
                work.wait()
            if tensor.device.type != "cpu":
                tensor.record_stream(torch.accelerator.current_stream(tensor.device))
            return tensor

        return wait

    def start_sharing(self, row: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Start telling the others some numbers. The result waits for each rank's."""
        table = torch.zeros(self.size, len(row), dtype=torch.float64, device="cpu")
        table[self._group.rank()] = torch.tensor(row, dtype=torch.float64, device="cpu")
        wait = self.start_sum(table.to(self.device))
        return lambda: wait().tolist()

    @torch.no_grad()
    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Give the tensors the values that they have on the group's first rank."""
        for bucket in buckets_of(tensors, lambda tensor: tensor.dtype):
            flat = self.flat_zeros(bucket, bucket[0].dtype)
            pairs = list(zip(parts_of(flat, bucket), bucket, strict=True))
            for part, tensor in pairs:
                part.copy_(tensor)
            with self._talking():
                first = dist.get_global_rank(self._group, 0)
                # As bytes, since the backends do not know every dtype.
                dist.broadcast(flat.view(torch.uint8), first, self._group)
            for part, tensor in pairs:
                tensor.copy_(part)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        advice = "a rank has died or fallen behind; restart all ranks from a checkpoint"
        if self._is_lost:
            raise RuntimeError(f"crosslane.Pipeline: the process group failed earlier: {advice}")
        try:
            yield
        except RuntimeError as error:
            self._is_lost = True
            raise RuntimeError(f"crosslane.Pipeline: the process group failed: {advice}") from error

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            "crosslane.Pipeline: one with a process_group cannot be pickled; save its state_dict()"
        )
