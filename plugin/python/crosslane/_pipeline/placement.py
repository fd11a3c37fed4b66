"""Putting layers on their lanes' devices, with tied weights as packed variables."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from crosslane._lane import Lane
from crosslane._packed import PackedVariable


def place(stages: Sequence[Sequence[nn.Module]], lanes: Sequence[Lane]) -> None:
    """Move each stage to its device. What several stages share goes with the first."""
    _check_shared_statistics(stages, lanes)
    for layers, lane in reversed(list(zip(stages, lanes, strict=True))):
        for layer in layers:
            layer.to(lane.device)


def _check_shared_statistics(stages: Sequence[Sequence[nn.Module]], lanes: Sequence[Lane]) -> None:
    homes: dict[nn.Module, Lane] = {}
    for layers, lane in zip(stages, lanes, strict=True):
        for module in nn.ModuleList(layers).modules():
            keeps_statistics = isinstance(module, _NormBase) and module.track_running_stats
            if keeps_statistics and homes.setdefault(module, lane) != lane:
                raise ValueError(
                    f"crosslane.Pipeline: one {type(module).__name__} is used on {homes[module]} "
                    f"and on {lane}, which would race on its running statistics; put both uses on "
                    "one lane"
                )


class Replicas:
    """For one call, copies of the tensors that a stage uses on another device than their own.

    They are made afresh on each call, as a fused optimizer changes weights without changing their
    version, and under autograd, which sums their gradients into the one parameter.
    """

    def __init__(self) -> None:
        self._packs: dict[int, PackedVariable] = {}

    def on(self, layer: nn.Module, lane: Lane) -> nn.Module:
        """The layer itself if all of it is on the lane's device, or else a shallow stand-in."""
        device = lane.device
        if all(
            tensor is None or tensor.device == device
            for module in layer.modules()
            for tensor in (*module._parameters.values(), *module._buffers.values())
        ):
            return layer
        replica = copy.copy(layer)
        for table in ("_parameters", "_buffers"):
            replica.__dict__[table] = {
                name: tensor if tensor is None else self.component(tensor, lane)
                for name, tensor in layer.__dict__[table].items()
            }
        replica.__dict__["_modules"] = {
            name: child if child is None else self.on(child, lane)
            for name, child in layer._modules.items()
        }
        return replica

    def component(self, tensor: Tensor, lane: Lane) -> Tensor:
        """The tensor as it is on the lane's device."""
        home = Lane(lane.device)
        pack = self._packs.get(id(tensor)) or PackedVariable([tensor])
        if home not in pack.devices:
            components = [pack.get_var_on_device(known) for known in pack.devices]
            pack = PackedVariable([*components, tensor.to(lane.device)], name=pack.name)
            self._packs[id(tensor)] = pack
        return pack.get_var_on_device(home)
