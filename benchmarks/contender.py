"""What is measured: one way to do a workload's job."""

from collections.abc import Callable, Sequence

import torch

Step = Callable[[], Sequence[torch.Tensor]]
"""Does the job once, and returns the results on which all contenders must agree."""

Contender = Callable[[torch.device], Step]
"""Makes the inputs and returns the step. It must pickle for its memory to be measured."""


def prepare(contender: Contender, device: torch.device) -> Step:
    """Sets a contender up on one thread, with the same random inputs as every other."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return contender(device)


def forward_and_backward(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Step:
    """The step that gives function(*inputs) and the gradients of its sum."""

    def step() -> Sequence[torch.Tensor]:
        output = function(*inputs)
        return output, *torch.autograd.grad(output.sum(), inputs)

    return step
