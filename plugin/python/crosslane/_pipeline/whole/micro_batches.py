"""The real run of a call's micro-batches, and its output."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from crosslane._pipeline.automatic.call import Rows
from crosslane._pipeline.batches import Part
from crosslane._pipeline.compiling import Clearance
from crosslane._pipeline.memory.work import Passes
from crosslane._pipeline.trees import Opened, close_objects, node_of, tensors_in
from crosslane._pipeline.whole.check import Verdict, check
from crosslane._pipeline.whole.job import Job, Prepared
from crosslane._pipeline.whole.joining import Coupled, guess, is_cache
from crosslane._pipeline.whole.results import Learnt, Number, Results, Totals
from crosslane._pipeline.whole.side_branches import refuse_hooks_on
from crosslane._pipeline.whole.ways import Way, rows_of

# A model that reads each batch's longest row would else be checked on every call.
_MOST_READS_CHECKED = 16
_MOST_PIECES = 3
_HIDDEN = "compiled code reduces the rows to a scalar (compile without that part)"


def delivered(job: Job, output: Any) -> Any:
    """With its tensors on the job's device, except a cache's."""
    if job.device is None or (isinstance(output, Opened) and is_cache(output)):
        return output
    if (node := node_of(output)) is None:
        return output.to(job.device) if isinstance(output, Tensor) else output
    items = [delivered(job, item) for item in node.items]
    is_same = all(new is old for new, old in zip(items, node.items, strict=True))
    return output if is_same else node.make(items)


def _output(
    job: Job, results: Results, joined: Any, totals: Totals, rules: Sequence[Number]
) -> Any:
    if job.replicas is not None:
        totals = job.replicas.together(results, totals, rules if results.scalars else ())
    output, scalars = results.with_scalars(joined, totals)
    if scalars and job.loss_fn is None:
        refuse_hooks_on(tensors_in(output), scalars)
    return close_objects(delivered(job, output))


def _pieces_that_differ(way: Way, results: Results, verdict: Verdict) -> list[range]:
    """The rows of micro-batches that did different things."""
    pieces = rows_of(results.rows)
    if not way.leaves_some_uncut():
        firsts = {hashes: at for at, hashes in reversed(list(enumerate(results.hashes)))}
        is_known = verdict.signatures.__contains__
        order = sorted(firsts.values(), key=lambda at: (is_known(results.hashes[at][::2]), at))
        chosen = order[:_MOST_PIECES] if len(order) > 1 else [0, len(pieces) - 1]
        pieces = [pieces[at] for at in sorted(chosen)]
    return pieces


def _run_strictly(
    prepared: Prepared, way: Way, sizes: Sequence[int], verdict: Verdict, clearance: Clearance
) -> Results:
    call = prepared.call(way.parts(sizes), Rows.STRICT)
    call.compile_only_with(clearance)
    try:
        results = prepared.run(call)
    except Exception:
        if not call.following.coupling():
            raise
    if reason := call.following.coupling():
        verdict.reason, verdict.holds_for_any_way = reason, True
        raise Coupled(reason)
    return results


def run_checked(prepared: Prepared, way: Way, sizes: Sequence[int], verdict: Verdict) -> Any:
    """Raises Coupled if this batch shows what the check did not. A lasting reason is noted."""
    clearance = Clearance(verdict.learnt.graphs)
    uncut = {leaf.name: leaf.value for leaf in way.leaves if leaf.dim is None}
    factors = verdict.factors.held_in(prepared.placed.inventory.tensors, uncut)
    held = [_run_strictly(prepared, way, sizes, verdict, clearance)]
    factors += held[0].following.factors()

    def check_again() -> None:
        pieces, signatures = _pieces_that_differ(way, held[0], verdict), held[0].signatures()
        room, fit = prepared.room, prepared.fit
        if room and fit and not room.can_check_beside(fit, sum(map(len, pieces))):
            held.clear()  # Its activations make way, and the call runs again afterwards.
        check(prepared, way, pieces, verdict)
        if verdict.reason:
            raise Coupled(verdict.reason)
        if verdict.is_conclusive:
            verdict.signatures |= signatures
            verdict.factors.add(factors)
        if not held:
            if fit and fit.call.passes == Passes.EARLY:
                prepared.habit.expect()
            held.append(_run_strictly(prepared, way, sizes, verdict, clearance))

    job, learnt = prepared.job, verdict.learnt
    new = held[0].signatures() - verdict.signatures
    if sum(isinstance(one, frozenset) for one in verdict.signatures) >= _MOST_READS_CHECKED:
        new = {one for one in new if not isinstance(one, frozenset)}
    if (verdict.factors.need_check(factors) or new) and held[0].has_one_formula:
        check_again()
    if held[0].has_one_formula and held[0].has_hidden_scalars(learnt):
        verdict.reason, verdict.holds_for_any_way = _HIDDEN, True
        raise Coupled(_HIDDEN)
    joined = []
    with suppress(Coupled):
        joined.append(held[0].joined(learnt.outputs, job.device))
    if not joined and held[0].has_one_formula:
        check_again()
    (results,) = held
    totals = results.totals(learnt)
    output = joined[0] if joined else results.joined(learnt.outputs, job.device)
    if verdict.is_conclusive:
        clearance.grant()
    return _output(job, results, output, totals, learnt.numbers.get(results.formula, []))


def run_unchecked(prepared: Prepared, parts: Sequence[Part], learnt: Learnt) -> tuple[Any, str]:
    """The micro-batches that the user asks for, and any coupling that the observer sees."""
    call = prepared.call(parts, Rows.JOINED)
    call.compile_only_with(clearance := Clearance(learnt.graphs))
    results = prepared.run(call)
    clearance.grant()
    is_hidden = bool(learnt.numbers) and results.has_hidden_scalars(learnt)
    rules = {} if is_hidden else dict(learnt.outputs)
    guess(results.outputs, rules)
    try:
        totals = results.totals_by(numbers := learnt.numbers.get(results.formula, []))
    except Coupled:
        totals = results.totals_by(numbers := results.guess_numbers())
    joined = results.joined(rules, prepared.job.device)
    reason = results.following.coupling() or _HIDDEN * is_hidden
    if not results.has_one_formula:
        reason = reason or "the micro-batches compute their scalars in different ways"
    return _output(prepared.job, results, joined, totals, numbers), reason
