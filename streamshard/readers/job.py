"""One rank's reading, which a reader process and the threads of the training process do by the same code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from streamshard.batching.options import BatchOptions
from streamshard.batching.window import Window
from streamshard.loading.planner import Planner
from streamshard.loading.stream import Stream, Tally
from streamshard.order.cursor import Position
from streamshard.storage.store import Store
from streamshard.transforms.other_keys import stored_fields


@dataclass(frozen=True)
class Job:
    """What to read, and how far to take each step.

    Attributes:
        gives: A step's item: a batch or a single sample of numpy arrays, or a `Window` for the user's functions.
        transforms: Ready-made transforms to run on each batch or sample.
        stored: The source's fields, and for each whether it holds numbers.
    """

    planner: Planner
    rank: int
    options: BatchOptions
    gives: Literal["batches", "samples", "windows"]
    transforms: tuple[Callable[[Any], Any], ...]
    stored: Mapping[str, bool]

    @property
    def stores(self) -> list[Store]:
        """The storage of each dataset that is read, once."""
        return list(dict.fromkeys(part.store for part in self.planner.source.view.parts))

    def stream(self, start: Position, stride: int, tally: Tally, to_send: bool = False) -> Stream[Any]:
        """Starts to load every `stride`th step from `start`. Items `to_send` may hold views in place of bytes."""
        serve = functools.partial(self._items, views=to_send and not self.transforms)
        return self.planner.stream(start, self.rank, stride, self.options, serve, tally)

    def _items(self, window: Window, views: bool) -> Iterator[Any]:
        if self.gives == "windows":
            return window.single_steps()
        items = window.batches(views) if self.gives == "batches" else window.single_samples()
        return map(self._transformed, items) if self.transforms else items

    def _transformed(self, batch: Any) -> Any:
        with stored_fields(self.stored):
            for transform in self.transforms:
                batch = transform(batch)
        return batch
