"""One rank's reading, which a reader process and the threads of the training process do by the same code."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.batching.options import BatchOptions
from streamshard.decode.stage import Decoding
from streamshard.loading.planner import Planner
from streamshard.loading.skipping import StepReport, with_report
from streamshard.loading.stream import Course, Stream, Tally
from streamshard.order.cursor import Position
from streamshard.source.shelf import Shelves
from streamshard.storage.store import Store
from streamshard.transforms.other_keys import stored_fields


@dataclass(frozen=True)
class Job:
    """What to read, and how far to take each step.

    Attributes:
        gives: A step's item: a batch or a single sample of numpy arrays, or `LoadedSteps` for the user's functions.
        transforms: Ready-made transforms to run on each batch or sample.
        stored: The source's fields, and for each whether it holds numbers.
        decoding: What decodes each batch before the transforms. Its threads are shared among an iteration's readers.
        files: The fields that will be decoded, here or later. Their bytes are left where they lie.
    """

    planner: Planner
    rank: int
    options: BatchOptions
    gives: Literal["batches", "samples", "steps"]
    transforms: tuple[Callable[[Any], Any], ...]
    stored: Mapping[str, bool]
    decoding: Decoding | None = None
    files: tuple[str, ...] = ()

    @property
    def stores(self) -> list[Store]:
        """The storage of each dataset that is read, once."""
        return self.planner.source.catalog.stores

    def import_ahead(self) -> None:
        """Starts to import what decoding will need, so that the first files load meanwhile."""
        if not self.decoding:
            return
        for decoder in self.decoding.decoders.values():
            for name in decoder.slow_imports:
                threading.Thread(target=importlib.import_module, args=[name], daemon=True).start()

    def stream(
        self, start: Position, stride: int, tally: Tally, shelves: Shelves | None = None, to_send: bool = False
    ) -> Stream[Any]:
        """Starts to load every `stride`th step from `start`. Items `to_send` may hold buffers in place of bytes."""
        serve = functools.partial(self._items, for_pickling=to_send and not self.transforms)
        if self.decoding:
            decoding = self.decoding.with_threads(-(-self.decoding.threads // stride))
            serve = functools.partial(self._decoded_batches, decoding=decoding, epoch=self.planner.epoch(start))
        return self.planner.stream(start, self.rank, stride, self.options, serve, tally, shelves)

    def _items(self, loaded: LoadedSteps, for_pickling: bool) -> Iterator[Any]:
        """The item of each loaded step, in the form that this job `gives`."""
        if self.gives == "steps":
            return loaded.single_steps()
        if self.gives == "batches":
            items = loaded.batches(for_pickling, self.files if for_pickling else ())
        else:
            items = loaded.single_samples()
        return map(self._transformed, items) if self.transforms else items

    def _decoded_batches(self, loaded: LoadedSteps, decoding: Decoding, epoch: Course) -> Iterator[Any]:
        """The batch of each loaded step, decoded and transformed, with a report of the samples that failed."""

        def decoded(batch: Any, step: int) -> Any:
            report = StepReport()
            return with_report(self._transformed(decoding(batch, epoch.key_at(step, self.rank), report)), report)

        return map(decoded, loaded.batches(files=self.files), loaded.steps.tolist())

    def _transformed(self, batch: Any) -> Any:
        """A batch or a sample after this job's ready-made transforms."""
        with stored_fields(self.stored):
            for transform in self.transforms:
                batch = transform(batch)
        return batch
