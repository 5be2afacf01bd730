"""The samples of one block, side by side from the field groups that were fetched."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.block import OpenBlock
from streamshard.format.block_schema import BYTES, LIST
from streamshard.format.conformance import Types
from streamshard.format.field_groups import side_by_side
from streamshard.format.nested import Ints, children_of, join_struct, numbers_of, offsets_of, split_bytes, split_list


@dataclass(frozen=True, eq=False)
class BlockSamples:
    """`types` says what each of the `field_groups` must hold. The `changed` top-level fields replace the stored ones.

    The fields that were read `in_place` are checked already.
    """

    field_groups: Sequence[OpenBlock]
    types: Sequence[Types]
    changed: Mapping[str, pa.Array] = field(default_factory=dict)
    in_place: pa.Array | None = None

    def __len__(self) -> int:
        return self.field_groups[0].header.rows if self.in_place is None else len(self.in_place)

    def rows(self, names: Collection[str] | None = None) -> pa.Array:
        """A checked struct array in the block's own types, with at least those of the named fields that it has."""
        arrays = [stored.rows(names) for stored in self.field_groups]
        for types, array in zip(self.types, arrays, strict=True):
            types.check(array)
        if self.in_place is not None:
            arrays.append(self.in_place)
        rows = side_by_side(arrays) if len(arrays) > 1 else arrays[0]
        return join_struct({**children_of(rows), **self.changed}, len(rows)) if self.changed else rows

    def lists(self, name: str) -> tuple[int, Ints, Ints, NDArray[Any]] | None:
        """A field of bytes or lists of numbers as its type code, offsets, sizes and flat values, or else None."""
        if name in self.changed:
            return None
        if self.has_in_place(name):
            assert self.in_place is not None
            return _lists_of(self.in_place.field(name))
        for stored in self.field_groups:
            if (position := stored.schema.positions.get(name)) is not None:
                found = stored.lists(position)
                return found and (stored.schema.codes.item(position), *found)
        return None

    def has_in_place(self, name: str) -> bool:
        """Whether this top-level field was read from the input files, and not from a shard."""
        return self.in_place is not None and self.in_place.type.get_field_index(name) >= 0


def _lists_of(array: pa.Array) -> tuple[int, Ints, Ints, NDArray[Any]] | None:
    """The type code, offsets, sizes and flat values of bytes or lists of numbers, or None for any other array."""
    if array.null_count:
        return None
    if pa.types.is_binary(array.type):
        flat, offsets = split_bytes(array)
        return BYTES, offsets, np.diff(offsets), flat
    if not pa.types.is_list(array.type):
        return None
    lengths, items = split_list(array)
    if items.null_count or not len(items) or not (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)):
        return None
    return LIST, offsets_of(lengths), lengths, numbers_of(items)
