"""Cutting a JSON document into its records, with no more than one piece and one record in memory.

ijson is not used. It refuses the NaN that Python writes and integers beyond int64, cannot go on after a bad record,
and silently takes the last of two equal keys and turns half a character into "?". It is no faster either: a
5 MB array took 0.26 s of CPU time to become a table, against 0.23 s here, of which the cutting is 0.04 s.
"""

from __future__ import annotations

import re

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints
from streamshard.inputs.json import punctuation
from streamshard.inputs.json.punctuation import CLOSE_ARRAY, CLOSE_OBJECT, COMMA, OPEN_ARRAY, OPEN_OBJECT, Punctuation

BLANK = b" \t\n\xef\xbb\xbf"  # Files joined with `cat` keep their byte-order marks.
_FILLED = re.compile(b"[^%b]" % BLANK)
_LISTED = 10  # The most arrays that an error names.


class Cutter:
    """Finds the records in a document's pieces: the items of its array or of those named `field`, or its objects."""

    def __init__(self, field: str | None) -> None:
        self.field = field
        self.scanner = punctuation.Scanner()
        # Whether the records are objects in a row, and not an array's items. None while all has been blank.
        self.of_objects: bool | None = False if field else None
        self.pending: list[bytes] = []  # the record that has begun
        self.fault: tuple[int, str] | None = None  # the place in the last piece past which nothing can be cut, and why
        self._last_cut = CLOSE_ARRAY  # the bracket or comma before the pending record
        self._ended = False  # whether the document's one array has been closed
        self._tail = b""  # the end of the last piece, which may hold a key
        self._keys: list[str | None] = []  # of the open containers, from the second level down
        self._level = 0  # that of the open array of records, if there is one
        self._found = False  # whether the current outermost value has had the named array
        self._other_arrays: dict[str, None] = {}  # the names of other arrays, for an error

    @property
    def complete(self) -> bool:
        """Whether the text so far ends outside every bracket and string."""
        return not self.scanner.depth and not self.scanner.in_string

    def cut(self, piece: bytes) -> tuple[bytes, Ints, Ints]:
        """Returns the piece joined to what was left of earlier ones, and where its whole records start and stop."""
        if self.of_objects is None and (first := _FILLED.search(piece)):
            self.of_objects = first[0] != b"["
        deepest = self.field.count(".") + 2 if self.field else 1
        marks = self.scanner.scan(piece, deepest)
        if self.field:
            marks = marks[self._in_named_arrays(piece, marks)]
        elif self.of_objects:
            marks = self._ends_of_objects(marks)
        else:
            marks = self._in_only_array(piece, marks)
        return self._between(piece, marks)

    def _between(self, piece: bytes, cuts: Punctuation) -> tuple[bytes, Ints, Ints]:
        """The records between these brackets and commas. What follows the last of them is kept as pending."""
        if not len(cuts.places):
            if self.of_objects or self._last_cut in (OPEN_ARRAY, COMMA):
                self.pending.append(piece)
            return piece, cuts.places, cuts.places
        text = b"".join([*self.pending, piece])
        places = cuts.places + len(text) - len(piece)
        starts = np.concatenate([[0], places[:-1] + 1])
        self.pending = [text[places[-1] + 1 :]]
        if self.of_objects:
            return text, starts, places + 1
        opened = np.concatenate([[self._last_cut], cuts.signs[:-1]]) == OPEN_ARRAY
        self._last_cut = int(cuts.signs[-1])
        if self._last_cut not in (OPEN_ARRAY, COMMA):
            self.pending = []
        kept = cuts.signs != OPEN_ARRAY
        # An empty array has no record between its brackets.
        for row in np.flatnonzero(opened & (cuts.signs == CLOSE_ARRAY)):
            kept[row] = _FILLED.search(text, starts[row], places[row]) is not None
        # A brace in place of the array's bracket stays with the last record, whose parser will point at it.
        stops = places + (cuts.signs == CLOSE_OBJECT)
        return text, starts[kept], stops[kept]

    def _ends_of_objects(self, marks: Punctuation) -> Punctuation:
        """The brackets that close outermost values. One that closes nothing is a fault."""
        strays = np.flatnonzero((marks.levels < 1) & (marks.signs != COMMA))
        if len(strays):
            self.fault = int(marks.places[strays[0]]), "this bracket closes nothing. Remove it."
            marks = marks[: strays[0]]
        return marks[marks.closes]

    def _in_only_array(self, piece: bytes, marks: Punctuation) -> Punctuation:
        """The marks up to the end of the document's one array. Any text after that is a fault."""
        after = 0
        if self._ended:
            marks = marks[:0]
        elif len(ends := np.flatnonzero(marks.closes)):
            self._ended = True
            after = int(marks.places[ends[0]]) + 1
            marks = marks[: ends[0] + 1]
        if self._ended and (more := _FILLED.search(piece, after)):
            reason = (
                "more follows the end of the array. Remove it, or keep each array in a file of its own. If each array "
                'is one sample, put it in an object, such as {"items": [...]}.'
            )
            self.fault = more.start(), reason
        return marks

    def _in_named_arrays(self, piece: bytes, marks: Punctuation) -> NDArray[np.bool_]:
        """Which marks are the brackets and commas of an array that `field` names."""
        text = self._tail + piece
        shift = len(self._tail)
        self._tail = text[-punctuation.KEY_BYTES :]
        chosen = np.zeros(len(marks.places), np.bool_)
        since = 0

        def choose(stop: int) -> None:
            if self._level:
                chosen[since:stop] = marks.levels[since:stop] == self._level

        brackets = np.flatnonzero(marks.signs != COMMA)
        columns = [column[brackets].tolist() for column in (marks.places, marks.signs, marks.levels)]
        for index, place, sign, level in zip(brackets.tolist(), *columns, strict=True):
            if self._level:
                if level == self._level:
                    choose(index + 1)
                    self._level = 0
            elif sign in (OPEN_ARRAY, OPEN_OBJECT):
                if level > 1:
                    self._keys[level - 2 :] = [punctuation.key_before(text, shift + place)]
                else:
                    self._keys.clear()
                if sign == OPEN_ARRAY and level > 1 and None not in self._keys:
                    name = ".".join(map(str, self._keys))
                    if name == self.field:
                        self._level = level
                        self._found = True
                        since = index
                    elif len(self._other_arrays) < _LISTED:
                        self._other_arrays[name] = None
            elif level <= 1:
                if not self._found:
                    others = f" It has: {', '.join(self._other_arrays)}." if self._other_arrays else ""
                    self.fault = place, f'the value that ends here has no array "{self.field}" for --records.{others}'
                    return chosen
                self._found = False
        choose(len(chosen))
        return chosen
