"""What the micro-batches of one call returned, and the whole batch's scalars from their leaves."""

import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crosslane._pipeline.automatic.call import FollowedCall
from crosslane._pipeline.compiling import Graph
from crosslane._pipeline.trees import map_tensors
from crosslane._pipeline.whole.joining import Coupled, Rules, join


class Kind(enum.IntEnum):
    """Of a leaf, as in ops/follow/formula.h."""

    SUM = 0
    MEAN = 1
    MAX = 2
    MIN = 3
    CONSTANT = 4


class Number(enum.Enum):
    """How a Python number in the formula depends on the rows."""

    SAME = enum.auto()
    COUNT = enum.auto()
    """As `len(x)`."""
    SHARE = enum.auto()
    """As `1 / len(x)`."""

    def of_all(self, parts: Sequence[float]) -> float:
        """The whole's number, or NaN if the parts break the rule."""
        if self == Number.SAME:
            return parts[0] if len(set(parts)) == 1 else math.nan
        if self == Number.COUNT:
            return sum(parts)
        return 1 / sum(1 / part for part in parts) if min(parts) > 0 else math.nan


class Learnt(NamedTuple):
    """The rules for the outputs and for each formula's numbers, and the blocks' cleared graphs."""

    outputs: Rules
    numbers: dict[int, list[Number]]
    graphs: set[tuple[int, Graph]]


class Totals(NamedTuple):
    """The whole batch's leaves and numbers."""

    leaves: list[Tensor]
    numbers: list[float]


class Results:
    """In `outputs`, the first micro-batch's scalars stand for those that the formula will give."""

    def __init__(self, call: FollowedCall, returned: list[list[Tensor]]) -> None:
        self.following = call.following
        self.rows = [part.rows for part in call.parts]
        self.parameters = call.parameters
        seen = [self.following.seen(index) for index in range(len(returned))]
        self.hashes: list[tuple[int, ...]] = [tuple(hashes) for hashes, *_ in seen]
        self.numbers: list[list[float]] = [numbers for *_, numbers in seen]
        self.formula = self.hashes[0][2]
        self.has_one_formula = len({(hashes[2], *places) for hashes, places, _ in seen}) == 1
        positions = seen[0][1] if self.has_one_formula else []
        self.scalars = [returned[0][position] for position in positions]
        self.leaves = [call.leaves(index, tensors) for index, tensors in enumerate(returned)]
        self.others: list[Tensor] = []
        self.outputs = []
        for index, tensors in enumerate(returned):
            count = len(tensors) - len(self.leaves[index])
            self.others += [tensors[at] for at in range(count) if at not in positions]
            for position, scalar in zip(positions, self.scalars, strict=True):
                tensors[position] = scalar
            self.outputs.append(call.output(index, tensors))
        call.let_go_of_model()

    def kinds(self) -> list[Kind]:
        """For each of the leaves' tensors."""
        return [Kind(kind) for kind, *_ in self.following.leaves(0)]

    def signatures(self) -> set[Hashable]:
        """What a check must have seen. Reads matter where the micro-batches disagree on them."""
        reads = frozenset(hashes[1] for hashes in self.hashes)
        kinds = {(ops, formula) for ops, _, formula in self.hashes}
        return {*kinds, reads} if len(reads) > 1 else {*kinds}

    def has_hidden_scalars(self, learnt: Learnt) -> bool:
        """Whether compiled code took a part in the formula, which the check saw in the open."""
        return self.following.has_graphs() and self.formula not in learnt.numbers

    def totals(self, learnt: Learnt) -> Totals:
        """Raises Coupled where the leaves cannot be joined."""
        if not self.has_one_formula:
            raise Coupled("the micro-batches compute their scalars in different ways")
        return self.totals_by(learnt.numbers.get(self.formula, []))

    def totals_by(self, rules: Sequence[Number]) -> Totals:
        """There are none if the micro-batches have no formula in common."""
        if not self.scalars:
            return Totals([], [])
        columns = list(zip(*self.numbers, strict=True))
        numbers = [rule.of_all(column) for rule, column in zip(rules, columns, strict=False)]
        if len(numbers) < len(columns) or any(
            math.isnan(number) and not math.isnan(column[0])
            for number, column in zip(numbers, columns, strict=True)
        ):
            raise Coupled("a Python number in the loss differs between the micro-batches")
        return Totals(self.following.join(self.leaves), numbers)

    def guess_numbers(self) -> list[Number]:
        """Where there is no whole to learn from, a number that equals a count is taken for it."""
        counts = [self.rows]
        for index, kind in enumerate(self.kinds() if self.scalars else ()):
            if kind == Kind.SUM:
                counts.append([self.following.leaves(at)[index][1] for at in range(len(self.rows))])

        def rule_for(column: list[float]) -> Number:
            if len(set(column)) == 1 and (len(counts) == 1 or column not in counts):
                return Number.SAME
            return Number.SHARE if 0 < max(column) < 1 else Number.COUNT

        return [rule_for(list(one)) for one in zip(*self.numbers, strict=False)]

    def joined(self, rules: Rules, device: torch.device | None) -> Any:
        """The output, with the stand-ins still in it."""
        if len(self.outputs) == 1:
            return self.outputs[0]
        return join(self.outputs, self.rows, rules, device)

    def with_scalars(self, joined: Any, totals: Totals) -> tuple[Any, list[Tensor]]:
        """The output with the whole batch's scalars in it, and those."""
        if not self.scalars:
            return joined, []
        values = self.following.evaluate(*totals)
        by_id = dict(zip(map(id, self.scalars), values, strict=True))
        return map_tensors(joined, lambda one: by_id.get(id(one), one)), values
