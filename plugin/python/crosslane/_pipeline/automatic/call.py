"""A call whose micro-batches each run the model's own forward, on a thread of their own."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from crosslane._native import classes
from crosslane._pipeline.automatic import doors
from crosslane._pipeline.automatic.inventory import Entry
from crosslane._pipeline.automatic.placed import Placed
from crosslane._pipeline.automatic.survey import Habits
from crosslane._pipeline.batches import Part
from crosslane._pipeline.compiling import Clearance
from crosslane._pipeline.host import Host
from crosslane._pipeline.losses import Loss
from crosslane._pipeline.memory.fit import Fit
from crosslane._pipeline.patches import patched
from crosslane._pipeline.phase import running
from crosslane._pipeline.surroundings import drop_cached_parametrizations
from crosslane._pipeline.trees import Rebuild, take_apart, tensors_in


class Rows(enum.IntEnum):
    """How far the observer follows the rows, as in ops/follow/following.h."""

    IGNORED = 0
    WATCHED = 1
    JOINED = 2
    STRICT = 3
    TRIAL = 4


class FollowedCall(Host):
    """`finish` turns a micro-batch's output into what leaves the pipeline.

    From `Rows.JOINED` on, the leaves of the formula follow the output's tensors.
    """

    def __init__(
        self,
        placed: Placed,
        habits: Habits,
        entry: Entry,
        parts: Sequence[Part],
        *,
        rows: Rows,
        finish: Callable[[Any], Any],
        loss_fn: Loss | None = None,
        undo: Any = None,
    ) -> None:
        layout = placed.layout()
        is_planned = placed.inventory.paths[id(entry.module)] == placed.plan.entry
        super().__init__(placed.lanes, *placed.states(layout, ties=is_planned), parts)
        self.following = classes._Following(layout, int(rows), undo)
        self.is_train_step = loss_fn is not None and rows < Rows.JOINED
        self._rows, self.is_serial = rows, habits.assigns
        self._model: tuple[Entry, Callable[[Any], Any], Loss | None] | None
        self._model = entry, finish, loss_fn
        self._modules = list(placed.inventory.modules.values())
        self._last = len(placed.lanes) - 1
        self._keeper = placed.keeper()
        self._door_modules = [weakref.ref(module) for module in placed.door_modules]
        # A trial must see every op.
        if blocks := {} if rows == Rows.TRIAL else placed.blocks_at_home():
            modules = placed.inventory.modules
            self._keeper.blocks = {id(modules[path]): stage for path, stage in blocks.items()}
            self._keeper.stages = {**placed.stages, **self._keeper.blocks}
            self._door_modules += [weakref.ref(modules[path]) for path in blocks]
        # The schedule and the checkpoint, in the place of the pipeline's.
        self.policy: tuple[str, str] | None = None
        self._kept_shares: list[float] = []
        self.habit: Any = None
        self._skeletons: dict[int, tuple[Rebuild, int]] = {}

    def compile_only_with(self, clearance: Clearance) -> None:
        """Without it, every block runs as compiled code."""
        self._keeper.clearance = clearance

    def keep_to(self, fit: Fit) -> None:
        """A tape cannot replay compiled code, so none runs where the budget needs a recompute."""
        self.policy, self._kept_shares = (fit.call.schedule, fit.checkpoint), fit.kept_shares
        if fit.is_forced():
            self._keeper.blocks = ()

    def native(self) -> Any:
        """The C++ object through which the runner calls back."""
        native = super().native()
        native.follow(self.following)
        if self.policy is not None:
            native.set_policy(*self.policy, self._kept_shares)
        if self.habit is not None:
            native.set_habit(self.habit)
        return native

    def _inputs_of(self, micro_batch: int, part: Part) -> list[list[Tensor]]:
        uncut = set(map(id, part.uncut))
        return [[one for one in tensors_in(part.inputs) if id(one) not in uncut], list(part.uncut)]

    def host_lane(self) -> None:
        """Backward needs the doors too, where the model's own checkpoints run forward again."""
        if doors.current.keeper is self._keeper:
            classes._PipelineStages.run_tasks()  # A forward pass is waiting for its next lane.
            return
        modules = [module for one in self._door_modules if (module := one()) is not None]
        with self._keeper.at_doors(modules):
            super().host_lane()

    def run(
        self, stage: int, micro_batch: int, phase: int, own_phase: int, bundles: list[list[Tensor]]
    ) -> list[list[Tensor]]:
        """Run the whole model on a micro-batch. C++ stops the thread between its stages."""
        outside, running.phase, doors.current.keeper = running.phase, phase, self._keeper
        try:
            with patched(self._patches):  # A cancelled pass unwinds after its lane has left.
                return [self._contexts[-1].copy().run(self._forward, micro_batch)]
        finally:
            running.phase, doors.current.keeper = outside, None
            drop_cached_parametrizations(self._modules, self.cached)

    def _forward(self, micro_batch: int) -> list[Tensor]:
        assert self._model is not None
        (entry, finish, loss_fn), inputs = self._model, self.parts[micro_batch].inputs
        args, kwargs = doors.enter(0, inputs["args"], inputs["kwargs"])
        output = entry.forward(*args, **kwargs)
        if loss_fn is not None:
            (output, target), _ = doors.enter(self._last, (output, inputs["target"]), {})
            output = loss_fn(output, target)
        if self.is_train_step:
            return doors.enter_with(self._last, [self._keep_extra(micro_batch, *output)])
        tensors: list[Tensor] = []
        self._skeletons[micro_batch] = take_apart(finish(output), tensors), len(tensors)
        return tensors if self._rows >= Rows.JOINED else doors.enter_with(self._last, tensors)

    def output(self, micro_batch: int, tensors: list[Tensor]) -> Any:
        """The model's output for a micro-batch, from its tensors."""
        return self._skeletons[micro_batch][0](iter(tensors))

    def leaves(self, micro_batch: int, tensors: list[Tensor]) -> list[Tensor]:
        """Those of the tensors that come after the output's."""
        return tensors[self._skeletons[micro_batch][1] :]

    def let_go_of_model(self) -> None:
        """No forward pass runs again."""
        super().let_go_of_model()
        self._model, self._modules = None, []
        self._skeletons.clear()
