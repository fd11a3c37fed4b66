"""A module that stands in for another, with the same names for everything in it."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

_Self = TypeVar("_Self", bound="ModelFront")

_SHARED_TABLES = (
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class ModelFront(nn.Module):
    """Shares the model's tables, since as a child the model would put its name before every key.

    A subclass sets its own attributes before `_stand_for`. They then hide, and never replace, what
    the model has under the same names.
    """

    module: nn.Module
    """The plain model."""

    def _stand_for(self, module: nn.Module) -> None:
        self.__dict__["module"] = module
        for table in _SHARED_TABLES:
            self.__dict__[table] = module.__dict__[table]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def train(self: _Self, mode: bool = True) -> _Self:
        """Put the model in train or eval mode."""
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own state dict."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a state dict as the model does."""
        return self.module.load_state_dict(*args, **kwargs)

    def get_submodule(self, target: str) -> nn.Module:
        """The model's submodule of this name."""
        return self.module.get_submodule(target) if target else self

    def get_parameter(self, target: str) -> nn.Parameter:
        """The model's parameter of this name."""
        return self.module.get_parameter(target)

    def get_buffer(self, target: str) -> Tensor:
        """The model's buffer of this name."""
        return self.module.get_buffer(target)

    def apply(self: _Self, fn: Callable[[nn.Module], None]) -> _Self:
        """Call `fn` on the model and on every module in it."""
        self.module.apply(fn)
        return self

    def _apply(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        self.module._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)
