"""The DataLoader that knows how far the training loop has come."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from streamshard import frameworks
from streamshard.errors import SettingsError, StreamshardError
from streamshard.loading.recipe_planner import RecipePlanner
from streamshard.order.cursor import Position
from streamshard.training.dataset import Dataset
from streamshard.training.devices import check_device
from streamshard.training.handover import Handover
from streamshard.training.loader_options import check_options
from streamshard.training.metrics import Metrics
from streamshard.training.progress import Progress
from streamshard.training.stages import Stages

_MOST_EMPTY_ITERATIONS = 1000
_NOTHING_TO_TIME = (
    "timeout limits the wait for a reader process or a worker, and this Loader reads on threads. To limit the wait for "
    "storage, pass retry_deadline= to streamshard.open."
)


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
        """Sets the Loader's epoch, or leaves that to the hook of the framework that is calling."""
        if (loader := self.loader()) is None:
            return
        if hook := frameworks.find_hook("on_set_epoch"):
            hook(loader, epoch)
        else:
            loader.set_epoch(epoch)


@frameworks.already_prepared
class Loader(DataLoader[Any]):
    """A DataLoader that iterates a Dataset epoch after epoch, and can save and resume its exact position.

    It counts the batches that the loop has received, and not those fetched ahead. A process of its own, the reader,
    loads and batches the samples, unless the data is small. Workers run your transforms.

    Args:
        dataset: The Dataset, which decides the batches and their order.
        device: Where the batches arrive, such as "cuda". Each is copied during the step before it.
        **options: These options of a DataLoader:
            num_workers: Left out, one reader starts and your transforms run in this process. With 0, no process
                starts. With `n`, so many workers run your transforms, or if you have none, up to `n` readers start.
            collate_fn: A function of the finished batch. For one of a list of samples, use `Dataset(collate=)`.
            timeout: The most seconds to wait for a reader or a worker.
            pin_memory, persistent_workers, prefetch_factor, worker_init_fn, multiprocessing_context: As in torch.

    Example:
        loader = ss.Loader(ss.Dataset(url, batch_size=32))
        while loader.epoch < 3:
            for batch in loader:
                state = loader.state_dict()  # Save it with the model.
    """

    dataset: Dataset
    wrap_iteration: Callable[[Loader, Iterator[Any]], Iterator[Any]] | None = None  # Set by a framework's integration.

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
        self._stages = Stages(dataset, self.device, options)
        self._progress = dataset.positions.add_loader()
        self._metrics = Metrics(dataset.new_skips())
        self._empty_iterations = 0

    @property
    def sampler(self) -> Any:
        """The `EpochSampler`. A framework that reads it may give the Loader its rank first."""
        if hook := frameworks.find_hook("on_sampler_read"):
            hook(self)
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    def position(self) -> Position:
        """Where the training loop stands. With an epoch's last batch, that becomes the top of the next epoch."""
        return self._progress.position

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It moves on as the last batch is handed over."""
        return self._progress.position.epoch

    @property
    def step(self) -> int:
        """The batches already delivered in this epoch."""
        return self._progress.position.step

    def __len__(self) -> int:
        """The steps in the whole epoch, wherever it is resumed."""
        return self._progress.length()

    def __getitems__(self, indices: object) -> NoReturn:
        """What a DataLoader calls if it was given this Loader as its dataset."""
        raise SettingsError(
            "A Loader is no dataset, and cannot go into another DataLoader. Iterate it directly. "
            + frameworks.USE_OUR_TRAINER
        )

    def state_dict(self) -> dict[str, str]:
        """The state after the batches that the training loop has received. It is equal on all ranks.

        Example:
            torch.save({"model": model.state_dict(), "data": loader.state_dict()}, "checkpoint.pt")
        """
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start where the state was taken, or in the next epoch if that was an epoch's end.

        Args:
            state: What `state_dict` returned. The world size and the batch size may have changed since.

        Example:
            loader.load_state_dict(torch.load("checkpoint.pt")["data"])
        """
        position = self.dataset.planner.position_of(state)
        self._moving().resume(position)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration. With the epoch of a state just loaded, its position is kept.

        Args:
            epoch: The epoch, from 0. Without this call, each iteration goes on to the next.

        Example:
            loader.set_epoch(2)
        """
        self.dataset.check_use()
        self._moving().set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes the next iteration start at this step of the epoch. No earlier batch is read.

        Args:
            step: The number of batches to skip, up to `len(loader)`.

        Example:
            loader.seek(1000)
        """
        self._moving().seek(step)

    def set_weights(self, weights: Mapping[str, float]) -> int:
        """Gives a recipe's sources other weights until the end of the phase. Call it on every rank at the same step.

        The loop under way goes on with the new mix. Nothing repeats or is lost, and the state holds the new weights.

        Args:
            weights: Each source's weight, by name. A source that is left out rests.

        Returns:
            The step from which they apply: the next, or under a budget, bucketing or `group_by` the end of the round.

        Example:
            for batch in loader:
                if loader.step % 100 == 0:
                    loader.set_weights({"web": 9, "code": 1})
        """
        self.dataset.check_use()
        planner = self.dataset.planner
        if not isinstance(planner, RecipePlanner):
            raise SettingsError(
                "set_weights() is for a Recipe. An epoch's mix is fixed, so put the sources in a Recipe."
            )
        position, first_step = planner.with_weights(self._progress.position, weights)
        if first_step < len(self):
            self._moving().redirect(position)
        return first_step

    def _moving(self) -> Progress:
        """This Loader's progress, which from now on is the one that its Dataset shows."""
        return self.dataset.positions.moving(self._progress)

    def consumed(self) -> dict[str, dict[str, float]]:
        """The samples, tokens and passes that each source of a recipe has given on all ranks, up to this step.

        Example:
            loader.consumed()["web"]["tokens"]
        """
        planner = self.dataset.planner
        if not isinstance(planner, RecipePlanner):
            raise SettingsError(
                "consumed() is for a Recipe. An epoch delivers all of its source, so use epoch and step."
            )
        return planner.consumed(self._progress.position)

    def metrics(self) -> dict[str, float]:
        """Counters since this Loader was made, and those of storage since its source was opened.

        Returns:
            This rank's `steps`, and the share of `padding` in their length field. The `wait_seconds` that the loop
            waited for batches, and their `wait_fraction` of its time. The `requests`, `bytes_fetched`, `retries`,
            `cache_hits` and `cache_misses` of storage, with reads that were made ahead. The `skipped_samples` and
            `damaged_blocks` that `on_error` and `on_corrupt` went past.

        Example:
            loader.metrics()["wait_fraction"]  # The share of the time that the loop has waited for data.
        """
        return self._metrics.report(self.dataset.source)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "wrap_iteration": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.dataset.positions.add_loader(self._progress)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if hook := frameworks.find_hook("on_loader_iter"):
            hook(self)
        batches = self._iterate(self._moving().fix_start())
        return self.wrap_iteration(self, batches) if self.wrap_iteration else batches

    def _iterate(self, start: Position) -> Iterator[Any]:
        """Yields the batches up to the end of the epoch."""
        self.dataset.check_use()  # Not in __iter__, where a framework may hide the error behind one of its own.
        start = self._progress.target or start  # It may have been moved between iter() and the first batch.
        self._stages.prepare()
        if self.timeout and not self._stages.has_processes:
            warnings.warn(_NOTHING_TO_TIME, stacklevel=2)
        length = self._progress.begin(start)
        if self.dataset.recipe and start.step >= length:
            self._count_empty_iteration()
            return
        self._empty_iterations = 0
        yield from Handover(self._stages, self._progress, self._metrics, self.pin_memory).batches(start, length)

    def _count_empty_iteration(self) -> None:
        """Stops a loop that waits for another epoch of a recipe, and so would never end."""
        self._empty_iterations += 1
        if self._empty_iterations > _MOST_EMPTY_ITERATIONS:
            raise StreamshardError(
                f"The recipe has ended, and the loop has asked for {_MOST_EMPTY_ITERATIONS:,} more iterations. A "
                "recipe has no epochs, so loader.epoch stays 0. Iterate the Loader once, or while "
                "loader.step < len(loader)."
            )
