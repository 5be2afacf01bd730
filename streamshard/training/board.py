"""What a Dataset shares with the workers of a stock DataLoader."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_MAX_WORKERS = 1024
_CURSOR_BYTES = 1 << 16


class Board:
    """Where the next pass starts, and who has begun a pass since that was set.

    It lives in shared memory because persistent workers keep their own copy of the Dataset. torch unlinks the segment
    as it makes it, so nothing outlives the process.
    """

    def __init__(self) -> None:
        # As bytes, it would have enough elements for torch to start a thread on every core to fill it.
        self._memory = torch.zeros((2 * _MAX_WORKERS + _CURSOR_BYTES) // 8, dtype=torch.int64, device="cpu")
        self.__setstate__(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy made by pickle or deepcopy is no longer shared.
        self._memory = state["_memory"].share_memory_()

    def post(self, cursor: str) -> None:
        self._memory.numpy()[:] = 0
        self._text[: len(cursor)] = np.frombuffer(cursor.encode(), np.uint8)

    def cursor(self) -> str:
        return self._text.tobytes().partition(b"\0")[0].decode()

    def begin_pass(self, worker: int, workers: int) -> None:
        self._passes[worker] = workers + 1

    def is_repeat(self, worker: int, workers: int) -> bool:
        """Whether a pass was made before this one: by this worker, or by a DataLoader with another worker count."""
        return bool(self._passes[worker] or self._passes[0] not in (0, workers + 1))

    @property
    def workers_have_read(self) -> bool:
        return bool((self._passes > 1).any())

    @property
    def _passes(self) -> NDArray[np.uint16]:
        return self._memory.numpy().view(np.uint16)[:_MAX_WORKERS]

    @property
    def _text(self) -> NDArray[np.uint8]:
        return self._memory.numpy().view(np.uint8)[2 * _MAX_WORKERS :]
