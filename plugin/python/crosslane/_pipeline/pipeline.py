"""The pipeline as a module."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from crosslane._lane import Lane, LaneLike, name_of
from crosslane._native import classes
from crosslane._pipeline import batch_norm, batches, placement, sequential
from crosslane._pipeline.call import Call
from crosslane._pipeline.stages import Cut


class Pipeline(nn.Module):
    """Cuts a model into stages, puts them on lanes, and runs micro-batches through side by side.

    `balance` gives each stage's number of layers, and `devices` each stage's lane. The pipeline
    shares the model's layers, so its state dict has the model's keys.
    """

    # The compatibility layers replace these.
    _splitter = staticmethod(batches.split_evenly)
    _call_layer = staticmethod(sequential.call_with_value)

    def __init__(
        self,
        module: nn.Module,
        balance: Sequence[int] | None = None,
        *,
        devices: Sequence[LaneLike] | None = None,
        chunks: int = 1,
        schedule: str = "1f1b",
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if type(chunks) is not int or chunks < 1:
            raise ValueError(f"crosslane.Pipeline: chunks is {chunks!r}; it must be at least 1")
        if balance is None:
            raise ValueError(
                "crosslane.Pipeline: balance is missing; give the number of layers in each stage, "
                "or have balance_by_time or balance_by_size choose them"
            )
        partitions = sequential.partition(module, list(balance))
        lanes = None if devices is None else [name_of(device) for device in devices]
        runner = classes._PipelineRunner(len(partitions), lanes, schedule, checkpoint)
        self.devices = [Lane(name) for name in runner.lanes()]
        placement.place(partitions, self.devices)

        self.balance = list(balance)
        self.chunks = chunks
        self.schedule = schedule
        self.checkpoint = checkpoint
        self.deferred_batch_norm = deferred_batch_norm
        self.training = module.training
        self._runner = runner
        self._runner_settings = self._settings()
        self._has_warned = False
        # The same tables, and not the module as a child, whose name would prefix every key.
        self.__dict__["module"] = module
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = module.__dict__[table]

    module: nn.Module
    """The plain model."""

    def train(self, mode: bool = True) -> "Pipeline":
        """Put the model in train or eval mode."""
        self.module.train(mode)
        self.training = mode
        return self

    @torch._disable_dynamo
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Act as the model does under autograd. The backward pass runs on all lanes too."""
        parts, _ = batches.split({"args": args, "kwargs": kwargs}, self.chunks, self._splitter)
        call = Call(self._cut())
        inputs = [call.inputs(i, [(part["args"], part["kwargs"])]) for i, part in enumerate(parts)]
        with self._batch_statistics(len(parts)):
            outputs = self._current_runner().forward(call.model(), inputs)
        return batches.join([call.output(i, tensors) for i, tensors in enumerate(outputs)])

    @torch._disable_dynamo
    def train_step(
        self,
        *args: Any,
        loss_fn: Callable[..., Any],
        target: Any = None,
        weight_fn: Callable[[Any], Any] | None = None,
        loss_scale: float | Tensor | torch.amp.GradScaler | None = None,
        model_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run forward and backward by the schedule, add to the gradients, and return the loss.

        `loss_fn(output, target)`, or `loss_fn(output)` with no target, is a mean over a
        micro-batch. Those are weighted by their rows, or by `weight_fn(target)`. If it returns
        `(loss, extra)`, the step returns the loss and a list of the detached extras. `loss_scale`
        scales this step's gradients, and not the loss that is returned.
        """
        named = {"args": args, "kwargs": dict(**kwargs, **(model_kwargs or {})), "target": target}
        parts, rows = batches.split(named, self.chunks, self._splitter)
        weights = rows if weight_fn is None else [weight_fn(part["target"]) for part in parts]
        call = Call(self._cut(), (lambda out, _: loss_fn(out)) if target is None else loss_fn)
        inputs = [
            call.inputs(i, [(part["args"], part["kwargs"]), part["target"]])
            for i, part in enumerate(parts)
        ]
        with self._batch_statistics(len(parts)):
            loss = self._current_runner().train_step(
                call.model(), inputs, [float(one) for one in weights], self._scale(loss_scale)
            )
        return (loss, [call.extras.get(i) for i in range(len(parts))]) if call.extras else loss

    def extra_repr(self) -> str:
        """The settings, for `print`."""
        lanes = [lane.name for lane in self.devices]
        return (
            f"balance={self.balance}, devices={lanes}, chunks={self.chunks}, "
            f"schedule={self.schedule!r}, checkpoint={self.checkpoint!r}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runner": None, "_runner_settings": None}

    def _cut(self) -> Cut:
        # Cut afresh, so that a layer which has been replaced is the one that runs.
        partitions = sequential.partition(self.module, self.balance)
        return sequential.cut(partitions, self.devices, self._call_layer)

    def _settings(self) -> tuple[int, list[str], str, str]:
        lanes = [name_of(lane) for lane in self.devices]
        return len(self.balance), lanes, self.schedule, self.checkpoint

    def _current_runner(self) -> Any:
        if self._settings() != self._runner_settings:
            self._runner = classes._PipelineRunner(*self._settings())
            self._runner_settings = self._settings()
        return self._runner

    def _batch_statistics(self, chunks: int) -> AbstractContextManager[None]:
        norms = batch_norm.training_batch_norms(self.module) if chunks > 1 else []
        if norms and not self._has_warned:
            self._has_warned = True
            advice = "" if self.deferred_batch_norm else " deferred_batch_norm=True or"
            warnings.warn(
                f"crosslane.Pipeline: BatchNorm is normalising each of {chunks} micro-batches by "
                f"itself, which differs from the whole batch; consider{advice} GroupNorm",
                stacklevel=4,
            )
        return batch_norm.deferred(norms, chunks) if self.deferred_batch_norm else nullcontext()

    def _scale(self, loss_scale: object) -> Tensor | None:
        if isinstance(loss_scale, torch.amp.GradScaler):
            return loss_scale.scale(torch.ones((), device=self.devices[-1].device))
        if loss_scale is None:
            return None
        if isinstance(loss_scale, (int, float)):
            return torch.tensor(loss_scale, dtype=torch.float64, device="cpu")
        if isinstance(loss_scale, Tensor) and loss_scale.numel() == 1:
            return loss_scale.detach()
        raise TypeError(
            "crosslane.Pipeline: loss_scale must be a number, a tensor with one element or a "
            "GradScaler"
        )
