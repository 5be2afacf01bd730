"""Handing a Loader's batches to the training loop, which moves the position on and is timed."""

from __future__ import annotations

import functools
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from streamshard.loading.skipping import Reported
from streamshard.order.cursor import Position
from streamshard.training.metrics import Metrics
from streamshard.training.progress import Progress
from streamshard.training.stages import Stages

# A loop counts as training, and its next epoch loads early, once it has spent this long a step and in all.
_TRAINING_STEP = 0.002
_TRAINING_SECONDS = 0.3


@dataclass(frozen=True)
class Handover:
    """One iteration over a Loader. It reports each batch that the loop receives to the `progress` and the `metrics`."""

    stages: Stages
    progress: Progress
    metrics: Metrics
    pin_memory: bool

    def batches(self, start: Position, length: int) -> Iterator[Any]:
        """Yields the batches from `start` up to step `length`. After `set_weights`, they are those of the new mix."""
        readers = self.stages.readers
        try:
            while (yield from self._until_redirected(start, length)):
                start = self.progress.position
                length = self.progress.begin(start)
        finally:
            readers.pool.clear_shelves()
            if self.progress.ended:
                readers.rest()
            else:
                readers.drop()

    def _until_redirected(self, start: Position, length: int) -> Generator[Any, None, bool]:
        """Yields batches until the last, or until the weights are set. Returns whether steps are left then."""
        progress = self.progress
        metrics = self.metrics
        readers = self.stages.readers
        clock = time.perf_counter
        asked = clock()
        stepped_before = metrics.stepped
        redirections = progress.redirections
        with ExitStack() as stack:
            # It opens on first use, so that workers are forked before it has threads.
            steps = functools.cache(lambda: stack.enter_context(closing(readers.open(start, metrics.tally))))
            next_epoch = self.stages.epoch_to_load_early(start)
            for step, made in enumerate(self.stages.batches(steps, start, self.pin_memory, stack), start.step + 1):
                batch = metrics.skips.receive(made) if type(made) is Reported else made
                # Some loops never ask for the batch after the last, so the epoch moves on before the last is given.
                progress.advance(start, step, length)
                in_loop = metrics.stepped - stepped_before
                is_training = in_loop > _TRAINING_SECONDS and in_loop > _TRAINING_STEP * (step - start.step)
                if next_epoch and is_training and not steps().loading:
                    readers.begin(next_epoch, metrics.tally)
                    next_epoch = None
                given = clock()
                metrics.steps += 1
                metrics.waited += given - asked
                yield batch
                asked = clock()
                metrics.stepped += asked - given
                if progress.redirections != redirections:
                    has_steps = progress.position.step < progress.length()
                    if has_steps and readers.pool.has_processes:
                        # Left idle, the readers would free the samples that they hold.
                        readers.begin(progress.position, metrics.tally)
                    return has_steps
        return False
