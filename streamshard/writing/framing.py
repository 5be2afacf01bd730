"""Putting ids around each text's tokens: the tokenizer's own framing, and the end token."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamshard.writing.encoders import Encoded


@dataclass(frozen=True)
class TokenFraming:
    """The ids that go `before` and `after` each text.

    With `start_once`, a text that begins with the first of them does not get it again. `end_once` is the same for the
    last.
    """

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    start_once: bool = False
    end_once: bool = False

    def apply(self, encoded: Encoded) -> Encoded:
        ids, counts = encoded
        if not (frame := [*self.before, *self.after]):
            return encoded
        ends = np.cumsum(counts)
        starts = ends - counts
        places = np.stack([starts] * len(self.before) + [ends] * len(self.after), axis=1)
        wanted = np.ones(places.shape, bool)
        filled = counts > 0
        if self.before and self.start_once:
            wanted[filled, 0] = ids[starts[filled]] != frame[0]
        if self.after and self.end_once:
            wanted[filled, -1] = ids[ends[filled] - 1] != frame[-1]
        added = np.broadcast_to(frame, places.shape)
        return np.insert(ids, places[wanted], added[wanted]), counts + wanted.sum(axis=1)
