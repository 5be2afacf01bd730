"""Where a Dataset's passes start when it is iterated without a Loader: bare, or by a stock DataLoader's workers."""

from __future__ import annotations

import functools
import mmap
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from streamshard.errors import CursorMismatchError, StreamshardError
from streamshard.frameworks import WORKERS_KEEP_THEIR_LAYOUT
from streamshard.order.cursor import MAX_TEXT, Position
from streamshard.training.orphans import follow_parent
from streamshard.training.progress import Progress

_MAX_WORKERS = 1024
_ENDED = 1 << 15  # Added to a worker's mark once it has given its last batch.
_BYTES = 2 * _MAX_WORKERS + MAX_TEXT


@dataclass(frozen=True)
class Pass:
    """One process's part of a pass: every `stride`th step from `start`. `workers` is 0 in the main process."""

    start: Position
    worker: int
    workers: int
    repeat: bool  # It has the order of the pass before it.
    tentative: bool  # Its loader may drop these workers unused and start others, whose pass is then no repeat.

    @property
    def stride(self) -> int:
        return max(1, self.workers)


class StockPasses:
    """Tells the workers, which each have a copy of the Dataset and take its steps in turn, where to start."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.shared = progress, SharedStart()
        self._restored: Position | None = None  # Where this worker stood in a state that it has loaded.
        self._turn = 0  # The worker that a DataLoader would ask for the batch after this pass's last.
        self.post()

    def post(self) -> None:
        """Makes the Dataset's present position the start of the next pass, in every worker."""
        self.shared.post(self._progress.state_dict()["cursor"])

    def worker_state(self) -> dict[str, str]:
        """What a worker saves beside its cursor, for a loader that keeps a state for each worker."""
        return {"layout": self._layout, "turn": str(self._turn)}

    @functools.cached_property
    def _layout(self) -> str:
        return f"{zlib.crc32(repr(self._progress.planner.layout).encode()):08x}"

    def restore_worker(self, position: Position, state: Mapping[str, Any]) -> None:
        """Takes the state that this worker saved. It is ahead of the training loop, so it fits only the same layout."""
        if state.get("layout", self._layout) != self._layout:
            raise CursorMismatchError(WORKERS_KEEP_THEIR_LAYOUT)
        self._restored, self._turn = position, int(state.get("turn", 0))

    def choose(self) -> Pass:
        """Settles this process's part of the next pass."""
        worker, workers = _place()
        progress, restored, self._restored = self._progress, self._restored, None
        start = progress.planner.position_of({"cursor": self.shared.cursor()})
        repeat = restored is None and self.shared.is_repeat(worker, workers)
        overruled = restored is not None and restored.epoch < start.epoch
        if restored and not overruled:
            start = restored
        else:
            # A restored loader goes on asking its workers in turn, even if set_epoch began a new epoch.
            first, stride = self._turn if overruled else 0, max(1, workers)
            start = progress.planner.restart(start) if repeat else start
            length = progress.planner.length(start, progress.rank)
            self._turn = (first + length - start.step) % stride
            start = start.at(min(start.step + (worker - first) % stride, max(start.step, length)))
        progress.resume(start)
        return Pass(start, worker, workers, repeat, tentative=overruled)

    def begin(self, chosen: Pass) -> None:
        """Tells the other processes that the pass has begun, and warns if it repeats an order or reads blocks twice."""
        planner = self._progress.planner
        if not chosen.tentative:
            self.shared.begin_pass(chosen.worker, chosen.workers)
        if chosen.worker == 0 and chosen.repeat and planner.settings.shuffle:
            advice = "Call dataset.set_epoch(epoch) before each pass, or use streamshard.Loader, which counts epochs."
            warnings.warn(f"This pass repeats the order of epoch {chosen.start.epoch}. {advice}", stacklevel=3)
        if chosen.worker == 0 and chosen.workers:
            planner.warn_about_workers(chosen.start, chosen.workers)

    def end(self, chosen: Pass) -> None:
        """Notes that this process has given its last batch, which only a recipe's next pass needs to know."""


