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

from streamshard import frameworks
from streamshard.batching.window import Window
from streamshard.errors import SettingsError, StreamshardError
from streamshard.loading.stream import Stream
from streamshard.order.cursor import Position
from streamshard.training.dataset import Dataset
from streamshard.training.devices import check_device, on_device, pinned
from streamshard.training.loader_options import ExplainedCollate, check_options
from streamshard.training.metrics import Metrics
from streamshard.training.progress import Progress
from streamshard.training.skipping import Reported
from streamshard.training.workers import Task, Workers

_TRAINING_STEP, _TRAINING_SECONDS = 0.002, 0.3
_GRACE_SECONDS = 2
_MOST_EMPTY_PASSES = 1000


class EpochSampler:
    """Takes `loader.sampler.set_epoch(epoch)`, which is how frameworks and most DDP loops announce an epoch."""

    def __init__(self, loader: Loader) -> None:
        # A cycle would keep a dropped Loader's persistent workers alive until the next collection.
        self.loader = weakref.ref(loader)

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochSampler, (self.loader(),)

    def set_epoch(self, epoch: int) -> None:
        if (loader := self.loader()) is not None:
            frameworks.announce_epoch(loader, epoch)


@frameworks.already_prepared
class Loader(DataLoader[Any]):
    """Iterates a Dataset epoch after epoch, and counts the batches that were received, not those fetched ahead.

    It takes a DataLoader's options. Reading happens on threads of this process; workers run the transforms, and none is
    started if there is nothing for it to run. With `device`, each batch is copied there during the step before it.
    """

    dataset: Dataset
    wrap_pass: Callable[[Loader, Iterator[Any]], Iterator[Any]] | None = None  # Set by a framework's integration.

    def __init__(self, dataset: Dataset, *, device: torch.device | str | int | None = None, **options: Any) -> None:
        if not isinstance(dataset, Dataset):
            raise SettingsError(f"Loader takes a streamshard.Dataset, not {type(dataset).__name__}.")
        options = check_options(dataset, options)
        self.device = None if device is None else check_device(device)
        # Without a generator of its own, iter() draws from torch's global one and shifts dropout after a resume.
        options["generator"] = options.get("generator") or torch.Generator()
        try:
            super().__init__(dataset, batch_size=None, **options)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"Loader: {error}") from None
        # DataLoader refuses a sampler beside an IterableDataset, as an argument and as an attribute.
        vars(self)["sampler"] = EpochSampler(self)
        collate = options.pop("collate_fn", None)
        if not (dataset.maker.has_transforms or collate or self.worker_init_fn):
            options = {name: options[name] for name in ("generator", "pin_memory") if name in options}
        if self.timeout and not options.get("num_workers"):
            reason = "timeout limits the wait for a worker, and this Loader starts none."
            warnings.warn(f"{reason} Workers start with num_workers= and a transform for them to run.", stacklevel=2)
            options.pop("timeout", None)
        if self.device and self.device.type == "cuda" and options.get("num_workers"):
            options.setdefault("pin_memory", True)  # On torch's thread, and not on the loop's.
        needed = options.get("num_workers") or collate or (self.pin_memory and not torch.cuda.is_available())
        self._workers = Workers(dataset.maker, collate and ExplainedCollate(collate), options) if needed else None
        start = dataset.progress.next_start
        self._progress = Progress(dataset.planner, dataset.rank, start, target=start, rolls_over=True)
        self._metrics, self._empty_passes = Metrics(dataset.new_skips()), 0
        self._coming: dict[Position, Stream[Any] | None] = {}  # The next epoch, if it has begun to load.
        dataset.followers.add(self._progress)

    @property
    def sampler(self) -> Any:
        frameworks.announce_sampler(self)
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    def position(self) -> Position:
        """Where the training loop stands. With an epoch's last batch, that becomes the top of the next epoch."""
        return self._progress.position

    @property
    def epoch(self) -> int:
        return self._progress.position.epoch

    @property
    def step(self) -> int:
        """The batches already delivered in this epoch."""
        return self._progress.position.step

    def __len__(self) -> int:
        return self._progress.length()

    def __getitems__(self, indices: object) -> NoReturn:
        """What a DataLoader calls if it was given this Loader as its dataset."""
        raise SettingsError(
            "A Loader is no dataset, and cannot go into another DataLoader. Iterate it directly. "
            + frameworks.USE_OUR_TRAINER
        )

    def state_dict(self) -> dict[str, str]:
        """The state after the batches that the training loop has received."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass start where the state was taken, or in the next epoch if that was an epoch's end."""
        self._progress.resume(self.dataset.planner.position_of(state))
        self.dataset.latest = self._progress

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. With the epoch of a state just loaded, its position is kept."""
        self.dataset.check_use()
        self._progress.set_epoch(epoch)
        self.dataset.latest = self._progress

    def seek(self, step: int) -> None:
        """Makes the next pass start at this step of the epoch."""
        self._progress.seek(step)
        self.dataset.latest = self._progress

    def consumed(self) -> dict[str, dict[str, float]]:
        """The samples, tokens and passes that each source of a recipe has given on all ranks, up to this step."""
        return self.dataset.planner.consumed(self._progress.position)

    def metrics(self) -> dict[str, float]:
        """Counters since this Loader was made, and those of storage since its source was opened."""
        return self._metrics.report(self.dataset.source)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_coming": {}, "wrap_pass": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.dataset.followers.add(self._progress)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        frameworks.announce_pass(self)
        start = self._progress.target = self._progress.next_start
        self.dataset.latest = self._progress
        batches = self._pass(start)
        return self.wrap_pass(self, batches) if self.wrap_pass else batches

    def _pass(self, start: Position) -> Iterator[Any]:
        self.dataset.check_use()  # Not in __iter__, where a framework may hide the error behind one of its own.
        progress, metrics, clock = self._progress, self._metrics, time.perf_counter
        start = progress.target or start  # It may have been moved between iter() and the first batch.
        length = progress.begin(start)
        self._empty_passes = self._empty_passes + 1 if self.dataset.recipe and start.step >= length else 0
        if self._empty_passes > _MOST_EMPTY_PASSES:
            raise StreamshardError(
                f"The recipe has ended, and the loop has asked for {_MOST_EMPTY_PASSES:,} more passes. A recipe has no "
                "epochs, so loader.epoch stays 0. Iterate the Loader once, or while loader.step < len(loader)."
            )
        if self._empty_passes:
            return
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
            if self.device is not None:
                batches = stack.enter_context(contextlib.closing(on_device(batches, self.device)))
            for step, made in enumerate(batches, start.step + 1):
                batch = metrics.skips.receive(made) if type(made) is Reported else made
                # Some loops never ask for the batch after the last, so the epoch moves on before the last is given.
                progress.advance(start, step, length)
                if metrics.stepped - stepped > _TRAINING_SECONDS and not (stream().loading or self._coming):
                    self._begin_next_epoch(stream(), start, metrics.stepped - stepped, step - start.step)
                given = clock()
                metrics.steps += 1
                metrics.waited += given - asked
                yield batch
                asked = clock()
                metrics.stepped += asked - given

    def _made_here(self, stream: Stream[Any], start: Position) -> Iterator[Any]:
        batches = self.dataset.batches(stream, start)
        return map(pinned, batches) if self.pin_memory else batches

    def _tasks(self, stream: Callable[[], Stream[Window]], start: Position) -> Iterator[Task]:
        yield from zip(stream(), self.dataset.planner.seeds(start, self.dataset.rank), strict=False)

    def _take_stream(self, start: Position) -> Stream[Any]:
        begun = self._coming.pop(start, None)
        self._drop_coming()
        return begun or self._stream(start)

    def _stream(self, start: Position) -> Stream[Any]:
        serve = (
            None
            if self._workers is None
            else Window.steps_with_own_samples
            if self.num_workers
            else Window.steps_sharing_samples
        )
        return self.dataset.stream(start, 1, self._metrics.tally, serve)

    def _begin_next_epoch(self, current: Stream[Any], start: Position, stepped: float, steps: int) -> None:
        """Starts to load the next epoch, if the loop is slow enough to be training and no worker must be forked."""
        forks = self._workers is not None and self.num_workers and not self.persistent_workers
        if stepped > _TRAINING_STEP * steps and not forks:
            following = self.dataset.planner.after_epoch(start)
            self._coming[following] = None
            with contextlib.suppress(StreamshardError):  # It comes again if that epoch does.
                if following != start:
                    self._coming[following] = coming = self._stream(following)
                    coming.pace.follow(current.pace)

    def _end_loading(self) -> None:
        """Ends all threads with the pass. What was loaded for the next epoch is kept if it arrives soon."""
        streams = filter(None, self._coming.values())
        if not (self._progress.ended and all(stream.comes_to_rest(_GRACE_SECONDS) for stream in streams)):
            self._drop_coming()

    def _drop_coming(self) -> None:
        for stream in filter(None, self._coming.values()):
            stream.close()
        self._coming.clear()
