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
    survey = _Survey(text)
    for start in range(0, len(text), _PIECE_BYTES):
        survey.scan(start)
        if len(survey.sizes) > _LISTED or survey.steps > _MOST_CONTAINERS:
            break
    arrays = [
        f"{json.dumps(name)} ({'at least ' * (name == survey.open)}{size:,} item{'s' * (size > 1)})"
        for name, size in survey.sizes.items()
    ]
    if len(arrays) == 1:
        return f"If the samples are those of {arrays[0]}, pass --records {shlex.quote(next(iter(survey.sizes)))}."
    if arrays:
        listed = ", ".join(arrays[:_LISTED]) + ", and perhaps more" * bool(arrays[_LISTED:] or survey.scanner.depth)
        return f"Its arrays of objects are {listed}. If the samples are the items of one, pass --records NAME."
    if survey.containers >= survey.values:
        return "If it holds many samples, by column or by key, write an object for each (in pandas, orient='records')."
    return None


class _Survey:
    """Counts the items in an object's arrays of objects, and how many of its own values are containers."""

    def __init__(self, text: bytes) -> None:
        self.text, self.scanner = text, punctuation.Scanner()
        self.sizes: dict[str, int] = {}
        self.open: str | None = None  # the array that is being counted
        self.values, self.containers, self.steps = 1, 0, 0
        self._level = 0  # that of the outermost open array
        self._places: list[int] = []  # where the open containers begin, from the second level down

    def scan(self, start: int) -> None:
        marks = self.scanner.scan(self.text[start : start + _PIECE_BYTES], _DEPTH)
        commas, opens = marks.signs == COMMA, (marks.signs == OPEN_ARRAY) | (marks.signs == OPEN_OBJECT)
        self.values += int(np.count_nonzero(commas & (marks.levels == 1)))
        self.containers += int(np.count_nonzero(opens & (marks.levels == 2)))
        openings, total = np.flatnonzero(opens & (marks.levels > 1)), len(commas)
        ends = [np.flatnonzero((marks.signs == CLOSE_ARRAY) & (marks.levels == level)) for level in range(_DEPTH + 1)]
        at = 0
        while (stop := _next(ends[self._level] if self._level else openings, at, total)) < total or self._level:
            if not self._level:
                self._enter(start + int(marks.places[stop]), int(marks.signs[stop]), int(marks.levels[stop]))
            else:
                if self.open is not None:
                    self.sizes[self.open] += int(np.sum(commas[at:stop] & (marks.levels[at:stop] == self._level)))
                if stop == total:
                    return
                self._level, self.open = 0, None
            at = stop + 1

    def _enter(self, place: int, sign: int, level: int) -> None:
        self.steps += 1
        self._places[level - 2 :] = [place]
        if sign == OPEN_ARRAY:
            self._level = level
            if len(self.sizes) <= _LISTED and _OPENS_OBJECT.match(self.text, place + 1):
                keys = [punctuation.key_before(self.text, one) for one in self._places]
                if None not in keys:
                    self.open = ".".join(map(str, keys))
                    self.sizes[self.open] = 1


def _next(indices: Ints, at: int, otherwise: int) -> int:
    """The first of some sorted indices that is `at` or later."""
    found = indices.searchsorted(at)
    return int(indices[found]) if found < len(indices) else otherwise
