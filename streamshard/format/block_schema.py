"""A block's schema, read with numpy for all fields at once.

Each block stores its integers in the narrowest types that hold them, so in a wide table no two blocks have one schema.
Arrow's objects for thousands of fields would then take far longer than the block's values.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.format.schema import MAX_DEPTH

# A field's `code` is a position in NUMBERS, or one of the values after it.
NUMBERS = tuple(map(np.dtype, ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "?"]))
BYTES, LIST, OTHER = range(len(NUMBERS), len(NUMBERS) + 3)

# Arrow's numbers for its types, and how many buffers each has. The format uses no others.
_INT = 2
_FLOAT = 3
_BINARY = 4
_BOOL = 6
_LIST = 12
_BUFFERS = np.full(256, -1)
_BUFFERS[[1, 13]] = 0, 1
_BUFFERS[[_INT, _FLOAT, _BOOL, 7, 8, 9, 10, 11, _LIST, 17, 18]] = 2
_BUFFERS[[_BINARY, 5]] = 3
_CODES = np.full((256, 256), OTHER)  # By type and by its detail: bits plus one if signed, or precision.
_CODES[_INT, [8, 16, 32, 64, 9, 17, 33, 65]] = range(8)
_CODES[_FLOAT, :3] = 8, 9, 10
_CODES[[_BOOL, _BINARY, _LIST]] = [[11], [BYTES], [LIST]]


@dataclass(frozen=True, eq=False)
class BlockSchema:
    """Each array has an entry for each top-level field. `nodes` and `buffers` give its first, and then the total."""

    positions: Mapping[str, int]  # By name. Schemas with the same names mostly share this object.
    codes: Ints
    item_codes: Ints  # Of its first child.
    nodes: Ints
    buffers: Ints


@functools.lru_cache(64)
def read_schema(message: bytes) -> BlockSchema:
    """Parses an Arrow schema message. Raises `ValueError` for what no block has, such as names that repeat."""
    tables = _Tables(message)
    try:
        _, kind, schema = tables.fields(tables.follow(np.array([8])), 3)
        big_endian, listed = tables.fields(tables.follow(schema), 2)
        if tables.u8[kind][0] != 1 or tables.u16[big_endian][0]:
            raise ValueError("it does not start with a little-endian schema")
        _, fields = tables.items(listed)
        names, codes, item_codes, nodes, buffers = tables.describe(fields, 0)
        sizes = tables.i32[names].astype(np.int64)
        if sizes.min(initial=0) < 0 or sizes.sum() > len(message):
            raise IndexError
        positions = _positions(tables.u8[spans(names + 4, sizes)].tobytes(), sizes.tobytes())
    except IndexError:
        raise ValueError("its schema points outside it") from None
    return BlockSchema(positions, codes, item_codes, offsets_of(nodes), offsets_of(buffers))


@functools.lru_cache(64)
def _positions(text: bytes, sizes: bytes) -> dict[str, int]:
    """Each field's position by name, from the names end to end in `text` and their int64 `sizes`."""
    bounds = offsets_of(np.frombuffer(sizes, np.int64)).tolist()
    positions = {text[start:end].decode(): n for n, (start, end) in enumerate(itertools.pairwise(bounds))}
    if len(positions) < len(bounds) - 1:
        raise ValueError("two of its fields have one name")
    return positions


class _Tables:
    """Reads many tables of a flatbuffer at a time. An absent field is at place 0, where every number reads as 0."""

    def __init__(self, message: bytes) -> None:
        data = bytes(8) + message[8:] + bytes(16)
        self.u8, self.u16, self.i32 = (
            np.ndarray((len(message),), kind, data, 0, (1,)) for kind in ("u1", "<u2", "<i4")
        )
        self._layouts = np.ndarray((len(message), 8), "<u2", data + bytes(2), 2, (1, 2))
        self._left = len(message) // 8  # Tables can be shared, and would then multiply at each level.

    def follow(self, places: Ints) -> Ints:
        """The places that the relative offsets stored at these places point to."""
        return np.asarray(places + self.i32[places])

    def fields(self, tables: Ints, count: int) -> Ints:
        """Where the first fields of each table are, as a row for each field."""
        layouts = tables - self.i32[tables]
        found = self._layouts[layouts, 1 : count + 1].T
        present = (found > 0) & (np.arange(4, 4 + 2 * count, 2)[:, None] < self.u16[layouts])
        return np.asarray((found + tables) * present)

    def items(self, places: Ints) -> tuple[Ints, Ints]:
        """The lengths of the vectors that these fields point to, and all of their tables."""
        vectors = self.follow(places)
        counts = self.i32[vectors].astype(np.int64)
        if not counts.any():
            return counts, counts[:0]
        self._left -= int(counts.sum())
        if counts.min() < 0 or self._left < 0:
            raise IndexError
        return counts, self.follow(4 * spans(0 * counts, counts) + np.repeat(vectors + 4, counts))

    def describe(self, fields: Ints, depth: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        """Each field's name, its code and that of its first child, and how many nodes and buffers it has in all."""
        names, _, kinds, types, dictionaries, children, notes = self.fields(fields, 7)
        kinds = self.u8[kinds].astype(np.int64)
        buffers = _BUFFERS[kinds]
        if depth > 2 * (MAX_DEPTH + 3) or dictionaries.any() or (buffers < 0).any():
            raise ValueError("it has types that the format does not use")
        size, signed = self.u8[self.fields(self.follow(types), 2)]
        codes = _CODES[kinds, size + ((signed > 0) & (kinds == _INT))]
        codes[self.i32[self.follow(notes)] != 0] = OTHER  # Metadata can name an extension type.
        counts, inner = self.items(children)
        item_codes = np.full_like(codes, OTHER)
        nodes = np.ones_like(codes)
        if len(inner):
            _, inner_codes, _, inner_nodes, inner_buffers = self.describe(inner, depth + 1)
            bounds = offsets_of(counts)
            item_codes[counts == 1] = inner_codes[bounds[:-1][counts == 1]]
            nodes += np.diff(offsets_of(inner_nodes)[bounds])
            buffers += np.diff(offsets_of(inner_buffers)[bounds])
        return self.follow(names), codes, item_codes, nodes, buffers
