"""Choosing where stages begin, and finding those places again in another capture."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from crosslane._messages import warn
from crosslane._pipeline.automatic import errors
from crosslane._pipeline.automatic.cost import bytes_of
from crosslane._pipeline.automatic.effects import memory_of
from crosslane._pipeline.automatic.steps import Steps
from crosslane._pipeline.automatic.whole import name_of

# How much slower the slowest stage may be, for less to cross the cuts.
_SLACK = 1.03
# How many stages' worth of work a whole module may have without a warning.
_LOPSIDED = 1.5

Landmark = tuple[str, int, bool]
"""A module's path, which call of it, and whether this is the call's end."""


def barriers(steps: Steps) -> dict[int, str]:
    """The cuts that would change the result, each with the reason."""
    found: dict[int, str] = {}

    def forbid(after: int, up_to: int, reason: str) -> None:
        found.update(dict.fromkeys(range(after + 1, up_to + 1), reason))

    lifetimes = steps.lifetimes()
    last_write = {memory: i for i, step in enumerate(steps.all) for memory in step.writes}
    sharers: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for node, span in lifetimes.items():
        for memory in memory_of(node) & steps.written:
            sharers[memory].append(span)
    for memory, spans in sharers.items():
        # One value may cross and be written to later. Two would stop being views of each other.
        reach = -1
        for made, last_read in sorted(spans):
            up_to = min(reach, last_read, last_write[memory])
            forbid(made, up_to, "two views of a tensor would cross it before an in-place write")
            reach = max(reach, last_read)

    uses: dict[fx.Node, list[int]] = defaultdict(list)
    first_changes: dict[str, int] = {}
    for index, step in enumerate(steps.all):
        for path in step.changed_modules:
            reason = f"{path} changes its attributes, and is called on both sides of it"
            forbid(first_changes.setdefault(path, index), index, reason)
        for node in step.reads:
            uses[node].append(index)
        if step.node is not None and "as_strided" in str(step.node.target):
            shared = memory_of(step.reads[0])
            made = min(
                (span[0] for one, span in lifetimes.items() if memory_of(one) & shared),
                default=index,
            )
            forbid(made, index, "a copy would change the strides that as_strided relies on")
        for node in step.hooked:
            if node in lifetimes:
                forbid(lifetimes[node][0], index, "a hook would see only part of a gradient")
    for node, slot in steps.state.items():
        if uses[node] and steps.is_written(node):
            views = [end for memory in memory_of(node) for _, end in sharers.get(memory, ())]
            end = len(steps) if node in steps.output.nodes() else max([*uses[node], *views])
            forbid(uses[node][0], end, f"{slot.name} is updated, and used on both sides of it")
    return found


def balanced(steps: Steps, count: int) -> list[int]:
    """The cuts that make the slowest stage fastest, or nearly so if less then crosses."""
    forbidden = barriers(steps)
    places = [0, *(i for i in range(1, len(steps)) if i not in forbidden), len(steps)]
    if len(places) - 1 < count:
        whole = [name_of(step.call) for step in steps.all if step.node is None]
        reasons = [*dict.fromkeys(forbidden.values()), *(f"{one} stays whole" for one in whole)]
        raise ValueError(
            f"crosslane.Pipeline: the model can be cut into at most {len(places) - 1} stages, not "
            f"{count}; use fewer lanes" + "".join(f"\n  {reason}" for reason in reasons[:5])
        )
    _warn_of_large_modules(steps, count)
    running = [0, *itertools.accumulate(step.cost for step in steps.all)]
    totals = [running[place] for place in places]
    limit = _least_bottleneck(totals, count) * _SLACK
    crossing = _crossing_bytes(steps)
    starts = {steps.index_at(call.start) for call in steps.trace.calls}

    # For each place: the bytes that cross, the cuts inside modules, the unevenness, and the cuts.
    best: dict[int, tuple[int, int, int, list[int]]] = {0: (0, 0, 0, [])}
    for stage in range(count):
        earlier, best = best, {}
        for end in range(1, len(places) - 1) if stage + 1 < count else [len(places) - 1]:
            # Few places leave the stages on both sides within the limit. Trying all is quadratic.
            later = count - 1 - stage
            if not totals[-1] - later * limit <= totals[end] <= (stage + 1) * limit:
                continue
            first = bisect.bisect_left(totals, totals[end] - limit)
            options = [
                (*earlier[i][:2], earlier[i][2] + (totals[end] - totals[i]) ** 2, earlier[i][3])
                for i in range(first, end)
                if i in earlier
            ]
            if options:
                size, inside, uneven, cuts = min(options)
                at = places[end]
                best[end] = size + crossing[at], inside + (at not in starts), uneven, [*cuts, at]
    return best[len(places) - 1][3][:-1]


def _warn_of_large_modules(steps: Steps, count: int) -> None:
    total = sum(step.cost for step in steps.all)
    for step in steps.all:
        is_divisible = step.node is None and any(True for _ in step.call.module.children())
        if is_divisible and step.cost * count > total * _LOPSIDED:
            reason, _ = step.call.needs_python or ("shares tensors with a part that does", None)
            warn(
                f"crosslane.Pipeline: {name_of(step.call)} stays whole, as it {reason}, and with "
                f"{step.cost / total:.0%} of the work it leaves the {count} stages uneven"
            )


def _least_bottleneck(totals: list[int], count: int) -> int:
    def fits(limit: int) -> bool:
        at = 0
        for _ in range(count):
            at = bisect.bisect_right(totals, totals[at] + limit) - 1
        return at == len(totals) - 1

    return bisect.bisect_left(range(totals[-1] + 1), True, key=fits)


def _crossing_bytes(steps: Steps) -> list[int]:
    changes = [0] * (len(steps) + 2)
    for node, (made, last_read) in steps.lifetimes().items():
        changes[made + 1] += bytes_of(node)
        changes[last_read + 1] -= bytes_of(node)
    return list(itertools.accumulate(changes))


def by_name(steps: Steps, names: Sequence[str]) -> list[int]:
    """A cut before the first call of each module, or of anything in it."""
    forbidden = barriers(steps)
    model = steps.trace.calls[0].module
    cuts: list[int] = []
    for name in names:
        members = set(model.get_submodule(name).modules())
        call = next((one for one in steps.trace.calls if one.module in members), None)
        if call is None:
            raise ValueError(f"crosslane.Pipeline: split_at names {name!r}, which is never called")
        cut = steps.index_at(call.start)
        problem = forbidden.get(cut)
        if cut <= (cuts[-1] if cuts else 0):
            problem = "the stage before it would be empty, or the names are out of order"
        for step in steps.all:
            if step.node is None and step.call.start < call.start < step.call.end:
                problem = f"it is inside {name_of(step.call)}, which stays whole"
        if problem is not None:
            raise ValueError(
                f"crosslane.Pipeline: no stage can begin at {name!r}, as {problem}; change "
                f"split_at, or {errors.BY_HAND}"
            )
        cuts.append(cut)
    return cuts


class Anchors:
    """Cuts in terms of module calls, which outlast a change of shapes or of mode."""

    def __init__(self, steps: Steps, cuts: Sequence[int]) -> None:
        marks = sorted(_landmarks(steps).items(), key=lambda mark: mark[1])
        # For each cut, the landmarks to try in turn, each with the steps from it to the cut.
        self._choices: list[list[tuple[Landmark, int]]] = []
        for cut in cuts:
            here = [(mark, 0) for mark, index in marks if index == cut]
            before = [(mark, cut - index) for mark, index in marks if index < cut]
            after = [(mark, 0) for mark, index in marks if index > cut]
            starts_first = sorted(here, key=lambda choice: choice[0][2])
            self._choices.append([*(starts_first or before[-1:]), *after])

    def find(self, steps: Steps) -> list[int]:
        """The same cuts in a capture, or the nearest that are allowed. A stage may be empty."""
        marks, forbidden = _landmarks(steps), barriers(steps)
        cuts: list[int] = []
        for choices in self._choices:
            wanted = next((marks[mark] + on for mark, on in choices if mark in marks), len(steps))
            allowed = [
                i for i in range(cuts[-1] if cuts else 0, len(steps) + 1) if i not in forbidden
            ]
            cuts.append(min((abs(i - wanted), i) for i in allowed)[1] if allowed else 0)
        return cuts


def _landmarks(steps: Steps) -> dict[Landmark, int]:
    return {
        (call.path, call.repeat, is_end): steps.index_at(call.end if is_end else call.start)
        for call in steps.trace.calls
        for is_end in (False, True)
    }
