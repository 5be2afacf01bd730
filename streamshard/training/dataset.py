"""The IterableDataset."""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from streamshard.arguments import one_of, switch, whole_number
from streamshard.batching import packed
from streamshard.batching.options import BatchOptions, Padding, check_batching
from streamshard.batching.window import Window
from streamshard.errors import CursorMismatchError, SettingsError, StreamshardError
from streamshard.loading.order_arguments import check_order
from streamshard.loading.planner import Planner
from streamshard.loading.stream import Stream, Tally
from streamshard.order.cursor import Position
from streamshard.source import source as sources
from streamshard.storage.store import Url
from streamshard.training.batch_maker import BatchMaker, Transforms, as_chain
from streamshard.training.callers import TORCHDATA, called_from, misuse_by, refuse_second_split
from streamshard.training.orphans import follow_parent
from streamshard.training.progress import Progress
from streamshard.training.ranks import find_rank, group_place, refuse_stale_rank
from streamshard.training.shared_start import SharedStart

Serve = Callable[[Window], Iterator[Any]]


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
        pack: int | None = None,
        pack_whole: bool = False,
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
        on_corrupt: str = "stop",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        # A spawned worker has no process group, so the rank is settled here.
        self.rank, self.world_size = find_rank(rank, world_size)
        self._rank_was_found = world_size is None or (rank is None and world_size != 1)
        self._senders_place: tuple[int, int] | None = None
        # Single samples that were not split on purpose are for a framework to batch and split.
        self._left_whole = world_size == 1 and batch_size is None and max_tokens is None
        settings, layout = check_order(
            world_size=self.world_size,
            virtual_ranks=virtual_ranks,
            batch_size=batch_size,
            max_tokens=max_tokens,
            pack=pack,
            pack_whole=pack_whole,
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
        self.maker = BatchMaker(
            as_chain(sample_transform, "sample_transform"),
            as_chain(transform, "transform"),
            batched=batch_size is not None or max_tokens is not None,
            bfloat16=tuple(field.name for field in source.fields if field.bfloat16 and field.dtype),
        )
        skipping = one_of(on_corrupt, "on_corrupt", ("stop", "skip")) == "skip"
        self.planner = Planner(source.skipping_damage() if skipping else source, settings, layout)
        ids = ("_id", "_source")[: switch(with_ids, "with_ids") * (1 + source.is_mix)]
        self._options = BatchOptions(Padding(pad), ids, self.planner.packing)
        marks = [*ids, "_filler", *(packed.added_keys(self.planner.packing) if self.planner.packing else ())]
        check_batching(source.fields, self._options.pad, marks, bool(self.maker.sample_transforms))
        self.planner.warn_about_waste()
        self.progress = Progress()
        self.shown = self.progress  # Whose epoch `len`, `ids` and `state_dict` speak of: its own, or a Loader's.
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._shared_start = SharedStart()
        self._own_start: Position | None = None
        self._turn = 0  # The worker that a DataLoader would ask for the batch after this pass's last.
        self._post()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "followers": None, "_senders_place": group_place() or self._senders_place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, followers=weakref.WeakSet())

    def __len__(self) -> int:
        """The steps in the whole epoch, wherever it is resumed."""
        return self.length_at(self.shown.position)

    @property
    def epoch(self) -> int:
        return self.shown.position.epoch

    def length_at(self, position: Position) -> int:
        return self.planner.epoch(position).length(self.rank)

    def position_at(self, position: Position, step: int) -> Position:
        return position.at(whole_number(step, "step", 0, self.length_at(position)))

    def check_use(self) -> None:
        """Raises if ranks would overlap, or a framework would split this rank's share again."""
        if not self._left_whole:
            refuse_second_split()
        if self._rank_was_found:
            place = group_place() or (self._senders_place if get_worker_info() else None)
            refuse_stale_rank((self.rank, self.world_size), place)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. With the epoch of a state just loaded, its position is kept."""
        self.check_use()  # Accelerate calls this on every rank, though it may read on only one.
        if self._shared_start.is_repeat(0, 0):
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
        rank = self.rank if rank is None else whole_number(rank, "rank", 0)
        ids = self.planner.ids(self.shown.position, whole_number(step, "step", 0), rank)
        return list(ids.tolist())

    def state_dict(self, step: int | None = None) -> dict[str, str]:
        """The state after `step` batches of the current epoch, or after those that this process has yielded."""
        if step is not None:
            return self.planner.state_at(self.position_at(self.shown.position, step))
        if get_worker_info() is None and self.shown is self.progress and self._shared_start.workers_have_read:
            raise StreamshardError(
                "This process cannot see how far a DataLoader's workers have come. Use streamshard.Loader, "
                "or count the batches of this epoch and call dataset.state_dict(step=count)."
            )
        state = self.planner.state_at(self.shown.position)
        return state | {"layout": self._layout_mark, "turn": str(self._turn)} if get_worker_info() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self.planner.position_of(state)
        if get_worker_info():
            # StatefulDataLoader gives each worker the state that it saved itself, which is ahead of the training loop.
            if state.get("layout", self._layout_mark) != self._layout_mark:
                raise CursorMismatchError(
                    "A StatefulDataLoader with workers cannot resume with another world size, batch size, budget or "
                    "buffer size. Restore them, or train with streamshard.Loader, which can."
                )
            self._own_start, self._turn = position, int(state.get("turn", 0))
            return
        # StatefulDataLoader holds a state back until iter(), so it arrives after the set_epoch that followed it.
        if position.epoch < self.progress.position.epoch and called_from(TORCHDATA):
            return
        self.progress.go_to(position)
        self._post()
        for follower in self.followers:
            follower.load_state_dict(state)

    def stream(self, position: Position, stride: int, tally: Tally, serve: Serve | None = None) -> Stream[Any]:
        """Starts to load. Without `serve`, its items are for `batches`."""
        maker, epoch = self.maker, self.planner.epoch(position)
        steps = range(position.step, epoch.length(self.rank), stride)
        maker.collator.begin_pass()
        if serve is None:
            whole = maker.tensors if maker.needs_seeds else maker.batches
            serve = Window.singly if maker.sample_transforms else whole
        return Stream(self.planner.source_at(position), epoch, self.rank, steps, self._options, serve, tally)

    def seeds(self, position: Position, stride: int = 1) -> Iterator[int]:
        """What seeds each step's transforms."""
        return map(
            self.planner.epoch(position).key_at, itertools.count(position.step, stride), itertools.repeat(self.rank)
        )

    def batches(self, stream: Stream[Any], position: Position, stride: int = 1) -> Iterator[Any]:
        maker = self.maker
        if not maker.needs_seeds:
            return iter(stream)
        return map(maker if maker.sample_transforms else maker.transformed, stream, self.seeds(position, stride))

    def __iter__(self) -> Iterator[Any]:
        misuse = misuse_by(sys._getframe(1), self.maker.batched)
        info = get_worker_info()
        if info:
            follow_parent()
        worker, workers = (info.id, info.num_workers) if info else (0, 0)
        start = self.planner.position_of({"cursor": self._shared_start.cursor()})
        own, self._own_start, self.shown = self._own_start, None, self.progress
        repeat = own is None and self._shared_start.is_repeat(worker, workers)
        overruled = own is not None and own.epoch < start.epoch
        if own and not overruled:
            start = own
        else:
            # A restored StatefulDataLoader goes on asking its workers in turn, even if set_epoch began a new epoch.
            first, stride = self._turn if overruled else 0, max(1, workers)
            start = start.at(0) if repeat else start
            length = self.length_at(start)
            self._turn = (first + length - start.step) % stride
            start = start.at(min(start.step + (worker - first) % stride, max(start.step, length)))
        self.progress.go_to(start)
        # It may also drop these workers unused and start others, whose pass is then no repeat.
        return self._pass(start, worker, workers, repeat, misuse, counts=not overruled)

    def _pass(
        self, start: Position, worker: int, workers: int, repeat: bool, misuse: str | None, counts: bool
    ) -> Iterator[Any]:
        self.check_use()
        if misuse:
            raise SettingsError(misuse)
        if counts:
            self._shared_start.begin_pass(worker, workers)
        if worker == 0:
            self._warn(start, workers, repeat)
        progress, stride, length = self.progress, max(1, workers), self.length_at(start)
        progress.begin(start)
        with contextlib.closing(self.stream(start, stride, Tally())) as stream:
            batches = self.batches(stream, start, stride)
            for step, batch in zip(range(start.step + stride, length + stride, stride), batches, strict=True):
                progress.step = min(step, length)
                yield batch

    def _warn(self, start: Position, workers: int, repeat: bool) -> None:
        if repeat and self.planner.settings.shuffle:
            advice = "Call dataset.set_epoch(epoch) before each pass, or use streamshard.Loader, which counts epochs."
            warnings.warn(f"This pass repeats the order of epoch {start.epoch}. {advice}", stacklevel=3)
        geometry = self.planner.epoch(start).plan.geometry
        if workers and geometry.lanes % workers and geometry.lanes * geometry.depth > 1:
            warnings.warn(
                f"{workers} workers do not divide this rank's {geometry.lanes} lanes, so several read the same blocks. "
                f"Use a count that divides {geometry.lanes}, or streamshard.Loader, which reads once with any count.",
                stacklevel=3,
            )

    @property
    def _layout_mark(self) -> str:
        return f"{zlib.crc32(repr(self.planner.layout).encode()):08x}"

    def _post(self) -> None:
        self.shown = self.progress
        self._shared_start.post(self.planner.state_at(self.progress.position)["cursor"])
