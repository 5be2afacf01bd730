"""What the training side may ask about a run, whether that is a source's epochs or a recipe."""

from __future__ import annotations

import itertools
import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.batching.options import BatchOptions, Packing
from streamshard.batching.packed import packing_of
from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.loading.pack_whole import is_chat
from streamshard.loading.stream import Course, Stream, Tally
from streamshard.order.cursor import Position
from streamshard.order.settings import Layout, Measure, Settings
from streamshard.source.shelf import Shelf, Shelves
from streamshard.source.source import Source
from streamshard.source.views.saving import save_plan

Serve = Callable[[LoadedSteps], Iterator[Any]]  # Makes a stream's items from some loaded steps.


class Planner(ABC):
    """A source with the settings and the layout of a new run. It holds no position: every question comes with one.

    `pack_whole` is the Dataset's argument. What only a new run must refuse is refused when its steps are first asked
    for, because a stored cursor may still be loaded, and that goes on as it began.
    """

    has_epochs: ClassVar[bool]  # A recipe has none: its run is one iteration, which never starts again.

    def __init__(
        self, source: Source, settings: Settings, layout: Layout, pack_whole: bool | None, collated_rows: bool
    ) -> None:
        self.collated_rows = collated_rows
        self.pack_whole = pack_whole
        self.source = source
        self.settings = settings
        self.layout = layout
        if settings.bucket or settings.pack:
            source.require_one_length("Packing" if settings.pack else "Bucketing")
        self.packing = None
        if collated_rows:
            self.packing = Packing(settings.pack, ())
        elif settings.pack:
            self.packing = packing_of(settings.pack, source.fields, source.summary, source.length_field)

    def start(self) -> Position:
        """Where a new run begins."""
        return Position()

    def at_epoch(self, position: Position, epoch: int) -> Position:
        """Where `set_epoch` leads from a position."""
        return position.at_epoch(epoch) if self.has_epochs else position

    def after_epoch(self, position: Position) -> Position:
        """Where a run goes on once it has finished the epoch of this position."""
        return self.at_epoch(position, position.epoch + 1)

    def restart(self, position: Position) -> Position:
        """Where a new iteration begins, if the last one stopped here and nothing was chosen since."""
        return position.at(0) if self.has_epochs else position

    def check_seek(self, position: Position) -> None:
        """Raises if the run cannot go to this step. An epoch can go to any."""
        return

    @abstractmethod
    def epoch(self, position: Position) -> Course:
        """The plan of the steps around a position."""

    @abstractmethod
    def ids(self, position: Position, step: int, rank: int) -> tuple[list[int], list[int]]:
        """The stored dataset and the id of each sample in one batch."""

    @abstractmethod
    def steps_of(self, position: Position, part: int, sample: int) -> list[tuple[int, int]]:
        """The steps and ranks at which a sample of one stored dataset comes."""

    @abstractmethod
    def describe(self, position: Position) -> dict[str, str]:
        """In words, each thing that all ranks of a run must agree on."""

    @abstractmethod
    def state_at(self, position: Position) -> dict[str, str]:
        """The state that stands for a position."""

    @abstractmethod
    def position_of(self, state: Mapping[str, Any]) -> Position:
        """Where this run goes on from a state, which may have been taken with another layout."""

    def worker_position_of(self, state: Mapping[str, Any]) -> Position:
        """Where one of a stock DataLoader's workers goes on from the state that it saved."""
        return self.position_of(state)

    def source_at(self, position: Position) -> Source:
        """The source whose samples a position's steps have."""
        return self.source

    def save_plan(self) -> list[str]:
        """Stores what the source's views and these settings need. Returns the files' URLs."""
        return save_plan(self.source.view, self.measures())

    def measures(self) -> set[Measure]:
        """The measures, such as tokens or a budget, in which planning needs the cost of every block."""
        return {None, self.layout.budget} if self.packing or self.layout.budget else set()

    def part_of(self, source: str | int | None) -> int:
        """The number of the stored dataset that a user has named, or numbered as `_source` does."""
        names, count = self.source.view.names, len(self.source.view.parts)
        if isinstance(source, str) and names.count(source) == 1:
            return names.index(source)
        if (source is None and count == 1) or (isinstance(source, numbers.Integral) and 0 <= int(source) < count):
            return int(source or 0)
        known = f"one of {', '.join(dict.fromkeys(names))}, or " if all(names) else ""
        raise SettingsError(f"source must be {known}a number from 0 to {count - 1}, not {source!r}.")

    def advice(self) -> Iterator[str]:
        """Warnings about settings that work, but probably not as their user wants."""
        tokenizers = (part.manifest.tokenizer for part in self.source.view.parts if not is_chat(part.manifest))
        if self.packing and any(one and one.eos is None and not (one.before or one.after) for one in tokenizers):
            yield (
                "The data was tokenized with no end token, so nothing in a packed row's tokens marks a sample's end. "
                "Convert with --eos."
            )

    def warn_about_workers(self, position: Position, workers: int) -> None:
        """Warns if this many workers, which take a rank's steps in turn, would read the same blocks."""
        if workers > 1:
            advice = "streamshard.Loader reads once with any count."
            warnings.warn(f"Each of these {workers} workers reads all of this rank's blocks. {advice}", stacklevel=4)

    def length(self, position: Position, rank: int) -> int:
        """A rank's steps in the whole epoch of this position."""
        return self.epoch(position).length(rank)

    def stream(
        self,
        position: Position,
        rank: int,
        stride: int,
        options: BatchOptions,
        serve: Serve,
        tally: Tally,
        shelves: Shelves | None = None,
    ) -> Stream[Any]:
        """Starts to load every `stride`th of a rank's steps, from this position to the end of its epoch."""
        epoch = self.epoch(position)
        steps = range(position.step, epoch.length(rank), stride)
        shelf = None if shelves is None else self.shelf(position, len(set(epoch.lanes(steps, rank))), shelves)
        return Stream(self.source_at(position), epoch, rank, steps, options, serve, tally, shelf)

    def shelf(self, position: Position, lanes: int, shelves: Shelves) -> Shelf | None:
        """The one of the `shelves` for a stream that starts here. An epoch needs none, as nothing redirects it."""
        return None

    def seeds(self, position: Position, rank: int, stride: int = 1) -> Iterator[int]:
        """The seed for the transforms of each step that `stream` loads."""
        return map(self.epoch(position).key_at, itertools.count(position.step, stride), itertools.repeat(rank))


def cursor_text(state: Mapping[str, Any]) -> str:
    """The cursor in a state. Raises if the state is not what `state_dict` returns."""
    if not isinstance(state, Mapping) or not isinstance(text := state.get("cursor"), str):
        raise CursorMismatchError('A state must be the dict that state_dict() returned: {"cursor": "<text>"}.')
    return text
