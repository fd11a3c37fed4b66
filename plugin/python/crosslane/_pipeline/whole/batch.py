"""Choosing how each call runs, and remembering what the checks have found."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from crosslane._messages import warn
from crosslane._pipeline import batches
from crosslane._pipeline.automatic.inventory import Entry, Inventory, is_within
from crosslane._pipeline.automatic.stages import AutomaticStages
from crosslane._pipeline.automatic.survey import elements_in
from crosslane._pipeline.batch_norm import training_batch_norms
from crosslane._pipeline.batches import Inputs
from crosslane._pipeline.memo import remember
from crosslane._pipeline.memory import refusal
from crosslane._pipeline.memory.fit import Fit
from crosslane._pipeline.memory.work import Passes, longest_of
from crosslane._pipeline.trees import open_objects, tensors_in
from crosslane._pipeline.whole import choices
from crosslane._pipeline.whole.check import Verdict, check_more_rows, first_check
from crosslane._pipeline.whole.job import Job, Prepared
from crosslane._pipeline.whole.joining import Coupled
from crosslane._pipeline.whole.micro_batches import delivered, run_checked, run_unchecked
from crosslane._pipeline.whole.side_branches import refuse_hooks_on
from crosslane._pipeline.whole.walk import may_pipeline, walk
from crosslane._pipeline.whole.ways import Way, ways_to_cut

_NO_WAY = "the inputs have no rows in common, and are not marked as Batched or Chunks"
_NORM = " (batch norm couples the rows unless it is in eval mode)"


def _mode_of(job: Job, inventory: Inventory) -> Hashable:
    return id(job.entry.module), job.loss_fn and job.loss_fn.kind(), inventory.mode()


class WholeBatch:
    """`used` has the number of micro-batches in the latest call, by the module that ran in them."""

    def __init__(self, stages: AutomaticStages) -> None:
        self._stages = stages
        self._verdicts: dict[Any, Verdict] = {}
        self._told: set[str] = set()
        self._dropped_caches: set[str] = set()
        # Of the latest call that was cut.
        self._habit: Any = None
        # The schedule and the checkpoint of the latest call that was cut.
        self.policy: tuple[str, str] | None = None
        self.used: dict[str, int] = {}
        # Of the latest call, if they are known.
        self.rows: int | None = None

    def forget(self) -> None:
        """Have the next call check again."""
        self._verdicts.clear()

    def run(self, job: Job) -> Any:
        """The plain model's output for all of the inputs."""
        self.used, self.rows = {}, None
        for name in self._dropped_caches:
            if job.entry.module.training and job.inputs["kwargs"].get(name, True) is None:
                self._tell(
                    "cache",
                    f"{name} is None, as an earlier call returned it; in training, pass that call "
                    "use_cache=True to get the cache",
                )
        try:
            output = self._run(job)
        except Exception:
            if job.replicas is not None:
                job.replicas.fail()
            raise
        self._dropped_caches |= job.dropped_caches
        if job.lost:
            self._tell(
                "lost",
                f"the model's output holds a {job.lost[0]}, which is no pytree and comes "
                "back as None in training; return a dataclass or a dict",
            )
        if job.replicas is not None and job.replicas.have_disagreed:
            self._tell(
                "ranks",
                "the ranks compute their losses in different ways, so each keeps its own, "
                "and counts by its rows",
            )
        return output

    def _tell(self, subject: str, message: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            warn(f"crosslane.Pipeline: {message}")

    def _run(self, job: Job) -> Any:
        try:
            return self._run_in_budget(job)
        except torch.OutOfMemoryError as error:
            if not (refusal.is_ours(error) and self._stages.find_more_room()):
                raise
        return self._run_in_budget(job)

    def _run_in_budget(self, job: Job) -> Any:
        inventory = Inventory(self._stages.model)
        if batches.has_chunks(job.inputs):
            return self._run_given(job, inventory)
        if batches.objects_in([job.inputs["args"], job.inputs["kwargs"]]) or not may_pipeline():
            return self._walk(job, inventory, [], 1)
        ways = iter(() if batches.objects_in(job.inputs) else ways_to_cut(job.inputs))
        first = next(ways, None)
        rows = first.rows if first else 1
        if first and not job.is_inner:
            self.rows = rows
        has_tensors = any(
            one.dim() and one.numel() for one in tensors_in(batches.unmarked(job.inputs))
        )
        is_single = job.chunks == 1 or (rows == 1 if first else not has_tensors)
        is_single = is_single and job.replicas is None
        is_planned = self._stages.budget and torch.is_grad_enabled() and not job.is_inner
        if is_single and not is_planned:
            if self._stages.would_learn() and not job.is_inner:
                self._prepare(job, inventory, None)
            return self._walk(job, inventory, [], rows)

        prepared = self._prepare(job, inventory, first)
        if is_single and (first is None or rows == 1 or self._chunks_for(prepared, first) == 1):
            return self._run_once(prepared, first)
        path = inventory.paths[id(job.entry.module)]
        reasons, verdicts = [], {}
        if first and not (prepared.placed.plan.is_piecewise and path == prepared.placed.plan.entry):
            for way in chain([first], (way for way in ways if way.rows > 1)):
                sizes = batches.sizes_of(way.rows, self._chunks_for(prepared, way))
                key = self._key(prepared, way, sizes)
                verdict = verdicts[key] = self._verdicts.get(key) or first_check(
                    prepared, way, sizes, is_likely=way is first
                )
                check_more_rows(prepared, way, sizes, verdict)
                if not verdict.reason:
                    self._remember(verdicts)
                    try:
                        return self._in_micro_batches(prepared, way, sizes, verdict)
                    except Coupled as error:
                        reasons.append(str(error))
                        break
                reasons.append(verdict.reason)
                if verdict.holds_for_any_way:
                    break
            verdict = next(iter(verdicts.values()))
            if job.insists and verdict.reason and verdict.has_run and not first.leaves_some_uncut():
                self._remember(verdicts)
                return self._insist(prepared, first, verdict)

        output = self._fall_back(prepared, first)
        # Only now, as a trial's error may have been the model's own.
        self._remember(verdicts)
        if not job.is_inner and job.chunks > 1 and (reasons or (has_tensors and not first)):
            has_norm = reasons and training_batch_norms(job.entry.module)
            self._tell_of_fallback((reasons[0] if reasons else _NO_WAY) + _NORM * bool(has_norm))
        return output

    def _prepare(self, job: Job, inventory: Inventory, way: Way | None) -> Prepared:
        stages = self._stages
        ready = stages.prepare(
            inventory,
            job.entry,
            job.inputs["kwargs"],
            lambda: job.samples(way, stages.budget),
            job.work(way) if stages.budget else None,
        )
        return Prepared(job, *ready, partial(self._has_checked, job, inventory))

    def _has_checked(self, job: Job, inventory: Inventory) -> bool:
        mode = _mode_of(job, inventory)
        return any(key[0] == mode and not one.reason for key, one in self._verdicts.items())

    def _expected_passes(self, job: Job, habit: Any) -> Passes:
        if not torch.is_grad_enabled():
            return Passes.FORWARD
        is_early = job.loss_fn is not None if habit is None else habit.is_expected()
        return Passes.EARLY if is_early else Passes.LATE

    def _chunks_for(self, prepared: Prepared, way: Way) -> int:
        job, room = prepared.job, prepared.room
        if job.settings.is_fixed:
            return job.chunks
        costs = prepared.habits.load, elements_in(batches.unmarked(job.inputs)), self._stages.lanes
        fastest = choices.chunks_for(*costs, min(job.chunks, way.rows))
        if room is None:
            return fastest
        room = replace(room, work=room.work._replace(rows=way.rows))
        return choices.chunks_within(room, *costs, fastest, self._expected_passes(job, self._habit))

    def _with_choices(
        self, prepared: Prepared, chunks: int, habit: Any = None, rows: int | None = None
    ) -> Prepared:
        """It raises if the call would not fit. `rows` are those of the way that is taken."""
        job, room = prepared.job, prepared.room
        is_training = torch.is_grad_enabled()
        if is_training and habit is not None and job.loss_fn is not None:
            habit.expect()
        *_, schedule, checkpoint = job.settings
        size = elements_in(batches.unmarked(job.inputs))
        schedule = schedule or choices.schedule_for(
            prepared.habits.load, size, self._stages.lanes, chunks
        )
        fit: Fit | None = None
        if room is not None:
            passes = (
                Passes.LATE if is_training and habit is None else self._expected_passes(job, habit)
            )
            room = replace(room, work=room.work._replace(rows=rows or room.work.rows))
            fit = room.require(room.fit(chunks, passes, schedule))
            schedule, checkpoint = fit.call.schedule, fit.checkpoint
        if not is_training:
            return prepared
        self.policy, self._habit = (
            (schedule, "never" if checkpoint == "auto" else checkpoint),
            habit,
        )
        return replace(prepared, policy=self.policy, fit=fit, habit=habit)

    def _run_once(self, prepared: Prepared, way: Way | None) -> Any:
        """As one micro-batch: walked if that fits, and else with tapes and fetches."""
        job, room = prepared.job, prepared.room
        inventory, rows = prepared.placed.inventory, way.rows if way else 1
        if room is None or not torch.is_grad_enabled() or job.is_inner:
            return self._walk(job, inventory, [], rows)
        part = job.whole(way)
        if room.work.rows > 1:
            keywords, work = job.inputs["kwargs"], job.work_of([part])
            samples = partial(job.samples, way, self._stages.budget)
            ready = self._stages.prepare(inventory, job.entry, keywords, samples, work)
            prepared, room = Prepared(job, *ready), ready.room or room
        plain = replace(room, work=room.work._replace(checkpoint="never")).fit(1, Passes.LATE)
        if plain.fits() and not prepared.placed.plan.offloaded:
            return self._walk(job, inventory, [], rows, plain)
        prepared = self._with_choices(prepared, 1)
        output, _ = run_unchecked(prepared, [part], Verdict().learnt)
        self._stages.note_call(prepared.fit)
        return output

    def _key(self, prepared: Prepared, way: Way, sizes: list[int]) -> Hashable:
        mode = _mode_of(prepared.job, prepared.placed.inventory)
        return mode, way.signature(), min(sizes) == 1, way.rows == 1

    def _remember(self, verdicts: dict[Hashable, Verdict]) -> None:
        for key, verdict in verdicts.items():
            if verdict.is_conclusive and key not in self._verdicts:
                remember(self._verdicts, key, verdict)

    def _note_use(self, prepared: Prepared, count: int) -> None:
        self.used[prepared.placed.inventory.paths[id(prepared.job.entry.module)]] = count

    def _in_micro_batches(
        self, prepared: Prepared, way: Way, sizes: list[int], verdict: Verdict
    ) -> Any:
        prepared = self._with_choices(prepared, len(sizes), verdict.habit, way.rows)
        output = run_checked(prepared, way, sizes, verdict)
        self._stages.note_call(prepared.fit)
        self._note_use(prepared, len(sizes))
        return output

    def _insist(self, prepared: Prepared, way: Way, verdict: Verdict) -> Any:
        sizes = batches.sizes_of(way.rows, prepared.job.chunks)
        prepared = self._with_choices(prepared, len(sizes))
        output, _ = run_unchecked(prepared, way.parts(sizes), verdict.learnt)
        self._stages.note_call(prepared.fit)
        self._note_use(prepared, len(sizes))
        if len(sizes) > 1:
            found = f": on a few rows, {verdict.difference}" if verdict.difference else ""
            self._tell(
                "insisted",
                f"the rows are coupled, as {verdict.reason}. With chunks={prepared.job.chunks} the "
                f"answer is not the whole batch's{found}; leave chunks out to get that one",
            )
        return output

    def _run_given(self, job: Job, inventory: Inventory) -> Any:
        """There is no whole to check them against, but the first may show how its rows add up."""
        parts = batches.split(job.inputs, job.chunks, batches.split_evenly)
        work = job.work_of(parts) if self._stages.budget else None
        ready = self._stages.prepare(
            inventory, job.entry, job.inputs["kwargs"], lambda: [longest_of(parts)], work
        )
        prepared, verdict = Prepared(replace(job, insists=False), *ready), Verdict()
        if not batches.objects_in(parts[0].inputs) and (
            way := next(ways_to_cut(parts[0].inputs), None)
        ):
            sizes = batches.sizes_of(way.rows, 2)
            key = "given", self._key(prepared, way, sizes)
            found = self._verdicts.get(key) or first_check(prepared, way, sizes, is_likely=True)
            remember(self._verdicts, key, found)
            verdict = verdict if found.reason else found
        prepared = self._with_choices(prepared, len(parts), verdict.habit)
        output, reason = run_unchecked(prepared, parts, verdict.learnt)
        self._stages.note_call(prepared.fit)
        self._note_use(prepared, len(parts))
        if reason and len(parts) > 1:
            self._tell("given", f"the Chunks do not add up to one batch, as {reason}")
        return output

    def _fall_back(self, prepared: Prepared, way: Way | None) -> Any:
        """Run the entry once, and its large modules in micro-batches if their rows allow it."""
        job, inventory = prepared.job, prepared.placed.inventory
        path = inventory.paths[id(job.entry.module)]
        pieces = [] if job.loss_fn is None else [path]
        for inner in inventory.large():
            is_new = inner != path and not any(is_within(inner, piece) for piece in pieces)
            if (
                is_new
                and is_within(inner, path)
                and not training_batch_norms(inventory.modules[inner])
            ):
                pieces.append(inner)
        self._stages.spread(path, pieces)
        if not pieces or job.chunks == 1:
            return self._run_once(prepared, way)
        return self._walk(job, inventory, pieces, way.rows if way else 1)

    def _walk(
        self, job: Job, inventory: Inventory, pieces: list[str], rows: int, fit: Fit | None = None
    ) -> Any:
        def run_piece(entry: Entry, inputs: Inputs) -> Any:
            return self._run(Job(entry, inputs, job.settings, job.launch, is_inner=True))

        placed = self._stages.place(inventory)
        if not (pieces and job.loss_fn):  # Then the model's own call is yet to come.
            self._stages.note_call(fit)
        inputs = batches.unmarked(job.inputs)
        output = walk(placed, job.entry, inputs, job.loss_fn, dict.fromkeys(pieces, run_piece))
        self._stages.note_walk(output)
        if job.replicas is not None:
            held = [parameters for parameters, _ in placed.states()[0]]
            job.replicas.alone(tensors_in(open_objects(output)), held, rows)
        if not may_pipeline():
            return output
        made, output = tensors_in(output), delivered(job, output)
        tensors = tensors_in(output)
        copies = [new for new, old in zip(tensors, made, strict=True) if new is not old]
        refuse_hooks_on(copies, [one for one in tensors if one.dim() == 0])
        return output

    def _tell_of_fallback(self, reason: str) -> None:
        names = ", ".join(path or "the model" for path in self.used)
        rest = f"{names} can, and the rest runs once" if names else "it runs as one micro-batch"
        kind = "training" if torch.is_grad_enabled() else "inference"
        self._tell(
            "fallback",
            f"in {kind} this call cannot run in micro-batches, as {reason}; {rest}. The answer is "
            "the whole batch's",
        )
