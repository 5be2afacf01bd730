"""The DataLoader that knows how far the training loop has come."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from streamshard.arguments import whole_number
from streamshard.batching.window import Window
from streamshard.errors import SettingsError, StreamshardError
from streamshard.loading.stream import Stream
from streamshard.order.cursor import Position
from streamshard.training.callers import FABRIC, called_from, set_epoch_for_lightning
from streamshard.training.dataset import Dataset
from streamshard.training.metrics import Metrics
from streamshard.training.options import Collate, check_options
from streamshard.training.progress import Progress
from streamshard.training.workers import Task, Workers

_TRAINING_STEP, _TRAINING_SECONDS = 0.002, 0.3
_GRACE_SECONDS = 2


class _EpochSampler:
    """Takes `loader.sampler.set_epoch(epoch)`, which is how Lightning and most DDP loops announce an epoch."""

    def __init__(self, loader: Loader) -> None:
        # A cycle would keep a dropped Loader's persistent workers alive until the next collection.
        self._loader = weakref.ref(loader)

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _EpochSampler, (self._loader(),)

    def set_epoch(self, epoch: int) -> None:
        # Fabric passes the number of passes that this process has made, which would undo a resume.
        loader = self._loader()
        if loader is not None and not called_from(FABRIC) and not set_epoch_for_lightning(loader, epoch):
            loader.set_epoch(epoch)


class Loader(DataLoader[Any]):
    """Iterates a Dataset epoch after epoch, and counts the batches that were received, not those fetched ahead.

    It takes a DataLoader's options. Reading happens on threads of this process; workers run the transforms, and none is
    started if there is nothing for it to run.
    """

    dataset: Dataset
    # With these, accelerator.prepare returns the Loader as it is, and save_state and load_state include it.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    def __init__(self, dataset: Dataset, **options: Any) -> None:
        if not isinstance(dataset, Dataset):
            raise SettingsError(f"Loader takes a streamshard.Dataset, not {type(dataset).__name__}.")
        options = check_options(dataset, options)
        # Without a generator of its own, iter() draws from torch's global one and shifts dropout after a resume.
        options["generator"] = options.get("generator") or torch.Generator()
        try:
            super().__init__(dataset, batch_size=None, **options)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"Loader: {error}") from None
        # DataLoader refuses a sampler beside an IterableDataset, as an argument and as an attribute.
        vars(self)["sampler"] = _EpochSampler(self)
        collate = options.pop("collate_fn", None)
        if not (dataset.maker.has_transforms or collate or self.worker_init_fn):
            options = {name: options[name] for name in ("generator", "pin_memory") if name in options}
        if self.timeout and not options.get("num_workers"):
            reason = "timeout limits the wait for a worker, and this Loader starts none."
            warnings.warn(f"{reason} Workers start with num_workers= and a transform for them to run.", stacklevel=2)
            options.pop("timeout", None)
        needed = options.get("num_workers") or collate or (self.pin_memory and not torch.cuda.is_available())
        self._workers = Workers(dataset.maker, collate and Collate(collate), options) if needed else None
        self._progress = Progress(target=dataset.progress.target or dataset.progress.origin.at(0))
        self._ended = False
        self._metrics = Metrics()
        self._coming: dict[Position, Stream[Any] | None] = {}  # The next epoch, if it has begun to load.
        dataset.followers.add(self)

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def step(self) -> int:
        """The batches already delivered in this epoch."""
        return self._position.step

    def __len__(self) -> int:
        return self.dataset.length_at(self._position)

    def __getitems__(self, indices: object) -> NoReturn:
        """What a DataLoader calls if it was given this Loader as its dataset."""
        raise SettingsError(
            "A Loader is no dataset, and cannot go into another DataLoader. Iterate it directly. With the Hugging Face "
            "Trainer, use streamshard.integrations.transformers.Trainer."
        )

    def state_dict(self) -> dict[str, str]:
        return self.dataset.planner.state_at(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self.dataset.planner.position_of(state)
        finished = position.step and position.step >= self.dataset.planner.epoch(position).length(0)
        self._go_to(Position(position.epoch + 1) if finished else position)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. With the epoch of a state just loaded, its position is kept."""
        self.dataset.check_use()
        self._progress.set_epoch(whole_number(epoch, "epoch", 0))
        self.dataset.shown = self._progress

    def seek(self, step: int) -> None:
        """Makes the next pass start at this step of the epoch."""
        self._go_to(self.dataset.position_at(self._position, step))

    def metrics(self) -> dict[str, float]:
        """Counters since this Loader was made, and those of storage since its source was opened."""
        return self._metrics.report(self.dataset.source)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_coming": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.dataset.followers.add(self)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        start = self._progress.target or self._position.at(0)
        self._go_to(start)
        return self._pass(start)

    @property
    def _position(self) -> Position:
        position = self._progress.position
        return Position(position.epoch + 1) if self._ended and self._progress.target is None else position

    def _go_to(self, position: Position) -> None:
        self._progress.go_to(position)
        self.dataset.shown = self._progress

    def _pass(self, start: Position) -> Iterator[Any]:
        self.dataset.check_use()  # Not in __iter__, where Lightning would hide the error behind one of its own.
        progress, metrics, clock = self._progress, self._metrics, time.perf_counter
        start = progress.target or start  # It may have been moved between iter() and the first batch.
        length = self.dataset.length_at(start)
        progress.begin(start)
        self._ended = start.step >= length
        asked, stepped = clock(), metrics.stepped
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_loading)
            # It opens on first use, so that workers are forked before it has threads.
            stream = functools.cache(lambda: stack.enter_context(contextlib.closing(self._take_stream(start))))
            if self._workers is None:
                batches = self._made_here(stream(), start)
            else:
                run = self._workers.run(self._tasks(stream, start), length - start.step)
                batches = stack.enter_context(contextlib.closing(run))
            for step, batch in enumerate(batches, start.step + 1):
                # Lightning never asks for the batch after the last, so the epoch moves on before that one is given.
                progress.origin, progress.step, self._ended = start, step, step == length
                if not (stream().loading or self._coming):
                    self._begin_next_epoch(start, metrics.stepped - stepped, step - start.step)
                given = clock()
                metrics.steps += 1
                metrics.waited += given - asked
                yield batch
                asked = clock()
                metrics.stepped += asked - given

    def _made_here(self, stream: Stream[Any], start: Position) -> Iterator[Any]:
        batches = self.dataset.batches(stream, start)
        return map(pin_memory, batches) if self.pin_memory else batches

    def _tasks(self, stream: Callable[[], Stream[Window]], start: Position) -> Iterator[Task]:
        yield from zip(stream(), self.dataset.seeds(start), strict=False)

    def _take_stream(self, start: Position) -> Stream[Any]:
        begun = self._coming.pop(start, None)
        self._drop_coming()
        return begun or self._stream(start)

    def _stream(self, start: Position) -> Stream[Any]:
        serve = None if self._workers is None else Window.each_alone if self.num_workers else Window.singly
        return self.dataset.stream(start, 1, self._metrics.tally, serve)

    def _begin_next_epoch(self, start: Position, stepped: float, steps: int) -> None:
        """Once this epoch is all in memory, the lanes have room for the next. Only a loop that trains is worth it."""
        forks = self._workers is not None and self.num_workers and not self.persistent_workers
        if stepped > max(_TRAINING_SECONDS, _TRAINING_STEP * steps) and not forks:
            following = Position(start.epoch + 1)
            self._coming[following] = None
            with contextlib.suppress(StreamshardError):  # It comes again if that epoch does.
                self._coming[following] = self._stream(following)

    def _end_loading(self) -> None:
        """No thread outlives a pass, which may be the last. The next epoch's windows are kept if they arrive soon."""
        streams = filter(None, self._coming.values())
        if not (self._ended and all(stream.comes_to_rest(_GRACE_SECONDS) for stream in streams)):
            self._drop_coming()

    def _drop_coming(self) -> None:
        for stream in filter(None, self._coming.values()):
            stream.close()
        self._coming.clear()
