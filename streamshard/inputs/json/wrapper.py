"""Advice on a JSON document that is one object around many samples, such as a COCO file.

Counting with ijson's events took five times as long (0.23 s against 0.04 s for 5 MB), and stops at the first NaN.
"""

from __future__ import annotations

import json
import re
import shlex

import numpy as np

from streamshard.format.nested import Ints
from streamshard.inputs.json import punctuation
from streamshard.inputs.json.cutter import BLANK
from streamshard.inputs.json.punctuation import CLOSE_ARRAY, COMMA, OPEN_ARRAY, OPEN_OBJECT

_DEPTH = 4
_PIECE_BYTES = 1 << 20
_LISTED = 10
_MOST_CONTAINERS = 200_000  # outside arrays. Each is a step in Python.
_OPENS_OBJECT = re.compile(rb"[%b]*\{" % BLANK)


def wrapper_advice(text: bytes) -> str | None:
    """What to do about an object, or the start of one, if it looks like a holder of many samples."""
    if not _OPENS_OBJECT.match(text):
        return None
    counter = _ArrayCounter(text)
    for start in range(0, len(text), _PIECE_BYTES):
        counter.scan(start)
        if len(counter.sizes) > _LISTED or counter.entered > _MOST_CONTAINERS:
            break
    arrays = [counter.describe(name) for name in counter.sizes]
    if len(arrays) == 1:
        return f"If the samples are those of {arrays[0]}, pass --records {shlex.quote(next(iter(counter.sizes)))}."
    if arrays:
        listed = ", ".join(arrays[:_LISTED])
        if len(arrays) > _LISTED or counter.scanner.depth:
            listed += ", and perhaps more"
        return f"Its arrays of objects are {listed}. If the samples are the items of one, pass --records NAME."
    if counter.containers >= counter.values:
        return "If it holds many samples, by column or by key, write an object for each (in pandas, orient='records')."
    return None


class _ArrayCounter:
    """Counts the items in an object's arrays of objects, and how many of its own values are containers."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.scanner = punctuation.Scanner()
        self.sizes: dict[str, int] = {}
        self.open_array: str | None = None  # the array that is being counted
        self.values = 1
        self.containers = 0
        self.entered = 0  # the containers outside arrays, at any depth
        self._level = 0  # that of the outermost open array
        self._places: list[int] = []  # where the open containers begin, from the second level down

    def scan(self, start: int) -> None:
        """Counts within the piece of the text that begins at `start`."""
        marks = self.scanner.scan(self.text[start : start + _PIECE_BYTES], _DEPTH)
        commas = marks.signs == COMMA
        opens = (marks.signs == OPEN_ARRAY) | (marks.signs == OPEN_OBJECT)
        self.values += int(np.count_nonzero(commas & (marks.levels == 1)))
        self.containers += int(np.count_nonzero(opens & (marks.levels == 2)))
        openings = np.flatnonzero(opens & (marks.levels > 1))
        total = len(commas)
        ends = [np.flatnonzero((marks.signs == CLOSE_ARRAY) & (marks.levels == level)) for level in range(_DEPTH + 1)]
        at = 0
        while at < total:
            # Inside an array, the next step is to its end, and outside, to the next container.
            stop = _next(ends[self._level] if self._level else openings, at, total)
            if self.open_array is not None:
                own_commas = commas[at:stop] & (marks.levels[at:stop] == self._level)
                self.sizes[self.open_array] += int(np.sum(own_commas))
            if stop == total:
                return
            if self._level:
                self._level = 0
                self.open_array = None
            else:
                self._enter(start + int(marks.places[stop]), int(marks.signs[stop]), int(marks.levels[stop]))
            at = stop + 1

    def describe(self, name: str) -> str:
        """An array's name and size, for a message."""
        size = self.sizes[name]
        bound = "at least " if name == self.open_array else ""
        unit = "items" if size > 1 else "item"
        return f"{json.dumps(name)} ({bound}{size:,} {unit})"

    def _enter(self, place: int, sign: int, level: int) -> None:
        """Notes a container outside any array, and begins to count it if it is an array of objects."""
        self.entered += 1
        self._places[level - 2 :] = [place]
        if sign == OPEN_ARRAY:
            self._level = level
            if len(self.sizes) <= _LISTED and _OPENS_OBJECT.match(self.text, place + 1):
                keys = [punctuation.key_before(self.text, one) for one in self._places]
                if None not in keys:
                    self.open_array = ".".join(map(str, keys))
                    self.sizes[self.open_array] = 1


def _next(indices: Ints, at: int, otherwise: int) -> int:
    """The first of some sorted indices that is `at` or later."""
    found = indices.searchsorted(at)
    return int(indices[found]) if found < len(indices) else otherwise
