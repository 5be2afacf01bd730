"""The memory of loaded columns. A reader keeps it for later loads, as fresh memory is slow to touch."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 1 << 20  # Bytes. The C library uses smaller blocks again by itself.


class Spares:
    """Lends memory. Where it `keeps` what comes back, it never has more pieces than were once in use together."""

    def __init__(self) -> None:
        self.keeps = False
        # Garbage collection can give a piece back at any time and on any thread, so no lock guards these.
        self._free: deque[NDArray[Any]] = deque()

    def empty(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array of this many values, whose memory comes back when the last view of it is gone."""
        if not self.keeps or count * dtype.itemsize < _SMALLEST:
            return np.empty(count, dtype)
        piece = self._take(count, dtype)
        # Views of this array refer to it, whereas those of a slice would refer to the piece.
        array = np.frombuffer(piece.view(np.uint8).data, dtype, count)
        weakref.finalize(array, self._free.append, piece).atexit = False
        return array

    def release(self) -> None:
        """Frees all that is not in use."""
        self._free.clear()

    def _take(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """A free piece of about this size, or else a new one in place of the oldest."""
        try:
            for _ in range(len(self._free)):
                piece = self._free.popleft()
                if piece.dtype == dtype and count <= len(piece) <= 1.5 * count:
                    return piece
                self._free.append(piece)
            self._free.popleft()
        except IndexError:
            pass
        return np.empty(count + count // 4, dtype)  # The next load may be a little larger.


spares = Spares()
