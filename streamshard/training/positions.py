"""The one owner of a Dataset's position, whether a Loader, a bare loop or a stock DataLoader's workers move it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from streamshard import frameworks
from streamshard.errors import StreamshardError
from streamshard.loading.planner import Planner
from streamshard.training.progress import Progress
from streamshard.training.stock_iterations import RecipeIterations, StockIterations


class Positions:
    """Keeps the progress of a Dataset's `own` iterations and that of each of its Loaders.

    A move of the Dataset, such as `set_epoch`, moves them all. The Dataset shows the one that moved last.
    """

    def __init__(self, planner: Planner, rank: int) -> None:
        self.own = Progress(planner, rank, planner.start())
        self._latest = self.own
        self._loaders: weakref.WeakSet[Progress] = weakref.WeakSet()
        self.iterations = self._new_iterations()

    def _new_iterations(self) -> StockIterations:
        """What decides where iterations without a Loader start, for epochs or for a recipe."""
        return StockIterations(self.own) if self.own.planner.has_epochs else RecipeIterations(self.own)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    def add_loader(self, progress: Progress | None = None) -> Progress:
        """The progress of a Loader. A new one starts where the Dataset's next iteration would."""
        start = self.own.next_start
        progress = progress or Progress(self.own.planner, self.own.rank, start, target=start, rolls_over=True)
        self._loaders.add(progress)
        return progress

    def moving(self, progress: Progress) -> Progress:
        """Makes this the progress that the Dataset shows from now on, and returns it."""
        self._latest = progress
        return progress

    @property
    def shown(self) -> Progress:
        """A copy of the progress that moved last, which does not roll into the next epoch."""
        if self._latest is self.own:
            self.iterations.follow_workers()
        return replace(self._latest, rolls_over=False)

    def place(self, planner: Planner, rank: int) -> None:
        """Goes on from the same positions as another rank, or with another world size."""
        for progress in (self.own, *self._loaders):
            progress.move_to(planner, rank)
        self.iterations = self._new_iterations()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next iteration's epoch for the Dataset, its Loaders and a stock DataLoader's workers."""
        self.own.set_epoch(epoch, afresh=self.iterations.shared.was_read)
        if self.own.planner.has_epochs:  # A recipe's workers would go back to where this process last saw the run.
            self._announce(lambda progress: progress.set_epoch(epoch))

    def seek(self, step: int) -> None:
        """Chooses the next iteration's first step for the Dataset, its Loaders and a stock DataLoader's workers."""
        shown = self.shown
        shown.seek(step)
        self.own.resume(shown.position)
        self._announce(lambda progress: progress.seek(step))

    def state_dict(self, step: int | None) -> dict[str, str]:
        """The state of the progress that moved last. Raises if only a stock DataLoader's workers know it."""
        if step is None and get_worker_info():
            return self.shown.state_dict() | self.iterations.worker_state()
        if step is None and self._latest is self.own and self.iterations.shared.workers_have_read:
            raise StreamshardError(
                "This process cannot see how far a DataLoader's workers have come. Use streamshard.Loader, "
                "or count the batches of this epoch and call dataset.state_dict(step=count)."
            )
        return self.shown.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves the Dataset and its Loaders to a state, or in a stock DataLoader's worker only that worker."""
        if get_worker_info():
            self.iterations.restore_worker(self.own.planner.worker_position_of(state), state)
            return
        position = self.own.planner.position_of(state)
        if not (position.epoch < self.own.position.epoch and frameworks.state_comes_late()):
            self.own.resume(position)
            self._announce(lambda progress: progress.resume(position))

    def _announce(self, move: Callable[[Progress], None]) -> None:
        """Tells a stock DataLoader's workers of a new position, and makes the same move in each Loader."""
        self._latest = self.own
        self.iterations.post()
        for progress in self._loaders:
            move(self.moving(progress))
