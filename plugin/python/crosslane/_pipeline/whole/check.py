"""A few rows together, against the same rows apart, without dropout and leaving no trace."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from crosslane._native import classes
from crosslane._pipeline import compiling
from crosslane._pipeline.automatic.call import Rows
from crosslane._pipeline.automatic.snapshot import Snapshot
from crosslane._pipeline.memory.planner import LEAST_ROWS_CHECKED
from crosslane._pipeline.patches import patched
from crosslane._pipeline.reach import Change
from crosslane._pipeline.trees import leaves_of, map_tensors, tensors_in
from crosslane._pipeline.whole import differences
from crosslane._pipeline.whole.differences import Sketch
from crosslane._pipeline.whole.factors import Factors
from crosslane._pipeline.whole.job import Prepared
from crosslane._pipeline.whole.joining import Coupled, Rule, guess, learn
from crosslane._pipeline.whole.results import Kind, Learnt, Number, Results
from crosslane._pipeline.whole.ways import Way, rows_of


@dataclass
class Verdict:
    """`reason` is empty if the rows may run apart."""

    reason: str = ""
    holds_for_any_way: bool = False
    is_conclusive: bool = True
    """Equal rows, or outputs that are zero or NaN, show nothing about later calls."""
    has_run: bool = False
    difference: str = ""
    learnt: Learnt = field(default_factory=lambda: Learnt({}, {}, set()))
    signatures: set[Hashable] = field(default_factory=set)
    factors: Factors = field(default_factory=Factors)
    most_rows: int = 0
    habit: Any = field(default_factory=lambda: classes._BackwardHabit())


@dataclass
class _Trial:
    results: Results
    reason: str
    changes: dict[Hashable, Change]
    output: Any = None
    scalars: Sequence[Tensor] = ()
    sketches: dict[str, Sketch] = field(default_factory=dict)


@contextmanager
def _trial(prepared: Prepared, way: Way, sizes: Sequence[int]) -> Iterator[_Trial]:
    """The block may run backward, before the model is put back."""
    snapshot = Snapshot(prepared.placed.inventory, prepared.placed.lanes)
    try:
        parts = way.parts(sizes)
        given = leaves_of([part.inputs for part in parts])
        results = prepared.run(prepared.call(parts, Rows.TRIAL, snapshot.undo), is_real=False)
        trial = _Trial(results, results.following.coupling(), snapshot.changes())
        if {*map(id, leaves_of([part.inputs for part in parts]))} - {*map(id, given)}:
            trial.reason = trial.reason or "the model adds to a list or dict that it is given"
        yield trial
    finally:
        has_written = snapshot.restore()
    if has_written:
        trial.reason = trial.reason or "the model writes to a buffer, a parameter or an input"


def _probe_for(output: Tensor, norm: float) -> Tensor:
    """A gradient that differs along every dimension."""
    probe = torch.full((), norm * output.numel() ** -0.5, device=output.device)
    for size in output.shape:
        factors = torch.arange(size, device=output.device).sin() + 0.5
        probe = probe[..., None].to(output.dtype) * factors.to(output.dtype)
    return probe.to(output.dtype)


@contextmanager
def _without_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    tables = [
        (one._backward_hooks, dict(one._backward_hooks)) for one in tensors if one._backward_hooks
    ]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _take_gradients(trial: _Trial, prepared: Prepared, way: Way) -> None:
    """Rows may also meet in backward alone, in a Function or a hook."""
    named = dict(prepared.placed.inventory.tensors)
    for leaf in way.leaves:
        named.update(
            {f"an input ({leaf.name}, {at})": one for at, one in enumerate(tensors_in(leaf.value))}
        )
    sources = {name: one for name, one in named.items() if one.requires_grad}
    outputs = [one for one in tensors_in(trial.output) if one.requires_grad and one.numel()]
    if sources and outputs:
        # A hook may clip only large gradients, for which float16 has no room.
        is_half = trial.results.following.epsilon() == torch.finfo(torch.float16).eps
        norm = 1.0 if is_half or any(one.dtype == torch.float16 for one in outputs) else 2.0**20
        wanted, probes = list(sources.values()), [_probe_for(one, norm) for one in outputs]
        with _without_hooks(wanted):
            # The graph may lead into one of the caller's.
            grads = torch.autograd.grad(
                outputs, wanted, probes, retain_graph=True, allow_unused=True
            )
        trial.sketches = dict(zip(sources, map(Sketch.of, grads), strict=True))


def _learn_numbers(whole: Results, parts: Results) -> list[Number]:
    if not parts.has_one_formula or parts.formula != whole.formula:
        raise Coupled("the model computes its scalars in another way for fewer rows")
    rules = []
    for number, *column in zip(whole.numbers[0], *parts.numbers, strict=True):
        fitting = [rule for rule in Number if math.isclose(rule.of_all(column), number)]
        if not fitting and not math.isnan(number):
            raise Coupled("a Python number in the loss depends on the rows")
        rules.append(fitting[0] if fitting else Number.SAME)
    return rules


def _compare_leaves(whole: Results, parts: Results, joined: list[Tensor], tolerance: float) -> None:
    """Each by itself, as a small term would be lost in the loss."""
    facts = [parts.following.leaves(index) for index in range(len(parts.rows))]
    for at, (kind, elements, magnitude) in enumerate(whole.following.leaves(0)):
        wanted = whole.leaves[0][at].detach()
        if kind == Kind.CONSTANT:
            fits = all(
                differences.relative_difference(wanted, one[at]) == 0 for one in parts.leaves
            )
        else:
            one, other = wanted.item(), joined[at].item()
            is_count = kind == Kind.SUM and not wanted.is_floating_point()
            size = max(abs(one), magnitude, elements if is_count else 0)
            fits = one == other or abs(one - other) <= tolerance * size
            fits = fits or (one != one and other != other)
            fits = fits and (kind > Kind.MEAN or elements == sum(own[at][1] for own in facts))
        if not fits:
            raise Coupled("the loss has a term that is no sum or mean over the rows")


def _compare_extents(whole: Results, parts: Results) -> None:
    """An op whose extent is the sum of the parts' runs along the rows."""
    apart = [parts.following.extents(index) for index in range(len(parts.rows))]
    for op, extent in whole.following.extents(0):
        sums = {0}
        for own in apart:
            sums = {one + size for one in sums for name, size in own if name == op}
        if extent in sums and not any((op, extent) in own for own in apart):
            raise Coupled(f"{op} runs along the rows")


