"""When each task of a pipeline ran, and what that says about the step."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from crosslane._pipeline.summary import Summary, escaped, names_of

_WELL_USED = 0.9


@dataclass(frozen=True)
class Span:
    """One task. Its times are seconds since the first task began."""

    call: int
    stage: int
    micro_batch: int
    backward: bool
    begin: float
    end: float


class Arrow(NamedTuple):
    """A portal's value on its way forward, or its gradient on the way back."""

    name: str
    source: Span
    target: Span


class Timeline:
    """The tasks that ran in a `with pipe.record()` block. It is filled in as the block ends."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._lanes: list[str] = []
        """Each stage's lane."""
        self._summary: Summary = [], []

    def _fill(
        self, calls: Sequence[Sequence[Sequence[int]]], lanes: list[str], summary: Summary
    ) -> None:
        start = min((begin for spans in calls for *_, begin, _ in spans), default=0)
        self.spans = [
            Span(call, stage, chunk, bool(backward), (begin - start) / 1e9, (end - start) / 1e9)
            for call, spans in enumerate(calls)
            for stage, chunk, backward, begin, end in spans
        ]
        self.spans.sort(key=lambda span: span.begin)
        self._lanes = lanes
        self._summary = summary

    @property
    def seconds(self) -> float:
        """The time in which a pass was under way, without the caller's work in between."""
        passes: dict[tuple[int, bool], tuple[float, float]] = {}
        for span in self.spans:
            begin, end = passes.get((span.call, span.backward), (span.begin, span.end))
            passes[span.call, span.backward] = begin, max(end, span.end)
        total = reached = 0.0
        for begin, end in sorted(passes.values()):
            total += max(0.0, end - max(begin, reached))
            reached = max(reached, end)
        return total

    @property
    def stage_seconds(self) -> list[float]:
        """The time that each stage worked, forward and backward."""
        return [
            _total(span for span in self.spans if span.stage == stage)
            for stage in range(len(self._lanes))
        ]

    @property
    def busy(self) -> dict[str, float]:
        """For each lane, the share of `seconds` in which it worked."""
        shares, whole = dict.fromkeys(self._lanes, 0.0), self.seconds or 1.0
        for lane, seconds in zip(self._lanes, self.stage_seconds, strict=True):
            shares[lane] += seconds / whole
        return shares

    @property
    def limit(self) -> str:
        """A sentence on what limits the step."""
        if not self.spans:
            return "Nothing has been recorded; a timeline is filled in as its block ends."
        busy = self.busy
        if len(busy) == 1:
            return f"Every stage is on {self._lanes[0]}, so nothing overlaps; use more lanes."
        busiest = max(busy, key=busy.__getitem__)
        most, mean = busy[busiest], sum(busy.values()) / len(busy)
        if mean >= _WELL_USED:
            return f"The stages' own work limits the step: the lanes are busy {mean:.0%} of it."
        if most - mean >= 1 - most:
            seconds = self.stage_seconds
            own = [stage for stage, lane in enumerate(self._lanes) if lane == busiest]
            return (
                f"Stage {max(own, key=seconds.__getitem__)} limits the step: {busiest} is busy "
                f"{most:.0%} of it and the average lane {mean:.0%}; move work to other lanes."
            )
        chunks = 1 + max(span.micro_batch for span in self.spans)
        filling = (len(busy) - 1) / (chunks + len(busy) - 1)
        if filling >= (1 - most) / 2:
            return (
                f"Filling and draining limits the step: with chunks={chunks} on {len(busy)} lanes "
                f"it takes about {filling:.0%}; use more chunks."
            )
        return (
            f"Waiting between tasks limits the step: no lane is busy more than {most:.0%} of it; "
            "use fewer and larger micro-batches, and a free core for each lane."
        )

    def __str__(self) -> str:
        rows = [f"{lane}: busy {share:.0%}" for lane, share in self.busy.items()]
        for stage, lane in enumerate(self._lanes):
            own = [span for span in self.spans if span.stage == stage]
            forward = _total(span for span in own if not span.backward)
            rows.append(
                f"stage {stage} on {lane}: {forward * 1e3:.2f} ms forward, "
                f"{(_total(own) - forward) * 1e3:.2f} ms backward ({self._modules_of(stage)})"
            )
        return "\n".join([*rows, self.limit])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace to a .json file, or a picture to a .png, .svg or .pdf file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".png", ".svg", ".pdf"):
            raise ValueError(
                f"crosslane.Timeline.save: cannot tell what to write to {os.fspath(path)!r}; end "
                "it in .json for a Chrome trace, or in .png, .svg or .pdf for a picture"
            )
        if not self.spans:
            raise ValueError(
                "crosslane.Timeline.save: nothing has been recorded; call the pipeline in the "
                "block, and save after it"
            )
        if suffix == ".json":
            Path(path).write_text(json.dumps({"traceEvents": self._trace_events()}))
        else:
            from crosslane._pipeline import picture

            picture.draw(self).savefig(path, dpi=150)

    def _modules_of(self, stage: int, most: int = 6) -> str:
        stages = self._summary[0]
        return names_of(stages[stage].modules, most) if stage < len(stages) else ""

    def _arrows(self) -> list[Arrow]:
        tasks = {
            (span.call, span.stage, span.micro_batch, span.backward): span
            for span in reversed(self.spans)
        }
        arrows = []
        for portal in self._summary[1]:
            for (call, stage, chunk, backward), own in tasks.items():
                for reader in portal.readers if stage == portal.writer else ():
                    if other := tasks.get((call, reader, chunk, backward)):
                        ends = (other, own) if backward else (own, other)
                        arrows.append(Arrow(escaped(portal.name), *ends))
        return arrows

    def _trace_events(self) -> list[dict[str, Any]]:
        rows = {lane: row for row, lane in enumerate(self.busy, start=1)}

        def within(span: Span, share: float) -> dict[str, Any]:
            microseconds = (span.begin + (span.end - span.begin) * share) * 1e6
            return {"pid": 1, "tid": rows[self._lanes[span.stage]], "ts": microseconds}

        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": row, "args": {"name": lane}}
            for lane, row in rows.items()
        ]
        modules = [self._modules_of(stage) for stage in range(len(self._lanes))]
        for span in self.spans:
            name = f"stage {span.stage} {'backward' if span.backward else 'forward'}"
            args = {"micro_batch": span.micro_batch, "modules": modules[span.stage]}
            duration = (span.end - span.begin) * 1e6
            events.append({"ph": "X", "name": name, "dur": duration, "args": args})
            events[-1].update(within(span, 0))
        # A viewer ties each end of a flow to the task that encloses its time.
        for number, (name, source, target) in enumerate(self._arrows()):
            flow = {"name": name, "cat": "portal", "id": number}
            events.append({"ph": "s", **flow, **within(source, 0.99)})
            events.append({"ph": "f", "bp": "e", **flow, **within(target, 0.01)})
        return events


def _total(spans: Iterable[Span]) -> float:
    return sum(span.end - span.begin for span in spans)
