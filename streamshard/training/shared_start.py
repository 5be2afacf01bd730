"""What a Dataset shares with the workers of a stock DataLoader."""

from __future__ import annotations

import mmap
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.order.cursor import MAX_TEXT

_MAX_WORKERS = 1024
_BYTES = 2 * _MAX_WORKERS + MAX_TEXT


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
        return SharedStart, (self._passes.tobytes() + self.cursor().encode(),)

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
        content = np.frombuffer((bytes(2 * _MAX_WORKERS) + cursor.encode() + b"\0")[:_BYTES], np.uint8)
        for copy in self._copies:
            copy[: len(content)] = content

    def cursor(self) -> str:
        return self._copies[0][2 * _MAX_WORKERS :].tobytes().partition(b"\0")[0].decode()

    def begin_pass(self, worker: int, workers: int) -> None:
        for copy in self._copies:
            copy.view(np.uint16)[worker] = workers + 1

    def is_repeat(self, worker: int, workers: int) -> bool:
        """Whether a pass was made before this one: by this worker, or by a DataLoader with another worker count."""
        return bool(self._passes[worker] or self._passes[0] not in (0, workers + 1))

    @property
    def workers_have_read(self) -> bool:
        return bool((self._passes > 1).any())

    @property
    def _passes(self) -> NDArray[np.uint16]:
        return np.asarray(np.max([copy.view(np.uint16)[:_MAX_WORKERS] for copy in self._copies], axis=0))


ForkingPickler.register(SharedStart, SharedStart.for_spawned_worker)