def _shows_nothing(whole: _Trial, way: Way) -> bool:
    floats = [one for one in tensors_in(whole.output) if one.is_floating_point()]
    is_nan = any(one.isnan().any() for one in whole.scalars)
    is_blank = bool(floats) and not any(one.to_dense().nan_to_num().any() for one in floats)
    return is_nan or is_blank or way.has_equal_rows()


def _compare(prepared: Prepared, way: Way, sizes: Sequence[int], verdict: Verdict) -> str:
    with _trial(prepared, way, [way.rows]) as whole:
        tolerance = differences.tolerance_for(prepared.placed, whole.results.following.epsilon())
        totals = whole.results.totals_by([Number.SAME] * len(whole.results.numbers[0]))
        whole.output, whole.scalars = whole.results.with_scalars(whole.results.outputs[0], totals)
        if not whole.reason:
            _take_gradients(whole, prepared, way)
        # The graph goes, before the next is built.
        whole.output, whole.scalars, whole.results.leaves = map_tensors(
            [whole.output, whole.scalars, whole.results.leaves], Tensor.detach
        )
        whole.results.outputs = whole.results.others = whole.results.scalars = []
        del totals
    verdict.holds_for_any_way = bool(whole.reason)
    if whole.reason and not prepared.job.insists:
        return whole.reason

    with _trial(prepared, way, sizes) as apart:
        results, rules, reason = apart.results, verdict.learnt.outputs, whole.reason or apart.reason
        try:
            numbers = verdict.learnt.numbers[results.formula] = _learn_numbers(
                whole.results, results
            )
            learn(whole.output, results.outputs, rules)
            if (
                not results.scalars
                and set(rules.values()) == {Rule.SAME}
                and way.leaves_some_uncut()
            ):
                raise Coupled("no output has the rows of any input")
            _compare_extents(whole.results, results)
            totals = results.totals_by(numbers)
            _compare_leaves(whole.results, results, totals.leaves, tolerance)
        except Coupled as error:
            reason = reason or str(error)
            guess(results.outputs, rules)
            totals = results.totals_by(results.guess_numbers())
        apart.output, apart.scalars = results.with_scalars(results.joined(rules, None), totals)
        if not reason:
            _take_gradients(apart, prepared, way)
    verdict.has_run = True
    verdict.signatures |= results.signatures()

    found = differences.by_output(whole.output, apart.output)
    if comparable := [(size, name) for size, name, _ in found if 0 < size < math.inf]:
        verdict.difference = "{1} differs by {0:.2g} of its size".format(*max(comparable))
    # A scalar may be small by cancellation, and its leaves have been compared.
    for size, name, value in found:
        if size > tolerance and not any(value is scalar for scalar in apart.scalars):
            reason = reason or f"{name} depends on the other rows"
    reason = reason or apart.reason
    reason = (
        reason
        or differences.state_that_differs(whole.changes, apart.changes, len(sizes), tolerance)
        or ""
    )
    if not reason and (
        culprit := differences.gradient_that_differs(whole.sketches, apart.sketches, tolerance)
    ):
        reason = f"the gradient of {culprit} depends on how the rows are grouped"
    verdict.is_conclusive = bool(reason) or not _shows_nothing(whole, way)
    return reason


