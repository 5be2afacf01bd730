"""Where each stage of a Loader's batches is done: in readers, in workers, in this process or on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from streamshard.order.cursor import Position
from streamshard.readers.lookahead import Lookahead
from streamshard.readers.pool import ReaderPool, Steps
from streamshard.training.batch_maker import BatchMaker
from streamshard.training.dataset import Dataset
from streamshard.training.device_decoding import decoded_on_device, decodes_on_device
from streamshard.training.devices import PageLock, can_pin, on_device, pinned
from streamshard.training.loader_options import ExplainedCollate
from streamshard.training.workers import Workers


class Stages:
    """A Loader's readers and workers, which turn the steps from any position into finished batches.

    It keeps no position. `options` are those of a DataLoader.
    """

    def __init__(self, dataset: Dataset, device: torch.device | None, options: Mapping[str, Any]) -> None:
        self._dataset = dataset
        self._device = device
        self._maker, has_workers = _share_out_work(dataset.maker, device, options)
        to_cuda = device is not None and device.type == "cuda"
        # With workers, pinning happens on torch's thread, and not on the loop's.
        workers_options = {"pin_memory": to_cuda, **options}
        workers_options.pop("collate_fn", None)
        self._workers = Workers(self._maker, workers_options) if has_workers else None
        self._forks_each_time = has_workers and not options.get("persistent_workers")
        # A batch can be copied to the device from where it arrives, if no function of the user's sees it on the way.
        self._page_locked = to_cuda and not (has_workers or self._maker.runs_users_code or self._maker.leaves_files)
        pool = ReaderPool(
            most=1 if has_workers else options.get("num_workers", 1),
            for_workers=has_workers,
            on_mapping=PageLock(device) if self._page_locked else None,
            timeout=float(options.get("timeout", 0)),
        )
        self.readers = Lookahead(pool)

    @property
    def has_processes(self) -> bool:
        return bool(self._workers) or self.readers.pool.has_processes

    def prepare(self) -> None:
        """Starts a reader process for the Dataset's current job, if the job suits one and none is running."""
        self.readers.prepare(self._dataset.job(self._maker))

    def batches(self, steps: Callable[[], Steps], start: Position, pin_memory: bool, stack: ExitStack) -> Iterator[Any]:
        """The finished batches of the steps, on the device. The `stack` closes what they need."""
        keys = functools.partial(self._dataset.planner.seeds, start, self._dataset.rank)
        batches: Iterator[Any]
        if self._workers:
            from_workers = self._workers.batches(_when_asked(steps), keys(), self.readers.pool.files)
            batches = stack.enter_context(closing(from_workers))
        else:
            batches = self._maker.finish(steps(), keys())
            batches = map(pinned, batches) if pin_memory and can_pin() else batches
        if self._device is None:
            return batches
        if self._maker.leaves_files and (decoding := self._maker.decoding):
            batches = stack.enter_context(closing(decoded_on_device(batches, keys(), decoding, self._device)))
        batches = stack.enter_context(closing(on_device(batches, self._device, self._page_locked)))
        return map(self._maker.after_decoding, batches, keys()) if self._maker.leaves_files else batches

    def epoch_to_load_early(self, start: Position) -> Position | None:
        """The next epoch, unless there is none, or it would load on threads while its workers are forked."""
        if self._dataset.source.view.may_change:  # A sampler may learn from this epoch what to draw in the next.
            return None
        if self._forks_each_time and not self.readers.pool.has_processes:
            return None
        following = self._dataset.planner.after_epoch(start)
        return None if following == start else following


def _share_out_work(
    maker: BatchMaker, device: torch.device | None, options: Mapping[str, Any]
) -> tuple[BatchMaker, bool]:
    """The Dataset's maker with a Loader's `collate_fn` and place of decoding, and whether workers run it.

    If workers would have nothing to do, none start, and `num_workers` sets the threads of any decoding.
    """
    collate_fn = options.get("collate_fn")
    num_workers = options.get("num_workers", 0)
    maker = replace(maker, last=collate_fn and ExplainedCollate(collate_fn))
    if decodes_on_device(maker, device):
        maker = replace(maker, decodes_in="device")
    has_work = maker.takes_samples if maker.leaves_files else maker.runs_users_code
    has_workers = bool(num_workers and (has_work or options.get("worker_init_fn")))
    if has_workers and not maker.leaves_files:
        maker = replace(maker, decodes_in="maker")
    if num_workers and not has_workers and maker.decoding:
        maker = replace(maker, decoding=maker.decoding.with_threads(num_workers))
    return maker, has_workers


def _when_asked(steps: Callable[[], Steps]) -> Iterator[Any]:
    """The steps, which are opened only when the first is asked for."""
    yield from steps()
