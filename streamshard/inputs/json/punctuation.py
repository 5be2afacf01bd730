"""The brackets and commas that give JSON its structure, found a piece at a time without parsing."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints

OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY, COMMA = b"{}[],"
KEY_BYTES = 1024  # How far before its value a key is looked for.

_PIECE_BYTES = 1 << 20
_QUOTE, _BACKSLASH = b'"\\'
_MATTERS = bytes(byte in b'{}[],"\\' for byte in range(256))
_STEPS = np.array([(byte in b"{[") - (byte in b"}]") for byte in range(256)], np.int8)
_KEY = re.compile(rb'[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*\Z')


@dataclass(frozen=True)
class Punctuation:
    """The brackets and commas in a piece, which are called *marks*: where each is, its byte, and its level.

    The level is 1 for the brackets and commas of an outermost container, 2 for one inside that, and below 1 outside.
    """

    places: Ints
    signs: NDArray[np.uint8]
    levels: NDArray[np.int32]

    @property
    def closes(self) -> NDArray[np.bool_]:
        """Which marks are closing brackets."""
        return np.asarray((self.signs == CLOSE_OBJECT) | (self.signs == CLOSE_ARRAY))

    def __getitem__(self, which: NDArray[np.bool_] | slice) -> Punctuation:
        return Punctuation(self.places[which], self.signs[which], self.levels[which])


class Scanner:
    """Finds the punctuation in one piece after another, and remembers the depth and any open string between them."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False  # whether the last piece ended in a backslash that escapes the next byte

    def scan(self, piece: bytes, deepest: int) -> Punctuation:
        """The brackets and commas of the next piece that are outside strings and at most `deepest` levels down."""
        if self._escaped and piece:
            piece = b" " + piece[1:]
            self._escaped = False
        places = np.flatnonzero(np.frombuffer(piece.translate(_MATTERS), np.bool_))
        signs = np.frombuffer(piece, np.uint8)[places]
        self._hide_escaped(places, signs, len(piece))
        quotes = signs == _QUOTE
        inside = np.logical_xor.accumulate(quotes) ^ self.in_string
        if len(inside):
            self.in_string = bool(inside[-1])
        outside = np.flatnonzero(~(inside | quotes | (signs == _BACKSLASH)))
        places = places[outside]
        signs = signs[outside]
        steps = _STEPS[signs]
        depths = np.cumsum(steps, dtype=np.int32) + self.depth
        if len(depths):
            self.depth = int(depths[-1])
        levels = depths + (steps < 0)  # A closing bracket has the level of the container that it closes.
        return Punctuation(places, signs, levels)[levels <= deepest]

    def _hide_escaped(self, places: Ints, signs: NDArray[np.uint8], piece_bytes: int) -> None:
        """Overwrites each of the `signs` that is escaped with a backslash, so that it cannot end a string."""
        slashes = np.flatnonzero(signs == _BACKSLASH)
        if not len(slashes):
            return
        # In a series of backslashes, every other one escapes the byte after it.
        order = np.arange(len(slashes))
        begins_series = np.diff(places[slashes], prepend=-2) > 1
        firsts = np.maximum.accumulate(np.where(begins_series, order, 0))
        escaping = slashes[(order - firsts) % 2 == 0]
        self._escaped = bool(places[escaping[-1]] == piece_bytes - 1)
        escaping = escaping[escaping < len(places) - 1]
        escapes_sign = places[escaping + 1] == places[escaping] + 1
        signs[escaping[escapes_sign] + 1] = _BACKSLASH


def of_text(text: bytes | memoryview) -> Iterator[Punctuation]:
    """All the punctuation of a text, a piece at a time, so that a long one takes little memory."""
    scanner = Scanner()
    for start in range(0, len(text), _PIECE_BYTES):
        yield scanner.scan(bytes(text[start : start + _PIECE_BYTES]), len(text))


def key_before(text: bytes, place: int) -> str | None:
    """The key of the value that begins at `place`, or None if it is an array's item."""
    found = _KEY.search(text[max(place - KEY_BYTES, 0) : place])
    try:
        return str(json.loads(found[1])) if found else None
    except ValueError:
        return None
