"""Averaging the gradients of one backward pass over the ranks.

Every rank sends the same things in the same order, whatever happens to it:

    its weight ─► each stage's buckets, last stage first ─► a report ─► the late buckets

A stage's buckets go while earlier stages still work, and so before autograd has written `.grad`.
They hold what `.grad` is expected to become. Where that turns out wrong on any rank, because of a
hook or a use outside the stage, the report says so, and the gradient goes again in a late bucket.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from crosslane._pipeline.ranks import Ranks, buckets_of, checksum, parts_of
from crosslane._pipeline.stages import Cut, state_of

_Sent = tuple[list[Tensor], Callable[[], Tensor]]


def _grad_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Reduction:
    """One pass's exchange, from its start to `finish` or `abandon`."""

    def __init__(self, ranks: Ranks, module: nn.Module, cut: Cut, weight: float) -> None:
        self._ranks = ranks
        self._parameters: list[Tensor] = [one for one in module.parameters() if one.requires_grad]
        self.weight = self._first_weight = weight
        numbers = {id(one): number for number, one in enumerate(self._parameters)}
        held = [
            sorted({numbers[id(one)] for one in state_of(stage)[0] if id(one) in numbers})
            for stage in cut.stages
        ]
        # A tied weight is not whole when any one of its stages ends.
        uses = Counter(number for stage in held for number in stage)
        self._unsent = [[number for number in stage if uses[number] == 1] for stage in held]
        self._expected: dict[int, Tensor] = {}
        self._sent: list[_Sent] = []
        shapes = [
            (name, tuple(one.shape), _grad_dtype(one))
            for name, one in module.named_parameters()
            if one.requires_grad
        ]
        self._wait_for_headers = ranks.start_sharing(
            [weight, checksum(shapes), checksum(self._unsent)]
        )

    @cached_property
    def _early_share(self) -> float | None:
        """This rank's share of the weight, or None if the ranks' stages differ."""
        weights, shapes, stages = zip(*self._wait_for_headers(), strict=True)
        if len(set(shapes)) > 1:
            raise RuntimeError(
                "crosslane.Pipeline: the parameters that require grad differ between ranks; "
                "freeze and replace the same ones on each"
            )
        return self._share_of(self._first_weight, sum(weights)) if len(set(stages)) == 1 else None

    def _share_of(self, weight: float, total: float) -> float:
        return weight / total if total > 0 else 1 / self._ranks.size

    @torch.no_grad()
    def stage_is_done(self, stage: int, leaves: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
        """Send the buckets of this stage, and of any later one that has not sent its own."""
        share = self._early_share
        found = {id(leaf): grad for leaf, grad in zip(leaves, sums, strict=True)}
        while share is not None and len(self._unsent) > stage:
            parameters = [self._parameters[number] for number in self._unsent.pop()]
            for one in parameters:
                new, old = found.get(id(one)), one.grad
                if new is not None and not new.is_sparse and (old is None or not old.is_sparse):
                    # A copy, as a hook may yet write to the sum.
                    self._expected[id(one)] = new.clone() if old is None else old + new
            self._send(parameters, self._expected, share)

    def _send(self, parameters: list[Tensor], grads: dict[int, Tensor], share: float) -> None:
        for bucket in buckets_of(parameters, _grad_dtype):
            flat = self._ranks.flat_zeros(bucket, _grad_dtype(bucket[0]))
            for part, parameter in zip(parts_of(flat, bucket), bucket, strict=True):
                if id(parameter) in grads:
                    part.copy_(grads[id(parameter)].to_dense())
            self._sent.append((bucket, self._ranks.start_sum(flat.mul_(share))))

    @torch.no_grad()
    def finish(self) -> None:
        """Once autograd has written `.grad`, replace it by the average."""
        self.stage_is_done(0, [], [])
        early = {id(one) for bucket, _ in self._sent for one in bucket}
        reports = self._report(failed=False, unsettled=self._unsettled(early))
        if failed := [rank for rank, report in enumerate(reports) if report[0]]:
            raise RuntimeError(
                f"crosslane.Pipeline: the step failed on rank {failed[0]}, so this rank's "
                "gradients are not averaged; zero them before going on"
            )
        totals = [sum(column) for column in zip(*reports, strict=True)]
        unsettled, dense, sparse = (
            {id(one) for one, count in zip(self._parameters, totals[at::3], strict=True) if count}
            for at in (2, 3, 4)
        )
        used = dense | sparse
        late = [one for one in self._parameters if id(one) in unsettled and id(one) in used]
        grads = {id(one): one.grad for one in late if one.grad is not None}
        self._send(late, grads, self._share_of(self.weight, totals[1]))

        averages: dict[int, Tensor] = {}
        for bucket, wait in self._sent:
            averages.update(zip(map(id, bucket), parts_of(wait(), bucket), strict=True))
        for parameter in self._parameters:
            if id(parameter) in used:
                _set_grad(parameter, averages[id(parameter)], id(parameter) not in dense)

    @torch.no_grad()
    def abandon(self) -> None:
        """Go through the motions after an error, so that the others raise too and none waits."""
        self.stage_is_done(0, [], [])
        self._report(failed=True, unsettled=set())

    def _report(self, *, failed: bool, unsettled: set[int]) -> list[list[float]]:
        row = [float(failed), self.weight]
        for one in self._parameters:
            layout = None if one.grad is None else one.grad.layout
            row += [id(one) in unsettled, layout == torch.strided, layout == torch.sparse_coo]
        return self._ranks.start_sharing(row)()

    def _unsettled(self, early: set[int]) -> set[int]:
        """The parameters whose gradients are not what this rank has sent."""
        expected, self._expected = self._expected, {}
        if self.weight != self._first_weight:
            return set(map(id, self._parameters))
        unsettled: set[int] = set()
        differences: dict[torch.device, dict[int, Tensor]] = {}
        for one in self._parameters:
            grad, sent = one.grad, expected.get(id(one))
            if grad is not None and sent is not None and grad.layout == torch.strided:
                differences.setdefault(grad.device, {})[id(one)] = grad.ne(sent).any()
            elif grad is not None or sent is not None or id(one) not in early:
                unsettled.add(id(one))
        for of_device in differences.values():
            differ = torch.stack(list(of_device.values())).tolist()
            unsettled.update(key for key, flag in zip(of_device, differ, strict=True) if flag)
        return unsettled


def _set_grad(parameter: Tensor, average: Tensor, is_sparse: bool) -> None:
    if is_sparse:
        parameter.grad = average.to_sparse(1).to(parameter.device)
        return
    if parameter.grad is None or parameter.grad.layout != torch.strided:
        parameter.grad = torch.empty_like(parameter, dtype=average.dtype)
    parameter.grad.copy_(average)
