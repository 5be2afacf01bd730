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
    """The brackets and commas in a piece. Each has its container's depth as its level: from 1, or less outside any."""

    places: Ints
    signs: NDArray[np.uint8]
    levels: NDArray[np.int32]

    def __getitem__(self, which: NDArray[np.bool_] | slice) -> Punctuation:
        return Punctuation(self.places[which], self.signs[which], self.levels[which])


class Scanner:
    """Finds the punctuation in one piece after another, and remembers the depth and any open string between them."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = self._escaped = False

    def scan(self, piece: bytes, deepest: int) -> Punctuation:
        """The brackets and commas of the next piece that are outside strings and at most `deepest` levels down."""
        if self._escaped and piece:
            piece = b" " + piece[1:]
            self._escaped = False
        places = np.flatnonzero(np.frombuffer(piece.translate(_MATTERS), np.bool_))
        signs = np.frombuffer(piece, np.uint8)[places]
        if len(slashes := np.flatnonzero(signs == _BACKSLASH)):
            # In a series of backslashes, every other one escapes the byte after it.
            order = np.arange(len(slashes))
            firsts = np.maximum.accumulate(np.where(np.diff(places[slashes], prepend=-2) > 1, order, 0))
            escaping = slashes[(order - firsts) % 2 == 0]
            self._escaped = bool(places[escaping[-1]] == len(piece) - 1)
            escaping = escaping[escaping < len(places) - 1]
            signs[escaping[places[escaping + 1] == places[escaping] + 1] + 1] = _BACKSLASH
        quotes = signs == _QUOTE
        inside = np.logical_xor.accumulate(quotes) ^ self.in_string
        self.in_string = bool(inside[-1]) if len(inside) else self.in_string
        outside = np.flatnonzero(~(inside | quotes | (signs == _BACKSLASH)))
        places = places[outside]
        signs = signs[outside]
        steps = _STEPS[signs]
        depths = np.cumsum(steps, dtype=np.int32) + self.depth
        self.depth = int(depths[-1]) if len(depths) else self.depth
        levels = depths + (steps < 0)
        return Punctuation(places, signs, levels)[levels <= deepest]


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
