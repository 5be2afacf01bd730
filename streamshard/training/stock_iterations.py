"""Where a Dataset's iterations start when it is iterated without a Loader: bare, or by a stock DataLoader's workers."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from streamshard.errors import CursorMismatchError, StreamshardError
from streamshard.frameworks import WORKERS_KEEP_THEIR_LAYOUT
from streamshard.order.cursor import Position
from streamshard.orphans import follow_parent
from streamshard.training.progress import Progress
from streamshard.training.shared_start import Mark, SharedStart, Stage


@dataclass(frozen=True)
class Iteration:
    """One process's part of an iteration: every `stride`th step from `start`."""

    start: Position
    worker: int
    mark: Mark
    noted: bool  # Whether later iterations follow from it. Not so if its loader may drop these workers unused.

    @property
    def stride(self) -> int:
        """The steps from one of this process's batches to its next: the number of workers, or 1 without any."""
        return max(1, self.mark.workers)


class StockIterations:
    """Tells the workers, which each have a copy of the Dataset and take its steps in turn, where to start."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.shared = SharedStart()
        self._restored: Position | None = None  # Where this worker stood in a state that it has loaded.
        self._next_worker = 0  # The worker that a DataLoader would ask for the batch after this iteration's last.
        self.post()

    def post(self) -> None:
        """Makes the Dataset's present position the start of the next iteration, in every worker."""
        self.shared.post(self._progress.state_dict()["cursor"])

    def worker_state(self) -> dict[str, str]:
        """What a worker saves beside its cursor, for a loader that keeps a state for each worker."""
        # Saved states have the next worker under the key "turn".
        return {"layout": self._layout, "turn": str(self._next_worker)}

    @functools.cached_property
    def _layout(self) -> str:
        """A checksum of the layout, by which a worker's saved state shows whether it fits this run."""
        return f"{zlib.crc32(repr(self._progress.planner.layout).encode()):08x}"

    def restore_worker(self, position: Position, state: Mapping[str, Any]) -> None:
        """Takes the state that this worker saved. It is ahead of the training loop, so it fits only the same layout."""
        if state.get("layout", self._layout) != self._layout:
            raise CursorMismatchError(WORKERS_KEEP_THEIR_LAYOUT)
        self._restored = position
        self._next_worker = int(state.get("turn", 0))

    def choose(self) -> Iteration:
        """Settles this process's part of the next iteration, which after a finished one is the next epoch."""
        worker, workers = _place()
        progress, planner = self._progress, self._progress.planner
        restored = self._restored
        self._restored = None
        start = self._posted()
        overruled = restored is not None and restored.epoch < start.epoch
        if restored and not overruled:
            mark = self.shared.first_iteration(workers)._replace(finished=restored.epoch - start.epoch, repeat=True)
            start = restored
            if start.step >= planner.length(start, progress.rank):
                # A loader may drop these workers, and start the next iteration.
                mark = mark._replace(stage=Stage.ENDED)
        else:
            mark = self.shared.next_iteration(worker, workers)
            start = self._start_of(mark)
            # A restored loader goes on asking its workers in turn, even if set_epoch began a new epoch.
            first = self._next_worker if overruled else 0
            stride = max(1, workers)
            length = planner.length(start, progress.rank)
            self._next_worker = (first + length - start.step) % stride
            start = start.at(min(start.step + (worker - first) % stride, max(start.step, length)))
        progress.resume(start)
        chosen = Iteration(start, worker, mark, noted=not overruled)
        self.note(chosen, mark.stage)
        return chosen

    def follow_workers(self) -> None:
        """Moves the main process to the epoch that its workers have gone on to."""
        mark = self.shared.latest_iteration()
        if mark and mark.workers and mark.finished and not get_worker_info():
            start = self._start_of(mark)
            if start.epoch != self._progress.position.epoch:
                self._progress.resume(start)

    def begin(self, chosen: Iteration) -> None:
        """Tells the other processes that the iteration has begun, and warns if its workers would read blocks twice."""
        self.note(chosen, Stage.BEGUN)
        if chosen.worker == 0 and chosen.mark.workers:
            self._progress.planner.warn_about_workers(chosen.start, chosen.mark.workers)

    def note(self, chosen: Iteration, stage: int) -> None:
        """Tells the other processes how far this one has come."""
        if chosen.noted:
            self.shared.note(chosen.worker, chosen.mark._replace(stage=stage))

    def _posted(self) -> Position:
        """The start that the main process last posted in shared memory."""
        return self._progress.planner.position_of({"cursor": self.shared.cursor()})

    def _start_of(self, mark: Mark) -> Position:
        """The position at which the iteration with this mark starts."""
        planner = self._progress.planner
        posted = self._posted()
        if mark.finished:
            return planner.at_epoch(posted, posted.epoch + mark.finished)
        return planner.restart(posted) if mark.repeat else posted


class RecipeIterations(StockIterations):
    """A recipe's iteration never repeats. It goes on where the last stopped, or raises if no process knows where."""

    @functools.cached_property
    def _layout(self) -> str:
        """The digest of the whole recipe, since each worker would apply an edit at a step of its own."""
        return self._progress.planner.describe(self._progress.planner.start())["recipe"]

    def choose(self) -> Iteration:
        """Settles this process's part of the next iteration, which goes on where the last one stopped."""
        worker, workers = _place()
        progress = self._progress
        shared = self.shared
        start = self._restored
        self._restored = None
        mark = shared.first_iteration(workers)
        if start is not None:
            # From a finished state, a loader drops these workers and starts others, which are given no state.
            ended = start.step >= progress.planner.length(start, progress.rank)
            mark = mark._replace(stage=Stage.ENDED if ended else Stage.BEGUN)
            if worker == 0:
                shared.write(progress.planner.state_at(start)["cursor"])
        elif not (workers or shared.workers_have_read):
            start = progress.position
        else:
            start = self._posted()
            mark = shared.next_iteration(worker, workers)
            length = progress.planner.length(start, progress.rank)
            start = start.at(length if mark.finished else min(start.step + worker, length))
        progress.resume(start)
        chosen = Iteration(start, worker, mark, noted=not mark.repeat)
        self.note(chosen, mark.stage)
        return chosen

    def follow_workers(self) -> None:
        """Does nothing, since a recipe has only one epoch."""

    def begin(self, chosen: Iteration) -> None:
        """As for epochs, but raises if the iteration would repeat batches, and warns if the recipe has ended."""
        if not chosen.mark.repeat:
            super().begin(chosen)
        elif not chosen.mark.finished:
            raise StreamshardError(
                "A DataLoader's workers cannot tell where the last iteration over this recipe stopped. Use "
                "streamshard.Loader, or count the batches and call dataset.seek(count) before the next iteration."
            )
        elif chosen.worker == 0:
            warnings.warn("This iteration is empty, because the last one has read the recipe to its end.", stacklevel=3)


def _place() -> tuple[int, int]:
    """This worker's number and the number of workers, which are both 0 in the main process."""
    if info := get_worker_info():
        follow_parent()
    return (info.id, info.num_workers) if info else (0, 0)
