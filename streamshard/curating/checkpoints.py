"""Saving a function's values every few seconds, since a shard may take it an hour."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from streamshard.format.schema import concat

_SECONDS = 10


class Timer:
    """Says when the values since the last checkpoint have taken long enough to be worth saving."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Starts the wait for the next checkpoint."""
        self._deadline = time.monotonic() + _SECONDS

    @property
    def due(self) -> bool:
        """Whether it is time for a checkpoint."""
        return time.monotonic() >= self._deadline


def in_blocks(chunks: Iterable[pa.Array], sizes: Sequence[int]) -> Iterator[pa.Array]:
    """The rows of the chunks, cut anew into blocks of these sizes."""
    rest = iter(chunks)
    chunk = pa.nulls(0)
    for size in sizes:
        taken = []
        while size:
            if not len(chunk):
                chunk = next(rest)
            taken.append(chunk[:size])
            chunk = chunk[size:]
            size -= len(taken[-1])
        yield concat(taken)