def _compare_openly(prepared: Prepared, way: Way, sizes: Sequence[int], verdict: Verdict) -> str:
    """Compiled kernels hide their reductions. But eager flex attention may not fit."""
    if compiling.may_have_graphs():
        with suppress(torch.OutOfMemoryError), patched([compiling.eager_stance()]):
            return _compare(prepared, way, sizes, verdict)
    return _compare(prepared, way, sizes, verdict)


def _at_most(pieces: Sequence[Sequence[int]], rows: int) -> Sequence[Sequence[int]]:
    """Each time, the longest piece loses a row, or the last goes if all have one."""
    sizes = [len(piece) for piece in pieces]
    while sum(sizes) > rows:
        sizes[max(reversed(range(len(sizes))), key=sizes.__getitem__)] -= 1
    return [piece[:size] for piece, size in zip(pieces, sizes, strict=True) if size]


def check(prepared: Prepared, way: Way, pieces: Sequence[Sequence[int]], verdict: Verdict) -> None:
    """Compare the rows of all pieces with each piece's, and add what is found to the verdict."""
    room, has_grad = prepared.room, torch.is_grad_enabled()
    if room is not None and not room.for_check(LEAST_ROWS_CHECKED).fits():
        # Rows that meet in backward alone do so at any length.
        has_grad = has_grad and not prepared.has_checked_gradients()
    try:
        with torch.set_grad_enabled(has_grad):
            if room is not None and not way.leaves_some_uncut():
                pieces = _at_most(pieces, room.rows_to_check(sum(map(len, pieces))))
            if room is not None:
                room.require(room.for_check(sum(map(len, pieces))))
            some = way.select([row for piece in pieces for row in piece])
            verdict.reason = _compare_openly(
                prepared, some, [len(piece) for piece in pieces], verdict
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # If it is the model's own, it comes again from the whole batch.
        first_line = str(error).partition("\n")[0][:200]
        verdict.reason = f"some of the rows alone raise {type(error).__name__}: {first_line}"
        verdict.has_run = False


def _with_all_rows(prepared: Prepared, way: Way, sizes: Sequence[int], verdict: Verdict) -> Verdict:
    """Neighbours may be coupled, or only many rows. Without grad, all of them fit at once."""
    # A single row is a case of its own, and at least one cut must fall inside any group.
    least, ends = min(2, *sizes), [0]
    for end in sorted({least, sizes[0], (way.rows // 2) | 1}):
        if ends[-1] + least <= end <= way.rows - least:
            ends.append(end)
    pieces = [range(begin, end) for begin, end in pairwise([*ends, way.rows])]
    if len(pieces) > 1:
        with torch.no_grad():
            check(prepared, way, pieces, other := Verdict())
        if other.reason and other.has_run:  # A model may refuse to train without grad.
            verdict.reason, verdict.difference = other.reason, other.difference
    return verdict


def check_more_rows(prepared: Prepared, way: Way, sizes: Sequence[int], verdict: Verdict) -> None:
    """If there are more than in any call that this verdict has served."""
    if 0 < verdict.most_rows < way.rows and not verdict.reason:
        _with_all_rows(prepared, way, sizes, verdict)
    verdict.most_rows = max(verdict.most_rows, way.rows)


def first_check(prepared: Prepared, way: Way, sizes: Sequence[int], *, is_likely: bool) -> Verdict:
    """On a few rows from all over the batch, or on all if need be."""
    if way.rows == 1:
        verdict = Verdict()
        check(prepared, way, [[0], [0]], verdict)
        verdict.is_conclusive = True
        return verdict
    # A single row is a case of its own, for a model that squeezes.
    first = min(2, *sizes, way.rows // 2)
    count = min(way.rows, 2 * first + 1)
    if is_likely and count < way.rows and not way.leaves_some_uncut():
        rows = [index * (way.rows - 1) // (count - 1) for index in range(count)]
        check(prepared, way, [rows[:first], rows[first:]], verdict := Verdict())
        if verdict.is_conclusive:
            return verdict if verdict.reason else _with_all_rows(prepared, way, sizes, verdict)
    sizes = sizes if len(sizes) > 1 else [first, way.rows - first]
    check(prepared, way, rows_of(sizes), verdict := Verdict())
    return verdict