class RecipePasses(StockPasses):
    """A recipe's pass never repeats. It goes on where the last one stopped, or raises if no process knows where."""

    @functools.cached_property
    def _layout(self) -> str:
        """The whole recipe counts, since each worker would apply an edit at a step of its own."""
        return self._progress.planner.describe(self._progress.planner.start())["recipe"]

    def choose(self) -> Pass:
        (worker, workers), progress, shared = _place(), self._progress, self.shared
        start, self._restored, repeat = self._restored, None, False
        if start is not None:
            # From a finished state, a loader drops these workers and starts others, which are given no state.
            shared.begin_pass(worker, workers, ended=start.step >= progress.planner.length(start, progress.rank))
            if worker == 0:
                shared.write(progress.planner.state_at(start)["cursor"])
        elif not (workers or shared.workers_have_read):
            start = progress.position
        else:
            start, repeat = progress.planner.position_of({"cursor": shared.cursor()}), shared.is_repeat(worker, workers)
            length = progress.planner.length(start, progress.rank)
            start = start.at(length if repeat and shared.all_ended else min(start.step + worker, length))
        progress.resume(start)
        return Pass(start, worker, workers, repeat, tentative=False)

    def begin(self, chosen: Pass) -> None:
        if not chosen.repeat:
            super().begin(chosen)
        elif not self.shared.all_ended:
            raise StreamshardError(
                "A DataLoader's workers cannot tell where the last pass over this recipe stopped. Use "
                "streamshard.Loader, or count the batches and call dataset.seek(count) before the next pass."
            )
        elif chosen.worker == 0:
            warnings.warn("This pass is empty, because the last one has read the recipe to its end.", stacklevel=3)

    def end(self, chosen: Pass) -> None:
        if not chosen.repeat:
            self.shared.begin_pass(chosen.worker, chosen.workers, ended=True)


def _place() -> tuple[int, int]:
    """This worker's number and the number of workers, which are both 0 in the main process."""
    if info := get_worker_info():
        follow_parent()
    return (info.id, info.num_workers) if info else (0, 0)


class SharedStart:
    """Where the next pass starts, and who has begun a pass since that was set.

    It lives in shared memory because persistent workers keep their own copy of the Dataset. Forked workers inherit an
    anonymous mapping, which takes no file descriptor. A second copy, which does take one, is made only when a worker is
    spawned. Neither has a name, so nothing outlives the process.
    """

    def __init__(self, content: bytes = b"", tensor: torch.Tensor | None = None) -> None:
        self._tensor = tensor
        self._copies = [np.frombuffer(mmap.mmap(-1, _BYTES), np.uint8) if tensor is None else tensor.numpy()]
        self._copies[0][: len(content)] = np.frombuffer(content, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy made by pickle or deepcopy shares nothing."""
        return SharedStart, (self._marks.tobytes() + self.cursor().encode(),)

    def for_spawned_worker(self) -> tuple[Any, ...]:
        if self._tensor is None:
            # torch would copy on several threads, which hangs in a forked child whose parent has used them.
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                self._tensor = torch.from_numpy(self._copies[0].copy()).share_memory_()  # type: ignore[no-untyped-call]
            finally:
                torch.set_num_threads(threads)
            self._copies.append(self._tensor.numpy())
        return SharedStart, (b"", self._tensor)

    def post(self, cursor: str) -> None:
        self.write(cursor)
        for copy in self._copies:
            copy[: 2 * _MAX_WORKERS] = 0

    def write(self, cursor: str) -> None:
        """Changes the start, and keeps the marks of the passes that have begun."""
        content = np.frombuffer((cursor.encode() + b"\0")[:MAX_TEXT], np.uint8)
        for copy in self._copies:
            copy[2 * _MAX_WORKERS :][: len(content)] = content

    def cursor(self) -> str:
        return self._copies[0][2 * _MAX_WORKERS :].tobytes().partition(b"\0")[0].decode()

    def begin_pass(self, worker: int, workers: int, ended: bool = False) -> None:
        for copy in self._copies:
            copy.view(np.uint16)[worker] = workers + 1 + ended * _ENDED

    def is_repeat(self, worker: int, workers: int) -> bool:
        """Whether a pass was made before this one: by this worker, or by a DataLoader with another worker count."""
        return bool(self._passes[worker] or self._passes[0] not in (0, workers + 1))

    @property
    def workers_have_read(self) -> bool:
        return bool((self._passes > 1).any())

    @property
    def all_ended(self) -> bool:
        """Whether every process of the last pass has given its last batch."""
        return bool((self._marks[: max(1, int(self._passes[0]) - 1)] >= _ENDED).all())

    @property
    def _passes(self) -> NDArray[np.uint16]:
        return np.asarray(self._marks % _ENDED)

    @property
    def _marks(self) -> NDArray[np.uint16]:
        return np.asarray(np.max([copy.view(np.uint16)[:_MAX_WORKERS] for copy in self._copies], axis=0))


ForkingPickler.register(SharedStart, SharedStart.for_spawned_worker)
