"""torch.distributed.pipeline.sync.Pipe, as of PyTorch 2.3."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from crosslane._pipeline import batches
from crosslane.compat._partitioned import ChunkingPipeline, Partitioned


@dataclass(frozen=True)
class NoChunk(batches.NoChunk):
    """Marks a tensor that every micro-batch gets whole."""

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, Tensor):
            raise TypeError(
                f"crosslane.compat.NoChunk: it got a {type(self.tensor).__name__}; only a tensor "
                "needs it, as nothing else is cut"
            )


class WithDevice(nn.Module):
    """Names the device of a layer, which `Pipe` otherwise takes from its parameters."""

    def __init__(self, module: nn.Module, device: torch.device | str | int) -> None:
        super().__init__()
        self._module = module
        self.device = torch.device(device)

    @property
    def module(self) -> nn.Module:
        """The layer."""
        return self._module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layer."""
        return self._module(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Result:
    """Stands where Pipe returned an RRef."""

    _value: Any

    def local_value(self) -> Any:
        """The model's output."""
        return self._value

    def to_here(self, timeout: float | None = None) -> Any:
        """The model's output."""
        return self._value


class _Partition(nn.Sequential):
    """A tuple that a layer returns becomes the next one's arguments."""

    def forward(self, *inputs: Any) -> Any:
        value = inputs
        for layer in self:
            value = layer(*value) if isinstance(value, tuple) else layer(value)
        return value


class _UnpackingPipeline(ChunkingPipeline):
    @staticmethod
    def _call_layer(layer: nn.Module, value: Any) -> Any:
        return layer(*value) if isinstance(value, (tuple, list)) else layer(value)

    @staticmethod
    def _join(outputs: list[Any]) -> Any:
        if not isinstance(outputs[0], (tuple, list)):
            return batches.join(outputs)
        columns = [list(column) for column in zip(*outputs, strict=True)]
        if any(type(one) is not type(column[0]) for column in columns for one in column):
            raise TypeError(f"{Pipe._name}: an output's type differs between micro-batches")
        return tuple(batches.join(one) if isinstance(one[0], Tensor) else one for one in columns)


class Pipe(Partitioned):
    """A pipeline whose stages are where the layers already are.

    Neighbours on one accelerator form a partition, and each layer on the CPU is one by itself.
    """

    _name = "crosslane.compat.Pipe"
    _pipeline_class = _UnpackingPipeline

    def __init__(
        self,
        module: nn.Sequential,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__(module, chunks, checkpoint, deferred_batch_norm)
        partitions: list[nn.Sequential] = []
        devices: list[torch.device] = []
        for name, layer in module.named_children():
            device = _device_of(name, layer)
            if device.type == "cpu" or [device] != devices[-1:]:
                partitions.append(_Partition())
                devices.append(device)
            partitions[-1].extend(_flattened(layer))
        self._place(partitions, devices)

    def forward(self, *inputs: Any) -> Result:
        """Run the model. The output is the result's `local_value()`."""
        tensors = [one for one in inputs if isinstance(one, Tensor)]
        if not tensors:
            raise TypeError(f"{self._name}: no input is a tensor, so there is nothing to cut")
        if not self.partitions:
            return Result(inputs[0] if len(inputs) == 1 else inputs)
        home = torch.empty(0, device=self.devices[0]).device
        for tensor in tensors:
            if tensor.device != home:
                raise ValueError(
                    f"{self._name}: an input is on {tensor.device} but the first partition is on "
                    f"{home}; move it there"
                )
        counts = {len(tensor.detach().chunk(self.chunks)) for tensor in tensors}
        if len(counts) > 1:
            raise RuntimeError(
                f"{self._name}: the inputs make {sorted(counts)} micro-batches; give them one "
                "batch size, or wrap those that have none in NoChunk"
            )
        # Pipe does not look for tensors inside other inputs.
        is_marked = (Tensor, batches.NoChunk)
        marked = [one if isinstance(one, is_marked) else batches.NoChunk(one) for one in inputs]
        return Result(self._run(*marked))


def _device_of(name: str, layer: nn.Module) -> torch.device:
    if isinstance(layer, WithDevice):
        return layer.device
    devices = {parameter.device for parameter in layer.parameters()}
    if len(devices) > 1:
        raise ValueError(
            f"{Pipe._name}: layer '{name}' has parameters on {sorted(map(str, devices))}; move it "
            "to one device"
        )
    return devices.pop() if devices else torch.device("cpu")


def _flattened(layer: nn.Module) -> Iterable[nn.Module]:
    if isinstance(layer, WithDevice):
        layer = layer.module
    if isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward:
        return layer
    return [layer]
