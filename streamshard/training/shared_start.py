"""What a Dataset's copies in a stock DataLoader's workers know of one another, through shared memory."""

from __future__ import annotations

import enum
import mmap
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.order.cursor import MAX_TEXT

_MAX_WORKERS = 1024
_MARK_BITS = (29, 16, 1, 11, 2, 5)  # Of each field of a mark. It is one word, so that no process reads half of it.
_MOST_ATTEMPTS, _POSTS = 2**16 - 1, 2**5
_DECIDED = _MAX_WORKERS  # The place, after the workers' own, of the iteration that the next to come will join.
_POST_AT = 8 * (_DECIDED + 1)
_CURSOR_AT = _POST_AT + 8
_BYTES = _CURSOR_AT + MAX_TEXT


class Stage(enum.IntEnum):
    CHOSEN = 0  # iter() was called, which frameworks also do without taking a batch.
    BEGUN = 1
    ENDED = 2  # The process has given its last batch.
    EXHAUSTED = 3  # It was asked for one more, which a DataLoader does only after asking for every batch.


class Mark(NamedTuple):
    """The iteration that one process is in. `workers` is 0 in the main process."""

    finished: int  # The iterations that were finished before it, since the start was posted.
    attempt: int  # It counts from 1 among the iterations that have the same `finished`.
    repeat: bool  # Whether an earlier iteration has taken batches from the posted start.
    workers: int
    stage: int
    post: int  # Tells a late mark of a persistent worker's old iteration from those made since the latest post.

    def following(self, workers: int) -> Mark:
        """The iteration that comes once this one is finished."""
        return Mark(self.finished + 1, 1, True, workers, Stage.CHOSEN, self.post)

    def as_word(self) -> int:
        """The fields packed into one 64-bit number, which `from_word` unpacks."""
        word = 0
        for value, bits in zip(self, _MARK_BITS, strict=True):
            word = word << bits | value
        return word

    @classmethod
    def from_word(cls, word: int) -> Mark:
        values: list[Any] = []
        for bits in reversed(_MARK_BITS):
            word, value = divmod(word, 1 << bits)
            values.insert(0, value)
        return cls(*values)


class SharedStart:
    """Where the next iteration starts, and how far each process has come since that was posted.

    It lives in shared memory because persistent workers keep their own copy of the Dataset. Forked workers inherit an
    anonymous mapping, which takes no file descriptor. A second copy, which does take one, is made only when a worker is
    spawned. Neither has a name, so nothing outlives the process.
    """

    def __init__(self, content: bytes = b"", tensor: torch.Tensor | None = None) -> None:
        self._tensor = tensor
        self._own: Mark | None = None  # What this process noted last.
        self._copies = [np.frombuffer(mmap.mmap(-1, _BYTES), np.uint8) if tensor is None else tensor.numpy()]
        self._copies[0][: len(content)] = np.frombuffer(content, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy made by pickle or deepcopy shares nothing."""
        post = self._copies[0][_POST_AT:_CURSOR_AT].tobytes()
        return SharedStart, (self._words().tobytes() + post + self.cursor().encode(),)

    def for_spawned_worker(self) -> tuple[Any, ...]:
        """Pickles this object so that a spawned worker shares its memory, by way of a shared tensor."""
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
        """Sets the start, and forgets all iterations."""
        self.write(cursor)
        post = (self._post + 1) % _POSTS
        for copy in self._copies:
            copy[_POST_AT] = post
            copy[:_POST_AT] = 0

    def write(self, cursor: str) -> None:
        """Changes the start, and keeps the marks of the iterations that have begun."""
        content = np.frombuffer((cursor.encode() + b"\0")[:MAX_TEXT], np.uint8)
        for copy in self._copies:
            copy[_CURSOR_AT:][: len(content)] = content

    def cursor(self) -> str:
        """The cursor of the start that was posted last."""
        return self._copies[0][_CURSOR_AT:].tobytes().partition(b"\0")[0].decode()

    def note(self, worker: int, mark: Mark) -> None:
        """Tells the other processes which iteration this one is in, and how far it has come."""
        if mark.stage == Stage.CHOSEN and not self._goes_on_alone(mark.workers):
            self._store(_DECIDED, mark)
        self._store(worker, mark)
        self._own = mark

    def _store(self, place: int, mark: Mark) -> None:
        """Writes a mark at this place in every copy of the shared memory."""
        for copy in self._copies:
            copy[:_POST_AT].view(np.uint64)[place] = mark.as_word()

    def _goes_on_alone(self, workers: int) -> bool:
        """Whether this worker has read an iteration to its end. Workers that cycle do so each at their own pace."""
        own = self._own
        return bool(workers and own and (own.workers, own.stage, own.post) == (workers, Stage.EXHAUSTED, self._post))

    def first_iteration(self, workers: int) -> Mark:
        """The mark of the first iteration from the posted start, before it has begun."""
        return Mark(0, 1, False, workers, Stage.CHOSEN, self._post)

    def next_iteration(self, worker: int, workers: int) -> Mark:
        """The iteration in which this process takes part. The first worker to ask decides it, and the others join."""
        marks = self._marks()
        decided, own = marks.pop(_DECIDED, None), marks.get(worker)
        if self._own and self._goes_on_alone(workers):
            return self._own.following(workers)
        if decided and decided.workers == workers and (own is None or own[:2] < decided[:2]):
            return decided
        if not marks:
            return self.first_iteration(workers)
        latest = max(marks.values())
        stages = [
            mark.stage for mark in marks.values() if (mark.finished, mark.workers) == (latest.finished, latest.workers)
        ]
        if Stage.EXHAUSTED in stages or stages.count(Stage.ENDED) == max(1, latest.workers):
            return latest.following(workers)
        repeat = latest.repeat or max(stages) > Stage.CHOSEN
        attempt = min(latest.attempt + 1, _MOST_ATTEMPTS)
        return Mark(latest.finished, attempt, repeat, workers, Stage.CHOSEN, latest.post)

    def latest_iteration(self) -> Mark | None:
        return max(self._marks().values(), default=None)

    @property
    def was_read(self) -> bool:
        """Whether any iteration has taken batches since the start was posted."""
        return any(mark.repeat or mark.stage > Stage.CHOSEN for mark in self._marks().values())

    @property
    def workers_have_read(self) -> bool:
        return any(mark.workers and (mark.repeat or mark.stage > Stage.CHOSEN) for mark in self._marks().values())

    @property
    def _post(self) -> int:
        """The number of the latest post, which wraps around."""
        return int(self._copies[0][_POST_AT])

    def _marks(self) -> dict[int, Mark]:
        """The mark of each process, by its number as a worker, and the one that was decided last."""
        words = self._words()
        marks = {worker: Mark.from_word(int(words[worker])) for worker in np.flatnonzero(words).tolist()}
        return {worker: mark for worker, mark in marks.items() if mark.post == self._post}

    def _words(self) -> NDArray[np.uint64]:
        """The packed mark at each place, taking the later one where the copies differ."""
        return np.asarray(np.max([copy[:_POST_AT].view(np.uint64) for copy in self._copies], axis=0))


ForkingPickler.register(SharedStart, SharedStart.for_spawned_worker)
