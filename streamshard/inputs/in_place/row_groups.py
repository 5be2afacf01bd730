"""What Parquet's row groups and Arrow's record batches share: each is fetched whole, so a block holds whole ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard._proto import format_pb2
from streamshard.format.block import MAX_SAMPLES, MAX_SAMPLES_IN_PLACE
from streamshard.format.nested import is_number, join_struct, take
from streamshard.format.places import InputSpan, Places
from streamshard.format.schema import canonical, concat, narrow
from streamshard.inputs import arrow_tables
from streamshard.inputs.files import File
from streamshard.inputs.in_place.interface import InPlaceKind, Placed, by_holder, not_in_place, places_in
from streamshard.order.geometry import BOOKKEEPING, FEWEST_BLOCKS

MAX_BYTES = 256 << 20
_BLOCK_BYTES = 256 << 10
_MOST_GATHERED_BYTES = 8 << 20
_BYTES_FOR_A_FOOTER_BYTE = 10


@dataclass(frozen=True, eq=False)
class RowGroup:
    """A row group or a record batch, of `size` bytes when it is decoded."""

    file: File
    rows: int
    size: int
    common: InputSpan  # What every field needs: Parquet's footer, or the whole record batch.
    columns: Mapping[str, Sequence[InputSpan] | None]  # What each field needs besides, or None if it cannot stay.
    number: int = 0
    footer_size: int = 0
    schema: bytes = b""


def check_size(file: File, noun: str, rows: int, size: int = 0) -> None:
    """Refuses a row group that one block cannot hold."""
    if rows <= MAX_SAMPLES_IN_PLACE and size <= MAX_BYTES:
        return
    found = f"{rows:,} rows" if rows > MAX_SAMPLES_IN_PLACE else f"{size:,} bytes"
    buffer_size = FEWEST_BLOCKS * (size + BOOKKEEPING * rows)
    reason = f"it has a {noun} of {found}, and to shuffle such takes a buffer of {buffer_size / 2**30:,.0f} GiB or more"
    limits = f"The limits are {MAX_SAMPLES_IN_PLACE:,} rows and {MAX_BYTES >> 20} MiB."
    raise not_in_place(file.name, reason, limits)


class Scan:
    """Joins a file's row groups into tables, and gives their rows' places in the same order."""

    def __init__(self, kind: InPlaceKind) -> None:
        self._kind = kind
        self._places: list[NDArray[np.void]] = []

    def batches(self, groups: Iterable[tuple[RowGroup, pa.Table, int]]) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yields the row groups' record batches, each with the bytes read so far, and queues their rows' places."""
        for group, table, done in groups:
            self._places.append(places_in(group, np.arange(group.rows)))
            yield from ((batch, done) for batch in table.to_batches())

    def placed(self, table: pa.Table) -> Placed:
        """The places of the next rows."""
        queued = np.concatenate(self._places) if len(self._places) > 1 else self._places[0]
        places = queued[: len(table)]
        self._places = [queued[len(table) :]]
        able = places["holder"][0].columns
        names = [one.name for one in table.schema if able.get(one.name) is not None and not is_number(one.type)]
        return Placed(self._kind, table.select(names), places)


def cuts(places: NDArray[np.void]) -> list[int]:
    """Where blocks end. Small row groups share one, and more do where each block must fetch a large footer."""
    ends = [0]
    stop = size = 0
    for group, rows in by_holder(places):
        start, stop = stop, stop + len(rows)
        enough = min(max(_BLOCK_BYTES, _BYTES_FOR_A_FOOTER_BYTE * group.footer_size), _MOST_GATHERED_BYTES)
        if start > ends[-1] and (size + group.size > enough or stop - ends[-1] > MAX_SAMPLES):
            ends.append(start)
            size = 0
        size += group.size
        # A transform may have made more rows.
        ends += range(ends[-1] + MAX_SAMPLES_IN_PLACE, stop, MAX_SAMPLES_IN_PLACE)
    return [*ends, stop] if stop else ends


def describe(places: NDArray[np.void], rows: pa.Array) -> tuple[list[InputSpan], bytes]:
    """The spans that hold these rows, and the serialized `TableLayout` that says how to read them."""
    spans: dict[InputSpan, int] = {}
    schemas: dict[bytes, int] = {}
    layout = format_pb2.TableLayout(fields=[one.name for one in rows.type])
    for group, chosen in by_holder(places):
        needed = [group.common]
        owners = []
        for position, name in enumerate(layout.fields):
            if (own_spans := group.columns.get(name, ())) is None:
                raise not_in_place(group.file.name, f'"{name}" has a dictionary, which lies apart from its rows')
            needed += own_spans
            owners += [position] * len(own_spans)
        numbers = [spans.setdefault(span, len(spans)) for span in needed]
        schema = schemas.setdefault(group.schema, len(schemas))
        described = layout.groups.add(number=group.number, schema=schema, spans=numbers, owners=owners)
        if not np.array_equal(chosen, np.arange(group.rows)):
            described.rows.extend(chosen.tolist())
    layout.schemas.extend(schemas)
    return list(spans), layout.SerializeToString()


def select(places: Places, fields: Collection[str]) -> Places:
    """A block's places without the columns of other fields than these."""
    layout = format_pb2.TableLayout.FromString(places.layout)
    names = [name for name in layout.fields if name in fields]
    positions = {name: position for position, name in enumerate(names)}
    spans: dict[InputSpan, int] = {}
    for group in layout.groups:
        common, *columns = [places.spans[number] for number in group.spans]
        owners = [layout.fields[owner] for owner in group.owners]
        kept = {span: positions[name] for span, name in zip(columns, owners, strict=True) if name in positions}
        group.spans[:] = [spans.setdefault(span, len(spans)) for span in (common, *kept)]
        group.owners[:] = kept.values()
    layout.fields[:] = names
    return Places(places.kind, list(spans), layout.SerializeToString())


def samples_of(layout: format_pb2.TableLayout, tables: Iterable[pa.Table]) -> pa.Array:
    """A block's samples, given a table for each of its row groups. They have the types of a full conversion."""
    arrays = []
    for group, table in zip(layout.groups, tables, strict=True):
        table.validate(full=True)
        if len(table) > MAX_SAMPLES_IN_PLACE:
            raise ValueError("its row group has too many rows")
        table = arrow_tables.with_arrays(table)
        children = {
            name: concat([canonical(array, (name,), 1) for array in table[name].chunks]) for name in table.column_names
        }
        rows = join_struct(children, len(table))
        arrays.append(take(rows, np.array(group.rows)) if group.rows else rows)
    return narrow(concat(arrays))
