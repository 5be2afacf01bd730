"""The samples of one block, side by side from the field groups that were fetched."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.block import OpenBlock
from streamshard.format.conformance import Types
from streamshard.format.field_groups import side_by_side
from streamshard.format.nested import Ints, children_of, join_struct


@dataclass(frozen=True, eq=False)
class BlockSamples:
    """`types` says what each of the `pieces` must hold. The `changed` top-level fields replace the stored ones."""

    pieces: Sequence[OpenBlock]
    types: Sequence[Types]
    changed: Mapping[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.pieces[0].header.rows

    def rows(self, names: Collection[str] | None = None) -> pa.Array:
        """A checked struct array in the block's own types, with at least those of the named fields that it has."""
        arrays = [piece.rows(names) for piece in self.pieces]
        for types, array in zip(self.types, arrays, strict=True):
            types.check(array)
        rows = side_by_side(arrays) if len(arrays) > 1 else arrays[0]
        return join_struct({**children_of(rows), **self.changed}, len(rows)) if self.changed else rows

    def lists(self, name: str) -> tuple[int, Ints, Ints, NDArray[Any]] | None:
        """A top-level field's code, and what `OpenBlock.lists` gives for it, unless that is None."""
        for piece in () if name in self.changed else self.pieces:
            if (position := piece.schema.positions.get(name)) is not None:
                found = piece.lists(position)
                return found and (piece.schema.codes.item(position), *found)
        return None
