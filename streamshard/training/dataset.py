"""The IterableDataset."""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch.utils.data import IterableDataset, default_collate, get_worker_info

from streamshard.errors import SettingsError, StreamshardError
from streamshard.order.cursor import Position
from streamshard.reading import source as sources
from streamshard.reading.arguments import check_order, whole_number
from streamshard.reading.batch import Padding, Step, check_batching
from streamshard.reading.run import Run
from streamshard.reading.stream import Delivery, stream
from streamshard.storage.store import Url
from streamshard.training.board import Board
from streamshard.training.finish import Finish, Transforms, as_chain
from streamshard.training.progress import Progress
from streamshard.training.ranks import find_rank


class Follower(Protocol):
    """A Loader, which keeps its own position but obeys what its Dataset is told."""

    def set_epoch(self, epoch: int) -> None: ...
    def seek(self, step: int) -> None: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Dataset(IterableDataset[Any]):
    """One rank's batches of a source, in an order that depends only on the data, the settings and the epoch.

    Iterate it through `Loader`, or through `DataLoader(dataset, batch_size=None)`. docs/api.md has the arguments.
    """

    def __init__(
        self,
        source: sources.Source | Url,
        *,
        batch_size: int | Sequence[int] | None = None,
        max_tokens: int | None = None,
        bucket: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        buffer_size: int | str | None = None,
        tail: str = "even",
        pad: float | Mapping[str, float] = 0,
        sample_transform: Transforms = None,
        transform: Transforms = None,
        rank: int | None = None,
        world_size: int | None = None,
        virtual_ranks: int | None = None,
        with_ids: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        # A spawned worker has no process group, so the rank is settled here.
        self.rank, self.world_size = find_rank(rank, world_size)
        settings, layout = check_order(
            world_size=self.world_size,
            virtual_ranks=virtual_ranks,
            batch_size=batch_size,
            max_tokens=max_tokens,
            bucket=bucket,
            shuffle=shuffle,
            seed=seed,
            buffer_size=buffer_size,
            tail=tail,
        )
        if not isinstance(source, sources.Source):
            source = sources.open(source, storage_options=storage_options)
        elif storage_options is not None:
            raise SettingsError("This Source is already open. Give storage_options to streamshard.open.")
        self.source = source
        self.finish = Finish(
            as_chain(sample_transform, "sample_transform"),
            as_chain(transform, "transform"),
            batched=batch_size is not None or max_tokens is not None,
            bfloat16=tuple(field.name for field in source.fields if field.bfloat16 and field.dtype),
        )
        self._delivery = Delivery(Padding(pad), bool(with_ids))
        marks = [*self._delivery.marks(source), "_filler"]
        check_batching(source.fields, self._delivery.pad, marks, bool(self.finish.sample_transforms))
        self.run = Run(source, settings, layout)
        self.run.warn_about_waste()
        self.progress = Progress()
        self.shown = self.progress  # Whose epoch `len`, `ids` and `state_dict` speak of: its own, or a Loader's.
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._board = Board()
        self._own_start: Position | None = None
        self._post()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "followers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, followers=weakref.WeakSet())

    def __len__(self) -> int:
        """The steps in the whole epoch, wherever it is resumed."""
        return self.length_at(self.shown.position)

    @property
    def epoch(self) -> int:
        return self.shown.position.epoch

    def length_at(self, position: Position) -> int:
        return self.run.epoch(position).length(self.rank)

    def position_at(self, position: Position, step: int) -> Position:
        return position.at(whole_number(step, "step", 0, self.length_at(position)))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. With the epoch of a state just loaded, its position is kept."""
        if self._board.is_repeat(0, 0):
            self.progress.target = None
        self.progress.set_epoch(whole_number(epoch, "epoch", 0))
        self._post()
        for follower in self.followers:
            follower.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes the next pass start at this step of the epoch."""
        self.progress.go_to(self.position_at(self.shown.position, step))
        self._post()
        for follower in self.followers:
            follower.seek(step)

    def ids(self, step: int, rank: int | None = None) -> list[int]:
        """The `_id`s of one batch of the current epoch, from the index alone."""
        ids = self.run.ids(self.shown.position, whole_number(step, "step", 0), self.rank if rank is None else rank)
        return list(ids.tolist())

    def state_dict(self, step: int | None = None) -> dict[str, str]:
        """The state after `step` batches of the current epoch, or after those that this process has yielded."""
        if step is not None:
            return self.run.state_at(self.position_at(self.shown.position, step))
        if get_worker_info() is None and self.shown is self.progress and self._board.workers_have_read:
            raise StreamshardError(
                "This process cannot see how far a DataLoader's workers have come. Use streamshard.Loader, "
                "or count the batches of this epoch and call dataset.state_dict(step=count)."
            )
        return self.run.state_at(self.shown.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self.run.position_of(state)
        self.progress.go_to(position)
        if get_worker_info():
            self._own_start = position  # StatefulDataLoader gives each worker the state that it saved itself.
            return
        self._post()
        for follower in self.followers:
            follower.load_state_dict(state)

    def steps(self, position: Position, stride: int = 1) -> Generator[Step, None, None]:
        epoch = self.run.epoch(position)
        steps = range(position.step, epoch.length(self.rank), stride)
        return stream(self.run.source_at(position), epoch, self.rank, steps, self._delivery)

    def batches(self, position: Position, stride: int = 1) -> Generator[Any, None, None]:
        finish, epoch = self.finish, self.run.epoch(position)
        with contextlib.closing(self.steps(position, stride)) as steps:
            if finish.has_transforms:
                yield from (finish(step, epoch.key_at(step.number, self.rank)) for step in steps)
            else:
                yield from map(finish.tensors, steps)

    def __iter__(self) -> Iterator[Any]:
        # The DataLoader's fetcher calls this, and nothing else shows that it will batch our batches again.
        caller = sys._getframe(1).f_locals
        rebatched = bool(caller.get("auto_collation")) and caller.get("collate_fn") is default_collate
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 0)
        start = self.run.position_of({"cursor": self._board.cursor()})
        repeat = self._own_start is None and self._board.is_repeat(worker, workers)
        start = start.at(0) if repeat else start
        start = self._own_start or start.at(min(start.step + worker, max(start.step, self.length_at(start))))
        self._own_start, self.shown = None, self.progress
        self.progress.go_to(start)
        return self._pass(start, worker, workers, repeat, rebatched)

    def _pass(self, start: Position, worker: int, workers: int, repeat: bool, rebatched: bool) -> Iterator[Any]:
        if rebatched and self.finish.batched:
            raise SettingsError(
                "This Dataset yields whole batches, and the DataLoader would batch them again. "
                "Use DataLoader(dataset, batch_size=None), or streamshard.Loader."
            )
        self._board.begin_pass(worker, workers)
        if worker == 0:
            self._warn(start, workers, repeat)
        progress, stride, length = self.progress, max(1, workers), self.length_at(start)
        progress.begin(start)
        with contextlib.closing(self.batches(start, stride)) as batches:
            for step, batch in zip(range(start.step + stride, length + stride, stride), batches, strict=True):
                progress.step = min(step, length)
                yield batch

    def _warn(self, start: Position, workers: int, repeat: bool) -> None:
        if repeat and self.run.settings.shuffle:
            advice = "Call dataset.set_epoch(epoch) before each pass, or use streamshard.Loader, which counts epochs."
            warnings.warn(f"This pass repeats the order of epoch {start.epoch}. {advice}", stacklevel=3)
        geometry = self.run.epoch(start).plan.geometry
        if workers and geometry.lanes % workers and geometry.lanes * geometry.depth > 1:
            warnings.warn(
                f"{workers} workers do not divide this rank's {geometry.lanes} lanes, so several read the same blocks. "
                f"Use a count that divides {geometry.lanes}, or streamshard.Loader, which reads once with any count.",
                stacklevel=3,
            )

    def _post(self) -> None:
        self.shown = self.progress
        self._board.post(self.run.state_at(self.progress.position)["cursor"])
