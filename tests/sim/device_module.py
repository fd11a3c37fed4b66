"""`torch.sim`: what PyTorch looks up on a device's module, named as in `torch.cuda`."""

import torch

Device = torch.device | str | int

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize

_initialized = True  # Without this, torch.utils.checkpoint does not save generator states.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 never counts the device as started, and does not synchronise it."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return torch.ops.crosslane_sim.device_count()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def as_device(device: Device) -> torch.device:
    return torch.device("sim", device) if isinstance(device, int) else torch.device(device)


def device(device: Device) -> torch.accelerator.device_index:
    return torch.accelerator.device_index(as_device(device).index)


def default_generator(device: Device = "sim") -> torch.Generator:
    return torch.ops.crosslane_sim.default_generator(as_device(device))


def manual_seed(seed: int) -> None:
    default_generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        default_generator(index).manual_seed(seed)


def get_rng_state(device: Device = "sim") -> torch.Tensor:
    return default_generator(device).get_state()


def set_rng_state(state: torch.Tensor, device: Device = "sim") -> None:
    default_generator(device).set_state(state)
