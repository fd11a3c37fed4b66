"""A portal as Dynamo can trace it: the state is here, and the work is in the ops."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from crosslane._lane import Lane, LaneLike, name_of
from crosslane._native import classes, ops

_blue = ops.portal_blue.default
_orange = ops.portal_orange.default
_copy = ops.portal_copy.default


class Portal:
    """Takes a tensor out of the main flow at blue, and gives it back at orange.

    With a `tensor_life`, each blue, orange or `use_tensor` spends one, and the last lets go of the
    tensor. With none, the tensor goes when the portal does.
    """

    def __init__(self, tensor: Tensor | None, tensor_life: int | None = None) -> None:
        # The phony of an earlier blue, whose storage owns the place where gradients wait.
        self._mailbox: Tensor | None = None
        self._ticket: Tensor | None = None
        self.put_tensor(tensor, tensor_life)

    def blue(self) -> Tensor:
        """Hide the tensor, and return an empty phony to join to the main flow."""
        self.check_tensor_life()
        tensor = self.tensor
        phony = torch.empty(0) if tensor is None else self._hide(tensor)
        self._spend_life()
        return phony

    def orange(self, phony: Tensor) -> Tensor | None:
        """Return the tensor, without copying it."""
        self.check_tensor_life()
        ticket = self._current_ticket()
        tensor: Tensor | None = None if ticket is None else _orange(ticket, phony)
        self._spend_life()
        return tensor

    def copy(self, prev_stream: LaneLike, next_stream: LaneLike, phony: Tensor) -> Tensor:
        """Move the hidden tensor to the next stream's device, and its gradient back."""
        ticket = self._current_ticket()
        if ticket is None:
            return torch.empty(0, device=Lane(next_stream).device)
        moved, phony = _copy(ticket, phony, name_of(prev_stream), name_of(next_stream))
        self._ticket = moved
        if moved.device != ticket.device:
            self._tensor = None
        return phony

    @property
    def tensor(self) -> Tensor | None:
        """The tensor, wherever it is now. Looking at it spends no life."""
        if self._tensor is not None or self._ticket is None:
            return self._tensor
        moved: Tensor = _orange(self._ticket, torch.empty(0, device=self._ticket.device))
        return moved

    def check_tensor_life(self) -> None:
        """Raise RuntimeError if the tensor has been removed."""
        if self.tensor_life == 0:
            raise RuntimeError(
                "crosslane.Portal: the tensor in the portal has been removed, as its tensor_life "
                "is spent; give it a longer life, or none"
            )

    def put_tensor(self, tensor: Tensor | None, tensor_life: int | None = None) -> None:
        """Store a new tensor and life."""
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"crosslane.Portal: a portal holds a tensor or None, not a {type(tensor).__name__}"
            )
        if tensor_life is not None and not (isinstance(tensor_life, int) and tensor_life >= 0):
            raise ValueError(
                f"crosslane.Portal: tensor_life is {tensor_life!r}; "
                "it must be None or an int that is not negative"
            )
        if self._ticket is not None:
            self._let_go()
        self.tensor_life = tensor_life
        self._tensor: Tensor | None = None if tensor_life == 0 else tensor

    def use_tensor(self) -> Tensor | None:
        """Return the tensor, and spend one life."""
        self.check_tensor_life()
        tensor = self.tensor
        self._spend_life()
        return tensor

    @property
    def grad(self) -> Tensor | None:
        """The gradient that waits in the portal. The latest blue takes it in its backward."""
        grad: Tensor | None = classes.Portal._grad(self._mailbox)
        return grad

    def put_grad(self, grad: Tensor) -> None:
        """Add to the waiting gradient."""
        if not isinstance(grad, Tensor):
            raise TypeError(f"crosslane.Portal: put_grad needs a tensor, not {type(grad).__name__}")
        self._mailbox = classes.Portal._put_grad(self._mailbox, grad)

    def use_grad(self) -> Tensor:
        """Take the waiting gradient out. Raise RuntimeError if there is none."""
        grad: Tensor = classes.Portal._use_grad(self._mailbox)
        return grad

    def _hide(self, tensor: Tensor) -> Tensor:
        phony: Tensor
        if is_dynamo_compiling():
            self._ticket, phony = _blue(tensor)
        else:
            mailbox = self._mailbox
            self._ticket, phony = _blue(tensor) if mailbox is None else _blue(tensor, mailbox)
            self._mailbox = phony
        self._tensor = tensor
        return phony

    def _current_ticket(self) -> Tensor | None:
        tensor, ticket = self._tensor, self._ticket
        if tensor is not None and (
            ticket is None
            or (not ticket.requires_grad and tensor.requires_grad and torch.is_grad_enabled())
        ):
            self._hide(tensor)
        return self._ticket

    def _spend_life(self) -> None:
        if self.tensor_life is not None:
            self.tensor_life -= 1
            if self.tensor_life == 0:
                self._let_go()

    def _let_go(self) -> None:
        self._tensor = self._ticket = None
        # The phony's graph leads to the tensor.
        if not is_dynamo_compiling() and self._mailbox is not None:
            self._mailbox = self._mailbox.data
