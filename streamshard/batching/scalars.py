"""Fields of one number for each sample, read and joined as matrices, so that a wide table costs no Python per field."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.columns import Dense, read_column
from streamshard.batching.fields import Field
from streamshard.format.block import OpenBlock
from streamshard.format.block_samples import BlockSamples
from streamshard.format.block_schema import NUMBERS, OTHER, BlockSchema
from streamshard.format.conformance import codes_for
from streamshard.format.nested import Ints

_KEPT_SCHEMAS = 16
_BOOL = len(NUMBERS) - 1
_BITS = np.array([8 * dtype.itemsize for dtype in NUMBERS[:_BOOL]] + [1])


class _Whereabouts(NamedTuple):
    """Where the fields lie in blocks of one schema. The arrays have an entry for each field that is read directly."""

    fields: Ints
    nodes: Ints
    buffers: Ints  # That of the values, which follows that of the nulls.
    bits: Ints
    # Fields with one matrix and one code: those two, their rows, and their entries.
    groups: list[tuple[int, int, Ints, slice]]


class ScalarReader:
    """Reads a matrix for each kind of field. Field `n` is at `places[n]` in matrix `matrices[n]`.

    While it is filled, a matrix has a row for each field, as the block has. It is returned with a row for each sample.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        kinds: dict[Any, list[int]] = {}
        for number, field in enumerate(fields):
            kinds.setdefault((field.narrow, field.dtype, field.parsed, field.nullable), []).append(number)
        self._kinds = [(fields[members[0]], len(members)) for members in kinds.values()]
        self.matrices, self.places = np.zeros((2, len(fields)), np.int64)
        self._allowed = np.zeros((len(fields), OTHER + 1), bool)
        for matrix, members in enumerate(kinds.values()):
            self.matrices[members] = matrix
            self.places[members] = range(len(members))
            self._allowed[members] = codes_for(fields[members[0]].dtype)
        self._nullable = np.array([field.nullable for field in fields], bool)
        self._positions: dict[int, tuple[Mapping[str, int], Ints]] = {}
        self._known: dict[BlockSchema, _Whereabouts] = {}

    def __len__(self) -> int:
        return len(self._kinds)

    def __call__(self, block: BlockSamples) -> list[Dense]:
        """A block's single numbers, as a matrix of [samples, fields] for each kind of field."""
        count = len(block)
        result = []
        for model, rows in self._kinds:
            valid = np.zeros((rows, count), bool) if model.nullable else None
            result.append(Dense(np.zeros((rows, count), model.narrow), valid))
        read = [
            fields for stored in block.field_groups if (fields := self._read_without_arrow(stored, result)) is not None
        ]
        if sum(map(len, read)) < len(self._fields):
            self._read_rest(block, read, result)
        return [Dense(one.array.T.copy(), None if one.valid is None else one.valid.T.copy()) for one in result]

    def _read_without_arrow(self, stored: OpenBlock, result: list[Dense]) -> Ints | None:
        """Copies fields into `result` and returns their numbers, or None if the header does not fit the fields."""
        where = self._locate(stored.schema)
        (_, count, values, nulls, places, sizes) = stored.header
        wrong = (values[where.nodes] != count) | (8 * sizes[where.buffers] < count * where.bits)
        has_nulls = nulls[where.nodes] > 0
        if any_nulls := np.count_nonzero(has_nulls):
            wrong |= has_nulls & ((8 * sizes[where.buffers - 1] < count) | ~self._nullable[where.fields])
        if np.count_nonzero(wrong):
            return None
        starts = places[where.buffers]
        for matrix, code, rows, entries in where.groups:
            scalars = _put(result, matrix, rows, _gathered(stored.raw, starts[entries], count, code))
            if scalars.valid is not None:
                scalars.valid[rows] = True
                if any_nulls and (some := has_nulls[entries]).any():
                    valid = _gathered(stored.raw, places[where.buffers[entries][some] - 1], count, _BOOL)
                    scalars.valid[rows[some]] = valid
                    scalars.array[rows[some]] = np.where(valid, scalars.array[rows[some]], False)
        return where.fields

    def _read_rest(self, block: BlockSamples, read: list[Ints], result: list[Dense]) -> None:
        """Has Arrow read, or refuse, the other fields. One that the block lacks stays null, if it may be."""
        left = ~self._nullable
        for stored in block.field_groups:
            left |= self._positions_in(stored.schema) >= 0
        if block.in_place is not None:
            left |= np.array([block.has_in_place(field.path[0]) for field in self._fields])
        for fields in read:
            left[fields] = False
        for number in np.flatnonzero(left).tolist():
            field = self._fields[number]
            row = self.places[number]
            column = read_column(block.rows(field.path), field)
            assert isinstance(column, Dense)
            scalars = _put(result, self.matrices[number], row, column.array)
            if scalars.valid is not None:
                scalars.valid[row] = column.valid

    def _positions_in(self, schema: BlockSchema) -> Ints:
        """Each field's position in a block, or -1."""
        named = schema.positions
        if id(named) not in self._positions:
            self._positions[id(named)] = named, np.array([named.get(one.path[0], -1) for one in self._fields], np.int64)
        return self._positions[id(named)][1]

    def _locate(self, schema: BlockSchema) -> _Whereabouts:
        """Where the fields that can be read without Arrow lie in blocks of this schema."""
        if where := self._known.get(schema):
            return where
        positions = self._positions_in(schema)
        fields = np.flatnonzero(positions >= 0)
        fields = fields[self._allowed[fields, schema.codes[positions[fields]]]]
        keys = (self.matrices[fields] * len(NUMBERS) + schema.codes[positions[fields]]).astype(np.int16)
        fields = fields[keys.argsort(kind="stable")]
        counts = np.bincount(keys)
        rows = self.places[fields]
        ends = counts.cumsum()
        positions = positions[fields]
        spans = {key: slice(ends[key] - counts[key], ends[key]) for key in np.flatnonzero(counts).tolist()}
        groups = [(*divmod(key, len(NUMBERS)), rows[entries], entries) for key, entries in spans.items()]
        where = _Whereabouts(
            fields, schema.nodes[positions], schema.buffers[positions] + 1, _BITS[schema.codes[positions]], groups
        )
        if len(self._known) < _KEPT_SCHEMAS:
            self._known[schema] = where
        return where


def _gathered(raw: memoryview, starts: Ints, count: int, code: int) -> NDArray[Any]:
    """The `count` values at each of these places, as a row for each."""
    size = -(-count // 8) if code == _BOOL else count * NUMBERS[code].itemsize
    found = np.ndarray((len(raw) - size + 1,), _chunk(size), raw, 0, (1,))[starts, None]
    if code == _BOOL:
        return np.unpackbits(found.view(np.uint8), 1, count, "little").view(bool)
    return found.view(NUMBERS[code])


@functools.lru_cache(256)
def _chunk(size: int) -> np.dtype[Any]:
    """A dtype of `size` raw bytes, with which numpy copies that many as one element."""
    return np.dtype((np.void, size))


def _put(result: list[Dense], matrix: int, rows: Any, values: NDArray[Any]) -> Dense:
    """Sets some rows of a matrix, whose integers are widened first if need be."""
    scalars = result[matrix]
    if values.dtype != (dtype := scalars.array.dtype) and dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        scalars = result[matrix] = Dense(scalars.array.astype(np.promote_types(dtype, values.dtype)), scalars.valid)
    scalars.array[rows] = values
    return scalars
